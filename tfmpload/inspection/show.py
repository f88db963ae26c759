"""Draws a batch: images in a grid, masks over them, signals as lines, and the rest as a table."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np

from tfmpload.cursor.replay import StepBatch
from tfmpload.inspection.columns import Column, Kind, class_of, columns_of, rows_not_finite
from tfmpload.inspection.figure import NotebookFigure
from tfmpload.inspection.names import about
from tfmpload.samples.arrays import TEXT, Array

_WIDTH = 12.0  # Inches, as are all sizes here.
_LINE = 0.17
_MOST_IMAGES, _MOST_SIGNALS, _MOST_LINES = 32, 12, 48
_CHARACTERS = 150  # In a line of a table.
_MOST_POINTS = 4000
_NOT_FINITE = (1.0, 0.0, 1.0)
_PLAIN: dict[str, Any] = {"parse_math": False, "fontsize": 8}  # A file's name is no formula.
_LARGER: dict[str, Any] = {**_PLAIN, "fontsize": 9}


def draw(found: StepBatch, source: Any, *, has_row_for_each: bool) -> NotebookFigure:
    """`has_row_for_each` is False where a row holds several items, as with `Pack`."""
    every = columns_of(found.batch)
    count = len(next((each.rows for each in every if each.rows), []))
    columns = [each for each in every if len(each.rows) == count]
    indices = found.indices if has_row_for_each and len(found.indices) == count else None
    batch = _Batch(columns, indices, source, count)
    drawn = [each for each in columns if each.kind in (Kind.IMAGE, Kind.HEAT_MAP, Kind.SIGNAL)]
    figure, shown = _grid(batch, drawn[:3]) if drawn else _table(batch)

    heading = f"Step {found.step}, epoch {found.epoch}: "
    heading += f"{count} rows" if shown == count else f"{shown} of {count} rows"
    if batch.not_finite:
        heading += f", {len(batch.not_finite)} with NaN or infinity"
    if indices is None:
        heading += (
            f", from the samples {textwrap.shorten(str(found.indices), 90, placeholder=' …')}"
        )
    lines = [heading, *textwrap.wrap(";   ".join(each.description for each in every), 150)[:3]]
    width, height = figure.get_size_inches()
    figure.set_size_inches(width, height := height + (top := _LINE * (len(lines) + 1)))
    figure.set_layout_engine("constrained", rect=(0, 0, 1, 1 - top / height))
    figure.suptitle(
        "\n".join(lines),
        x=0.005,
        y=1 - 0.05 / height,
        ha="left",
        in_layout=False,
        **_LARGER,
    )
    return figure


class _Batch:
    def __init__(
        self, columns: list[Column], indices: list[Any] | None, source: Any, count: int
    ) -> None:
        self.columns, self.not_finite = columns, rows_not_finite(columns, count)
        self._indices, self._source, self._count = indices, source, count

    def rows(self, most: int) -> list[int]:
        """The first ones, but in any case those that are not finite."""
        wanted = dict.fromkeys([*self.not_finite, *range(self._count)])
        return sorted(list(wanted)[:most])

    def name(self, row: int, width: int) -> str:
        """A path keeps its end."""
        if self._indices is None:
            return f"row {row}"
        index = self._indices[row]
        text = re.sub(r"<\w+ array of shape [^>]*>", "", about(self._source, index))
        texts = re.findall(r"""['"]([^'"]+)['"]""", text)
        text, room = " ".join(texts) or text.strip("(), "), max(width - len(str(index)) - 2, 8)
        text = text if len(text) <= room else f"…{text[1 - room :]}"
        return f"{index}: {text}" if re.search(r"[^\W\d]", text) else f"sample {index}"

    def color(self, row: int) -> str:
        return "red" if row in self.not_finite else "black"


def _grid(batch: _Batch, drawn: list[Column]) -> tuple[NotebookFigure, int]:
    """A row of the batch gets a panel for each drawn column, and one for each mask."""
    masks = [each for each in batch.columns if each.kind is Kind.MASK][:2]
    others = [each for each in batch.columns if each.kind in (Kind.LABEL, Kind.SEQUENCE)]
    are_images = all(each.kind is Kind.IMAGE for each in drawn)
    panels = len(drawn) + len(masks)
    rows = batch.rows((_MOST_IMAGES if are_images else _MOST_SIGNALS) // panels)
    most_across = max((8 if len(rows) * panels > 18 else 6) if are_images else 3, panels) // panels
    down = math.ceil(len(rows) / most_across)
    across = math.ceil(len(rows) / down) * panels
    width = _WIDTH / max(across, 4 if are_images else 2)
    shape = drawn[0].rows[0].shape
    height = width * min(max(shape[0] / shape[1], 0.25), 1.5) if are_images else 1.5
    size = _WIDTH, down * (height + _LINE * (1.5 + min(len(others), 3)))
    figure, characters = NotebookFigure(figsize=size), int(width * 15) * panels
    grid = figure.subplots(down, across, squeeze=False).ravel()
    for place, row in enumerate(rows):
        own = grid[place * panels : (place + 1) * panels]
        for axes, column in zip(own, drawn, strict=False):
            _PAINTERS[column.kind](axes, column, column.rows[row])
        for axes, column in zip(own[len(drawn) :], masks, strict=True):
            _mask(axes, column, row, drawn)
        labels = [f"{each.name}: {_text(each.rows[row], characters // 2)}" for each in others[:3]]
        if len(others) == 1 and others[0].name == "part 1":  # As in Keras's (x, y).
            labels = [labels[0].replace("part 1", "label", 1)]
        caption = "\n".join([batch.name(row, characters), *(line[:characters] for line in labels)])
        own[0].set_anchor("W")  # Or a narrow picture's caption would start in the middle.
        own[0].set_title(caption, loc="left", color=batch.color(row), **_PLAIN)
    for axes in grid[len(rows) * panels :]:
        axes.set_axis_off()
    return figure, len(rows)


def _image(axes: Any, column: Column, pixels: Array, *, is_grey: bool = False) -> None:
    """All images of a leaf have one scale. Values that are not finite are magenta."""
    low, high = column.low, column.high
    if low >= 0 and high <= 255 and (high > 32 or pixels.dtype.kind == "f"):
        low, high = 0, 255 if high > 32 else 1 if high <= 1 else high
    shown = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
    colors = np.clip((shown.astype(np.float32) - low) / (high - low or 1), 0, 1)
    colors = colors.mean(2, keepdims=True).repeat(3, 2) if is_grey else colors
    colors[~np.isfinite(pixels).all(2)] = _NOT_FINITE
    axes.imshow(colors)
    axes.set_axis_off()


def _mask(axes: Any, column: Column, row: int, drawn: list[Column]) -> None:
    """A class has one color in all rows. Class 0 stays clear, and shows the image in grey."""
    from matplotlib import colormaps

    classes = column.rows[row]
    for image in [c for c in drawn if c.rows[row].shape[:2] == classes.shape][:1]:
        _image(axes, image, image.rows[row], is_grey=True)
    colors = colormaps["tab10" if column.high <= 10 else "tab20"]
    overlay = colors((classes - 1) % colors.N)
    overlay[..., 3] = 0.6 * (classes != 0)
    axes.imshow(overlay, interpolation="nearest")
    found = ", ".join(map(str, np.unique(classes)[:6]))
    axes.text(
        0.02,
        0.02,
        f"{column.name}: {found}",
        transform=axes.transAxes,
        va="bottom",
        color="white",
        bbox={"facecolor": "black", "alpha": 0.5, "pad": 1, "linewidth": 0},
        **_PLAIN,
    )


def _heat_map(axes: Any, column: Column, values: Array) -> None:
    """The longer axis, which is usually time, runs to the right."""
    from matplotlib import colormaps

    is_tall = values.shape[0] > values.shape[1]
    values = values[..., 0].T if is_tall else values[..., 0]
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [1, 99.8]) if finite.size else (0, 1)
    colors = colormaps["viridis"].with_extremes(bad=_NOT_FINITE)
    axes.imshow(values, colors, aspect="auto", origin="lower", vmin=low, vmax=high)
    axes.set_xlabel(f"axis {int(not is_tall)}", labelpad=1, **_PLAIN)
    axes.tick_params(labelsize=7)


def _signal(axes: Any, column: Column, values: Array) -> None:
    """A line for each channel. A long one is drawn as the band between its extremes."""
    values = values.reshape(len(values), -1) if values.size else values.reshape(0, 1)
    channels = values.T if values.shape[0] >= values.shape[1] else values
    for channel in channels.astype(np.float32):
        starts = np.arange(0, len(channel), len(channel) // _MOST_POINTS + 1)
        if len(starts) == len(channel):
            axes.plot(channel, linewidth=0.7)
        else:
            bounds = [each.reduceat(channel, starts) for each in (np.fmin, np.fmax)]
            axes.plot(starts.repeat(2), np.stack(bounds, 1).ravel(), linewidth=0.5)
        for place in np.flatnonzero(~np.isfinite(channel))[:100]:
            axes.axvline(place, color=_NOT_FINITE, linewidth=0.7)
    margin = (column.high - column.low) / 20 or 1
    axes.set_ylim(column.low - margin, column.high + margin)
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=7)


_PAINTERS: dict[Kind, Callable[[Any, Column, Array], None]] = {
    Kind.IMAGE: _image,
    Kind.HEAT_MAP: _heat_map,
    Kind.SIGNAL: _signal,
}


def _table(batch: _Batch) -> tuple[NotebookFigure, int]:
    """A line for each row. With sequences, a row has a line for each leaf, aligned by position."""
    columns, lines = batch.columns[:12], list[tuple[str, str]]()
    if any(each.kind is Kind.SEQUENCE for each in columns):
        rows, indent = (
            batch.rows(_MOST_LINES // (len(columns) + 1)),
            max(len(c.name) for c in columns),
        )
        sequences = [each for each in columns if each.kind is Kind.SEQUENCE]
        cell = max(
            len(text) for c in sequences for row in rows for text in ["0", *_values(c.rows[row])]
        )
        for row in rows:
            lines.append((batch.name(row, _CHARACTERS), batch.color(row)))
            for each in columns:
                room, is_aligned = _CHARACTERS - indent - 4, each.kind is Kind.SEQUENCE
                text = _text(each.rows[row], room, cell * is_aligned)
                lines.append((f"  {each.name:{indent}}  {text}", "dimgray"))
    else:
        rows, room = batch.rows(_MOST_LINES), max(110 // max(len(columns), 1), 12)
        cells = [["", *(each.name for each in columns)]]
        cells += [
            [batch.name(row, 36), *(_text(c.rows[row], room) for c in columns)] for row in rows
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        texts = ["  ".join(map(str.ljust, line, widths))[:_CHARACTERS] for line in cells]
        lines = list(zip(texts, ["dimgray", *map(batch.color, rows)], strict=True))
    figure = NotebookFigure(figsize=(_WIDTH, _LINE * (len(lines) + 1)))
    axes = figure.add_subplot(ylim=(len(lines), 0))
    axes.set_axis_off()
    for place, (text, color) in enumerate(lines):
        axes.text(0, place, text, color=color, family="monospace", va="top", **_LARGER)
    return figure, len(rows)


def _values(row: Array) -> list[str]:
    values = row.ravel()[:_CHARACTERS].tolist()
    if row.dtype == TEXT:
        return [repr(each).removeprefix("b") for each in values]
    return [f"{each:.4g}" if isinstance(each, float) else str(int(each)) for each in values]


def _text(row: Array, room: int, cell: int = 0) -> str:
    """As many values as fit, and a word on the padding at the end."""
    if not cell and (label := class_of(row)) is not None:
        return f"class {label}"
    text = " ".join(each.rjust(cell) for each in _values(row))
    if len(text) <= room and row.size <= _CHARACTERS:
        return text
    if not cell:
        return f"{text[: room - 1]}…"
    flat = row.ravel()
    same = len(flat) - 1 - int(np.flatnonzero(flat != flat[-1]).max(initial=-1))
    end = f"ends in {same} times {_values(flat[-1:])[0]}" if same > 1 else ""
    return f"{text[: (room - 28) // (cell + 1) * (cell + 1)]}… {end}"
