"""The chart's pods and the Compose services, run as processes on separate emulated hosts, with a real S3 server."""

import base64
import json
import os
import re
import signal
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import boto3
import pyarrow.compute
import pytest
from deltalake import DeltaTable

from .hosts import IMAGE_USER, Container, File, Host, Network, load_compose_services
from .kube import PIPELINE, Namespace, Object, get_container, get_pod_template
from .tools import DEPLOY, get_json, get_text, wait_until

WORKLOAD = "s3://lake/events/load"
# A slow link makes a task last seconds without using the CPU.
DOWNLOAD_MEGABITS = 16
# More than an idle executor receives or its link queues, and much less than a task reads.
TASK_START_BYTES = 300_000


@pytest.fixture
def network(tmp_path: Path) -> Iterator[Network]:
    network = Network(tmp_path, ["s3", "scheduler", "cupel-scheduler"])
    yield network
    network.close()


def create_container(objects: dict[str, Object], workload: str, job: str = "") -> Container:
    """Resolves the variables, arguments and volumes of `workload`'s pod from `objects`, as the kubelet does."""

    def read_secret(name: str) -> dict[str, bytes]:
        return {key: base64.b64decode(value) for key, value in objects[f"Secret/{name}"]["data"].items()}

    pod = get_pod_template(objects[workload])["spec"]
    spec = get_container(objects[workload])
    env: dict[str, str] = {}
    for source in spec.get("envFrom", []):
        env |= {key: value.decode() for key, value in read_secret(source["secretRef"]["name"]).items()}
    fields = {"metadata.labels['batch.kubernetes.io/job-name']": job}
    for item in spec["env"]:
        env[item["name"]] = item["value"] if "value" in item else fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
    args = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], arg) for arg in spec["args"]]
    security = pod["securityContext"]
    result = Container(["cupel", *args], env, security["runAsUser"], security["runAsGroup"])
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in spec["volumeMounts"]:
        path = mount["mountPath"]
        match volumes[mount["name"]]:
            case {"emptyDir": _}:
                result.tmpfs_paths.append(path)
            case {"secret": {"secretName": name, "items": items, "defaultMode": mode}}:
                for item in items:
                    result.files[f"{path}/{item['path']}"] = File(
                        read_secret(name)[item["key"]], mode, security["fsGroup"]
                    )
            case {"configMap": {"name": name, "defaultMode": mode}}:
                for key, text in objects[f"ConfigMap/{name}"]["data"].items():
                    result.files[f"{path}/{key}"] = File(text.encode(), mode, security["fsGroup"])
            case unknown:
                raise NotImplementedError(unknown)
    return result


class Cluster:
    """An installed release, with its scheduler running."""

    def __init__(self, network: Network, namespace: Namespace) -> None:
        self.network = network
        self.namespace = namespace
        services = load_compose_services()
        self.s3 = network.start_s3(services["s3"])
        self.credentials = services["s3"]["environment"]
        namespace.create({"kind": "Secret", "metadata": {"name": "keys"}, "stringData": self.credentials})
        self.s3_env = {
            "AWS_ENDPOINT_URL": f"http://{self.s3.address}:8333",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.values: Object = {
            "storage": {
                "roots": ["s3://lake/events"],
                "env": [{"name": name, "value": value} for name, value in self.s3_env.items()],
                "envFrom": [{"secretRef": {"name": "keys"}}],
            },
            "executor": {"resources": {"limits": {"cpu": 1, "memory": "256Mi"}}},
            # The load is small, so the threshold is too.
            "autoscaling": {"enabled": True, "tasksPerCore": 1},
            "pipelines": {"clicks": PIPELINE | {"env": [{"name": "WORKLOAD", "value": WORKLOAD}]}},
        }
        self.objects = namespace.install(self.values)
        self.start_scheduler()

    def start_scheduler(self) -> None:
        self.scheduler = self.network.start(
            "cupel-scheduler", create_container(self.objects, "Deployment/cupel-scheduler")
        )
        wait_until("the scheduler", lambda: self.check_probe(self.scheduler, "readiness"))

    def start_executor(self, name: str) -> Host:
        return self.network.start(name, create_container(self.objects, "Deployment/cupel-executor"))

    def check_probe(self, host: Host, kind: str) -> bool:
        spec = get_container(
            self.objects[f"Deployment/cupel-{'scheduler' if 'scheduler' in host.name else 'executor'}"]
        )
        request = spec[f"{kind}Probe"]["httpGet"]
        (port,) = (port["containerPort"] for port in spec["ports"] if port["name"] == request["port"])
        return get_text(f"http://{host.address}:{port}{request['path']}") is not None

    def get_status(self) -> Object:
        return get_json(f"http://{self.scheduler.address}:8080/status")

    def start_job(self, name: str, *args: str, workload: str = WORKLOAD) -> Host:
        """Starts the CronJob's pod, with `args` appended to its command."""
        pod = create_container(self.objects, "CronJob/cupel-clicks", name)
        pod = replace(pod, command=[*pod.command, "--json", *args], env=pod.env | {"WORKLOAD": workload})
        return self.network.start(name, pod)

    def generate_workload(self, *args: str) -> Object:
        pod = create_container(self.objects, "CronJob/cupel-clicks")
        self.network.start(
            "generate", replace(pod, command=["cupel", "generate", WORKLOAD, "--days=3", *args])
        ).wait_for_exit()
        store = boto3.client(
            "s3",
            endpoint_url=self.s3_env["AWS_ENDPOINT_URL"],
            region_name=self.s3_env["AWS_REGION"],
            aws_access_key_id=self.credentials["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.credentials["AWS_SECRET_ACCESS_KEY"],
        )
        return json.load(store.get_object(Bucket="lake", Key="events/load/truth.json")["Body"])

    def count_rows(self, table: str, column: str) -> tuple[int, int]:
        """Returns the row count of `table` and the distinct count of `column`, as read by delta-rs."""
        delta = DeltaTable(f"{WORKLOAD}/lake/{table}", storage_options=self.credentials | self.s3_env)
        values = delta.to_pyarrow_dataset().to_table(columns=[column])[column]
        return len(values), len(pyarrow.compute.unique(values))


@pytest.fixture
def cluster(network: Network, namespace: Namespace) -> Cluster:
    return Cluster(network, namespace)


def wait_for_task_starts(*hosts: Host) -> Iterator[Host]:
    """Yields each host at the moment when it has begun to download a task's input."""
    initial_bytes = {host: host.get_received_bytes() for host in hosts}

    def find_active_host() -> Host | None:
        return next(
            (
                host
                for host, byte_count in initial_bytes.items()
                if host.get_received_bytes() - byte_count > TASK_START_BYTES
            ),
            None,
        )

    while initial_bytes:
        host = wait_until(f"a task on {[host.name for host in initial_bytes]}", find_active_host, poll_seconds=0.02)
        del initial_bytes[host]
        yield host


def test_counts_stay_exact_while_executors_join_disconnect_and_drain(cluster: Cluster) -> None:
    first_executor = cluster.start_executor("executor-1")
    expected_counts = cluster.generate_workload(
        "--history=100K", "--batch=100K", "--batches=3", "--files=128", "--date=2026-06-28"
    )
    batches = iter(expected_counts["batches"])
    first_executor.limit_download_rate(DOWNLOAD_MEGABITS)

    def start_run(name: str) -> tuple[Host, Object]:
        batch = next(batches)
        return cluster.start_job(name, f"--date={batch['date']}"), batch["rows"]

    def assert_committed(job: Host, expected_rows: Object) -> Object:
        summary = json.loads(job.wait_for_exit())
        assert (summary["status"], summary["run_id"], summary["rows"]) == ("committed", job.name, expected_rows)
        print(f"{job.name}: {summary['executors']} executors, {summary['seconds']['total']:.1f} s")
        return summary

    # Scale from one executor to four, once the autoscaler's metric exceeds its target.
    job, expected_rows = start_run("clicks-join")
    next(wait_for_task_starts(first_executor))
    (trigger,) = cluster.objects["ScaledObject/cupel-executor"]["spec"]["triggers"]
    assert cluster.get_status()[trigger["metadata"]["valueLocation"]] > int(trigger["metadata"]["targetValue"])
    added_executors = []
    for index in (2, 3, 4):
        added_executors.append(cluster.start_executor(f"executor-{index}"))
        added_executors[-1].limit_download_rate(DOWNLOAD_MEGABITS)
    assert assert_committed(job, expected_rows)["executors"] == 4

    # One executor is disconnected during a task, and reconnects after the run.
    job, expected_rows = start_run("clicks-cut")
    partitioned_executor = next(wait_for_task_starts(*added_executors))
    partitioned_executor.disconnect()
    assert_committed(job, expected_rows)
    wait_until("the scheduler to remove the executor", lambda: cluster.get_status()["executors"] == 3)
    partitioned_executor.reconnect()
    wait_until(
        "the executor to reconnect",
        lambda: cluster.get_status()["executors"] == 4 and cluster.check_probe(partitioned_executor, "readiness"),
    )

    # Scale from four to one. An executor that stops reading at the signal has abandoned its task.
    job, expected_rows = start_run("clicks-drain")
    bytes_at_signal = {}
    for executor in wait_for_task_starts(*added_executors):
        executor.send_signal(signal.SIGTERM)
        bytes_at_signal[executor] = executor.get_received_bytes()
    for executor in added_executors:
        executor.wait_for_exit()
        assert executor.get_received_bytes() - bytes_at_signal[executor] > 2 * TASK_START_BYTES
    assert_committed(job, expected_rows)
    wait_until("one executor", lambda: cluster.get_status()["executors"] == 1)

    written, quarantined = (
        sum(batch["rows"][outcome] for batch in expected_counts["batches"]) for outcome in ("written", "quarantined")
    )
    assert cluster.count_rows("clickstream", "event_id") == (expected_counts["history"] + written,) * 2
    assert cluster.count_rows("clickstream_dlq", "dlq_id") == (quarantined,) * 2
    assert cluster.count_rows("clickstream_runs", "run_id") == (3, 3)
    metrics = get_text(f"http://{cluster.scheduler.address}:8080/metrics") or ""
    assert re.findall(r'^cupel_rows_total\{.*outcome="written".*\} (\d+)', metrics, re.MULTILINE) == [str(written)]
    logs = [json.loads(line) for line in cluster.scheduler.stderr_path.read_text().splitlines()]
    assert any("clicks-drain" in json.dumps(entry) for entry in logs)


def test_job_is_limited_to_the_roots_and_retries_across_a_certificate_rotation(cluster: Cluster) -> None:
    old_executor = cluster.start_executor("executor-old")
    (batch,) = cluster.generate_workload("--history=1000", "--batch=1000", "--bad-rate=0.1", "--date=2026-06-30")[
        "batches"
    ]
    rules = cluster.objects["CronJob/cupel-clicks"]["spec"]["jobTemplate"]["spec"]["podFailurePolicy"]["rules"]
    (fatal_exit_codes,) = (rule["onExitCodes"]["values"] for rule in rules if rule["action"] == "FailJob")

    rejected_job = cluster.start_job("clicks-outside", workload="s3://lake/events-of-others")
    rejected_job.wait_for_exit(expected_exit_code=2)
    assert "events-of-others" in rejected_job.stderr_path.read_text()
    assert (
        json.loads(cluster.start_job("clicks-1", "--date=2026-06-30").wait_for_exit(expected_exit_code=3))["rows"]
        == batch["rows"]
    )
    assert {2, 3} <= set(fatal_exit_codes)
    assert 1 not in fatal_exit_codes
    # This has the environment of `kubectl exec` in the scheduler's pod.
    exec_container = create_container(cluster.objects, "Deployment/cupel-scheduler")
    exec_container.command = ["cupel", "jobs", "list", "--cluster", "cupel-scheduler:50050"]
    assert "clickstream" in cluster.network.start("jobs", exec_container).wait_for_exit()

    cluster.objects = cluster.namespace.install(cluster.values | {"tls": {"generation": 2}})
    cluster.scheduler.send_signal(signal.SIGTERM)
    cluster.scheduler.wait_for_exit(timeout_seconds=30)
    cluster.start_scheduler()
    new_executor = cluster.start_executor("executor-new")
    wait_until("the new executor", lambda: cluster.check_probe(new_executor, "readiness"))
    assert (
        json.loads(cluster.start_job("clicks-1", "--date=2026-06-30").wait_for_exit(expected_exit_code=3))["rows"]
        == batch["rows"]
    )

    # The old executor's certificate is rejected. It must pass its liveness probe, and exit promptly on SIGTERM.
    assert cluster.get_status()["executors"] == 1
    assert cluster.check_probe(old_executor, "liveness")
    assert not cluster.check_probe(old_executor, "readiness")
    old_executor.send_signal(signal.SIGTERM)
    old_executor.wait_for_exit(timeout_seconds=15)


def test_compose_services_run_the_documented_commands(network: Network, tmp_path: Path) -> None:
    services = load_compose_services()
    certificates = tmp_path / "certificates"
    certificates.mkdir(0o700)
    os.chown(certificates, IMAGE_USER, IMAGE_USER)

    def start_service(host: str, name: str, *command: str) -> Host:
        service = services[name]
        sources = {mount["target"]: mount["source"] for mount in service["volumes"]}
        bind_mounts = {
            path: certificates if source == "certificates" else Path(source) for path, source in sources.items()
        }
        args = ["cupel", *(command or service["command"])]
        return network.start(
            host, Container(args, service["environment"], tmpfs_paths=service["tmpfs"], bind_mounts=bind_mounts)
        )

    network.start_s3(services["s3"])
    start_service("scheduler", "scheduler")
    for index in range(services["executor"]["deploy"]["replicas"]):
        start_service(f"executor-{index}", "executor")
    generate_args, run_args = re.findall(r"docker compose run --rm client (.*)", (DEPLOY / "compose.yaml").read_text())
    (batch,) = json.loads(start_service("client", "client", *generate_args.split(), "--json").wait_for_exit())[
        "batches"
    ]
    summary = json.loads(
        start_service("client", "client", *run_args.split(), f"--date={batch['date']}", "--json").wait_for_exit()
    )
    assert summary["rows"] == batch["rows"]
    assert get_json(f"http://{network.assign_address('scheduler')}:8080/status")["executors"] == 2
