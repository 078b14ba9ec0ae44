"""Times each stage of Cupel, DuckDB and Polars, checks their results, and draws docs/steps.svg.

cargo build --release && pip install -r bench/requirements.txt && python bench/compare.py
"""

import argparse
from collections import defaultdict

from harness import ROOT, Timing, generate_workload
from matplotlib import rcParams
from matplotlib.figure import Figure

COLOURS = {"scan": "#2c64c4", "deduplicate": "#d98a1f", "write": "#1f7a5a", "start and end": "#a9adb5"}


def draw_chart(title: str, results: dict[str, Timing]) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cupel"})
    figure = Figure(figsize=(7.5, 2.3), layout="constrained")
    axes = figure.subplots()
    left = [0.0] * len(results)
    for stage, colour in COLOURS.items():
        widths = [timing.get_stage_seconds()[stage] for timing in results.values()]
        bars = axes.barh(list(results), widths, left=left, color=colour, label=stage, height=0.6)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.bar_label(bars, [f" {timing.seconds:.1f} s, {timing.peak_mib:,} MiB" for timing in results.values()])
    axes.set(title=title, xlim=(0, max(left) * 1.3), xticks=[], frame_on=False)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(ROOT / "docs/steps.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", default="100M")
    parser.add_argument("--batch", default="2500K")
    parser.add_argument("--seed", default=7)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    samples = defaultdict(list)
    with generate_workload(f"--history {args.history} --batch {args.batch} --seed {args.seed}") as workload:
        for _ in range(args.runs):
            samples["Cupel"].append(workload.time_cupel())
            for engine in ("DuckDB", "Polars"):
                samples[engine].append(workload.time_peer(engine.lower()))
    medians = {engine: sorted(runs, key=lambda run: run.seconds)[len(runs) // 2] for engine, runs in samples.items()}
    for engine, timing in medians.items():
        print(f"{engine:8}{timing}")
    draw_chart(f"{args.batch} JSON events against {args.history} stored", medians)


if __name__ == "__main__":
    main()
