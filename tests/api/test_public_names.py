"""What is public must keep working, so a change to these lists is a decision."""

import inspect
import re
import subprocess
import sys

import graphs
import ipu_lm
import ipu_lm.testing
from tests.runs import ROOT

SIGNATURES = {
    "train": "graph data *learning_rate *on_step= *outputs= *shuffle= **settings",
    "predict": "graph data *outputs= **execution",
    "plan": "model **settings",
    "squad": "config= **flags",
    "pretrain": "config= **flags",
    "sentiment": "config= **flags",
    "run_task": "task_class settings_class= **flags",
    "substitute": "operation backend=",
    "popxl_rule": "operation",
    "QuestionAnswerer": "model *sequence_length= *allow_no_answer= **execution",
    "Classifier": "model **execution",
    "open_inference": "graph weights= *outputs= **execution",
    "infer": "session rows fill",
}
RESULTS = "AnswerSpan Classification Plan TaskResult TrainResult Update UserError"
TASK_KIT = (
    "EncoderModel FedStep ModelSettings Monitor PackedFeed RunSettings Scores Session Task logger "
    "option staged_folder"
)
TESTING = {
    "assert_same_gradients": "graph data *backends= *tolerance=",
    "lowering_problems": "graph",
}


def signature(function):
    stars = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return " ".join(
        f"{stars.get(each.kind, '')}{name}{'' if each.default is each.empty else '='}"
        for name, each in inspect.signature(function).parameters.items()
    )


def test_the_names():
    assert sorted(ipu_lm.__all__) == sorted([*SIGNATURES, *RESULTS.split(), *TASK_KIT.split()])
    assert all(getattr(ipu_lm, name) for name in ipu_lm.__all__)
    assert ipu_lm.testing.__all__ == list(TESTING)
    assert graphs.__all__ == ["Graph", "Stream"]


def test_the_signatures():
    assert {name: signature(getattr(ipu_lm, name)) for name in SIGNATURES} == SIGNATURES
    assert {name: signature(getattr(ipu_lm.testing, name)) for name in TESTING} == TESTING


def test_each_name_is_in_the_reference():
    documented = re.findall(r"`(\w+)[`(]", (ROOT / "docs/api.md").read_text("utf-8"))
    assert {*ipu_lm.__all__, *ipu_lm.testing.__all__, *graphs.__all__} <= {*documented}


def test_the_package_and_the_command_line_import_no_torch():
    code = "import sys, ipu_lm.cli; from ipu_lm import option; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_the_guides_code_runs():
    """In a process of its own, since it registers rules for good."""
    guide = (ROOT / "docs/your-own-model.md").read_text("utf-8")
    checks = """
assert result.losses[-1] < result.losses[0] / 2
stages = {"stem": graph.stem, "snake": Snake(), "softsign": nn.Softsign(), "head": graph.head}
assert_same_gradients(Graph(stages, graph.inputs, graph.outputs), data, backends=["poptorch"])
del stages["softsign"]
assert_same_gradients(Graph(stages, graph.inputs, graph.outputs), data, backends=["popxl"])
"""
    code = "\n".join([*re.findall(r"```python\n(.*?)```", guide, re.DOTALL), checks])
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
