"""How far Graphcore's tanh GELU and norm epsilon move the logits of a model trained without them.

Transformers computes both, on the first question of each of English XQuAD's first passages.
"""

from __future__ import annotations

import torch
from torch import nn

from benchmarks.support import answering
from benchmarks.support.arguments import DISTILBERT_SQUAD, TINY, Parser
from benchmarks.support.baseline import call_model, collate, load_model
from benchmarks.support.data import XQUAD, read_paragraphs


@torch.inference_mode()
def main() -> None:
    parser = Parser(__doc__)
    parser.option("model", DISTILBERT_SQUAD, "a BERT or DistilBERT checkpoint", quick=TINY)
    parser.option("passages", 50, "how many", quick=2)
    arguments = parser.parse()

    usual = load_model(arguments.model)
    activation = "activation" if usual.config.model_type == "distilbert" else "hidden_act"
    changed = load_model(arguments.model, **{activation: "gelu_new"})
    changed.load_state_dict(usual.state_dict())  # in case the head is new
    for module in changed.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-5

    questions = [
        {**paragraph["qas"][0], "context": paragraph["context"]}
        for paragraph in read_paragraphs(XQUAD)[: arguments.passages]
    ]
    windows = answering.make_windows(arguments.model, questions)
    largest, moved = 0.0, 0
    for window in windows:
        outputs = (call_model(model, collate([window.inputs])) for model in (usual, changed))
        before, after = (torch.cat([each.start_logits, each.end_logits]) for each in outputs)
        largest = max(largest, float((before - after).abs().max()))
        moved += int((before.argmax(1) != after.argmax(1)).sum())
    print(
        f"{arguments.model}, {len(windows)} windows: no logit moved by more than {largest:.3f}, "
        f"and {moved} likeliest starts or ends moved"
    )


if __name__ == "__main__":
    main()
