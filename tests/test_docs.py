"""The manual's code runs, its links lead somewhere, and the reference leaves nothing out."""

import inspect
import os
import re
import subprocess
import sys

import psutil
import pytest
from pages import PAGES, ROOT, prose_of, script_of, text_of

import tfmpload

# Importing TensorFlow takes longer than most pages. Before its first op it has no threads of its
# own, so a fork is safe, and gives each page a fresh process.
FORK_SERVER = """
import atexit, gc, os, runpy, sys
import keras, tensorflow

gc.freeze()  # Or each fork would scan, and so copy, all of TensorFlow's objects.
for line in sys.stdin:
    script = line.rstrip("\\n")
    if not (child := os.fork()):
        os.chdir(os.path.join(os.path.dirname(script), "folder"))
        output = os.open("../output.txt", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.argv = [script]
        runpy.run_path(script, run_name="__main__")
        atexit._run_exitfuncs()
        os._exit(0)  # Taking TensorFlow apart would cost a second for each page.
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def fork_server():
    with subprocess.Popen(
        [sys.executable, "-c", FORK_SERVER],
        env={**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        yield server
        server.kill()


@pytest.fixture
def run_forked(fork_server, tmp_path):
    """Runs a script in an empty folder, and returns its exit code and output."""

    def run(text):
        (tmp_path / "folder").mkdir()
        (tmp_path / "page.py").write_text(text, encoding="utf-8")
        print(tmp_path / "page.py", file=fork_server.stdin, flush=True)
        return int(fork_server.stdout.readline()), (tmp_path / "output.txt").read_text("utf-8")

    yield run
    for page in psutil.Process(fork_server.pid).children():  # It has run into the time limit.
        page.kill()
        fork_server.stdout.readline()


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)])
def test_the_code_of_a_page_runs(run_forked, page):
    code, output = run_forked(script_of(page))
    assert code == 0, f"The line numbers of page.py are those of {page}.\n{output}"


def test_code_that_fails_is_noticed(run_forked):
    code, output = run_forked("import tfmpload\ntfmpload.Loader([], batch_size=1)")
    assert code == 1
    assert "source is empty" in output


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_reference_has_every_public_name_and_default():
    reference = text_of("docs/reference.md").replace('"', "'")
    names = [*tfmpload.__all__, *(name for name in vars(tfmpload.Loader) if name[0] != "_")]
    for name, parameter in inspect.signature(tfmpload.Loader).parameters.items():
        is_required = parameter.default is parameter.empty
        names.append(name if is_required else f"{name}={parameter.default!r}")
    assert not [name for name in names if not re.search(f"`{re.escape(name)}[`(]", reference)]
