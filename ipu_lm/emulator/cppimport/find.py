"""The part of cppimport that recognises its source files."""

from __future__ import annotations


def _check_first_line_contains_cppimport(filepath: str) -> bool:
    with open(filepath, "rb") as source:
        return b"cppimport" in source.readline()
