"""The manual's pages, and the fenced blocks in them."""

import re
import shlex
import textwrap
from typing import NamedTuple

from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("sh", "bash", "console")


class Block(NamedTuple):
    language: str
    text: str
    line: int  # of the opening fence

    def commands(self):
        """Each command's words, and what a `console` block shows it printing."""
        text = self.text.replace("\\\n", " ")
        if self.language == "console":
            parts = [part.split("\n", 1) for part in re.split(r"^\$ ", text, flags=re.M)[1:]]
            assert parts, "a console block has no line that starts with $"
        else:
            parts = [(line, "") for line in text.splitlines()]
        commands = [(shlex.split(line, comments=True), shown) for line, shown in parts]
        return [(words, shown) for words, shown in commands if words]


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    text = text_of(page)
    return [
        Block(found[1], textwrap.dedent(found[2]), text.count("\n", 0, found.start()) + 1)
        for found in re.finditer(r"^ *```(\w*)\n(.*?)^ *```", text, re.M | re.S)
    ]
