"""A Kafka broker on loopback, a mock schema registry, and a proxy that adds TLS and SASL to the broker."""

import base64
import contextlib
import hashlib
import hmac
import json
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import uuid
from collections.abc import Generator, Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from mocks import MockServer, Request, Response
from servers import SECRET, Cupel, find_free_port

TIMEOUT_SECONDS = 30
SASL_HANDSHAKE_KEY = 17
API_VERSIONS_KEY = 18
SASL_AUTHENTICATE_KEY = 36
SASL_AUTHENTICATION_FAILED = 58
SCRAM_ITERATIONS = 4096
BEARER_TOKEN = "hush-hush-token"


@contextlib.contextmanager
def start_broker(directory: Path) -> Iterator[int]:
    """Starts noida-db, and yields its port. The package's launcher would leave the binary running."""
    # Each second it would rewrite all of its messages as JSON, which takes half a core and stalls the disk. It has no
    # option for that, so its first snapshot blocks on a FIFO.
    os.mkfifo(directory / "kafka.tmp")
    port = find_free_port()
    options = ["--data-dir", str(directory), "--host", "127.0.0.1", "--only", "kafka", "--kafka-port", str(port)]
    command = [str(files("noida_db") / "noida-db"), "start", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            AdminClient({"bootstrap.servers": f"127.0.0.1:{port}", "log_level": 0}).list_topics(timeout=TIMEOUT_SECONDS)
            yield port
        finally:
            process.kill()


class Topic:
    def __init__(self, port: int, partition_count: int = 1) -> None:
        self.partition_count = partition_count
        self.name = f"t{uuid.uuid4().hex[:8]}"
        self.url = f"kafka://127.0.0.1:{port}/{self.name}"
        self.settings: dict[str, Any] = {"bootstrap.servers": f"127.0.0.1:{port}", "log_level": 0}
        self.admin = AdminClient(self.settings)
        self.admin.create_topics([NewTopic(self.name, partition_count, 1)])[self.name].result(TIMEOUT_SECONDS)

    def send_values(self, values: Iterable[bytes | None], producer: Producer | None = None, **options: Any) -> None:
        producer = Producer(self.settings) if producer is None else producer
        for value in values:
            producer.produce(self.name, value, **options)
        assert producer.flush(TIMEOUT_SECONDS) == 0


def write_pipeline(cupel: Cupel, source: dict[str, Any], columns: dict[str, str], **sections: Any) -> None:
    pipeline = {
        "name": "events",
        "source": source,
        "silver": {"path": "silver"},
        "columns": [{"name": name, "type": type_name} for name, type_name in columns.items()],
        "dedup": {"key": ["id"]},
        "alerts": {"critical_rate": None, "abort_rate": None},
    }
    (cupel.directory / "pipeline.yaml").write_text(json.dumps(pipeline | sections))


def write_properties(cupel: Cupel, properties: dict[str, object]) -> None:
    path = cupel.directory / "kafka.properties"
    path.write_text("# A comment\n" + "".join(f"{name}={value}\n" for name, value in properties.items()))
    cupel.env["CUPEL_KAFKA_CONFIG"] = str(path)


class SchemaRegistry(MockServer):
    """Serves `responses` by path. While `failure` is set, it is the response to every request."""

    def __init__(self) -> None:
        self.responses: dict[str, dict[str, Any]] = {}
        self.failure: Response | None = None
        super().__init__(self.create_response)

    def create_response(self, request: Request) -> Response:
        body = self.responses.get(unquote(request.target))
        not_found = Response(404, b'{"error_code": 40403, "message": "Schema not found"}')
        return self.failure or (Response(200, json.dumps(body).encode()) if body else not_found)


def authenticate_plain(message: bytes) -> bool:
    return message == f"\0tester\0{SECRET}".encode()


def authenticate_bearer(message: bytes) -> bool:
    return {f"auth=Bearer {BEARER_TOKEN}".encode(), b"cluster=one"} <= set(message.split(b"\1"))


def run_sasl_exchange(mechanism: str) -> Generator[bytes | None, bytes, None]:
    """Takes each message of the client, and yields the server's response, or `None` to reject the client."""
    message = yield b""
    if not mechanism.startswith("SCRAM"):
        is_valid = (authenticate_plain if mechanism == "PLAIN" else authenticate_bearer)(message)
        yield b"" if is_valid else None
        return
    algorithm = mechanism.removeprefix("SCRAM-").replace("-", "").lower()
    client_first = message.split(b",", 2)[2]
    salt = b"salt"
    nonce = client_first.partition(b",r=")[2] + b"server"
    server_first = b"r=%s,s=%s,i=%d" % (nonce, base64.b64encode(salt), SCRAM_ITERATIONS)
    client_final, _, proof = (yield server_first).rpartition(b",p=")
    transcript = b",".join([client_first, server_first, client_final])
    salted_password = hashlib.pbkdf2_hmac(algorithm, SECRET.encode(), salt, SCRAM_ITERATIONS)
    client_key, server_key = (
        hmac.digest(salted_password, role + b" Key", algorithm) for role in (b"Client", b"Server")
    )
    signature = hmac.digest(hashlib.new(algorithm, client_key).digest(), transcript, algorithm)
    is_valid = base64.b64decode(proof) == bytes(left ^ right for left, right in zip(client_key, signature, strict=True))
    yield b"v=" + base64.b64encode(hmac.digest(server_key, transcript, algorithm)) if is_valid else None


def read_frame(stream: BinaryIO) -> bytes:
    size = stream.read(4)
    if len(size) < 4:
        raise ConnectionError("the peer closed the connection")
    return stream.read(int.from_bytes(size))


def encode_bytes(content: bytes) -> bytes:
    return len(content).to_bytes(4) + content


class BrokerProxy(socketserver.ThreadingTCPServer):
    """Terminates TLS and SASL, which the broker lacks, and makes the broker advertise the proxy's port.

    While `is_down` is set, it closes each connection at its next request.
    """

    daemon_threads = True

    def __init__(self, broker_port: int, tls: ssl.SSLContext | None = None, mechanism: str | None = None) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.broker_port = broker_port
        self.tls = tls
        self.mechanism = mechanism
        self.port = self.server_address[1]
        self.connection_count = 0
        self.is_down = False
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.socket.close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        self.connection_count += 1
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.broker_port)) as broker:
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            with self.tls.wrap_socket(request, server_side=True) if self.tls else request as client:
                self.relay_requests(client, broker)

    def relay_requests(self, client: socket.socket, broker: socket.socket) -> None:
        client_stream = client.makefile("rb")
        broker_stream = broker.makefile("rb")
        is_authenticated = self.mechanism is None
        exchange = run_sasl_exchange(self.mechanism or "")
        next(exchange)
        broker_address, own_address = (b"127.0.0.1" + port.to_bytes(4) for port in (self.broker_port, self.port))
        while True:
            request = read_frame(client_stream)
            if self.is_down:
                return
            api_key, version, correlation_id, client_id_length = struct.unpack_from(">hh4sh", request)
            body = request[10 + client_id_length :]
            if api_key == SASL_HANDSHAKE_KEY:
                response = correlation_id + struct.pack(">hih", 0, 1, len(body) - 2) + body[2:]
            elif api_key == SASL_AUTHENTICATE_KEY:
                reply = exchange.send(body[4:])
                is_authenticated = reply is not None and not reply.startswith(b"r=")
                error = struct.pack(">hh", SASL_AUTHENTICATION_FAILED if reply is None else 0, -1)
                session_lifetime = bytes(8 if version > 0 else 0)
                response = correlation_id + error + encode_bytes(reply or b"") + session_lifetime
            elif is_authenticated or api_key == API_VERSIONS_KEY:
                broker.sendall(encode_bytes(request))
                response = read_frame(broker_stream).replace(broker_address, own_address)
            else:
                return
            client.sendall(encode_bytes(response))
