import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from graphs.span import span_graph
from tests.support import (
    LENGTH,
    SLOTS,
    random_rows,
    small_config,
    small_graph,
    tied_graph,
    unsplit_outputs,
)


class Scale(nn.Module):
    def forward(self, values, factor=2.0):
        return values * factor


class Total(nn.Module):
    def forward(self, previous, offset):
        return {"loss": previous + offset}


def scalar_graph(*inputs):
    stream = Stream((), torch.float32)
    stages = {"scale": Scale(), "total": Total()}
    return Graph(stages, dict.fromkeys(inputs, stream), {"loss": stream})


def test_stages_get_the_streams_that_they_name():
    graph = scalar_graph("values", "offset")
    assert graph.stage_streams == (("values",), ("offset",))
    assert graph(values=torch.tensor([3.0]), offset=torch.tensor([1.0]))["loss"].item() == 7
    assert scalar_graph("values", "offset", "factor").stage_streams[0] == ("values", "factor")


def test_an_unknown_stream_is_named():
    with pytest.raises(ValueError, match=r"'total' takes 'offset'.*: values"):
        scalar_graph("values")


NUMBER = Stream((), torch.float32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Stream(4, torch.float32), r"such as \(\) or \(128,\), not 4"),
        (lambda: Stream((-1, 4), torch.float32), "fixed sizes of one row"),
        (lambda: Stream((4,), float), "one of torch.float32, .* not <class 'float'>"),
        (lambda: Stream((4,), torch.bfloat16), "not torch.bfloat16"),
        (lambda: Graph([Scale()], {"values": NUMBER}, {"loss": NUMBER}), "stages must be a dict"),
        (lambda: Graph({}, {"values": NUMBER}, {"loss": NUMBER}), "at least one stage"),
        (lambda: Graph({"a": Scale}, {"values": NUMBER}, {"loss": NUMBER}), "has 'a': <class"),
        (lambda: Graph({"a": Scale()}, {"values": (4,)}, {"loss": NUMBER}), "Streams by name"),
        (lambda: Graph({"inputs": Scale()}, {"values": NUMBER}, {"loss": NUMBER}), "be called"),
        (lambda: scalar_graph("values", "offset")(values=1), "'offset' is missing; expected"),
    ],
)
def test_mistakes_in_writing_a_graph_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_tied_parameter_has_one_name():
    graph = tied_graph(2, share_layers=True)
    assert graph.stage_names == ("embeddings", "layer0", "layer1", "head")
    assert graph.stage_parameters(2) == graph.stage_parameters(1)
    assert graph.stage_parameters(3) == {
        "decoder.weight": "embeddings.word.weight",
        "decoder.bias": "head.decoder.bias",
    }


def test_copy_with_converts_each_tensor_once_and_keeps_ties():
    graph, seen = tied_graph(2, share_layers=True), []
    graph.head.decoder.bias.requires_grad_(False)
    copied = graph.copy_with(lambda name, tensor: seen.append(name) or tensor * 2)
    assert sorted(seen) == sorted([*dict(graph.named_parameters()), "head.words"])
    assert copied.head.decoder.weight is copied.embeddings.word.weight
    assert copied.layer0 is copied.layer1
    assert copied.layer0.qkv.weight.equal(graph.layer0.qkv.weight * 2)
    assert not copied.head.decoder.bias.requires_grad


def test_a_graph_built_on_the_meta_device_runs_once_given_weights():
    graph = small_graph()
    with torch.device("meta"):
        empty = span_graph(small_config(), LENGTH, SLOTS)
    assert all(parameter.is_meta for parameter in empty.parameters())
    filled = empty.copy_with(graph.state_dict().get)
    assert filled.layer0.qkv.weight.data_ptr() == graph.layer0.qkv.weight.data_ptr()
    rows = random_rows(graph, 3)
    torch.testing.assert_close(unsplit_outputs(filled, rows), unsplit_outputs(graph, rows))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("changes", [{}, {"token_types": 0, "activation": "gelu_tanh"}])
def test_every_stage_traces_and_the_trace_takes_any_row_count(training, changes):
    graph = small_graph(1, dropout=0.2, **changes).train(training)
    traced = [torch.fx.symbolic_trace(stage) for stage in graph.stages]
    rebuilt = Graph(dict(zip(graph.stage_names, traced)), graph.inputs, graph.outputs)
    for count in (1, 3):
        results = []
        for model in (graph, rebuilt):
            torch.manual_seed(1)
            results.append(unsplit_outputs(model, random_rows(graph, count)))
        torch.testing.assert_close(results[0], results[1])
