"""The manual's code runs, its links lead somewhere, and the reference leaves nothing out."""

import inspect
import re

import pytest
from optional import needs_torch
from pages import PAGES, ROOT, prose_of, script_of, text_of, unrun_code_of

import tfmpload


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)])
def test_the_code_of_a_page_runs(run_forked, page):
    """The line numbers of script.py are those of the page."""
    assert run_forked(script_of(page)).returncode == 0


@needs_torch
def test_the_torch_recipe_resumes_to_the_same_weights(run_forked):
    loop = unrun_code_of("docs/recipes.md", "## A plain torch loop")
    again = "\nfirst = net.weight.clone()\n" + loop + "assert torch.equal(net.weight, first)"
    assert run_forked(script_of("docs/recipes.md", blocks=1) + loop + again).returncode == 0


def test_code_that_fails_is_noticed(run_forked):
    result = run_forked("import tfmpload\ntfmpload.Loader([], batch_size=1)", returncode=1)
    assert "source is empty" in result.stderr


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
