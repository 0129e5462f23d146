import pytest

from ipu_lm import doctor
from ipu_lm.backends.popxl.updates import Updater
from ipu_lm.cli import main

ON_HARDWARE = [t for t in doctor.trials() if t.backend in ("popxl", "poptorch") and not t.emulate]


@pytest.mark.ipu
@pytest.mark.parametrize("trial", ON_HARDWARE, ids=str)
def test_an_ipu_learns_what_the_cpu_does(trial):
    if obstacle := trial.obstacle():
        pytest.skip(obstacle)
    assert trial.error() <= trial.tolerance


def test_the_report_names_versions_remedies_and_results(capsys, monkeypatch):
    trials = [trial for trial in doctor.trials() if trial.obstacle() or trial.emulate]
    monkeypatch.setattr(doctor, "trials", lambda: trials)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert f"torch         {doctor.torch.__version__.partition('+')[0]}" in report
    assert report.count("--emulate, float") == report.count(": ok (relative error") == 4
    if ON_HARDWARE[0].obstacle():
        assert "popxl: not usable" in report
        assert "Poplar SDK" in report


@pytest.mark.parametrize(
    ("update", "verdict"), [(lambda *_: None, "DIFFERS"), (lambda *_: 1 / 0, "ZeroDivisionError")]
)
def test_a_faulty_back_end_is_reported(update, verdict, capsys, monkeypatch):
    monkeypatch.setattr(doctor, "trials", lambda: [doctor.Trial("popxl", "float32", emulate=True)])
    monkeypatch.setattr(Updater, "update", update)
    assert main(["doctor"]) == 1
    assert verdict in capsys.readouterr().out
