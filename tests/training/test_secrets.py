"""No key reaches the console, the output folder or Weights & Biases."""

import sys
from pathlib import Path

import pytest

from ipu_lm.cli import main
from ipu_lm.core.errors import UserError
from tests.runs import only_error, squad, squad_arguments

pytestmark = pytest.mark.usefixtures("in_tmp_path")

KEY = "made0up0key0for0this0test0only"


def test_on_save_and_the_environment_leave_no_trace(monkeypatch, capfd):
    arguments = squad_arguments(steps=1, wandb=True, on_save=f"TOKEN={KEY} upload")
    monkeypatch.setattr(sys, "argv", ["ipu-lm", *arguments])
    monkeypatch.setenv("HF_TOKEN", KEY)
    assert main() == 0
    console = "".join(capfd.readouterr())
    assert "--on_save could not start" in console and KEY not in console
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "flag, value",
    [
        ("on_save", f"upload --key '{KEY}"),
        ("dataset", f"https://me:{KEY}@127.0.0.1/data"),
        ("dataset", f"https://127.0.0.1/data.json?token={KEY}"),
        ("dataset", f"hf_{KEY}"),
    ],
)
def test_a_setting_with_a_key_is_refused_without_quoting_it(flag, value, capsys):
    assert squad(**{flag: value}) == 1
    assert f"--{flag}" in (line := only_error(capsys)) and KEY not in line
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "text, shown",
    [
        ("Illegal header value b'Bearer {}\\n'", "Illegal header value b'Bearer ***\\n'"),
        ("proxy http://me:p@ss@127.0.0.1:3128 refused", "proxy http://***@127.0.0.1:3128 refused"),
        ("403 (https://127.0.0.1/a?Signature=x&b=y)", "403 (https://127.0.0.1/a?***)"),
        ("wandb://model:v1 for --hf_model; why?", "wandb://model:v1 for --hf_model; why?"),
    ],
)
def test_errors_hide_what_other_libraries_quote(text, shown, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY + "\n")
    assert str(UserError(text.format(KEY))) == shown
