"""The manual agrees with the code."""

import re
import runpy
import shlex

import pytest

from ipu_lm.api.catalogue import find_task
from ipu_lm.config.flags import parse_flags
from ipu_lm.config.schema import options_of
from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_settings.py"))
    assert text_of(script["PAGE"]) == script["page"](), "run: python docs/write_settings.py"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in text_of(PAGES[0])] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text_of(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def documented_commands():
    for page in PAGES:
        for block in re.findall(r"^```(?:sh|bash|console)\n(.*?)^```", text_of(page), re.M | re.S):
            yield from re.findall(r"run_(\w+)\.py(.*)", block.replace("\\\n", " "))


@pytest.mark.parametrize(("name", "arguments"), list(documented_commands()))
def test_documented_commands_have_valid_settings(name, arguments):
    task = find_task(name)
    words = shlex.split(arguments, comments=True)
    flags = parse_flags(name, "", options_of(task.settings_class), words)
    config = flags.pop("config", None)
    # A file of the reader's own is not here to be read.
    settings = task.settings(None if config and ".yml" in config else config, flags)
    assert isinstance(settings, task.settings_class)
