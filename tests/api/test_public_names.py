"""What is public must keep working. So add to these lists if need be, but never take away."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ipu_lm
from tests.api.models import classifier
from tests.runs import ROOT

# A line for each name, then the members promised of it. `...` stands for private arguments.
PUBLIC = {
    "ipu_lm": """
        squad(config=None, **flags)
        pretrain(config=None, **flags)
        sentiment(config=None, **flags)
        finetune(config=None, **flags)
        TaskResult .metrics .folder .losses .model
        QuestionAnswerer(model, *, sequence_length=None, allow_no_answer=False,
                max_answer_length=30, **execution)
            .answer(question, passage) .answer_all(pairs)
        AnswerSpan .text .score .start .end
        Classifier(model, **execution) .predict(texts) .labels
        Classification .label .score .scores
        TextGenerator(model, *, hf_revision=None, sequence_length=None, **execution)
            .generate(prompt, *, max_new_tokens=256, temperature=0.0, top_p=1.0, seed=None,
                on_text=None)
        train(graph, data, *, learning_rate, on_step=None, outputs=(), shuffle=True,
            validation=None, metric=None, greater_is_better=None, **settings)
        to_graph(model, data, *, loss=None, cuts=None, length=None)
        TrainResult .losses .validations .best_step
        Update .step .loss .learning_rate .samples_per_second .skipped .outputs
        predict(graph, data, *, outputs=None, **execution)
        plan(model, **settings)
        Plan .problem .idle_share .draw(path)
        substitute(operation, backend=None)
        popxl_rule(operation)
        UserError
    """,
    "graphs": """
        Graph(stages, inputs, outputs, ...) .inputs .outputs
        Stream(shape, dtype) .shape .dtype
        add_norm(values, residual, norm, dropout=None)
        linear_cross_entropy(hidden, head, labels, ignore_index=-100)
        packed_attention(query, key, value, segment_ids, *, causal=False, dropout=None)
    """,
    "ipu_lm.testing": """
        assert_same_gradients(graph, data, *, backends=None, tolerance=0.001)
        lowering_problems(graph)
    """,
    "ipu_lm.task_kit": """
        run_task(task_class, settings_class=RunSettings, **flags)
        Task .graph .uses_best .feed() .evaluation() .monitor(feed) .initial_weights(source)
            .export(folder, weights, write)
        PackedFeed(lengths, fill, fingerprint, row_length, slots, batch_size, seed) .epoch_steps
        Infer
        Scores(metrics, files={}, closing_words='')
        Monitor(evaluation, interval, metric, greater_is_better=True)
        RunSettings .actions .training .optimizer .learning_rate .execution .output .idle_settings()
        option(default, help, *, minimum=None, above=None, maximum=None, below=None, ...)
        write_folder(folder, files)
    """,
}
# For classes whose attributes appear only on an instance.
INSTANCES = {"Graph": classifier, "Plan": lambda: ipu_lm.plan(classifier(), backend="cpu")}


def entries(module):
    """Each promise as (owner, name, arguments), where the module's own names have no owner."""
    for dot, name, arguments in re.findall(r"(\.?)(\w+)(\((?:[^()]|\(\))*\))?", PUBLIC[module]):
        if not dot:
            owner = name
        yield (owner if dot else None), name, " ".join(arguments.split())


def arguments_of(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(inspect.Signature(bare)).replace("<factory>", "{}")
    return re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text)


@pytest.mark.parametrize("module", PUBLIC)
def test_a_module_exports_these_names_and_no_others(module):
    promised = [name for owner, name, _ in entries(module) if not owner]
    assert sorted(importlib.import_module(module).__all__) == sorted(promised)


@pytest.mark.parametrize("module", PUBLIC)
def test_signatures_and_members_are_as_promised(module):
    imported = importlib.import_module(module)
    for owner, name, arguments in entries(module):
        holder = getattr(imported, owner) if owner else imported
        if not arguments:
            holder = INSTANCES[owner]() if owner in INSTANCES else holder
            assert hasattr(holder, name) or name in (holder.__annotations__ if owner else ()), name
            continue
        actual = re.sub(r"^\(self(, )?", "(", arguments_of(getattr(holder, name)))
        if arguments.endswith("...)"):
            actual = actual[: len(arguments) - 4] + "...)"
        assert name + actual == name + arguments


@pytest.mark.parametrize("module", PUBLIC)
def test_the_reference_has_each_promise(module):
    page = (ROOT / "docs/api.md").read_text("utf-8")
    for owner, name, arguments in entries(module):
        assert f"`{'.' if owner else ''}{name}{arguments.replace(', ...', '')}`" in page


def test_a_type_checker_sees_what_is_exported():
    imported = ipu_lm
    tree = ast.parse(Path(imported.__file__).read_bytes())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    seen = {
        alias.asname: getattr(importlib.import_module(node.module), alias.name)
        for node in block.body
        for alias in node.names
    }
    assert seen == {name: getattr(imported, name) for name in imported.__all__}


def test_the_package_and_the_command_line_import_no_torch():
    code = "import sys, ipu_lm.cli; from ipu_lm import UserError; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
