"""Users' scripts rely on what command_line.txt lists. No program writes it: edit it by hand."""

import errno
import re
import signal
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

from ipu_lm.cli import main
from ipu_lm.config.files import section_names
from ipu_lm.core.errors import Stopped, UserError
from ipu_lm.tasks.catalogue import TASKS
from ipu_lm.tasks.commands import TaskSpec, options_for
from ipu_lm.tasks.finetune import command as generate
from ipu_lm.tasks.sentiment import command as classify
from ipu_lm.tasks.squad import command as answer
from tests.runs import ROOT

OPTIONS = {
    **{task.name: task.options for task in TASKS},
    "answer": options_for(answer.Request),
    "classify": options_for(classify.Request),
    "generate": options_for(generate.Request),
}


def pinned(subject):
    """The lines under every heading that names it."""
    text = re.sub("(?m)^#.*", "", Path(__file__).with_name("command_line.txt").read_text())
    parts = re.findall(r"^\[(.*)\]\n([^\[]*)", text, re.M)
    lines = (body.splitlines() for heading, body in parts if subject in heading.split())
    return sorted(" ".join(line.split()) for part in lines for line in part if line)


def kind_of(kind):
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_origin(kind) is tuple:
        return f"{get_args(kind)[0].__name__}..."
    return "None" if kind is type(None) else kind.__name__


def described(option):
    flags = " ".join(f"--{name}" for name in (option.name, *option.aliases))
    bounds = "".join(f", {words} {bound}" for words, bound in option.bounds.items())
    kinds = "|".join(map(kind_of, option.kinds))
    return f"{option.section} {flags} {kinds}{bounds} = {option.shown_default}".strip()


def help_of(capsys, *command):
    try:
        assert main([*command, "--help"]) == 0
    except SystemExit as ended:
        assert ended.code == 0
    return capsys.readouterr().out


def test_the_commands(capsys):
    commands = re.findall(r"^  (\w+)", help_of(capsys), re.M)
    assert sorted(commands) == pinned("commands")
    assert all(f"usage: ipu-lm {name}" in help_of(capsys, name) for name in commands)
    assert {path.stem for path in ROOT.glob("run_*.py")} == {f"run_{task.name}" for task in TASKS}


@pytest.mark.parametrize("command", OPTIONS)
def test_each_settings_spellings_kinds_bounds_and_default(command):
    actual = sorted({described(option) for option in OPTIONS[command].values()})
    assert actual == [line for line in pinned(command) if "--" in line]


@pytest.mark.parametrize("command", OPTIONS)
def test_the_parser_has_those_flags_and_no_others(command, capsys):
    starts = re.findall(r"^  (--.*?)(?:  |$)", help_of(capsys, command), re.M)
    promised = re.findall(r"--\w+", " ".join(pinned(command)))
    extra = ["--config"] if command in {task.name for task in TASKS} else []
    assert sorted(re.findall(r"--\w+", " ".join(starts))) == sorted(promised + extra)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_presets_and_the_sections_of_a_settings_file(task):
    """A file's other keys are the flags."""
    actual = [
        f"default preset: {task.presets.default}",
        f"presets: {' '.join(task.presets.names)}",
        f"sections: {' '.join(sorted(section_names(OPTIONS[task.name])))}",
    ]
    assert actual == [line for line in pinned(task.name) if "--" not in line]


def test_the_environment_variables():
    """The emulator reads the SDK's, and the doctor only prints."""
    reads = r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"|"(\w+)" (?:not )?in os\.environ'
    sources = (path for path in (ROOT / "ipu_lm").rglob("*.py") if "emulator" not in path.parts)
    found = (re.findall(reads, path.read_text("utf-8")) for path in sources)
    assert sorted({"".join(name) for names in found for name in names}) == pinned("environment")


ENDINGS = {
    "finished": None,
    "max_hours": Stopped("", None),
    "bad_input": UserError("a cause"),
    "full_disk": OSError(errno.ENOSPC, "full"),
    "out_of_memory": MemoryError(),
    "SIGHUP": Stopped("", signal.SIGHUP),
    "SIGINT": Stopped("", signal.SIGINT),
    "second_SIGINT": KeyboardInterrupt(),
    "SIGTERM": Stopped("", signal.SIGTERM),
}


def test_the_exit_statuses(monkeypatch):
    """That of a closed pipe is checked with `answer`."""

    def status(ending):
        def run(*arguments):
            if ending:
                raise ending

        monkeypatch.setattr(TaskSpec, "run", run)
        return main(["squad"])

    actual = [f"{status(ending)} {name}" for name, ending in ENDINGS.items()]
    actual.append(f"{main(['squad', '--absent'])} bad_flag")
    actual.append(f"{main(['absent'])} bad_command")
    assert sorted(actual) == pinned("exit")


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert re.fullmatch(r"ipu-lm \d+\.\d+\.\d+\n", capsys.readouterr().out)
