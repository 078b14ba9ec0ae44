"""Times a large run on S3, beside the same run on disk and a plain copy of its input and output through the server.

The server is the SeaweedFS of tests/interop, on loopback.
"""

import argparse
import datetime as dt
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow.fs
import yaml
from harness import DATE, ROOT, assert_equal, create_temp_directory, generate_workload, time_cupel

sys.path.append(str(ROOT / "tests/interop"))
from servers import Proxy, S3Server  # noqa: E402

COPY_THREAD_COUNT = 8
BUCKET = "lake"


@contextmanager
def start_s3_server(latency_seconds: float = 0) -> Iterator[dict[str, str]]:
    """Starts a server with `BUCKET`, and yields the variables for it, which are also set for all child processes.

    With `latency_seconds`, they name a proxy that delays each request.
    """
    with create_temp_directory() as directory, ExitStack() as stack:
        server = S3Server(directory)
        stack.callback(server.stop)
        port = server.port
        if latency_seconds:
            port = stack.enter_context(Proxy(port, lambda _: time.sleep(latency_seconds))).server_port
        environment = server.create_env(port)
        os.environ.update(environment, CUPEL_CACHE_DIR=str(directory / "cache"))
        yield environment


def list_files(directory: Path) -> set[Path]:
    return {path for path in directory.rglob("*") if path.is_file()}


def time_transfers(transfer: Callable[[Any], object], items: list[Any]) -> float:
    start_time = time.perf_counter()
    with ThreadPoolExecutor(COPY_THREAD_COUNT) as pool:
        list(pool.map(transfer, items))
    return time.perf_counter() - start_time


def time_copy(store: pyarrow.fs.FileSystem, input_prefix: str, output_files: set[Path]) -> float:
    """Downloads the input into memory, and then uploads the output."""

    def upload_file(path: Path) -> None:
        with store.open_output_stream(f"{BUCKET}/copies/{time.time_ns()}-{path.name}", compression=None) as stream:
            stream.write(path.read_bytes())

    input_paths = [file.path for file in store.get_file_info(pyarrow.fs.FileSelector(input_prefix))]
    download_seconds = time_transfers(lambda path: store.open_input_file(path).read_buffer().size, input_paths)
    return download_seconds + time_transfers(upload_file, list(output_files))


def compare_runs(store: pyarrow.fs.FileSystem, options: str, batch_count: int) -> None:
    with generate_workload(options) as workload:
        time_cupel("generate", f"s3://{BUCKET}/remote", "--date", DATE, *options.split())
        config = workload.read_config()
        for section in ("source", "silver"):
            config[section]["path"] = f"s3://{BUCKET}/remote/{config[section]['path']}"
        remote_pipeline = workload.directory / "remote.yaml"
        remote_pipeline.write_text(yaml.safe_dump(config))
        for day in range(batch_count):
            date = dt.date.fromisoformat(DATE) + dt.timedelta(day)
            old_files = list_files(workload.directory)
            os.sync()
            local = time_cupel("run", workload.pipeline, "--date", date)
            remote = time_cupel("run", remote_pipeline, "--date", date)
            assert_equal("the row counts on S3", remote.output["rows"], local.output["rows"])
            os.sync()
            new_files = list_files(workload.directory) - old_files
            copy_seconds = time_copy(store, f"{BUCKET}/remote/bronze/date={date}", new_files)
            ratio = remote.seconds / (local.seconds + copy_seconds)
            print(f"S3 {remote.seconds:.2f} s, disk {local.seconds:.2f} s, copy {copy_seconds:.2f} s: {ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--batch", default="1500K", help="the row count of a batch")
    parser.add_argument("--history", default="5M", help="silver's row count")
    parser.add_argument("--repeat", type=int, default=3, help="the number of batches")
    args = parser.parse_args()
    with start_s3_server() as environment:
        store = pyarrow.fs.S3FileSystem(
            access_key=environment["AWS_ACCESS_KEY_ID"],
            secret_key=environment["AWS_SECRET_ACCESS_KEY"],
            endpoint_override=environment["AWS_ENDPOINT_URL"],
            region="us-east-1",
        )
        compare_runs(store, f"--history {args.history} --batch {args.batch} --batches {args.repeat}", args.repeat)


if __name__ == "__main__":
    main()
