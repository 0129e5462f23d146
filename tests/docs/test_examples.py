"""The manual's commands and code run, each page's in order, in a folder of stand-ins."""

import shlex
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from torch import nn

from graphs import Graph
from ipu_lm.testing import assert_same_gradients
from tests.docs.commands import is_listed, output_of, run_small
from tests.docs.pages import PAGES, SHELLS, blocks_of
from tests.docs.stand_ins import make_stand_ins


def halves(losses):
    return losses[-1] < losses[0] / 2


def lowers(names, module, backend):
    graph = names["graph"]
    stages = {"stem": graph.stem, "middle": module, "head": graph.head}
    changed = Graph(stages, graph.inputs, graph.outputs)
    assert_same_gradients(changed, names["data"], backends=[backend])
    return True


# After Python that has the text, the function of its variables is true.
PROMISES = {
    '"new.npz"': lambda names: np.load("new.npz")["weight"].tolist() == [1, 1],
    "ipu_lm.train(graph, data": lambda names: halves(names["result"].losses),
    "metric=accuracy": lambda names: names["result"].validations[-1]["accuracy"] > 0.7,
    '"runs/reviews"': lambda names: (
        len(names["result"].validations) == 3 and names["logits"].shape == (40, 2)
    ),
    "substitute(nn.Softsign": lambda names: lowers(names, nn.Softsign(), "poptorch"),
    "popxl_rule(Snake)": lambda names: lowers(names, names["Snake"](), "popxl"),
}


@pytest.mark.parametrize("text", PROMISES)
def test_each_promise_is_about_code_that_the_manual_has(text):
    blocks = [block for page in PAGES for block in blocks_of(page) if block.language == "python"]
    assert any(text in block.text for block in blocks)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("stand-ins"), tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("XDG_CACHE_HOME", str(home))
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", home)
        patch.chdir(folder)
        make_stand_ins()
        yield folder


def pages_with_code():
    for page in PAGES:
        if {block.language for block in blocks_of(page)} & {*SHELLS, "python"}:
            marks = [pytest.mark.full_size] if page.name == "several-machines.md" else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.slow
@pytest.mark.usefixtures("forget_registrations")
@pytest.mark.parametrize("page", list(pages_with_code()))
def test_a_page_runs(page, stand_ins, in_tmp_path, capsys):
    shutil.copytree(stand_ins, in_tmp_path, dirs_exist_ok=True)
    torch.manual_seed(0)
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.language == "python":
            capsys.readouterr()
            # The empty lines make a traceback point into the page.
            exec(compile("\n" * block.line + block.text, page, "exec"), names)
            assert "print(" not in block.text or capsys.readouterr().out
            for text, promise in PROMISES.items():
                assert text not in block.text or promise(names), text
        elif block.language in SHELLS:
            for words, shown in block.commands():
                print(f"{page.name}:{block.line}: {shlex.join(words)}")
                if is_listed(words):
                    continue
                if shown:
                    assert_prints(words, shown)
                else:
                    run_small(words)


def assert_prints(words, shown):
    """What a page shows depends on the real model, so this runs as written, with no stand-ins."""
    Path("bare").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("bare")
        printed = output_of(words).splitlines()
    assert [line for line in shown.splitlines() if line and line not in printed] == []
