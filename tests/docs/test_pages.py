"""The manual's links, lists and flags agree with the code."""

import re
import runpy

import pytest

from ipu_lm.tasks.catalogue import find_task
from tests.docs.commands import task_of
from tests.docs.pages import PAGES, SHELLS, blocks_of, text_of
from tests.runs import ROOT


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_being_run_by_its_language(page):
    known = {*SHELLS, "python", "json", "yaml", "text", ""}
    assert {block.language for block in blocks_of(page)} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_valid_settings_at_their_full_size(page):
    """Also those that cannot run here."""
    shells = [block for block in blocks_of(page) if block.language in SHELLS]
    for words, _ in (command for block in shells for command in block.commands()):
        name, arguments = task_of(words)
        if name:
            task = find_task(name)
            flags = task.flags(arguments)
            task.settings(flags.pop("config", None), flags)
