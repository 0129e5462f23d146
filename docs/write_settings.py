"""Rewrites settings.md from the settings dataclasses: python docs/write_settings.py"""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Iterator

from ipu_lm.api.catalogue import TASKS
from ipu_lm.config.schema import Option, options_of

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

Each of these is a flag, and a key in a [config file](runs.md#settings). The defaults apply where
the preset is silent. `python docs/write_settings.py` writes this page from the code.
"""


def page() -> str:
    by_task = {
        task.name: [o for name, o in options_of(task.settings_class).items() if name == o.name]
        for task in TASKS
    }
    first, *others = by_task.values()
    shared = [option for option in first if all(option in other for other in others)]
    parts = [INTRODUCTION, "## Every task\n", *_tables(shared)]
    for name, options in by_task.items():
        parts += [f"## `ipu-lm {name}`\n", *_tables(o for o in options if o not in shared)]
    return "\n".join(parts)


def _tables(options: Iterable[Option]) -> Iterator[str]:
    rows: dict[str, list[str]] = {}
    for option in options:
        flags = ", ".join(f"`--{name}`" for name in (option.name, *option.aliases))
        default = option.default
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        meaning = option.help.replace("|", "\\|").replace("<", "&lt;")
        row = f"| {flags} | {option.expected} | {shown} | {meaning} |\n"
        rows.setdefault(option.section, []).append(row)
    for section, lines in rows.items():
        yield f"| `{section}` | Takes | Default | Meaning |\n|---|---|---|---|\n{''.join(lines)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
