"""Results as a table, as JSON and as a chart."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks.runner import BARS, LIMIT, Result

Results = Mapping[str, Sequence[Result]]

_PACKAGES = ("tfmpload", "tensorflow", "keras", "numpy", "torch", "grain", "pillow", "ray")
_PROCESSES = "tfmpload"  # The bar for tfmpload on Ray.


def environment(cores: int) -> dict[str, str]:
    """Describe the hardware and the versions that the figures belong to."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    found = {
        "cpu": models[0] if models else platform.machine(),
        "cores": str(cores),
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    found["tfmpload's compiled module"] = (
        "built" if find_spec("tfmpload.samples._speedups") else "missing"
    )
    return found


def ratios(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """For each of tfmpload's rows, its median over the best peer's and over the other bars."""
    measured = [result for result in results if result.rates]
    peers = [result for result in measured if result.is_peer]
    bars = [max(peers, key=lambda result: result.median)] if peers else []
    bars += [result for result in measured if result.name in BARS]
    ours = [result for result in measured if not result.is_peer and result.name not in BARS]
    bars += [result for result in ours if result.name == _PROCESSES]
    return {
        row.name: {bar.name: row.median / bar.median for bar in bars if bar.name != row.name}
        for row in ours
    }


def table(workload: str, results: Sequence[Result]) -> str:
    lines = [f"{workload:<18}{'samples/s':>10}  {'min - max':^19}  settings"]
    for result in results:
        figures = f"{'failed':>10}  {'':19}"
        if result.rates:
            low, high = min(result.rates), max(result.rates)
            figures = f"{result.median:>10,.0f}  {low:>8,.0f} - {high:<8,.0f}"
        settings = ", ".join(f"{key}={value}" for key, value in result.settings.items())
        lines.append(f"  {result.name:<16}{figures}  {settings}".rstrip())
    for name, against in ratios(results).items():
        parts = [
            f"{ratio:.0%} of {bar}"
            if bar in (*BARS, _PROCESSES)
            else f"{ratio:.2f}x the best peer ({bar})"
            for bar, ratio in against.items()
        ]
        if parts:
            lines.append(f"  {name}: {', '.join(parts)}")
    return "\n".join(lines)


def write_json(path: Path, results: Results, setup: Mapping[str, object]) -> None:
    workloads = {
        workload: {
            "results": [
                asdict(row) | {"median": row.median if row.rates else None} for row in rows
            ],
            "ratios": ratios(rows),
        }
        for workload, rows in results.items()
    }
    path.write_text(json.dumps({**setup, "workloads": workloads}, indent=2) + "\n")


def write_chart(path: Path, results: Results) -> None:
    """Draw a panel for each workload: bars for the medians, whiskers for the range."""
    from matplotlib.figure import Figure  # Only the chart needs matplotlib.
    from matplotlib.ticker import EngFormatter

    across = min(len(results), 3)
    down = -(-len(results) // across)
    figure = Figure(figsize=(4.4 * across, 2.7 * down), dpi=130, layout="constrained")
    for number, (workload, rows) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(down, across, number)
        for row in (row for row in rows if row.rates):
            if row.name == LIMIT:
                axes.axvline(row.median, color="0.3", linestyle="--", linewidth=1)
                axes.set_title(f"dashed: limit, {row.median:,.0f}", loc="right", fontsize=8)
                continue
            spread = [[row.median - min(row.rates)], [max(row.rates) - row.median]]
            color = "0.6" if row.is_peer else "0.85" if row.name in BARS else "tab:orange"
            axes.barh(row.name, row.median, xerr=spread, color=color)
        axes.set_title(workload, loc="left", fontweight="bold")
        axes.set_xlabel("samples a second")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
