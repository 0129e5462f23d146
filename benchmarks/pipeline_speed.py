"""A SQuAD pipeline over two one-thread processes, beside `torch.distributed.pipelining`.

The baseline is Transformers' model cut in half, under `Schedule1F1B`, on the same examples sorted
by length. Its stages must exchange tensors of one shape, so only those are padded: each stage trims
a micro-batch to its longest example before it computes.
"""

from __future__ import annotations

import argparse
import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.support.arguments import BASE, TINY, Parser
from benchmarks.support.baseline import (
    Examples,
    by_length,
    collate,
    fused_adamw,
    load_model,
    unpack_examples,
)
from benchmarks.support.ours import squad_job
from benchmarks.support.turns import Contender, Round, print_comparison, take_turns
from ipu_lm.core import distributed

_joined = ExitStack()  # open for the life of a contender's process


class HalfOfBert(nn.Module):
    def __init__(self, model: Any, first: bool) -> None:
        super().__init__()
        layers = model.bert.encoder.layer
        middle = len(layers) // 2
        self.embeddings = model.bert.embeddings if first else None
        self.layers = layers[:middle] if first else layers[middle:]
        self.head = None if first else model.qa_outputs

    def forward(self, inputs: Tensor, token_type_ids: Tensor, attention_mask: Tensor) -> Tensor:
        longest = int(attention_mask.sum(1).max())
        hidden, real = inputs[:, :longest], attention_mask[:, None, None, :longest].bool()
        if self.embeddings is not None:
            hidden = self.embeddings(input_ids=hidden, token_type_ids=token_type_ids[:, :longest])
        mask = None if real.all() else torch.where(real, 0.0, -1e9)
        for layer in self.layers:
            result = layer(hidden, mask)
            hidden = result[0] if isinstance(result, tuple) else result
        padding = (0, 0, 0, inputs.shape[1] - longest)
        if self.head is None:
            return functional.pad(hidden, padding)
        return functional.pad(self.head(hidden), padding, value=-1e9)


def torch_pipelining(name: str, steps: Sequence[Examples], micro_batch: int, length: int) -> Round:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    index = distributed.rank()
    half = HalfOfBert(load_model(name), first=index == 0).train()
    stage = PipelineStage(half, index, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, len(steps[0]) // micro_batch, functional.cross_entropy)
    optimizer = fused_adamw(half.parameters())

    def run_step(step: int) -> None:
        batch = collate(by_length(steps[step]), length)
        streams = {name: batch[name] for name in ("token_type_ids", "attention_mask")}
        if index == 0:
            schedule.step(batch["input_ids"], **streams)
        else:
            labels = torch.stack([batch["start_positions"], batch["end_positions"]], dim=1)
            schedule.step(target=labels, **streams)
        square = nn.utils.get_total_norm([tensor.grad for tensor in half.parameters()]) ** 2
        torch.distributed.all_reduce(square)
        nn.utils.clip_grads_with_norm_(half.parameters(), 1.0, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def on_two_threads(contender: Contender) -> Round:
    torch.set_num_threads(2)
    return contender()


def in_two_processes(contender: Contender) -> Round:
    """This process is the first stage. It starts the second, and tells it when to step."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", RANK="0")
    command = [sys.executable, "-m", "benchmarks.pipeline_speed", "--second_stage"]
    orders = subprocess.Popen(command, stdin=subprocess.PIPE, env={**os.environ, "RANK": "1"}).stdin
    assert orders is not None

    def tell(order: Any) -> None:
        pickle.dump(order, orders)
        orders.flush()

    tell(contender)
    run_stage = start_stage(contender)

    def run_step(step: int) -> None:
        tell(step)
        run_stage(step)

    return run_step


def be_second_stage() -> None:
    run_stage = start_stage(pickle.load(sys.stdin.buffer))
    while sys.stdin.buffer.peek():
        run_stage(pickle.load(sys.stdin.buffer))
    os._exit(0)  # The first stage has gone, so there is no group to leave.


def start_stage(contender: Contender) -> Round:
    torch.set_num_threads(1)
    _joined.enter_context(distributed.join_processes("cpu"))
    run_step = contender()
    distributed.barrier()

    def run_stage(step: int) -> None:
        run_step(step)
        distributed.barrier()  # A step ends when both have updated.

    return run_stage


def main() -> None:
    parser = Parser(__doc__)
    parser.option("model", BASE, "a BERT checkpoint's name or folder", quick=TINY)
    parser.option("batch", 32, "examples a step", quick=4)
    parser.option("rounds", 3, "timed steps, after one to warm up", quick=1)
    parser.option("micro_batch", 1, "our pipeline's, in packed rows")
    parser.option("baseline_micro_batch", 2, "in examples")
    parser.add_argument("--second_stage", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse()
    if arguments.second_stage:
        be_second_stage()
    model, batch, rounds = arguments.model, arguments.batch, arguments.rounds
    if batch % arguments.baseline_micro_batch:
        parser.error("--baseline_micro_batch must divide --batch")

    single = squad_job(model, batch)
    pipelined = squad_job(
        model, batch, schedule="pipelined", data_parallel=1, micro_batch_size=arguments.micro_batch
    )
    steps = [unpack_examples(streams) for streams in single.steps(rounds + 1)]
    length = max(len(example["input_ids"]) for step in steps for example in step)
    baseline = partial(torch_pipelining, model, steps, arguments.baseline_micro_batch, length)
    contenders = {
        "ipu-lm, 2 processes": partial(in_two_processes, partial(pipelined.contender, rounds)),
        "torch pipelining, 2 processes": partial(in_two_processes, baseline),
        "ipu-lm, 1 process": partial(on_two_threads, partial(single.contender, rounds)),
    }
    torch.set_num_threads(2)
    timings = take_turns(contenders, rounds)
    print_comparison(f"{model}, batch {batch}", timings, "samples", batch)
    print("A pipeline's peak memory is that of its first process.")


if __name__ == "__main__":
    main()
