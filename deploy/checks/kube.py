"""A real kube-apiserver and etcd on loopback. There are no controllers and no nodes, so no pod ever starts."""

import json
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .tools import CHART, DEPLOY, find_free_address, run_command, start_server, try_run_command, wait_until

Object = dict[str, Any]

REQUIRED: Object = {"image": {"repository": "cupel"}, "storage": {"roots": ["s3://lake/events"]}}
PIPELINE: Object = {"schedule": "15 * * * *", "file": (DEPLOY / "clickstream.yaml").read_text()}
KINDS = "deploy,service,secret,configmap,cronjob,serviceaccount,networkpolicy,pdb,scaledobject,servicemonitor"


class Kube:
    def __init__(self, directory: Path) -> None:
        self.env = {"HOME": str(directory), "KUBECONFIG": str(directory / "kubeconfig")}

    def run_kubectl(self, *args: object, stdin: str = "") -> str:
        return run_command("kubectl", *args, stdin=stdin, env=self.env)

    def create(self, item: Object, *args: object) -> subprocess.CompletedProcess[str]:
        command = ["kubectl", "create", "--validate=strict", "--warnings-as-errors", "--filename=-", *args]
        return try_run_command(*command, stdin=json.dumps(item), env=self.env)

    def create_namespace(self) -> "Namespace":
        return Namespace(self, f"check-{secrets.token_hex(4)}")


class Namespace:
    """Admits only pods of the `restricted` security standard, and holds one release named cupel."""

    def __init__(self, kube: Kube, name: str) -> None:
        self.kube = kube
        self.name = name
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.create({"kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        # In a real cluster, a controller creates the default service account.
        self.create({"kind": "ServiceAccount", "metadata": {"name": "default"}})

    def create(self, item: Object) -> None:
        result = self.kube.create({"apiVersion": "v1"} | item, "--namespace", self.name)
        assert result.returncode == 0, result.stderr

    def run_helm(self, *args: object, values: Object) -> str:
        command = ["helm", *args, "cupel", CHART, "--namespace", self.name, "--values=-"]
        return run_command(*command, stdin=json.dumps(REQUIRED | values), env=self.kube.env)

    def install(self, values: Object) -> dict[str, Object]:
        """Installs or upgrades, and returns the namespace's objects as the server stores them, by kind/name."""
        self.run_helm("upgrade", "--install", values=values)
        items = json.loads(self.kube.run_kubectl("get", KINDS, "--namespace", self.name, "--output=json"))["items"]
        return {f"{item['kind']}/{item['metadata']['name']}": item for item in items}


def get_pod_template(workload: Object) -> Object:
    return workload["spec"].get("jobTemplate", workload)["spec"]["template"]


def get_container(workload: Object) -> Object:
    (container,) = get_pod_template(workload)["spec"]["containers"]
    return container


@contextmanager
def start_api_server(directory: Path) -> Iterator[Kube]:
    etcd = find_free_address()
    peer = find_free_address()
    address = find_free_address()
    token = secrets.token_hex(16)
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run_command("openssl", "ecparam", "-genkey", "-noout", "-name", "prime256v1", "-out", directory / "accounts.key")
    cluster = {"server": f"https://{address}", "certificate-authority": str(directory / "apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "check", "cluster": cluster}],
        "users": [{"name": "check", "user": {"token": token}}],
        "contexts": [{"name": "check", "context": {"cluster": "check", "user": "check"}}],
        "current-context": "check",
    }
    (directory / "kubeconfig").touch(0o600)
    (directory / "kubeconfig").write_text(json.dumps(config))
    etcd_options = {
        "data-dir": directory / "etcd",
        "listen-client-urls": f"http://{etcd}",
        "advertise-client-urls": f"http://{etcd}",
        "listen-peer-urls": f"http://{peer}",
        "initial-advertise-peer-urls": f"http://{peer}",
        "initial-cluster": f"default=http://{peer}",
    }
    options = {
        "etcd-servers": f"http://{etcd}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": address.split(":")[1],
        # The reconciler refuses to advertise a loopback address.
        "endpoint-reconciler-type": "none",
        "cert-dir": directory,
        "token-auth-file": directory / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": f"https://{address}",
        "service-account-key-file": directory / "accounts.key",
        "service-account-signing-key-file": directory / "accounts.key",
    }
    with (
        start_server(directory / "etcd.log", "etcd", *(f"--{name}={value}" for name, value in etcd_options.items())),
        start_server(
            directory / "api.log", "kube-apiserver", *(f"--{name}={value}" for name, value in options.items())
        ),
    ):
        kube = Kube(directory)
        readiness_command = ["kubectl", "get", "--raw=/readyz"]
        wait_until(
            f"the API server in {directory}",
            lambda: try_run_command(*readiness_command, env=kube.env).returncode == 0,
            poll_seconds=1,
        )
        kube.run_kubectl("create", "--filename", DEPLOY / "checks/stand-ins.yaml")
        kube.run_kubectl("wait", "--for=condition=Established", "--all", "customresourcedefinitions")
        yield kube
