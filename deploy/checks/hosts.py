"""Emulates a container engine: each host is a process with its own network, process ids and root directory.

It applies the user, the read-only root and the mounts. It applies no resource limit, seccomp profile or network policy.
"""

import json
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from .tools import CUPEL, DEPLOY, TOOLS, run_command, try_run_command, wait_until

# Exists only in the mount namespace that deploy/check creates, where /run is a separate file system.
ISOLATION_MARKER = Path("/run/cupel-check")
SUBNET = "10.213.0"
IMAGE_USER = 65532


@dataclass
class File:
    content: bytes
    mode: int = 0o644
    group: int = 0


@dataclass
class Container:
    command: list[str]
    env: dict[str, str]
    user: int = IMAGE_USER
    group: int = IMAGE_USER
    files: dict[str, File] = field(default_factory=dict)
    # Each path gets an empty, writable, private tmpfs.
    tmpfs_paths: list[str] = field(default_factory=list)
    # Files or directories of this machine, by their mount point in the container.
    bind_mounts: dict[str, Path] = field(default_factory=dict)


class Host:
    def __init__(self, network: "Network", name: str, container: Container) -> None:
        self.name = name
        self.address = network.assign_address(name)
        host_index = len(network.hosts)
        self.link = f"host{host_index}"
        self.namespace = f"{network.directory.name}-{host_index}"
        self.stdout_path, self.stderr_path = (
            network.log_directory / f"{host_index}-{name}.{suffix}" for suffix in ("out", "log")
        )
        self._create_network_interface()
        root = network.directory / str(host_index)
        self._create_root_directory(root, network, container)
        # These need absolute paths, because PATH is that of the image.
        ip, unshare = (shutil.which(name) or name for name in ("ip", "unshare"))
        launcher = [ip, "netns", "exec", self.namespace, unshare, "--pid", "--fork", "--mount-proc", f"--root={root}"]
        launcher += [f"--setuid={container.user}", f"--setgid={container.group}"]
        env = {"PATH": "/usr/local/bin"} | container.env
        with self.stdout_path.open("w") as stdout, self.stderr_path.open("w") as stderr:
            self.process = subprocess.Popen([*launcher, *container.command], env=env, stdout=stdout, stderr=stderr)

    def _create_network_interface(self) -> None:
        # A host that replaces another keeps its MAC address, so that no ARP cache is stale.
        mac_address = f"02:00:00:00:00:{int(self.address.split('.')[3]):02x}"
        run_command("ip", "netns", "add", self.namespace)
        peer = ["peer", "name", "eth0", "address", mac_address, "netns", self.namespace]
        run_command("ip", "link", "add", "name", self.link, "type", "veth", *peer)
        run_command("ip", "link", "set", self.link, "master", "switch", "up")
        interface_commands = f"link set lo up\nlink set eth0 up\naddress add {self.address}/24 dev eth0\n"
        run_command("ip", "-netns", self.namespace, "-batch", "-", stdin=interface_commands)

    def _create_root_directory(self, root: Path, network: "Network", container: Container) -> None:
        run_command("cp", "--archive", "--link", network.image, root)
        hosts_file = "".join(f"{address} {name}\n" for name, address in network.addresses.items())
        for path, file in (container.files | {"/etc/hosts": File(hosts_file.encode())}).items():
            target = root / path.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.content)
            target.chmod(file.mode)
            os.chown(target, 0, file.group)
        bind_mounts = container.bind_mounts | {device: Path(device) for device in ("/dev/null", "/dev/urandom")}
        for path in ["/proc", *container.tmpfs_paths, *bind_mounts]:
            target = root / path.lstrip("/")
            is_file = path in bind_mounts and not bind_mounts[path].is_dir()
            (target.parent if is_file else target).mkdir(parents=True, exist_ok=True)
            if is_file:
                target.touch()
        run_command("mount", "--bind", "--options=ro", root, root)
        for path in container.tmpfs_paths:
            run_command("mount", "--types=tmpfs", "tmpfs", f"{root}{path}")
        for path, source in bind_mounts.items():
            run_command("mount", "--bind", source, f"{root}{path}")

    def send_signal(self, signal_number: int) -> None:
        """Signals the container's first process, as an engine does."""
        pid = self.process.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            os.kill(int(child), signal_number)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def wait_for_exit(self, expected_exit_code: int = 0, timeout_seconds: float = 120) -> str:
        wait_until(f"{self.name} to end", lambda: not self.is_running(), timeout_seconds)
        assert self.process.returncode == expected_exit_code, (
            f"{self.name}: {self.process.returncode}\n{self.stderr_path.read_text()}"
        )
        return self.stdout_path.read_text()

    def remove(self) -> None:
        if self.is_running():
            self.send_signal(signal.SIGKILL)
        self.process.wait()
        if self.link:
            run_command("ip", "link", "delete", self.link)
            self.link = ""

    def limit_download_rate(self, megabits: int) -> None:
        run_command(*f"tc qdisc add dev {self.link} root tbf rate {megabits}mbit burst 128k latency 50ms".split())

    def get_received_bytes(self) -> int:
        lines = (line.split() for line in Path("/proc/self/net/dev").read_text().splitlines())
        # Column 9 has the bytes that the bridge's end of the link has transmitted.
        return next(int(columns[9]) for columns in lines if columns[0] == f"{self.link}:")

    def disconnect(self) -> None:
        """Drops every packet. The host's own link stays up, and no peer gets a connection reset."""
        run_command("ip", "link", "set", self.link, "nomaster")

    def reconnect(self) -> None:
        run_command("ip", "link", "set", self.link, "master", "switch")


class Network:
    """An isolated bridge and its hosts. `host_names` resolve on every host."""

    def __init__(self, log_directory: Path, host_names: list[str]) -> None:
        assert ISOLATION_MARKER.exists(), "run this through deploy/check, which isolates it from the machine's network"
        self.log_directory = log_directory
        self.directory = ISOLATION_MARKER.parent / log_directory.name
        self.image = ISOLATION_MARKER.parent / "image"
        self.hosts: list[Host] = []
        self.addresses: dict[str, str] = {}
        for name in host_names:
            self.assign_address(name)
        self.directory.mkdir()
        if not self.image.exists():
            run_command(DEPLOY / "image-root", CUPEL, self.image)
        run_command("ip", "link", "add", "name", "switch", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        run_command("ip", "address", "add", f"{SUBNET}.1/24", "dev", "switch")

    def assign_address(self, name: str) -> str:
        return self.addresses.setdefault(name, f"{SUBNET}.{len(self.addresses) + 2}")

    def start(self, name: str, container: Container) -> Host:
        """Starts a host, and removes any existing host with the same `name`."""
        for host in self.hosts:
            if host.name == name:
                host.remove()
        self.hosts.append(Host(self, name, container))
        return self.hosts[-1]

    def start_s3(self, service: dict) -> Host:
        """Starts the Compose file's S3 server, and waits for its own health check to pass."""
        data = self.log_directory / "s3"
        data.mkdir()
        bind_mounts = {"/usr/local/bin/weed": TOOLS / "seaweedfs/bin/weed", service["volumes"][0]["target"]: data}
        command = service["entrypoint"] + service["command"]
        host = self.start(
            "s3", Container(command, service["environment"], 0, 0, tmpfs_paths=["/tmp"], bind_mounts=bind_mounts)
        )
        health_check = ["ip", "netns", "exec", host.namespace, "sh", "-c", service["healthcheck"]["test"][1]]
        wait_until("the S3 server", lambda: try_run_command(*health_check).returncode == 0, poll_seconds=1)
        return host

    def close(self) -> None:
        for host in self.hosts:
            host.remove()
        run_command("ip", "link", "delete", "switch")
        shutil.rmtree(self.log_directory / "s3", ignore_errors=True)


def load_compose_services() -> dict[str, dict]:
    command = ["docker-compose", "--file", DEPLOY / "compose.yaml", "--profile=client", "config", "--format=json"]
    return json.loads(run_command(*command))["services"]
