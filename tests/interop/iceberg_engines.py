"""Other engines for Iceberg tables, and a REST catalog that Iceberg's Java code serves."""

import json
import os
import re
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote

from mocks import MockServer, Request, Response
from pyiceberg.table import StaticTable
from servers import TOOLS_DIRECTORY

CLIENT_CREDENTIAL = "tester:hush-hush-client-secret"
STATIC_TOKEN = "hush-hush-static-token"

DUCKDB_SCRIPT = """
import json, pathlib, sys
import duckdb, duckdb_extension_avro, duckdb_extension_iceberg

table, query = sys.argv[1:]
db = duckdb.connect(config={"autoinstall_known_extensions": False})
for package in duckdb_extension_avro, duckdb_extension_iceberg:
    [extension] = pathlib.Path(package.__file__).parent.rglob("*.duckdb_extension")
    db.execute(f"LOAD '{extension}'")
db.execute(f"SET enable_progress_bar = false; CREATE VIEW t AS FROM iceberg_scan('{table}')")
print(json.dumps(db.sql(query).fetchall(), default=str))
"""


def query_duckdb(table: Path, query: str) -> list[list[Any]]:
    command = [str(TOOLS_DIRECTORY / "duckdb/bin/python"), "-c", DUCKDB_SCRIPT, str(table), query]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout)


def load_pyiceberg_table(table: Path) -> StaticTable:
    version = (table / "metadata/version-hint.text").read_text().strip()
    return StaticTable.from_metadata(str(table / f"metadata/v{version}.metadata.json"))


class SparkProcess:
    """Runs `spark_iceberg.py`. Calling it calls a method of that script's `Driver`."""

    def __init__(self, warehouse: Path) -> None:
        self.warehouse = warehouse
        self.lock = threading.Lock()
        python = TOOLS_DIRECTORY / "spark-iceberg/bin/python"
        command = [python, Path(__file__).with_name("spark_iceberg.py"), warehouse]
        env = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": str(python)}
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, cwd=warehouse, env=env, stdin=pipe, stdout=pipe, text=True)

    def __call__(self, method: str, *arguments: object) -> Any:
        assert self.process.stdin and self.process.stdout
        with self.lock:
            print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
            reply = json.loads(self.process.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply["result"]

    def stop(self) -> None:
        self.process.communicate(timeout=60)


class RestCatalog(MockServer):
    """Adds authentication and a prefix to Java's handlers. `intercept_commit` gets a function that applies a commit."""

    def __init__(self, spark: SparkProcess) -> None:
        self.spark = spark
        self.valid_tokens = {STATIC_TOKEN}
        self.intercept_commit: Callable[[str, Callable[[], Response]], Response] = lambda _, commit: commit()
        super().__init__(self.respond)

    def issue_token(self, request: Request) -> Response:
        form = parse_qs(request.body.decode())
        if f"{form['client_id'][0]}:{form['client_secret'][0]}" != CLIENT_CREDENTIAL:
            return Response(401, json.dumps({"error": f"invalid_client {form['client_secret'][0]}"}).encode())
        token = f"hush-hush-issued-{len(self.requests)}"
        self.valid_tokens.add(token)
        return Response(200, json.dumps({"access_token": token, "token_type": "bearer", "expires_in": 600}).encode())

    def respond(self, request: Request) -> Response:
        if request.target == "/api/v1/oauth/tokens":
            return self.issue_token(request)
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in self.valid_tokens:
            return Response(401, json.dumps({"error": {"message": f"unknown token {token}", "code": 401}}).encode())
        if request.target == "/api/v1/config?warehouse=main":
            return Response(200, json.dumps({"defaults": {"prefix": "other"}, "overrides": {"prefix": "w/1"}}).encode())
        match = re.fullmatch(r"/api/v1/w/1/namespaces/([^/]+)/tables(?:/([^/]+))?", request.target)
        if not match:
            return Response(404)
        namespace, name = unquote(match[1]).replace("\x1f", "."), match[2]

        def forward_request() -> Response:
            status, body = self.spark("handle_rest_request", request.method, namespace, name, request.body.decode())
            return Response(status, body.encode())

        return self.intercept_commit(name, forward_request) if name and request.method == "POST" else forward_request()
