"""Runs notebooks in a real kernel. As a script, it saves those named, or all, with new outputs."""

import contextlib
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from support import environment

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@contextlib.contextmanager
def kernel(notebook, **options):
    """A client whose kernel runs in an empty folder, and listens on Unix sockets there."""
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(transport="ipc", connection_file=f"{folder}/kernel.json")
        client = NotebookClient(
            notebook,
            km=manager,
            record_timing=False,
            coalesce_streams=True,
            startup_timeout=300,
            **options,
        )
        variables = environment(IPYTHONDIR=folder)
        variables.pop("MPLBACKEND", None)
        with client.setup_kernel(cwd=folder, env=variables, cleanup_kc=True):
            yield client


def executed(path):
    notebook = nbformat.read(path, as_version=4)
    with kernel(notebook) as client:
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index, execution_count=client.code_cells_executed + 1)
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def _without_log_noise(notebook):
    for output in outputs(notebook):
        if output.get("name") == "stderr":
            lines = output.text.splitlines(keepends=True)
            output.text = "".join(line for line in lines if line.startswith("tfmpload:"))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("text") != ""]
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(_without_log_noise(executed(path)), path)
