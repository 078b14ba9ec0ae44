"""TLS, SASL, transactions, resets and a watcher's connections, against a broker."""

import contextlib
import json
import ssl
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic
from kafka_servers import BEARER_TOKEN, TIMEOUT_SECONDS, BrokerProxy, Topic, write_pipeline, write_properties
from mocks import MockServer, Response
from readers import query_delta_rs
from servers import SECRET, Cupel


def create_certificate(directory: Path, name: str) -> Path:
    """Returns the path of a self-signed certificate for loopback. Its key has the suffix `.key`."""
    path = directory / f"{name}.crt"
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    outputs = ["-out", str(path), "-keyout", str(path.with_suffix(".key"))]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *outputs]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def certificate(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return create_certificate(tmp_path_factory.mktemp("tls"), "broker")


def create_tls_context(certificate: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return context


def configure_source(cupel: Cupel, topic: Topic, proxy: BrokerProxy | None = None, **settings: Any) -> None:
    path = f"kafka://127.0.0.1:{proxy.port}/{topic.name}" if proxy else topic.url
    write_pipeline(cupel, {"path": path, "format": "json"} | settings, {"id": "bigint"})


def encode_ids(*ids: int) -> list[bytes]:
    return [b'{"id": %d}' % record_id for record_id in ids]


def read_ids(cupel: Cupel) -> list[int]:
    return [row["id"] for row in query_delta_rs(cupel.directory / "silver", "SELECT id FROM t ORDER BY id")]


def test_tls_verifies_both_peers(cupel: Cupel, topic: Topic, broker_port: int, certificate: Path) -> None:
    client_certificate = create_certificate(cupel.directory, "client")
    context = create_tls_context(certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(client_certificate)
    properties: dict[str, object] = {
        "security.protocol": "ssl",
        "ssl.certificate.location": client_certificate,
        "ssl.key.location": client_certificate.with_suffix(".key"),
    }
    topic.send_values(encode_ids(1))
    with BrokerProxy(broker_port, context) as proxy:
        configure_source(cupel, topic, proxy)
        write_properties(cupel, properties)
        cupel("run", "pipeline.yaml", expected_exit_code=1)
        assert "certificate verify failed" in cupel.stderr
        write_properties(cupel, properties | {"ssl.ca.location": certificate})
        assert cupel("run", "pipeline.yaml")["rows"]["written"] == 1
    assert not cupel.stderr


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"])
def test_sasl_accepts_only_the_right_secret(
    cupel: Cupel, topic: Topic, broker_port: int, certificate: Path, mechanism: str
) -> None:
    topic.send_values([*encode_ids(1), b"oops"])
    token = {"access_token": "hush-wrong", "expires_in": 60}
    with (
        BrokerProxy(broker_port, create_tls_context(certificate), mechanism) as proxy,
        MockServer(lambda _: Response(200, json.dumps(token).encode())) as token_server,
    ):
        configure_source(cupel, topic, proxy)
        cupel.env["CUPEL_LOG"] = "cupel=debug"
        properties: dict[str, object] = {
            "security.protocol": "sasl_ssl",
            "ssl.ca.location": certificate,
            "sasl.mechanism": mechanism,
            "sasl.username": "tester",
            "sasl.oauthbearer.method": "oidc",
            "sasl.oauthbearer.token.endpoint.url": token_server.url,
            "sasl.oauthbearer.client.id": "tester",
            "sasl.oauthbearer.client.secret": SECRET,
            "sasl.oauthbearer.scope": "read events",
            "sasl.oauthbearer.extensions": "cluster=one",
        }
        write_properties(cupel, properties | {"sasl.password": "hush-wrong"})
        cupel("run", "pipeline.yaml", expected_exit_code=1)
        assert "SASL authentication error" in cupel.stderr
        assert "hush" not in cupel.stderr

        token["access_token"] = BEARER_TOKEN
        write_properties(cupel, properties | {"sasl.password": SECRET})
        assert cupel("run", "pipeline.yaml")["rows"]["read"] == 2
    assert "hush" not in cupel.stderr
    assert not any(b"hush" in path.read_bytes() for path in cupel.directory.glob("silver*/**/*") if path.is_file())
    expected_bodies = {b"grant_type=client_credentials&scope=read+events"} if mechanism == "OAUTHBEARER" else set()
    assert {request.body for request in token_server.requests} == expected_bodies


@pytest.mark.parametrize(
    ("line", "expected"),
    [("hush", "line 1 is not NAME=VALUE"), ("no.such=hush", "`no.such`"), ("security.protocol=hush", "invalid")],
)
def test_invalid_property_is_named_without_its_value(cupel: Cupel, topic: Topic, line: str, expected: str) -> None:
    configure_source(cupel, topic)
    write_properties(cupel, {})
    Path(cupel.env["CUPEL_KAFKA_CONFIG"]).write_text(line)
    cupel("run", "pipeline.yaml", expected_exit_code=2)
    assert expected in cupel.stderr
    assert "hush" not in cupel.stderr


def test_batches_of_only_aborted_messages_do_not_end_the_run(cupel: Cupel, topic: Topic) -> None:
    configure_source(cupel, topic, max_batch_bytes="40")
    write_properties(cupel, {"isolation.level": "read_uncommitted"})
    topic.send_values(encode_ids(1))
    cupel("run", "pipeline.yaml")
    for index, ids in enumerate([range(10, 30), [2], range(30, 33)]):
        producer = Producer(topic.settings | {"transactional.id": f"{topic.name}-{index}"})
        producer.init_transactions(TIMEOUT_SECONDS)
        producer.begin_transaction()
        topic.send_values(encode_ids(*ids), producer)
        (producer.commit_transaction if index == 1 else producer.abort_transaction)(TIMEOUT_SECONDS)
    summary = cupel("run", "pipeline.yaml")
    assert (summary["rows"]["read"], summary["lag"]) == (1, 0)
    assert read_ids(cupel) == [1, 2]


def test_start_and_reset_take_a_timestamp(cupel: Cupel, topic: Topic) -> None:
    for second in (1, 2, 3):
        topic.send_values(encode_ids(second), timestamp=1_900_000_000_000 + second * 1000)
    configure_source(cupel, topic, kafka={"start": "2030-03-17T17:46:42.5Z"})
    cupel("run", "pipeline.yaml")
    assert read_ids(cupel) == [3]
    assert cupel("offsets", "reset", "pipeline.yaml", "--to", "2031-01-01")[0]["to"] == 3
    assert cupel("offsets", "reset", "pipeline.yaml", "--to", "2030-03-17T18:46:42+01:00")[0]["to"] == 1
    cupel("run", "pipeline.yaml")
    assert read_ids(cupel) == [2, 3]


def test_landing_goes_back_only_in_a_recreated_topic(cupel: Cupel, topic: Topic) -> None:
    land_args = ["land", topic.url, "silver", "--format", "json"]
    reset_args = ["offsets", "reset", "pipeline.yaml", "--to", "earliest"]
    write_pipeline(cupel, {"path": topic.url, "format": "json"}, {"id": "bigint"}, name="land")
    topic.send_values(encode_ids(1))
    cupel(*land_args)
    cupel(*reset_args)
    topic.send_values(encode_ids(2))
    cupel(*land_args)

    topic.admin.delete_topics([topic.name])[topic.name].result(TIMEOUT_SECONDS)
    topic.admin.create_topics([NewTopic(topic.name, 1, 1)])[topic.name].result(TIMEOUT_SECONDS)
    topic.send_values(encode_ids(3, 4, 5))
    cupel(*land_args, expected_exit_code=4)
    assert "offset 1 of partition 0 is not the message that was read there" in cupel.stderr
    cupel(*reset_args)
    cupel(*land_args)
    assert read_ids(cupel) == [1, 2, 3, 4, 5]


def test_missing_topic_is_not_created(cupel: Cupel, topic: Topic) -> None:
    cupel("init", f"{topic.url}-missing", expected_exit_code=1)
    assert "the topic doesn't exist" in cupel.stderr
    assert f"{topic.name}-missing" not in topic.admin.list_topics(timeout=TIMEOUT_SECONDS).topics


@contextlib.contextmanager
def start_watcher(cupel: Cupel) -> Iterator[tuple[IO[str], IO[str]]]:
    """Yields the standard output and error of a watcher, which has to exit 0 when it is terminated."""
    with cupel.start("run", "pipeline.yaml", "--watch", "10ms", as_json=False) as watcher:
        # Ending the process also ends a read that would never return.
        timer = threading.Timer(3 * TIMEOUT_SECONDS, watcher.kill)
        timer.start()
        try:
            assert watcher.stdout and watcher.stderr
            yield watcher.stdout, watcher.stderr
        finally:
            watcher.terminate()
            watcher.wait()
            timer.cancel()
    assert watcher.returncode == 0


def test_watcher_keeps_its_connections(cupel: Cupel, topic: Topic, broker_port: int) -> None:
    connection_counts = []
    with BrokerProxy(broker_port) as proxy:
        configure_source(cupel, topic, proxy)
        with start_watcher(cupel) as (stdout, _):
            for record_id in range(12):
                topic.send_values(encode_ids(record_id))
                assert "1 written" in stdout.readline()
                connection_counts.append(proxy.connection_count)
    assert connection_counts[-1] == connection_counts[1]


def test_outage_fails_a_run_and_delays_a_watcher(cupel: Cupel, topic: Topic, broker_port: int) -> None:
    with BrokerProxy(broker_port) as proxy:
        configure_source(cupel, topic, proxy)
        write_properties(cupel, {"socket.timeout.ms": 2000})
        topic.send_values(encode_ids(1))
        with start_watcher(cupel) as (stdout, stderr):
            assert "1 written" in stdout.readline()
            proxy.is_down = True
            assert "Still watching" in stderr.readline()
            topic.send_values(encode_ids(2))
            cupel("run", "pipeline.yaml", expected_exit_code=1)
            assert f"kafka://127.0.0.1:{proxy.port}/{topic.name}: no response within 2s" in cupel.stderr
            proxy.is_down = False
            assert "1 written" in stdout.readline()
    assert read_ids(cupel) == [1, 2]
