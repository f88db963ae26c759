"""The Markdown pages of the manual, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    "benchmarks/README.md",
    *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md")),
]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return _FENCE.sub("", text_of(page))


def script_of(page, blocks=None):
    """Its `python` blocks, or the first so many, each on the lines that it has on the page."""
    text, script = text_of(page), ""
    for fence in [each for each in _FENCE.finditer(text) if each[1] == "python"][:blocks]:
        script += "\n" * (text.count("\n", 0, fence.start(2)) - script.count("\n")) + fence[2]
    return script


def unrun_code_of(page, heading):
    """The first `py` block under a heading. It needs a library that may be missing."""
    return next(
        each[2] for each in _FENCE.finditer(text_of(page).split(heading)[1]) if each[1] == "py"
    )


def printed_accuracy(result):
    (accuracy,) = re.findall(r"^Test accuracy: (\S+)$", result.stdout, re.MULTILINE)
    return float(accuracy)
