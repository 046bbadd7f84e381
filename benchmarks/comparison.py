"""A timing compared with a baseline's, as a row of a Markdown table."""

from __future__ import annotations

from dataclasses import dataclass

HEADER = (
    "| workload | daskstack, s | baseline, s | speedup | target | lower bound, s | note |\n"
    "|---|--:|--:|--:|--:|--:|---|"
)


@dataclass(frozen=True)
class Comparison:
    workload: str
    seconds: float
    baseline_seconds: float
    target_speedup: float | None = None
    lower_bound_seconds: float | None = None  # the time of the unavoidable work alone
    note: str = ""

    def __str__(self) -> str:
        speedup, target = self.baseline_seconds / self.seconds, self.target_speedup
        cells = [
            self.workload,
            f"{self.seconds:.3g}",
            f"{self.baseline_seconds:.3g}",
            f"{speedup:.1f}x",
            "" if target is None else f"{target:g}x{' (missed)' if speedup < target else ''}",
            "" if self.lower_bound_seconds is None else f"{self.lower_bound_seconds:.3g}",
            self.note,
        ]
        return f"| {' | '.join(cells)} |"
