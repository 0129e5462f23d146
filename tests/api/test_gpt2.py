import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

import ipu_lm
from examples import gpt2
from ipu_lm.testing import assert_same_gradients, lowering_problems
from tests.api.models import BACKENDS

LENGTH = 6


def tiny():
    torch.manual_seed(0)
    graph = gpt2.gpt2_graph(gpt2.Config(19, 8, width=8, layers=2, heads=2), LENGTH)
    tokens = torch.randint(19, (7, LENGTH + 1))
    return graph, {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}


def test_every_back_end_gives_the_unsplit_gradients():
    graph, data = tiny()
    assert graph.head.decoder.weight is graph.embeddings.token.weight
    assert_same_gradients(graph, data)
    assert lowering_problems(graph) == {}


@pytest.mark.parametrize(
    ("backend", "split"), [("popxl", {"layers_per_phase": 1}), ("poptorch", {"layers_per_ipu": 1})]
)
def test_trains_as_torch_does_under_the_mean_over_tokens(backend, split):
    graph, data = tiny()
    for module in graph.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    reference = copy.deepcopy(graph)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        functional.cross_entropy(reference(**data)["logits"].mT, data["labels"]).backward()
        optimizer.step()
    sgd = {"optimizer": "sgd", "weight_decay": 0, "gradient_clipping": 0, "precision": "float32"}
    ipu_lm.train(
        graph,
        data,
        learning_rate=0.1,
        epochs=2,
        global_batch_size=7,
        **sgd,
        **BACKENDS[backend],
        **split,
    )
    torch.testing.assert_close(graph.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)


def test_the_script_learns(capsys):
    gpt2.main(["--backend", "cpu", "--steps", "10"])
    words = capsys.readouterr().out.splitlines()[-1].split()
    assert float(words[4]) < float(words[1]) - 1


@pytest.mark.slow
def test_matches_distilgpt2():
    from transformers import AutoTokenizer, GPT2LMHeadModel

    theirs = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()
    text = "The Eiffel Tower, which was finished in 1889, stands in the city of"
    ids = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        text, return_tensors="pt"
    ).input_ids
    graph = gpt2.from_transformers(theirs, ids.shape[1])
    ours = ipu_lm.predict(graph, {"input_ids": ids}, backend="cpu")["logits"]
    with torch.no_grad():
        np.testing.assert_allclose(ours, theirs(ids).logits, atol=5e-4, rtol=0)
