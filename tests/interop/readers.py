"""Other engines' Delta readers. Queries refer to the table as `t`."""

import pickle
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deltalake
import pyarrow as pa
from servers import TOOLS_DIRECTORY

Row = dict[str, Any]

DUCKDB_SCRIPT = """
import pathlib, pickle, sys
import duckdb, duckdb_extension_delta

table, *queries = sys.argv[1:]
[extension] = pathlib.Path(duckdb_extension_delta.__file__).parent.rglob("delta.duckdb_extension")
db = duckdb.connect(config={"autoinstall_known_extensions": False})
db.execute(f"SET enable_progress_bar = false; LOAD '{extension}'; CREATE VIEW t AS FROM delta_scan('{table}')")
results = map(db.sql, queries)
pickle.dump([[dict(zip(result.columns, row)) for row in result.fetchall()] for result in results], sys.stdout.buffer)
"""


def query_delta_rs(table: Path | str, query: str, options: dict[str, str] | None = None) -> list[Row]:
    delta_table = deltalake.DeltaTable(table, storage_options=options)
    rows = deltalake.QueryBuilder().register("t", delta_table).execute(query).read_all()
    return pa.table(rows).to_pylist(maps_as_pydicts="strict")


def query_duckdb(table: Path, queries: list[str]) -> list[list[Row]]:
    """Returns the rows of each of `queries`. They are batched because each call starts a process."""
    command = [str(TOOLS_DIRECTORY / "duckdb/bin/python"), "-c", DUCKDB_SCRIPT, str(table), *queries]
    return pickle.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout)


READERS: dict[str, Callable[[Path, list[str]], list[list[Row]]]] = {
    "delta-rs": lambda table, queries: [query_delta_rs(table, query) for query in queries],
    "DuckDB": query_duckdb,
}
