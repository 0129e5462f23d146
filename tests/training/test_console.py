"""What a run prints, and how often."""

import pytest

from ipu_lm.cli import main
from ipu_lm.core import console, watchdog
from tests.runs import squad

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_a_logged_bar_shows_each_count_once(monkeypatch, capsys):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LOGGED_BARS", 0)
    assert squad(steps=2) == 0
    output = capsys.readouterr().out
    assert [output.count(f"Training: {done}/2") for done in range(3)] == [1, 1, 1]


def test_no_log_level_hides_the_back_end_or_the_scores(capsys):
    assert squad(steps=1, do_eval=True, log_level="error") == 0
    back_end, scores, *_ = capsys.readouterr().out.splitlines()
    assert "Back end: cpu" in back_end and "exact_match" in scores


@pytest.mark.parametrize("local_rank, waits", [("0", 0), ("1", 1)])
def test_under_torchrun_only_the_first_process_refuses_at_once(
    local_rank, waits, monkeypatch, capsys
):
    printed_before = []
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    monkeypatch.setattr(
        watchdog.time, "sleep", lambda _: printed_before.append(capsys.readouterr())
    )
    watchdog.defer_to_first_process.cache_clear()
    assert main(["squad", "--no_such_flag"]) == 1
    assert [printed.err for printed in printed_before] == [""] * waits
    assert "--no_such_flag" in capsys.readouterr().err
