"""`to_graph`, against the models that it is given."""

import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import ipu_lm
from ipu_lm.testing import assert_same_gradients, lowering_problems
from tests import families
from tests.api.models import Reverse
from tests.families import assert_step_matches, build, examples, padded

CPU = {"backend": "cpu", "micro_batch_size": 2}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, hidden):
        return hidden + self.linear(hidden).tanh()


class Tagger(nn.Module):
    """Has a bare parameter, a skip over its blocks, and a layer that it never uses."""

    def __init__(self, between=lambda m, h: h):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.gain = nn.Embedding(families.VOCABULARY, 6), nn.Parameter(torch.rand(6))
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head, self.spare, self.between = nn.Linear(6, 3), nn.Linear(6, 3), between

    def forward(self, input_ids):
        first = hidden = self.table(input_ids)
        for block in self.blocks:
            hidden = self.between(self, block(hidden))
        hidden += first * self.gain
        return self.head(hidden)


def tag_loss(logits, labels, **options):
    return functional.cross_entropy(logits.transpose(1, 2), labels, **options)


def masked_mean(logits, labels):
    real = labels != -100
    return (logits.square().sum(-1) * real).sum() / real.sum()


WEIGHTS = torch.tensor([0.2, 1.0, 3.0])
TAGS = examples("deberta-v2")
# A loss function, and the scalar that it stands for if that is another.
LOSSES = {
    "a mean": (tag_loss, None),
    "class weights": (lambda out, labels: tag_loss(out, labels, weight=WEIGHTS), None),
    "one for each label": (lambda out, labels: tag_loss(out, labels, reduction="none"), tag_loss),
    "one for each row": (lambda out: out[:, 0].square().sum(1), None),
    "a masked mean": (masked_mean, None),
    "two terms": (lambda out, labels: tag_loss(out, labels) / 2 - 0.1 * out[:, 0].mean(), None),
    "an unnamed target": (lambda out, target: tag_loss(out, target), None),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_a_loss_function_is_minimised_over_the_whole_step(kind):
    model, (loss, scalar) = Tagger(), LOSSES[kind]
    batch = padded(model, TAGS)
    labels = [batch["labels"]] if "row" not in kind else []
    graph = ipu_lm.to_graph(model, TAGS, loss=loss)

    own = (scalar or loss)(model(batch["input_ids"]), *labels).mean()

    assert_step_matches(graph, model, TAGS, own, **CPU)


def test_parameters_keep_their_names_and_an_unused_one_is_left_alone():
    model = Tagger()
    graph = ipu_lm.to_graph(model, TAGS, loss=tag_loss)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    ipu_lm.train(graph, TAGS, learning_rate=0.1, **CPU)

    changed = [
        name for name, tensor in model.state_dict().items() if (tensor != before[name]).any()
    ]
    assert changed == [name for name in before if not name.startswith("spare")]
    assert list(graph.state_dict()) == list(before)
    assert graph.stage_names == ("table", "blocks.0", "blocks.1", "blocks.2", "head")


@pytest.mark.slow
def test_cuts_go_where_the_user_says():
    graph = ipu_lm.to_graph(Tagger(), TAGS, loss=tag_loss, cuts=["blocks.1"])
    assert graph.stage_names == ("table", "blocks.1", "head")
    assert_same_gradients(graph, TAGS)
    assert lowering_problems(graph) == {}


@pytest.mark.parametrize("form", ["tuples", "a loader", "a dict"])
def test_a_sequential_takes_any_form_of_data(form):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 1))
    x, y = torch.randn(7, 4), torch.randn(7, 1)
    data = {"x": x, "y": y} if form == "a dict" else torch.utils.data.TensorDataset(x, y)
    data = torch.utils.data.DataLoader(data, 7) if form == "a loader" else data
    graph = ipu_lm.to_graph(model, data, loss=nn.MSELoss())

    assert_step_matches(graph, model, data, functional.mse_loss(model(x), y), **CPU)


def test_rows_are_padded_masked_and_predicted_as_the_model_does_each_alone():
    model = build("mpnet")
    rows = examples("mpnet")
    data = {"input_ids": [row["input_ids"].tolist() for row in rows]}
    graph = ipu_lm.to_graph(model, {**data, "label": [0] * 7, "text": ["spare"] * 7})

    logits = ipu_lm.predict(graph, data, **CPU)["logits"]

    alone = [model(torch.tensor([ids])).logits[0].detach() for ids in data["input_ids"]]
    np.testing.assert_allclose(logits, torch.stack(alone), atol=1e-5)
    with pytest.raises(ipu_lm.UserError, match=r"'input_ids'.*\[13\].*`length`"):
        ipu_lm.predict(graph, {"input_ids": [[5] * 13]}, **CPU)


def test_a_cpu_skips_the_padding_that_a_micro_batch_shares():
    model, rows, seen = build("llama"), examples("llama"), set()
    model.model.layers[0].mlp.register_forward_pre_hook(lambda m, args: seen.add(args[0].shape[1]))
    graph = ipu_lm.to_graph(model, rows, length=20)

    ipu_lm.train(
        graph,
        rows,
        learning_rate=0,
        epochs=2,
        shuffle=False,
        on_step=lambda u: u.step == 1 and seen.clear(),
        **CPU,
    )

    longest_first = sorted((len(row["input_ids"]) for row in rows), reverse=True)
    assert seen == set(longest_first[::2])


@pytest.mark.slow
def test_a_softmax_over_all_positions_keeps_its_padding_and_each_terms_own_count():
    config = build("bert").config
    model = transformers.AutoModelForQuestionAnswering.from_config(config)
    rows = [
        {**row, "start_positions": 1, "end_positions": 2 if index % 3 else 99}
        for index, row in enumerate(examples("bert"))
    ]
    batch = {name: tensor for name, tensor in padded(model, rows).items() if name != "labels"}

    assert_step_matches(ipu_lm.to_graph(model, rows), model, rows, model(**batch).loss, **CPU)


@pytest.mark.slow
def test_dropout_is_on_in_training_and_off_in_prediction():
    model, rows = build("gpt2", dropout=True), examples("gpt2")
    graph = ipu_lm.to_graph(model, rows)

    losses = ipu_lm.train(graph, rows, learning_rate=0, steps=2, shuffle=False, **CPU).losses
    first, second = (ipu_lm.predict(graph, rows, **CPU)["logits"] for _ in range(2))

    assert losses[0] != losses[1] and np.array_equal(first, second)
    assert not any(module.training for module in model.modules())
    assert_same_gradients(graph, rows, backends=["cpu"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.slow
def test_gradient_checkpointing_changes_nothing(reentrant):
    model = build("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    families.assert_trains_like_the_model("llama", model, **CPU)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "popxl", "poptorch"])
def test_a_peft_model_trains_its_adapters(backend):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(build("llama"), config)
    emulate = {} if backend == "cpu" else {"emulate": True}
    families.assert_trains_like_the_model("llama", model, backend=backend, **emulate)


@pytest.mark.slow
def test_a_model_on_the_meta_device_is_planned_like_a_real_one():
    model, rows = build("llama"), examples("llama")
    with torch.device("meta"):
        hollow = transformers.AutoModelForCausalLM.from_config(model.config)

    real, planned = (
        str(ipu_lm.plan(ipu_lm.to_graph(each, rows), backend="popxl", target="pod4"))
        for each in (model, hollow)
    )

    assert planned == real and "model.layers.1" in real


@pytest.mark.parametrize(
    ("between", "options", "message"),
    [
        (lambda m, h: h if h.sum() > 0 else -h, {}, r"test_to_graph.py:\d+: it branches"),
        (lambda m, h: h if torch.rand([]) < 0.5 else -h, {}, "LayerDrop"),
        (lambda m, h: h - h.mean(0), {}, "mixes rows"),
        (lambda m, h: Reverse.apply(h), {}, "gradient of blocks.2.* autograd.Function"),
        (None, {"loss": lambda out: out.sum()}, "comes from `sum`"),
        (None, {"loss": lambda out: out.flatten()}, "with the rows first"),
        (None, {"loss": lambda out, a, b: out}, "the loss function takes 'a'"),
        (None, {"cuts": ["block.1"]}, "cuts must be"),
        (None, {"length": 5}, "`length`"),
    ],
)
def test_what_cannot_be_cut_is_refused_with_its_cause(between, options, message):
    model = Tagger(between) if between else Tagger()
    with pytest.raises(ipu_lm.UserError, match=message):
        ipu_lm.to_graph(model, TAGS, **{"loss": tag_loss, **options})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no examples"),
        (iter(TAGS), "iterator"),
        ("rows.csv", "dict of arrays"),
        ({"text": ["a"]}, r"the model takes 'input_ids', but the data has \['text'\]"),
        ({"input_ids": [[1], [2]], "labels": [[1]]}, "number of rows"),
        ([{"input_ids": [1], "labels": [1]}, {"input_ids": [1]}], "but the first has"),
        ([{"input_ids": [99], "labels": [1]}], "index out of range"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(ipu_lm.UserError, match=message):
        ipu_lm.to_graph(Tagger(), data, loss=tag_loss)


def test_a_hook_trains_a_layer_that_it_reaches_through_the_whole_model():
    model = Tagger()
    model.adapter = nn.Linear(6, 6)
    model.blocks[1].register_forward_hook(lambda block, args, out: out + model.adapter(args[0]))
    graph, batch = ipu_lm.to_graph(model, TAGS, loss=tag_loss), padded(model, TAGS)
    own_loss = tag_loss(model(batch["input_ids"]), batch["labels"])

    assert_step_matches(graph, model, TAGS, own_loss, layers_per_phase=1, **CPU)
    assert len(graph.stage_parameters(2)) == 4


def test_running_statistics_that_no_output_shows_are_refused():
    model = Tagger()
    model.blocks[1] = nn.InstanceNorm1d(12, affine=True, track_running_stats=True)
    rows = [{"input_ids": np.arange(12) + row, "labels": np.arange(12) % 3} for row in range(3)]
    with pytest.raises(ipu_lm.UserError, match=r"changes its buffer 'blocks\.1\.running_mean'"):
        ipu_lm.to_graph(model, rows, loss=lambda out, labels: out.square().mean())


def test_a_short_row_is_never_padded_without_a_mask():
    model, whole = build("mpnet"), [{"input_ids": [5, 6, 7, 8], "labels": 1}] * 3
    with pytest.raises(ipu_lm.UserError, match="put an attention_mask in its data"):
        ipu_lm.predict(ipu_lm.to_graph(model, whole), {"input_ids": [[5, 6]]})

    found = ipu_lm.predict(ipu_lm.to_graph(model, whole, length=4), {"input_ids": [[5, 6]]})
    own = model(input_ids=torch.tensor([[5, 6]])).logits
    np.testing.assert_allclose(found["logits"], own.detach(), atol=1e-5)


def test_a_row_may_hold_several_sequences_with_their_masks():
    model = transformers.BertForMultipleChoice(build("bert").config)
    text = padded(model, examples("bert"))
    data = {name: torch.stack([text[name], text[name].roll(1, 0)], 1) for name in text}
    data["labels"] = torch.arange(7) % 2

    assert_step_matches(ipu_lm.to_graph(model, data), model, data, model(**data).loss, **CPU)


def test_a_loader_whose_large_batches_differ_in_length_gets_the_longest():
    model, rows = Tagger(), [TAGS[1]] * 64 + [TAGS[2]]
    loader = torch.utils.data.DataLoader(rows, 64, collate_fn=lambda rows: padded(model, rows))
    assert ipu_lm.to_graph(model, loader, loss=tag_loss).inputs["input_ids"].shape == (12,)


def test_training_without_a_loss_says_how_to_get_one():
    with pytest.raises(ipu_lm.UserError, match="no loss; give to_graph data with labels"):
        ipu_lm.train(ipu_lm.to_graph(Tagger(), TAGS), TAGS, learning_rate=0.1)


def test_a_layer_that_is_replaced_after_the_cut_is_noticed():
    model = Tagger()
    graph = ipu_lm.to_graph(model, TAGS, loss=tag_loss)
    model.head = nn.Linear(6, 3)
    with pytest.raises(ipu_lm.UserError, match="call to_graph again"):
        ipu_lm.train(graph, TAGS, learning_rate=0.1, **CPU)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5", "vit"])
def test_a_model_in_bfloat16_is_cut_and_trains_close_to_float32(family):
    model, rows = build(family).bfloat16(), examples(family)
    graph = ipu_lm.to_graph(model, rows)

    wide, narrow = (
        ipu_lm.train(graph, rows, learning_rate=0, precision=precision, **CPU).losses[0]
        for precision in ("float32", "bfloat16")
    )

    assert narrow == pytest.approx(wide, rel=0.02) and narrow != wide
    assert model.dtype == torch.bfloat16


def test_a_cache_that_only_the_configuration_asks_for_is_turned_off():
    class Caching(Tagger):
        config = types.SimpleNamespace(use_cache=True)

        def forward(self, input_ids, **options):
            assert options == {"use_cache": False}
            return super().forward(input_ids)

    assert "loss" in ipu_lm.to_graph(Caching(), TAGS, loss=tag_loss).outputs
