"""`ipu_lm.train` has what a task has: a folder, rate settings, validation and a stop."""

import copy
import os
import random
import signal
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ipu_lm
from ipu_lm import UserError
from ipu_lm.training.run_folder import RunFolder
from tests.api.models import BACKENDS, Head, Middle, arrays, classifier, tensors
from tests.api.test_train import ADAM, RATES, Stream, plain_torch, records
from tests.runs import log_of, weights_of
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")

USUAL = {"learning_rate": 0.05, "global_batch_size": 4, "backend": "cpu", "wandb": False}
HELD_OUT = {name: array[11:] for name, array in arrays(50).items()}
# The better the model learns, the worse it does on these.
WRONG = {**HELD_OUT, "label": (HELD_OUT["label"] + 1) % 3}


def train(graph, data, **settings):
    return ipu_lm.train(graph, data, **{**USUAL, **settings})


def with_dropout():
    torch.manual_seed(0)
    return classifier(middle=Middle(nn.Dropout(0.4)))


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, noise=0.1):
        self.examples, self.noise, self.threads = records(), noise, set()

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        noise = torch.randn(5) + np.random.randn() + random.random()
        example = self.examples[index]
        return torch.tensor(example["features"]) + self.noise * noise, example["label"]


def at_step(step, action):
    return lambda update: update.step == step and action()


def interrupt():
    signal.raise_signal(signal.SIGINT)


DATA = {
    "arrays": arrays,
    "random data set": Noisy,
    "stream": Stream,
    "shuffling loader": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "seeded loader": lambda: DataLoader(
        Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
}


@pytest.mark.parametrize("stop", [3, 5], ids=["between epochs", "inside one"])
@pytest.mark.parametrize("data", DATA)
def test_a_stopped_run_ends_with_the_unbroken_runs_weights(data, stop):
    common = {"epochs": 3, "validation": Noisy(), "eval_steps": 2}
    unbroken, graph, fresh = with_dropout(), with_dropout(), with_dropout()
    seed_everything(1)
    expected = train(unbroken, DATA[data](), **common)
    assert set(os.listdir()) <= {"cache"}

    seed_everything(1)
    with pytest.raises(KeyboardInterrupt):
        train(graph, DATA[data](), output_dir="run", on_step=at_step(stop, interrupt), **common)
    seed_everything(2)
    assert train(fresh, DATA[data](), output_dir=Path("run"), **common) == expected
    assert_same_tensors(fresh.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    assert [line["loss"] for line in log_of()] == expected.losses and len(expected.losses) == 9

    # A finished run gives its weights again.
    assert train(graph, DATA[data](), output_dir="run", **common) == expected
    assert_same_tensors(graph.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_error_in_the_callback_is_saved_and_the_same_graph_goes_on(backend):
    common = {"steps": 4, "precision": "float32", **BACKENDS[backend]}
    unbroken, graph = classifier(), classifier()
    train(unbroken, arrays(), **common)
    with pytest.raises(ZeroDivisionError):
        train(graph, arrays(), output_dir="run", on_step=at_step(2, lambda: 1 / 0), **common)
    assert os.listdir("run/checkpoints") == ["step-2"]
    train(graph, arrays(), output_dir="run", **common)
    assert_same_tensors(graph.state_dict(), unbroken.state_dict())


def test_a_bad_example_loses_no_training():
    with pytest.raises(UserError, match="example 9"):
        train(classifier(), iter([*records()[:9], "text"]), output_dir="run")
    assert os.listdir("run/checkpoints") == ["step-2"]


class Flaky(Noisy):
    """It fails once, halfway through the batch after it is armed."""

    countdown = -1

    def arm(self):
        self.countdown = 3

    def __getitem__(self, index):
        self.countdown -= 1
        if self.countdown == 0:
            raise OSError("the disk hiccuped")
        return super().__getitem__(index)


def test_a_read_that_fails_halfway_leaves_the_random_numbers_for_the_next_try():
    unbroken, graph, data = classifier(), classifier(), Flaky()
    seed_everything(1)
    expected = train(unbroken, data)
    seed_everything(1)
    with pytest.raises(OSError, match="hiccuped"):
        train(graph, data, output_dir="run", on_step=at_step(1, data.arm))
    assert train(graph, data, output_dir="run") == expected


def test_running_out_of_rates_loses_no_training():
    with pytest.raises(UserError, match="too few for 3 steps"):
        train(classifier(), Stream(), learning_rate=RATES[:2], output_dir="run")
    assert os.listdir("run/checkpoints") == ["step-2"]


def test_a_newly_built_graph_gets_the_frozen_weights_that_the_run_trained_with():
    first, second = classifier(), classifier()
    nn.init.normal_(second.stages[0].linear.weight)
    for graph in first, second:
        graph.stages[0].requires_grad_(False)
        train(graph, arrays(), output_dir="run")
    assert_same_tensors(second.state_dict(), first.state_dict(), atol=0, rtol=0)


def test_frozen_weights_keep_their_type_in_a_checkpoint():
    narrow, wide = classifier(), classifier()
    narrow.stages[0].linear.bfloat16().requires_grad_(False)
    wide.stages[0].linear.bfloat16().float().requires_grad_(False)
    train(narrow, arrays(), output_dir="run")
    train(wide, arrays())
    torch.testing.assert_close(narrow.state_dict(), wide.state_dict(), check_dtype=False)
    saved = weights_of("run")["stem.linear.weight"]
    torch.testing.assert_close(saved, narrow.stages[0].linear.weight, atol=0, rtol=0)


def test_a_graph_with_other_buffers_does_not_continue_a_run():
    graph = classifier()
    train(graph, arrays(), output_dir="run")
    graph.stages[0].scale = graph.stages[0].scale.flip(0)
    with pytest.raises(UserError, match=r"stem\.scale has changed"):
        train(graph, arrays(), output_dir="run")


def test_weights_that_overflow_in_one_layer_reach_no_layer_of_the_graph():
    graph = classifier()
    graph.stages[2].linear.bias.data[:] = 3.3e38
    before = copy.deepcopy(graph.state_dict())
    overflowing = {"learning_rate": 3e37, "bias_correction": False}
    with pytest.raises(UserError, match="is not finite"):
        train(graph, arrays(), steps=1, **overflowing)
    assert_same_tensors(graph.state_dict(), before, atol=0, rtol=0)


def test_calling_again_leaves_the_users_own_scores_in_the_folder():
    train(classifier(), Stream(), output_dir="run")
    Path("run/metrics.json").write_text("mine")
    train(classifier(), Stream(), output_dir="run")
    assert Path("run/metrics.json").read_text() == "mine"


def test_max_hours_stops_and_resume_from_goes_further():
    with pytest.raises(KeyboardInterrupt):
        train(with_dropout(), arrays(), output_dir="run", max_hours=1e-9)
    unbroken, graph = with_dropout(), with_dropout()
    expected = train(unbroken, arrays(), steps=5).losses
    assert train(graph, arrays(), resume_from="run", output_dir="b", steps=5).losses == expected[1:]
    assert_same_tensors(graph.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": {**arrays(), "label": arrays()["label"][::-1]}}, "data .* has changed"),
        ({"learning_rate": RATES[1:]}, "rate of step 3 was 0.02 and is now 0.04"),
        ({"shuffle": False}, "shuffle was True"),
        ({"epochs": 2}, "--resume_from run"),
        ({"graph": classifier(2)}, "middle.linear"),
    ],
)
def test_a_folder_is_not_continued_as_another_run(change, message):
    call = {"graph": classifier(), "data": arrays(), "learning_rate": RATES, "output_dir": "run"}
    train(**call)
    with pytest.raises(UserError, match=message):
        train(**{**call, **change})


def test_a_data_sets_random_numbers_leave_dropout_alone():
    plain, graph, data = with_dropout(), with_dropout(), Noisy(noise=0)
    recomputed = {"epochs": 2, "layers_per_phase": 1, "offload": "disk", "micro_batch_size": 1}
    train(plain, arrays(), **recomputed)
    train(graph, data, **recomputed)
    assert_same_tensors(graph.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert data.threads == {threading.current_thread()}


def test_the_rate_settings_shape_a_number_as_transformers_does():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.05)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 6).lr_lambdas[0]
    updates = []
    train(
        classifier(), arrays(), epochs=2, warmup_steps=2, function="cosine", on_step=updates.append
    )
    assert [u.learning_rate for u in updates] == pytest.approx(
        [0.05 * schedule(t) for t in range(6)]
    )


def mean_loss(graph, data, weights=1):
    losses = copy.deepcopy(graph).eval()(**tensors(data))["loss"].detach().numpy()
    return np.average(losses, weights=weights * np.ones(len(losses)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_validation_gives_the_weighted_mean_loss_and_keeps_the_best_weights(backend):
    graph, weights = classifier(), np.arange(39) % 4
    validation = {**WRONG, "label_weights": weights}
    result = train(
        graph, arrays(), epochs=4, validation=validation, precision="float32", **BACKENDS[backend]
    )
    assert [line["step"] for line in result.validations] == [3, 6, 9, 12]
    best = min(result.validations, key=lambda line: line["loss"])
    assert result.best_step == best["step"] < 12
    assert mean_loss(graph, WRONG, weights) == pytest.approx(best["loss"], abs=1e-5)


@pytest.mark.parametrize(("greater_is_better", "choose"), [(None, max), (False, min)])
def test_a_users_metric_chooses_the_weights(greater_is_better, choose):
    def margin(outputs, inputs):
        right = outputs["logits"][np.arange(39), inputs["label"]]
        return {"margin": right.mean(), "rows": len(right)}

    graph, options = classifier(), {"metric": margin, "greater_is_better": greater_is_better}
    result = train(graph, arrays(), steps=5, validation=HELD_OUT, eval_steps=2, **options)
    assert [list(line) for line in result.validations] == [["step", "margin", "rows", "loss"]] * 3
    best = choose(result.validations, key=lambda line: line["margin"])
    assert result.best_step == best["step"]
    assert margin(ipu_lm.predict(graph, HELD_OUT), HELD_OUT)["margin"] == pytest.approx(
        best["margin"]
    )


def scripted(*scores):
    """A metric that gives each set of weights the next score, and the same one if asked again."""
    known = {}
    return lambda outputs, _: scores[known.setdefault(outputs["logits"].tobytes(), len(known))]


def test_early_stopping_counts_ties_and_nan_across_a_resume_and_is_final():
    metric = scripted(1, 0, 3, 3, float("nan"), 2, 9)
    common = {"validation": HELD_OUT, "metric": metric, "eval_steps": 1, "output_dir": "run"}
    with pytest.raises(KeyboardInterrupt):
        stop = at_step(5, interrupt)
        train(classifier(), arrays(), steps=9, early_stopping_patience=3, on_step=stop, **common)
    for patience in 3, None:
        result = train(classifier(), arrays(), steps=9, early_stopping_patience=patience, **common)
        assert (len(result.losses), result.best_step) == (6, 4)


def test_a_kill_between_saving_the_best_and_logging_it_uses_up_no_patience():
    common = {"steps": 4, "validation": HELD_OUT, "metric": scripted(1, 2, 3, 4), "eval_steps": 1}
    common.update(output_dir="run", early_stopping_patience=1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "note_validation", lambda *_: 1 / 0)
        train(classifier(), arrays(), **common)
    assert train(classifier(), arrays(), **common).best_step == 4


def test_the_best_weights_are_scored_again_under_a_changed_metric():
    common = {"steps": 3, "validation": HELD_OUT, "eval_steps": 1, "output_dir": "run"}
    with pytest.raises(KeyboardInterrupt):
        train(classifier(), arrays(), metric=scripted(100), on_step=at_step(2, interrupt), **common)
    assert train(classifier(), arrays(), metric=scripted(0.1, 0.3, 0.2), **common).best_step == 2


def test_device_iterations_move_no_validation_or_are_refused():
    common = {"steps": 8, "validation": HELD_OUT, "eval_steps": 3}
    expected = train(classifier(), arrays(), **common)
    assert train(classifier(), arrays(), device_iterations=2, **common) == expected
    with pytest.raises(UserError, match="cannot validate every 3; use --device_iterations 1"):
        train(classifier(), arrays(), device_iterations=2, **common, **BACKENDS["poptorch"])


@pytest.mark.parametrize("output_dir", [None, "run"])
def test_a_diverged_run_raises_and_leaves_the_graph_usable(output_dir):
    torch.manual_seed(0)
    graph = classifier(head=Head(lambda losses: losses.exp().exp()))
    before = copy.deepcopy(graph.state_dict())
    with pytest.raises(UserError, match="5 updates in a row"):
        train(graph, arrays(), learning_rate=1e3, steps=12, output_dir=output_dir)
    assert_same_tensors(graph.state_dict(), before, atol=0, rtol=0)


def test_a_short_run_that_skips_every_update_raises_too():
    graph = classifier(head=Head(lambda losses: (losses * 0).sqrt()))
    for _ in "first", "again":
        with pytest.raises(UserError, match="2 updates in a row"):
            train(graph, arrays(), learning_rate=0.1, steps=2, output_dir="run")


def hub_data_set():
    return datasets.Dataset.from_list([{**each, "text": "spare", "id": 7} for each in records()])


@pytest.mark.parametrize(
    "make_data",
    [
        hub_data_set,
        lambda: hub_data_set().with_format("torch"),
        lambda: hub_data_set().to_iterable_dataset(),
        lambda: DataLoader(hub_data_set(), 4),
        lambda: DataLoader(TensorDataset(*tensors(arrays()).values()), 4),
        lambda: DataLoader(Stream(), 4),
        lambda: DataLoader(records(), batch_sampler=[range(4), range(4, 8), range(8, 11)]),
    ],
    ids=["data set", "as tensors", "streamed", "loaded", "tuples", "loaded stream", "sampler"],
)
def test_hub_data_sets_and_loaders_give_plain_torchs_losses(make_data):
    _, expected = plain_torch(classifier(), arrays(), RATES)
    result = train(classifier(), make_data(), learning_rate=RATES, epochs=2, shuffle=False, **ADAM)
    assert result.losses == pytest.approx(expected, abs=1e-5)


def test_a_loader_of_lists_is_not_transposed_when_it_is_square():
    found = ipu_lm.predict(classifier(), DataLoader(records()[:10], 5), backend="cpu")["logits"]
    expected = classifier()(**tensors(arrays(10)))["logits"].detach()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": RATES, "warmup_steps": 1}, "warmup_steps shapes a learning_rate"),
        ({"data": Stream(), "warmup_steps": 1}, "needs the run's length"),
        ({"eval_steps": 2}, "need validation data"),
        ({"validation": HELD_OUT, "greater_is_better": True}, "goes with a metric"),
        ({"validation": {"features": HELD_OUT["features"]}}, "validation: the data has"),
        ({"validation": HELD_OUT, "metric": "f1"}, "metric must be a function"),
        ({"validation": HELD_OUT, "metric": lambda *_: "good"}, "must return a number"),
        ({"data": DataLoader(records(), batch_sampler=[range(9)])}, "a batch of 9 rows"),
        ({"do_eval": True}, "unknown setting do_eval"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        train(classifier(), **{"data": arrays(), **settings})


def test_settings_that_need_a_folder_or_another_device_say_so(capsys):
    train(classifier(), arrays(), save_steps=1, offload="ram", early_stopping_patience=1)
    printed = capsys.readouterr().out
    assert "No effect without output_dir: save_steps\n" in printed
    assert "No effect on the cpu back end: offload" in printed
    assert "never validates: early_stopping_patience" in printed
