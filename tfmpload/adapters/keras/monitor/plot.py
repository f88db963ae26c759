"""Draws a record. It needs matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfmpload.adapters.keras.monitor.record import Interval
from tfmpload.inspection.figure import NotebookFigure

_MOST_LABELS = 5


def draw(intervals: Sequence[Interval], spikes: Sequence[tuple[float, int]]) -> NotebookFigure:
    """A spike is its time and its step."""
    figure = NotebookFigure(figsize=(8, 7.5), layout="constrained")
    speed, wait, fill, cpu, memory = panels = figure.subplots(5, sharex=True)
    times = [time for each in intervals for time in (each.end - each.seconds, each.end)]
    # The lines break off where nothing was measured, as in a validation.
    pauses = 2 + 2 * np.flatnonzero(np.diff(times)[1::2] > 0.01 * (times[-1] - times[0]))

    def line(axes: Any, name: str, unit: float = 1, **style: Any) -> None:
        values = np.repeat([getattr(each, name) / unit for each in intervals], 2)
        axes.plot(*np.insert([times, values], pauses, np.nan, axis=1), clip_on=False, **style)

    line(speed, "samples_per_second")
    speed.set(ylabel="samples/s")
    line(wait, "input_wait", color="tab:red")
    line(fill, "buffer_fill", color="tab:green")
    for axes in (wait, fill):
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter("{x:.0%}")
    if not intervals[-1].is_remote:
        line(cpu, "worker_cpu", label="workers", color="tab:purple")
    line(cpu, "trainer_cpu", label="training process", color="tab:orange")
    line(cpu, "cpus", label="usable", color="gray", linestyle=":")
    cpu.set(ylabel="cores")
    cpu.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=3, frameon=False)
    line(memory, "worker_memory", 1e6, color="tab:purple")
    memory.set(ylabel="MB", xlabel="seconds since fit began")

    titles = ("Throughput", "The model waits for data", "Buffer fill", "CPU", "Workers' memory")
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    for axes in (speed, cpu, memory):
        axes.set_ylim(0, 1.1 * axes.dataLim.ymax or 1)
    for number, (time, step) in enumerate(spikes):
        for axes in panels:
            axes.axvline(time, color="black", linestyle="--", linewidth=0.8)
        if number < _MOST_LABELS:
            place = {"xycoords": ("data", "axes fraction"), "ha": "right", "va": "bottom"}
            speed.annotate(f" spike at step {step}", (time, 0), rotation=90, size="small", **place)
    return figure
