"""Rewrites settings.md from the settings dataclasses: python docs/write_settings.py"""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Iterator, Mapping

from ipu_lm.config.resolve import inference_options
from ipu_lm.config.schema import Option, options_of, section_options
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.tasks.catalogue import TASKS
from ipu_lm.tasks.finetune import command as generate
from ipu_lm.tasks.sentiment import command as classify
from ipu_lm.tasks.squad import command as answer

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

Each of a task's settings is a flag, a key in a [config file](runs.md#settings) and a keyword in
[Python](api.md). The default applies unless the preset sets it. `python docs/write_settings.py`
writes this page from the code.
"""
ENDING = """## Environment

| Variable | Meaning |
|---|---|
| `APP_LOG_LEVEL` | The default `--log_level` |
| `XDG_CACHE_HOME` | Where caches go, except `--executable_cache_dir`; by default `~/.cache` |
| `CC` | The C compiler for the CPU's optional kernels; by default `cc` |
| `WANDB_PROJECT`, `WANDB_NAME`, `WANDB_RUN_ID` | Name the run in Weights & Biases |

The variables of torchrun, the Hugging Face libraries and the Poplar SDK keep their meaning.

## Exit status

| Status | Meaning |
|---|---|
| 0 | Done, or saved and stopped by `--max_hours` |
| 1 | An error, such as a bad setting or file, or a plan that doesn't fit |
| 129, 130, 143 | [Stopped](runs.md) by SIGHUP, Ctrl-C or SIGTERM |
| 141 | The reader of `answer`, `classify` or `generate` closed its pipe |
"""


def page() -> str:
    by_task = {task.name: _without_aliases(options_of(task.settings_class)) for task in TASKS}
    first, *others = by_task.values()
    shared = [option for option in first if all(option in other for other in others)]
    parts = [INTRODUCTION, "## Every task\n", *_tables(shared)]
    for name, options in by_task.items():
        parts += [f"## `ipu-lm {name}`\n", *_tables(o for o in options if o not in shared)]
    for name, command in {"answer": answer, "classify": classify, "generate": generate}.items():
        own = _without_aliases(section_options("request", command.Request))
        parts += [f"## `ipu-lm {name}`\n", *_tables(own)]
    execution = section_options("execution", ExecutionSettings)
    unused = ", ".join(f"`--{name}`" for name in execution if name not in inference_options())
    parts.append(f"These three also take the `execution` settings, except {unused}.\n")
    return "\n".join([*parts, ENDING])


def _without_aliases(options: Mapping[str, Option]) -> list[Option]:
    return [option for name, option in options.items() if name == option.name]


def _tables(options: Iterable[Option]) -> Iterator[str]:
    rows: dict[str, list[str]] = {}
    for option in options:
        flags = ", ".join(f"`--{name}`" for name in (option.name, *option.aliases))
        meaning = option.help.replace("|", "\\|").replace("<", "&lt;")
        row = f"| {flags} | {option.expected} | {option.shown_default} | {meaning} |\n"
        rows.setdefault(option.section, []).append(row)
    for section, lines in rows.items():
        yield f"| `{section}` | Takes | Default | Meaning |\n|---|---|---|---|\n{''.join(lines)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
