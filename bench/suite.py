"""Shared by the cases of benchmark.py: scaling, cached workloads, repeated measurement and result formatting."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from harness import Timing, Workload, generate_workload

HEADER = "| Case | Input | Cupel | Fastest peer | Ratio | Notes |\n|---|---|---|---|---|---|"


def format_timing(timing: Timing) -> str:
    return f"{timing.seconds:.{2 if timing.seconds >= 0.1 else 3}f} s, {timing.peak_mib:,} MiB"


@dataclass
class Result:
    input_description: str
    timings: dict[str, Timing]
    notes: list[str] = field(default_factory=list)

    def find_fastest_peer(self) -> str | None:
        peers = [name for name in self.timings if not name.startswith("Cupel")]
        return min(peers, key=lambda name: self.timings[name].seconds, default=None)

    def compute_speedup(self) -> float:
        """Returns the fastest peer's time divided by Cupel's. Without a peer it is infinite, and sorts last."""
        peer = self.find_fastest_peer()
        return self.timings[peer].seconds / self.timings["Cupel"].seconds if peer else float("inf")

    def format_row(self, case: str) -> str:
        peer = self.find_fastest_peer()
        comparison = f"{peer} {format_timing(self.timings[peer])} | {self.compute_speedup():.2f}" if peer else " | "
        others = [
            f"{name} {format_timing(timing)}" for name, timing in self.timings.items() if name not in ("Cupel", peer)
        ]
        notes = "; ".join(others + self.notes)
        return (
            f"| `{case}` | {self.input_description} | {format_timing(self.timings['Cupel'])} | {comparison} | {notes} |"
        )


class Suite(ExitStack):
    def __init__(self, scale: float, repeat_count: int, history: int | None) -> None:
        super().__init__()
        self.scale = scale
        self.repeat_count = repeat_count
        self.history = history or self.scale_count(10_000_000)
        self.workloads: dict[str, Workload] = {}

    def scale_count(self, count: int, minimum: int = 1000) -> int:
        return max(round(count * self.scale), minimum)

    def get_shared_workload(self, options: str) -> Workload:
        """Returns a workload that is cached until the suite exits. A case that modifies it must use a copy."""
        if options not in self.workloads:
            self.workloads[options] = self.enter_context(generate_workload(options))
        self.workloads[options].restore_baseline()
        return self.workloads[options]

    def measure_medians(self, engines: dict[str, Callable[[], Timing]]) -> dict[str, Timing]:
        """Returns each engine's median timing. Runs are interleaved, so that machine noise affects all equally."""
        rounds = [{name: run_engine() for name, run_engine in engines.items()} for _ in range(self.repeat_count)]
        return {
            name: sorted((timings[name] for timings in rounds), key=lambda timing: timing.seconds)[
                self.repeat_count // 2
            ]
            for name in engines
        }
