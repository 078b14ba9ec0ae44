"""The alert rules, the dashboard and the autoscaler's query, against a live scheduler and a real Prometheus."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

import pytest

from .kube import Namespace
from .tools import CUPEL, DEPLOY, find_free_address, get_json, get_text, run_command, start_server, wait_until

RULES = DEPLOY / "monitoring/alerts.yaml"
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
# A metric's name, with its label matchers if it has any.
SELECTOR = re.compile(r"\bcupel_[a-z_]+(?:\{[^}]*\})?")


@dataclass
class MonitoredCluster:
    scheduler_url: str
    prometheus_url: str

    def query(self, expression: str) -> list[Any]:
        return get_json(f"{self.prometheus_url}/api/v1/query?{urlencode({'query': expression})}")["data"]["result"]

    def list_rules(self) -> list[Any]:
        groups = get_json(f"{self.prometheus_url}/api/v1/rules")["data"]["groups"]
        return [rule for group in groups for rule in group["rules"]]


@pytest.fixture(scope="module")
def monitored(tmp_path_factory: pytest.TempPathFactory) -> Iterator[MonitoredCluster]:
    """Yields a cluster after one run with each alert level, one aborted run and one failed run."""
    directory = tmp_path_factory.mktemp("live")
    grpc_address = find_free_address()
    http_address = find_free_address()
    prometheus_address = find_free_address()
    env = {"CUPEL_TLS_DIR": str(directory / "tls")}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "cupel", "static_configs": [{"targets": [http_address]}]}],
    }
    (directory / "prometheus.json").write_text(json.dumps(config))
    servers: dict[str, list[object]] = {
        "scheduler": [CUPEL, "scheduler", "--listen", grpc_address, "--http", http_address, "--root", directory],
        "executor": [CUPEL, "executor", "--scheduler", grpc_address, "--cores=1", "--memory=256MiB"],
        "prometheus": [
            "prometheus",
            f"--config.file={directory}/prometheus.json",
            f"--storage.tsdb.path={directory}/series",
            f"--web.listen-address={prometheus_address}",
        ],
    }
    with ExitStack() as stack:
        for name, command in servers.items():
            stack.enter_context(start_server(directory / f"{name}.log", *command, env=env))
        monitored = MonitoredCluster(f"http://{http_address}", f"http://{prometheus_address}")
        wait_until("Prometheus", lambda: get_text(f"{monitored.prometheus_url}/-/ready"))
        outcomes = {"ok": (0, 0), "warning": (0.02, 0), "critical": (0.1, 3), "stopped": (0.5, 4)}
        for name, (bad_rate, expected_exit_code) in outcomes.items():
            size_args = ["--history=2000", "--days=2", "--batch=1000", "--files=1", "--date=2026-06-30"]
            run_command(CUPEL, "generate", directory / name, *size_args, f"--bad-rate={bad_rate}", env=env)
            pipeline = directory / name / "pipeline.yaml"
            pipeline.write_text(pipeline.read_text().replace("name: clickstream", f"name: {name}"))
            run_command(
                CUPEL,
                "run",
                pipeline,
                "--date=2026-06-30",
                "--cluster",
                grpc_address,
                env=env,
                expected_exit_code=expected_exit_code,
            )
        run_command(
            CUPEL,
            "run",
            directory / "ok/pipeline.yaml",
            "--date=2020-01-01",
            "--cluster",
            grpc_address,
            env=env,
            expected_exit_code=1,
        )
        # A rate needs two samples.
        wait_until(
            "two scrapes", lambda: monitored.query('sum_over_time(cupel_jobs_ended_total{state="failed"}[1m]) >= 2')
        )
        yield monitored


def test_promtool_accepts_the_rules_and_each_has_a_firing_test() -> None:
    tests = RULES.with_suffix(".test.yaml")
    run_command("promtool", "check", "rules", "--lint-fatal", RULES)
    run_command("promtool", "test", "rules", tests)
    tested_alerts = re.findall(r"alertname: (\w+)\s+eval_time: \w+\s+exp_alerts", tests.read_text())
    assert set(tested_alerts) == set(re.findall(r"- alert: (\w+)", RULES.read_text()))


def test_promtool_accepts_the_metrics(monitored: MonitoredCluster) -> None:
    metrics = wait_until("the metrics", lambda: get_text(f"{monitored.scheduler_url}/metrics"))
    run_command("promtool", "check", "metrics", stdin=metrics)


def test_every_selector_of_the_rules_and_docs_matches_a_series(monitored: MonitoredCluster) -> None:
    rule_selectors = {selector for rule in monitored.list_rules() for selector in SELECTOR.findall(rule["query"])}
    documented_selectors = set(SELECTOR.findall((DEPLOY.parent / "docs/kubernetes.md").read_text()))
    assert rule_selectors
    assert documented_selectors
    # The documentation names a histogram without the suffixes of its series.
    selectors = rule_selectors | {f'{{__name__=~"{name}(_bucket)?"}}' for name in documented_selectors}
    assert [selector for selector in selectors if not monitored.query(selector)] == []


def test_runs_fire_exactly_the_expected_alerts(monitored: MonitoredCluster) -> None:
    def list_firing_alerts() -> set[tuple[str, str | None]]:
        alerts = [alert for rule in monitored.list_rules() for alert in rule["alerts"] if alert["state"] == "firing"]
        return {(alert["labels"]["alertname"], alert["labels"].get("pipeline")) for alert in alerts}

    wait_until("three alerts", lambda: len(list_firing_alerts()) >= 3, timeout_seconds=10)
    expected = {("CupelRunWarning", "warning"), ("CupelRunCritical", "critical"), ("CupelRunStopped", "stopped")}
    assert list_firing_alerts() == expected


def test_every_dashboard_query_has_data(monitored: MonitoredCluster) -> None:
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    variables = [variable for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    queries += [SELECTOR.findall(variable["query"])[0] for variable in variables]
    for query in queries:
        query = query.replace("$__rate_interval", "1m")
        for variable in variables:
            query = query.replace(f"${variable['name']}", variable["allValue"])
        series = monitored.query(query)
        assert series, query
        # A label that the scheduler lacks would not fail the query, but only merge its series.
        for grouping in re.findall(r"by \(([^)]*)\)", query):
            assert set(grouping.split(", ")) - {"le"} <= series[0]["metric"].keys(), query


def test_autoscaler_and_service_monitor_use_existing_endpoints(
    monitored: MonitoredCluster, namespace: Namespace
) -> None:
    objects = namespace.install({"autoscaling": {"enabled": True}, "serviceMonitor": {"enabled": True}})
    ports = {port["name"]: port["port"] for port in objects["Service/cupel-scheduler"]["spec"]["ports"]}
    (trigger,) = objects["ScaledObject/cupel-executor"]["spec"]["triggers"]
    url = urlsplit(trigger["metadata"]["url"])
    assert (url.hostname, url.port) == (f"cupel-scheduler.{namespace.name}.svc", ports["http"])
    assert get_json(monitored.scheduler_url + url.path)[trigger["metadata"]["valueLocation"]] == 0
    (endpoint,) = objects["ServiceMonitor/cupel-scheduler"]["spec"]["endpoints"]
    assert endpoint["port"] == "http"
    assert "cupel_executors 1" in (get_text(monitored.scheduler_url + endpoint["path"]) or "")
