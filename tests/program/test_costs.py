import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from graphs.span import span_graph
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.target import Target
from tests.program.planning import BASE, described, ipus, squad_graph
from tests.support import LENGTH, SLOTS, small_config, small_graph, tied_graph


def test_a_bert_layer_has_its_textbook_flops_and_parameters():
    costs = GraphCosts(squad_graph(BASE))
    assert costs.stages[1].flops == 24 * 384 * 768**2 + 4 * 384**2 * 768
    assert costs.stages[1].output == 384 * 768
    assert costs.parameters(range(14)).total == 108_893_186  # BertForQuestionAnswering


def test_a_meta_graph_costs_the_same_as_a_real_one():
    with torch.device("meta"):
        graph = span_graph(small_config(dropout=0.1), LENGTH, SLOTS)
    assert GraphCosts(graph).stages == GraphCosts(small_graph(dropout=0.1)).stages


def test_dropout_is_counted_only_where_it_is_on():
    assert GraphCosts(small_graph()).stages[1].dropped == 0
    two_outputs_and_two_heads = 2 * LENGTH * 12 + 2 * LENGTH**2
    assert GraphCosts(small_graph(dropout=0.1)).stages[1].dropped == two_outputs_and_two_heads


def test_a_tied_parameter_counts_once():
    graph = tied_graph(share_layers=True)
    expected = sum(tensor.numel() for tensor in graph.parameters())
    assert GraphCosts(graph).parameters(range(5)).total == expected


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_the_callers_mode_changes_nothing(mode):
    graph = small_graph()
    with mode():
        inside = GraphCosts(graph).stages
    assert inside == GraphCosts(graph).stages


class Source(nn.Module):
    def forward(self, values):
        return values + torch.rand_like(values)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, hidden):
        return self.lstm(hidden)[0]


class Repeated(nn.Module):
    def __init__(self, times):
        super().__init__()
        self.linear, self.times = nn.Linear(8, 8), times

    def forward(self, hidden):
        for _ in range(self.times):
            hidden = self.linear(hidden)
        return hidden


def own_graph():
    stages = {
        "source": Source(),
        "once": Repeated(1),
        "thrice": Repeated(3),
        "recurrent": Recurrent(),
        "convolution": nn.Conv1d(5, 7, 3, padding=1),
        "norm": nn.BatchNorm1d(7),
    }
    return Graph(stages, {"values": Stream((5, 8), torch.float32)}, {})


def test_flops_of_other_kinds_of_stage():
    linear = 2 * 5 * 8 * 8
    flops = [cost.flops for cost in GraphCosts(own_graph()).stages]
    assert flops == [0, linear, 3 * linear, 8 * linear, 2 * 7 * 8 * 5 * 3, 0]


class Product(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.zeros(8, 8))

    def forward(self, values):
        return self.function(values, self.weight)


PRODUCTS = {
    "addmm": lambda x, w: torch.addmm(w[0], x[0], w),
    "an operator's overload": lambda x, w: torch.ops.aten.addmm.default(w[0], x[0], w),
    "baddbmm": lambda x, w: torch.baddbmm(w[0], x, w[None]),
    "einsum": lambda x, w: torch.einsum("...i,ji->...j", x, w),
    "implicit einsum": lambda x, w: torch.einsum("bli,ij", x, w),
    "transposed convolution": lambda x, w: torch.conv_transpose1d(x.mT, w[..., None], stride=2),
    # Five queries of 4 meet eight keys, and weigh eight values of 4.
    "attention": lambda x, w: nn.functional.scaled_dot_product_attention(
        x[..., :4], w[None, :, :4], w[None, :, 4:]
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_form_of_a_product_has_its_flops(name):
    graph = Graph({"only": Product(PRODUCTS[name])}, {"values": Stream((5, 8), torch.float32)}, {})
    assert GraphCosts(graph).stages[0].flops == 2 * 5 * 8 * 8


def test_measuring_leaves_the_graph_and_the_generator_alone():
    graph = own_graph()
    before = {name: tensor.clone() for name, tensor in graph.state_dict().items()}
    generator = torch.get_rng_state()
    GraphCosts(graph)
    torch.testing.assert_close(dict(graph.state_dict()), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert graph.training


def test_an_ipu_is_charged_for_the_scores_that_a_fused_attention_never_holds():
    def attend(values, weight):
        heads = (values @ weight).view(1, -1, 2, 4).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    graph = Graph({"only": Product(attend)}, {"values": Stream((512, 8), torch.float32)}, {})
    on_ipu, on_gpu = (
        described(graph, target, rows=1, micro_batch_size=1).memory[0].kinds["activations"]
        for target in (ipus("poptorch", 1, "float32"), Target("cuda"))
    )
    assert on_ipu - on_gpu == 2 * 512**2 * 4
