"""Benchmark results, formatted as rows of a Markdown table."""

from dataclasses import dataclass

from benchmarks.timing import ProcessResult

TABLE_HEADER = (
    "| Workload | Pages | TiCRL | Baseline | Speedup | Peak GB: TiCRL, baseline |\n"
    "|---|---|---|---|---|---|"
)


@dataclass(frozen=True)
class BenchmarkResult:
    """The time and peak memory of one workload, and optionally those of its baseline."""

    workload: str
    seconds: float
    baseline_seconds: float | None = None
    peak_megabytes: float | None = None
    baseline_peak_megabytes: float | None = None

    @classmethod
    def from_processes(
        cls, workload: str, process: ProcessResult, baseline: ProcessResult | None = None
    ) -> "BenchmarkResult":
        """Create a result from whole processes, so that the times include start-up."""
        return cls(
            workload,
            process.seconds,
            baseline and baseline.seconds,
            process.peak_megabytes,
            baseline and baseline.peak_megabytes,
        )

    def format_row(self, page_count: int) -> str:
        """Return the row under `TABLE_HEADER`."""
        cells = [self.workload, f"{page_count:,}", _format_duration(self.seconds)]
        if baseline := self.baseline_seconds:
            cells += [_format_duration(baseline), f"{baseline / self.seconds:.1f}×"]
        else:
            cells += ["", ""]
        peaks = self.peak_megabytes, self.baseline_peak_megabytes
        cells.append(", ".join(f"{megabytes / 1024:.1f}" for megabytes in peaks if megabytes))
        return f"| {' | '.join(cells)} |"


def _format_duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds > 0.1 else ("ms", 1e3) if seconds > 1e-4 else ("µs", 1e6)
    return f"{float(f'{seconds * factor:.3g}'):,g} {unit}"
