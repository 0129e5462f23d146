"""What the figures rest on: the FLOP count, the ratios, and baselines that do the same work."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForQuestionAnswering

from benchmarks import squad_speed
from benchmarks.pipeline_speed import PartOfBert
from benchmarks.support import answering, products
from benchmarks.support.baseline import Baseline, collate
from benchmarks.support.turns import Timing, print_comparison
from graphs.encoder import EncoderConfig

ENCODER = EncoderConfig(vocab_size=50, hidden_size=8, layers=2, heads=2, feed_forward_size=24)
LENGTHS = (9, 3, 14, 6, 5)


def small_bert():
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=ENCODER.vocab_size,
        hidden_size=ENCODER.hidden_size,
        num_hidden_layers=ENCODER.layers,
        num_attention_heads=ENCODER.heads,
        intermediate_size=ENCODER.feed_forward_size,
        attn_implementation="eager",
    )
    return BertForQuestionAnswering(config).eval()


def examples():
    random = np.random.default_rng(0)
    return [
        {"input_ids": random.integers(1, 50, size), "start_positions": 1, "end_positions": size - 1}
        for size in LENGTHS
    ]


def test_useful_flops_are_what_torch_counts_for_unpadded_examples():
    counting = pytest.importorskip("torch.utils.flop_counter")
    encoder = small_bert().bert.encoder
    with counting.FlopCounterMode(display=False) as counter:
        for length in LENGTHS:
            hidden = torch.randn(1, length, ENCODER.hidden_size, requires_grad=True)
            encoder(hidden * 1)[0].sum().backward()
    assert squad_speed.useful_flops(LENGTHS, asdict(ENCODER)) == counter.get_total_flops()


def test_ratios_are_taken_round_by_round(capsys):
    """From the medians, they would be 1.5 and 100%."""
    timings = {"ours": Timing([1, 2, 4]), "theirs": Timing([3, 2, 12])}
    print_comparison("", timings, "samples", 8)
    assert capsys.readouterr().out.splitlines()[-1].split()[1:3] == ["2.67", "3.00x"]
    limits = {"one": Timing([1, 9, 2]), "other": Timing([9, 4, 9])}
    products.print_useful_rates({"ours": timings["ours"]}, [4, 8, 8], limits, 8)
    assert capsys.readouterr().out.splitlines()[-1].split()[2] == "50.0%"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_baseline_computes_in_its_precision_and_updates_float32_weights(precision):
    model, types = small_bert(), set()
    before = model.qa_outputs.weight.clone()
    model.qa_outputs.register_forward_hook(lambda module, inputs, output: types.add(output.dtype))
    Baseline(lambda: model, 2, precision=precision).contender([examples()])(0)
    assert types == {getattr(torch, precision)}
    assert model.qa_outputs.weight.dtype == torch.float32
    assert not torch.equal(model.qa_outputs.weight, before)


def test_the_baselines_micro_batches_add_up_to_the_whole_step():
    whole, parts = small_bert(), small_bert()
    whole(**collate(examples(), 16)).loss.backward()
    Baseline(small_bert, pad_to=16).backward(parts, examples(), 2)
    for expected, found in zip(whole.parameters(), parts.parameters()):
        torch.testing.assert_close(found.grad, expected.grad)


def test_the_pipelines_baseline_is_the_whole_model_in_halves():
    model, batch = small_bert(), collate(examples(), 16)
    ids, real = batch["input_ids"], batch["attention_mask"]
    logits = ids
    for index in range(2):
        logits = PartOfBert(model, index, 2)(logits, torch.zeros_like(ids), real)
    expected = model(ids, attention_mask=real).start_logits
    torch.testing.assert_close(logits[..., 0][real.bool()], expected[real.bool()])


def test_the_baselines_spans_are_the_best_inside_the_passage():
    torch.manual_seed(0)
    starts, ends = torch.randn(2, 8, 18)
    in_passage = (torch.arange(18) >= 5).expand(8, -1)
    for row, (_, first, last) in enumerate(answering.best_spans(starts, ends, in_passage)):
        spans = [(start, end) for start in range(5, 18) for end in range(start, 18)]
        assert (first, last) == max(spans, key=lambda s: starts[row, s[0]] + ends[row, s[1]])
