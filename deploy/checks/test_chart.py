"""The chart, against Helm and a real API server."""

import base64
import json
import re
import tomllib
from pathlib import Path

import pytest

from .kube import PIPELINE, REQUIRED, Kube, Namespace, Object, get_container, get_pod_template
from .tools import CHART, CUPEL, DEPLOY, run_command, try_run_command

PLACEMENT: Object = {
    "podLabels": {"team": "data"},
    "podAnnotations": {"owner": "data"},
    "nodeSelector": {"pool": "batch"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"team": "web"}}}
            ]
        }
    },
}
# Covers every template branch that the default values do not.
FULL_VALUES: Object = {
    "image": {"repository": "cupel", "tag": "next", "pullSecrets": [{"name": "pull"}]},
    "storage": {
        "roots": ["s3://lake/events", "/mnt/lake"],
        "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "volumes": [{"name": "lake", "persistentVolumeClaim": {"claimName": "lake"}}],
        "volumeMounts": [{"name": "lake", "mountPath": "/mnt/lake"}],
    },
    "serviceAccount": {"annotations": {"role": "lake"}},
    "tls": {"existingSecret": "own"},
    "scheduler": PLACEMENT,
    "executor": PLACEMENT | {"maxUnavailable": "25%"},
    "autoscaling": {"enabled": True},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "networkPolicy": {
        "clients": [{"podSelector": {"matchLabels": {"app": "airflow"}}}],
        "observers": [],
        "egress": [{"ports": [{"port": 443}]}],
    },
    "pipelines": {
        "clicks": PIPELINE,
        "orders": PIPELINE | PLACEMENT | {"retries": 0, "args": ["--force"], "deadlineSeconds": 1_000_000},
    },
}
WORKLOADS = ["Deployment/cupel-scheduler", "Deployment/cupel-executor", "CronJob/cupel-clicks"]
parametrize_values = pytest.mark.parametrize(
    "values", [{"pipelines": {"clicks": PIPELINE}}, FULL_VALUES], ids=["minimal", "full"]
)


@pytest.fixture(scope="module")
def installed(kube: Kube) -> dict[str, Object]:
    return kube.create_namespace().install(FULL_VALUES)


@parametrize_values
def test_helm_lint_passes(values: Object) -> None:
    run_command("helm", "lint", "--strict", CHART, "--values=-", stdin=json.dumps(REQUIRED | values))


@parametrize_values
def test_api_server_validates_the_objects_and_admits_the_pods(namespace: Namespace, values: Object) -> None:
    apply = ["apply", "--server-side", "--validate=strict", "--warnings-as-errors", "--filename=-", "--output=json"]
    items = json.loads(namespace.kube.run_kubectl(*apply, stdin=namespace.run_helm("template", values=values)))["items"]
    workloads = [item for item in items if item["kind"] in ("Deployment", "CronJob")]
    assert len(workloads) == 2 + len(values["pipelines"])
    for workload in workloads:
        template = get_pod_template(workload)
        metadata = template["metadata"] | {"name": workload["metadata"]["name"]}
        namespace.create({"kind": "Pod", "metadata": metadata, "spec": template["spec"]})


def test_api_server_rejects_an_unknown_field_and_a_root_pod(kube: Kube, installed: dict[str, Object]) -> None:
    scaler = installed["ScaledObject/cupel-executor"]
    dry_run_args = ["--dry-run=server", "--namespace", scaler["metadata"]["namespace"]]
    misspelt = scaler | {"metadata": {"name": "misspelt"}, "spec": scaler["spec"] | {"minReplicas": 1}}
    assert 'unknown field "spec.minReplicas"' in kube.create(misspelt, *dry_run_args).stderr
    spec = get_pod_template(installed["Deployment/cupel-executor"])["spec"] | {"securityContext": {}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "root"}, "spec": spec}
    assert "violates PodSecurity" in kube.create(pod, *dry_run_args).stderr


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"storage": {}}, "roots"),
        ({"storage": {"roots": ["lake"]}}, "roots"),
        ({"image": {}}, "repository"),
        ({"executor": {"replica": 3}}, "replica"),
        ({"executor": {"resources": {"limits": {"cpu": 8, "memory": "1Gi"}}}}, "128 for each core"),
        ({"autoscaling": {"enabled": True, "minReplicas": 0}}, "minReplicas"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "above autoscaling.maxReplicas"),
        ({"pipelines": {"clicks": {"schedule": "@daily"}}}, "file"),
        ({"pipelines": {"x" * 47: PIPELINE}}, "52 characters"),
    ],
)
def test_invalid_value_is_named_in_the_error(values: Object, expected_error: str) -> None:
    result = try_run_command("helm", "template", "cupel", CHART, "--values=-", stdin=json.dumps(REQUIRED | values))
    assert result.returncode != 0
    assert expected_error in result.stderr


@pytest.mark.parametrize(
    ("cpu", "memory", "cores", "memory_mib"),
    [(2, "4Gi", 2, 2867), ("500m", "1000Mi", 1, 700), (2.5, "1.5Gi", 3, 1075), ("16", "64G", 16, 42724)],
)
def test_cores_and_memory_are_derived_from_the_limits(cpu: object, memory: str, cores: int, memory_mib: int) -> None:
    values = REQUIRED | {"executor": {"resources": {"limits": {"cpu": cpu, "memory": memory}}}}
    rendered = run_command("helm", "template", "cupel", CHART, "--values=-", stdin=json.dumps(values)).split()
    assert f"--cores={cores}" in rendered
    assert f"--memory={memory_mib}MiB" in rendered


def test_certificates_persist_across_upgrades_and_rotation_restarts_every_pod(
    namespace: Namespace, tmp_path: Path
) -> None:
    def upgrade(values: Object) -> tuple[Object, str]:
        objects = namespace.install({"pipelines": {"clicks": PIPELINE}} | values)
        (annotation,) = {
            get_pod_template(objects[name])["metadata"]["annotations"]["cupel/certificates"] for name in WORKLOADS
        }
        return objects["Secret/cupel-tls"]["data"], annotation

    files, annotation = upgrade({})
    assert upgrade({"logFormat": "text"}) == (files, annotation)
    new_files, new_annotation = upgrade({"tls": {"generation": 2}})
    assert new_annotation != annotation
    assert not set(files.values()) & set(new_files.values())

    assert sorted(new_files) == ["ca.crt", "tls.crt", "tls.key"]
    for name, content in new_files.items():
        (tmp_path / name).write_bytes(base64.b64decode(content))
    for purpose in ("sslserver", "sslclient"):
        options = ["-CAfile", tmp_path / "ca.crt", "-purpose", purpose, "-verify_hostname", "cupel"]
        run_command("openssl", "verify", *options, tmp_path / "tls.crt")


def test_existing_secret_replaces_the_generated_one(installed: dict[str, Object]) -> None:
    assert "Secret/cupel-tls" not in installed
    for name in WORKLOADS:
        volumes = get_pod_template(installed[name])["spec"]["volumes"]
        assert [volume["secret"]["secretName"] for volume in volumes if "secret" in volume] == ["own"]


def test_kafka_trigger_follows_the_pipelines_group(namespace: Namespace) -> None:
    topic = {"pipeline": "orders", "bootstrapServers": "kafka:9092", "topic": "raw", "lagPerExecutor": 1_000_000}
    values = {"autoscaling": {"enabled": True, "kafka": [topic | {"authenticationRef": "kafka"}]}}
    _, trigger = namespace.install(values)["ScaledObject/cupel-executor"]["spec"]["triggers"]
    assert (trigger["metadata"]["consumerGroup"], trigger["metadata"]["lagThreshold"]) == ("cupel-orders", "1000000")
    assert trigger["authenticationRef"]["name"] == "kafka"


def test_upgrade_keeps_the_autoscaled_replica_count(namespace: Namespace) -> None:
    values = {"autoscaling": {"enabled": True}}
    target = namespace.install(values)["ScaledObject/cupel-executor"]["spec"]["scaleTargetRef"]["name"]
    namespace.kube.run_kubectl("scale", "deployment", target, "--replicas=5", "--namespace", namespace.name)
    assert namespace.install(values | {"logFormat": "text"})["Deployment/cupel-executor"]["spec"]["replicas"] == 5


def test_each_selector_matches_its_pods(installed: dict[str, Object]) -> None:
    def select_workloads(labels: Object) -> list[str]:
        pods = {name: get_pod_template(installed[name])["metadata"]["labels"] for name in WORKLOADS}
        return [name for name, pod_labels in pods.items() if labels.items() <= pod_labels.items()]

    scheduler, executor, _ = WORKLOADS
    service = installed["Service/cupel-scheduler"]
    assert select_workloads(service["spec"]["selector"]) == [scheduler]
    assert select_workloads(installed["PodDisruptionBudget/cupel-executor"]["spec"]["selector"]["matchLabels"]) == [
        executor
    ]
    monitored = installed["ServiceMonitor/cupel-scheduler"]["spec"]["selector"]["matchLabels"]
    assert monitored.items() <= service["metadata"]["labels"].items()

    default_policy = installed["NetworkPolicy/cupel"]["spec"]
    scheduler_policy = installed["NetworkPolicy/cupel-scheduler"]["spec"]
    assert select_workloads(default_policy["podSelector"]["matchLabels"]) == WORKLOADS
    assert "ingress" not in default_policy
    assert select_workloads(default_policy["egress"][1]["to"][0]["podSelector"]["matchLabels"]) == [scheduler]
    assert select_workloads(scheduler_policy["podSelector"]["matchLabels"]) == [scheduler]
    # With no observers, the HTTP port has no rule at all.
    (rule,) = scheduler_policy["ingress"]
    assert rule["ports"] == [{"port": 50050, "protocol": "TCP"}]
    assert [select_workloads(peer["podSelector"]["matchLabels"]) for peer in rule["from"]] == [WORKLOADS, []]

    executor_policy = installed["NetworkPolicy/cupel-executor"]["spec"]
    assert select_workloads(default_policy["egress"][2]["to"][0]["podSelector"]["matchLabels"]) == [executor]
    assert select_workloads(executor_policy["podSelector"]["matchLabels"]) == [executor]
    (rule,) = executor_policy["ingress"]
    assert rule["ports"] == [{"port": 50051, "protocol": "TCP"}]
    assert [select_workloads(peer["podSelector"]["matchLabels"]) for peer in rule["from"]] == [[scheduler], [executor]]


def test_pipeline_overrides_its_defaults_and_has_no_storage_access(installed: dict[str, Object]) -> None:
    clicks = installed["CronJob/cupel-clicks"]
    orders = installed["CronJob/cupel-orders"]
    assert [job["spec"]["jobTemplate"]["spec"]["backoffLimit"] for job in (clicks, orders)] == [3, 0]
    assert ["--force" in get_container(job)["args"] for job in (clicks, orders)] == [False, True]
    assert installed["ConfigMap/cupel-clicks"]["data"] == {"pipeline.yaml": PIPELINE["file"]}
    for access in ('"keys"', "AWS_REGION", "claimName", "serviceAccountName"):
        assert [access in json.dumps(get_pod_template(installed[name])) for name in WORKLOADS] == [True, True, False]


def test_chart_and_image_match_the_workspace() -> None:
    version = run_command(CUPEL, "--version").split()[1]
    assert f"appVersion: {version}" in run_command("helm", "show", "chart", CHART).splitlines()
    workspace = tomllib.loads((DEPLOY.parent / "Cargo.toml").read_text())["workspace"]
    assert f"FROM rust:{workspace['package']['rust-version']}-" in (DEPLOY / "Dockerfile").read_text()
    root = DEPLOY.parent.resolve()
    context_paths = [
        root / line[1:] for line in (root / ".dockerignore").read_text().splitlines() if line.startswith("!")
    ]
    required_paths = [root / member for member in workspace["members"]]
    for source in [source for member in required_paths for source in member.glob("src/**/*.rs")]:
        embedded = re.findall(r'include_(?:str|bytes)!\("([^"]+)"', source.read_text())
        required_paths += [(source.parent / path).resolve() for path in embedded]
    assert [path for path in required_paths if not any(map(path.is_relative_to, context_paths))] == []
