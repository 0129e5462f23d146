import copy
import itertools
import re
import signal

import numpy as np
import pandas
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import graphs
import ipu_lm
from ipu_lm import UserError
from ipu_lm.core import distributed
from ipu_lm.emulator import machine
from tests.api.models import BACKENDS, CLASSES, Head, Middle, arrays, classifier, tensors
from tests.support import assert_same_tensors, random_rows, small_graph, train_unsplit

RATES = [0.03, 0.01, 0.02, 0.04, 0.01, 0.02]
ADAM = {"epsilon": 1e-3, "weight_decay": 0, "gradient_clipping": 0}
CPU = BACKENDS["cpu"]


def plain_torch(graph, data, rates, weights=None):
    """Batches of four, in order, under a mean loss. Returns the weights and the losses."""
    model, losses = copy.deepcopy(graph), []
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    for rate, start in zip(rates, itertools.cycle(range(0, len(data["label"]), 4))):
        rows = slice(start, start + 4)
        each = model(**{name: values[rows] for name, values in tensors(data).items()})["loss"]
        loss = each.mean() if weights is None else each @ weights[rows] / weights[rows].sum()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses


def train(graph, data, **settings):
    usual = {"learning_rate": RATES, "global_batch_size": 4, "shuffle": False, "backend": "cpu"}
    return ipu_lm.train(graph, data, **{**usual, **ADAM, **settings}).losses


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("backend", BACKENDS)
def test_learns_what_plain_torch_does(backend, stages, capsys):
    graph, data = classifier(stages), arrays()
    weights, expected = plain_torch(graph, data, RATES)
    losses = train(graph, data, epochs=2, precision="float32", **BACKENDS[backend])
    assert losses == pytest.approx(expected, abs=1e-5)
    assert_same_tensors(graph.state_dict(), weights)
    assert f"Back end: {backend}" in capsys.readouterr().out


@pytest.mark.parametrize("backend", BACKENDS)
def test_half_precision_takes_float_inputs_and_spares_frozen_weights(backend):
    graph, data = classifier(), arrays()
    frozen = graph.middle.linear.weight.requires_grad_(False).clone()
    _, expected = plain_torch(graph, data, RATES)
    precision = "bfloat16" if backend == "cpu" else "float16"
    losses = train(graph, data, epochs=2, precision=precision, **BACKENDS[backend])
    assert losses == pytest.approx(expected, abs=0.02)
    assert losses != pytest.approx(expected, abs=1e-6)
    assert torch.equal(graph.middle.linear.weight, frozen)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(records())


def records():
    data = arrays()
    return [{"label": int(y), "features": list(x)} for x, y in zip(data["features"], data["label"])]


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: tensors(arrays()),
        lambda: TensorDataset(*tensors(arrays()).values()),
        records,
        Stream,
        lambda: pandas.DataFrame(records(), index=range(11, 0, -1)),
    ],
    ids=["tensors", "tuples", "records", "stream", "frame"],
)
def test_every_form_of_data_gives_the_same(make_data):
    _, expected = plain_torch(classifier(), arrays(), RATES)
    assert train(classifier(), make_data(), epochs=2) == pytest.approx(expected, abs=1e-5)


def test_a_generator_is_read_once():
    _, expected = plain_torch(classifier(), arrays(), RATES[:3])
    assert train(classifier(), iter(records())) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UserError, match="the data ran out"):
        train(classifier(), iter(records()), steps=4)


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (0.01, [0.01] * 3),
        (torch.tensor(0.125), [0.125] * 3),
        (np.array(RATES), RATES[:3]),
        (lambda step: step / 8, [0, 0.125, 0.25]),
    ],
)
def test_forms_of_the_learning_rate(rate, expected):
    updates = []
    losses = train(classifier(), arrays(), learning_rate=rate, on_step=updates.append)
    assert [(u.step, u.learning_rate) for u in updates] == list(enumerate(expected, 1))
    assert losses == pytest.approx(plain_torch(classifier(), arrays(), expected)[1], abs=1e-5)


def test_the_callback_sees_outputs_without_filler():
    graph, updates = classifier(), []
    expected = graph(**tensors(arrays(3)))["logits"].detach()
    execution = {"precision": "float32", **BACKENDS["poptorch"]}
    train(graph, arrays(3), outputs=["logits"], on_step=updates.append, **execution)
    np.testing.assert_allclose(updates[0].outputs["logits"], expected, atol=1e-5)
    assert list(updates[0].outputs) == ["logits"]


def test_shuffling_follows_the_seed_and_uses_each_example_once_an_epoch():
    def order(seed):
        seen = []

        def note(update):
            distances = np.abs(update.outputs["logits"][:, None] - logits).sum(-1)
            seen.extend(distances.argmin(1).tolist())

        unlearning = {"learning_rate": 0, "outputs": ["logits"]}
        train(classifier(), arrays(), epochs=2, shuffle=True, seed=seed, on_step=note, **unlearning)
        return seen

    logits = classifier()(**tensors(arrays()))["logits"].detach().numpy()
    first, every = order(1), list(range(11))
    assert first == order(1) != order(2)
    assert first[:11] != first[11:]
    assert sorted(first[:11]) == sorted(first[11:]) == every


def test_label_weights_give_a_weighted_mean():
    weights = torch.tensor([1.0, 0, 3, 1, 2, 2, 0, 1, 0, 0, 5])
    expected, losses = plain_torch(classifier(), arrays(), RATES[:3], weights)
    graph = classifier()
    assert train(graph, {**arrays(), "label_weights": weights}) == pytest.approx(losses, abs=1e-5)
    assert_same_tensors(graph.state_dict(), expected)


def test_a_graph_that_takes_label_weights_applies_them_itself():
    graph = small_graph(layers=1)
    rows = random_rows(graph, 4)
    _, expected, _ = train_unsplit(graph, [{**rows, "learning_rate": 0.1}])
    mask = rows["label_weights"] > 0
    assert train(graph, {**rows, "label_weights": mask}) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
@pytest.mark.parametrize("ending", [KeyboardInterrupt, ZeroDivisionError])
def test_an_early_end_keeps_the_weights_and_frees_the_ipus(backend, ending):
    def stop(update):
        assert machine.attached_ipus()
        if update.step == 2 and ending is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        elif update.step == 2:
            raise ending

    graph = classifier()
    expected, _ = plain_torch(graph, arrays(), RATES[:2])
    with pytest.raises(ending) as kept_traceback:  # noqa: F841  as a notebook keeps it
        train(graph, arrays(), on_step=stop, precision="float32", **BACKENDS[backend])
    assert machine.attached_ipus() == 0
    assert_same_tensors(graph.state_dict(), expected)


X, Y = arrays().values()


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"features": X, "labels": Y}, {}, r"has \['features', 'labels'\]; expected .* 'label',"),
        ({"features": X[:, :4], "label": Y}, {}, r"float32 \[rows, 5\], got float64 \[11, 4\]"),
        ({"features": X, "label": Y / 2}, {}, r"'label': expected int64 \[rows\], got float64"),
        ({"features": X, "label": Y[:5]}, {}, "differ in their number of rows"),
        ({"features": X[:0], "label": Y[:0]}, {}, "no examples"),
        ([(X[0], 1), (X[1, :2], 1)], {}, r"example 1, stream 'features': expected float32 \[5\]"),
        ([(X[0], "cat")], {}, r"example 0, stream 'label': expected int64 \[\], got <U3"),
        (X, {}, "example 0: expected a dict or tuple"),
        (iter([]), {}, "no examples"),
        ("data.csv", {}, "must be a dict of arrays, .* not 'data.csv'"),
        (None, {}, "must be a dict of arrays"),
        (DataLoader(records(), 8), {}, "batches of 8 is a step, but global_batch_size is 4"),
        ({"features": X, "label": torch.ones(11).bfloat16()}, {}, "expected int64 .*, got float32"),
        ({**arrays(), "label_weights": -Y}, {}, "expected finite values of at least 0"),
        (arrays(), {"steps": 7}, "6 values, too few for 7 steps"),
        (arrays(), {"learning_rate": -1}, "learning rate of step 1 is -1"),
        (arrays(), {"learning_rate": "0.1"}, "a number, a sequence or a function"),
        (arrays(), {"micro_batch": 2}, "did you mean micro_batch_size"),
        (arrays(), {"outputs": ["logit"]}, r"from \['loss', 'logits'\]"),
        (arrays(), {"load": "folder"}, "load_state_dict"),
        (arrays(), {"device_iterations": 3, **BACKENDS["poptorch"]}, "this rate varies"),
    ],
)
def test_mistakes_are_named(data, settings, message):
    with pytest.raises(UserError, match=message):
        train(classifier(), data, **settings)


def test_a_setting_that_cannot_act_is_named(capsys):
    train(classifier(), arrays(), momentum=0.9, io_tiles=64)
    ipu_lm.predict(classifier(), arrays(), backend="cpu", layers_per_ipu=1, recompute=True)
    warnings = re.findall("No effect (.*)", capsys.readouterr().out)
    assert warnings == [
        "on the cpu back end: io_tiles",
        "with adamw: momentum",
        "without training: recompute",
    ]


def test_processes_must_start_from_the_same_weights(monkeypatch):
    """The first call stands for another process, whose checksums the later ones meet."""
    theirs = []

    def gather(value):
        if not (isinstance(value, tuple) and len(value) == 6):  # one for each parameter
            return [value]
        theirs.append(value)
        return [theirs[0], value]

    monkeypatch.setattr(distributed, "gather", gather)
    monkeypatch.setattr(distributed, "is_alone", lambda: False)
    graph = classifier()
    assert train(classifier(), arrays()) == train(graph, arrays())
    with pytest.raises(UserError, match="start from different weights"):
        train(graph, arrays())


def test_models_that_would_depend_on_the_micro_batch_are_refused():
    with pytest.raises(UserError, match="'head' takes a mean"):
        train(classifier(head=Head(torch.mean)), arrays())
    with pytest.raises(UserError, match="'middle' mixes rows"):
        train(classifier(middle=Middle(lambda hidden: hidden.softmax(0))), arrays())


@pytest.mark.parametrize("backend", BACKENDS)
def test_predict_needs_no_labels_and_turns_dropout_off(backend):
    graph, data = classifier(middle=Middle(torch.nn.Dropout(0.5))), arrays(70)
    expected = copy.deepcopy(graph).eval()(**tensors(data))["logits"].detach()
    found = ipu_lm.predict(graph, {"features": data["features"]}, **BACKENDS[backend])
    assert {name: array.shape for name, array in found.items()} == {"logits": (70, CLASSES)}
    np.testing.assert_allclose(found["logits"], expected, atol=1e-5 if backend == "cpu" else 1e-2)
    assert graph.training


def test_predict_refuses_to_invent_a_stream_that_matters():
    graph = classifier()
    with pytest.raises(UserError, match=r"lacks \['label'\], without which there is no 'loss'"):
        ipu_lm.predict(graph, {"features": X}, outputs=["loss"], **CPU)
    found = ipu_lm.predict(graph, iter(records()), outputs=["loss"], **CPU)["loss"]
    np.testing.assert_allclose(found, graph(**tensors(arrays()))["loss"].detach(), atol=1e-5)


def test_predict_refuses_a_stage_that_mixes_rows_but_not_batch_norm():
    with pytest.raises(UserError, match="'middle' mixes rows"):
        ipu_lm.predict(classifier(middle=Middle(lambda h: h - h.mean(0))), arrays(), **CPU)
    graph = classifier(middle=Middle(torch.nn.BatchNorm1d(8))).eval()
    found = ipu_lm.predict(graph, arrays(), **CPU)["logits"]
    np.testing.assert_allclose(found, graph(**tensors(arrays()))["logits"].detach(), atol=1e-5)


def test_no_value_is_cut_to_fit_its_stream():
    graph = classifier()
    graph.outputs["logits"] = graphs.Stream((CLASSES,), torch.int32)
    with pytest.raises(UserError, match=r"'logits' as torch.float32, but .* expects torch.int32"):
        ipu_lm.predict(graph, arrays(), **CPU)
    graph.inputs["label"] = graphs.Stream((), torch.int8)
    with pytest.raises(UserError, match=r"int8 \[rows\], which cannot hold the value 300"):
        train(graph, {"features": X, "label": Y * 0 + 300})


@pytest.mark.parametrize(
    "call", [lambda m: train(m, arrays()), lambda m: ipu_lm.predict(m, arrays()), ipu_lm.plan]
)
def test_a_bare_module_is_refused(call):
    with pytest.raises(UserError, match="expected a Graph, got Head"):
        call(Head())


def test_plan_takes_the_keywords_of_train():
    own = {"learning_rate": 0.1, "shuffle": False, "on_step": print}
    own.update(validation=arrays(), eval_steps=2, warmup_steps=1, output_dir="run")
    pod = {"backend": "popxl", "target": "pod4"}  # A CPU's plan shows the memory free just now.
    assert str(ipu_lm.plan(classifier(), **own, **pod)) == str(ipu_lm.plan(classifier(), **pod))
    with pytest.raises(UserError, match="outputs must be a list"):
        ipu_lm.plan(classifier(), outputs="logits")
