"""The figure for `Loader.show` and `Monitor.plot`. Import it only to draw: it needs matplotlib."""

from __future__ import annotations

import io

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError(
        "Loader.show() and Monitor.plot() need the extra `plot`: pip install matplotlib"
    ) from error


class NotebookFigure(Figure):
    """A notebook shows it once, whether or not pyplot has been set up."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()
