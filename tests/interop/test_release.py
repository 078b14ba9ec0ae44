"""The release archive contains a `cupel` that runs the demo, outside the checkout."""

import os
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_archive_runs_the_demo_and_an_example(tmp_path: Path) -> None:
    env = os.environ | {"CUPEL_BINARY": os.environ["CUPEL"]}
    archive = subprocess.check_output([ROOT / "release", tmp_path], env=env, text=True).strip()
    subprocess.run(["sha256sum", "--check", f"{archive}.sha256"], cwd=tmp_path, check=True)
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    directory = Path(archive.removesuffix(".tar.gz"))
    assert all((directory / name).is_file() for name in ("LICENSE", "completions/cupel.bash", "docs/commands.md"))
    for command in (["demo"], ["run", "examples/orders/pipeline.yaml"]):
        assert "committed" in subprocess.check_output([directory / "cupel", *command], cwd=directory, text=True)
