"""A Transformers model through `to_graph` gets the CPU's kernels, and its own gradients."""

import copy

import pytest
import torch
import transformers

import ipu_lm
from ipu_lm.backends.torch.kernels import attention, linear, losses
from tests.backends.torch.kernel_support import NEEDS_COMPILER

LENGTHS = [3, 12, 4, 11]
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
CONFIGS = {
    "llama": DECODER,
    "gemma2": {**DECODER, "final_logit_softcapping": 0.5, "attn_logit_softcapping": None},
    "gpt2": {**SIZES, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


def examples():
    rows = [torch.randint(1, 50, (length,)) for length in LENGTHS]
    return [{"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, -100)} for ids in rows]


def spy(monkeypatch, owner, name, note):
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *given: calls.append(note(*given)) or original(*given))
    return calls


@NEEDS_COMPILER
@pytest.mark.parametrize("family", CONFIGS)
def test_a_decoder_trains_as_it_does_alone_with_few_logits_at_a_time(family, monkeypatch):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    model, data = transformers.AutoModelForCausalLM.from_config(config), examples()
    plain, graph = copy.deepcopy(model), ipu_lm.to_graph(model, data)
    counts = [int((each["labels"][1:] != -100).sum()) for each in data]
    for each, count in zip(data, counts):
        if count:
            loss = plain(**{name: row[None] for name, row in each.items()}).loss
            (loss * count / sum(counts)).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()

    monkeypatch.setattr(losses, "POSITIONS_AT_ONCE", 5)
    products = spy(
        monkeypatch, linear, "product", lambda left, right, *_: (*left.shape[:-1], right.shape[1])
    )
    attended = spy(monkeypatch, attention, "_attend", lambda tensors, *_: tensors[0].shape[2])
    settings = {"optimizer": "sgd", "momentum": 0.0, "weight_decay": 0.0, "gradient_clipping": 0}
    ipu_lm.train(
        graph,
        data,
        learning_rate=0.1,
        steps=1,
        global_batch_size=4,
        micro_batch_size=2,
        backend="cpu",
        **settings,
    )

    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    logits = [shape for shape in products if shape[-1] == 50]
    assert logits and all(len(shape) == 2 and shape[0] <= 5 for shape in logits)
    if model.config._attn_implementation == "sdpa":
        assert attended == [12, 4], "the two long rows share a micro-batch"


def test_rows_that_are_sorted_for_speed_come_back_in_their_order():
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**SIZES, intermediate_size=8, initializer_range=1.0)
    ).eval()
    data = [{"input_ids": each["input_ids"]} for each in examples()]
    found = ipu_lm.predict(ipu_lm.to_graph(model, data), data, backend="cpu", micro_batch_size=2)
    expected = torch.cat([model(each["input_ids"][None]).logits for each in data])
    torch.testing.assert_close(torch.tensor(found["logits"]), expected, rtol=1e-4, atol=1e-4)
