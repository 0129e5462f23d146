import sys

import pytest
from transformers.utils.versions import require_version

from ipu_lm import emulator
from ipu_lm.emulator.launch import SDK_PACKAGES, STAND_INS

SCRIPT = """
import sys
import popxl.ops as ops
import popdist, popxl
from popxl.ops.call import CallSiteInfo
from popxl.ops.collectives import replicated_all_reduce
from neighbour import REPLICAS

ir = popxl.Ir(REPLICAS)
with ir.main_graph:
    x = popxl.constant(int(sys.argv[1]))
    (total,) = ops.call(ir.create_graph(replicated_all_reduce, x), x)
    out = popxl.d2h_stream((), popxl.int32)
    ops.host_store(out, total)
with popxl.Session(ir, "ipu_hw") as session:
    print(session.run()[out])
if __name__ == "__main__":
    sys.exit(3)
"""


@pytest.fixture(autouse=True)
def uninstall(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in (*SDK_PACKAGES, *STAND_INS, "neighbour"):
            del sys.modules[name]


def test_a_script_runs_unchanged(tmp_path, capsys):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("REPLICAS = 2")
    assert emulator.run_script(tmp_path / "script.py", ["21"]) == 3
    assert capsys.readouterr().out == "[42 42]\n"


def test_a_script_finds_poptorch(tmp_path, capsys):
    (tmp_path / "script.py").write_text(
        "import torch, poptorch\n"
        "from poptorch.optim import AdamW\n"
        "print(poptorch.inferenceModel(torch.nn.ReLU())(torch.tensor([-1.0, 2.0])).tolist())\n"
    )
    assert emulator.run_script(tmp_path / "script.py") == 0
    assert capsys.readouterr().out == "[0.0, 2.0]\n"


def test_a_library_can_ask_for_poptorchs_version():
    emulator.install()
    require_version("poptorch>=3.3")
    with pytest.raises(ImportError, match=r"found poptorch==3\.4\.0"):
        require_version("poptorch>=3.5")


def test_a_module_runs_from_the_working_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "neighbour.py").write_text("import popxl; print(popxl.Ir.__module__)")
    monkeypatch.chdir(tmp_path)
    assert emulator.run_module("neighbour") == 0
    assert capsys.readouterr().out == "ipu_lm.emulator.popxl.ir\n"


@pytest.mark.parametrize("name", ["popxl.fp8_utils", "popart.onnx_graphs", "popdist.popart"])
def test_a_missing_module_is_not_emulated(name):
    emulator.install()
    with pytest.raises(ModuleNotFoundError, match="not emulated"):
        __import__(name)


def test_a_missing_name_is_not_emulated_however_it_is_reached():
    emulator.install()
    assert not hasattr(__import__("popxl").ops, "roi_align")
    with pytest.raises(ImportError, match=r"popxl\.ops\.roi_align is not emulated"):
        from popxl.ops import roi_align  # noqa: F401
    with pytest.raises(ImportError, match=r"poptorch\.for_loop is not emulated"):
        from poptorch import for_loop  # noqa: F401
