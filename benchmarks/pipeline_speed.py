"""Our pipeline orders over two one-thread processes, beside `torch.distributed.pipelining`'s.

Every contender trains on the same SQuAD examples, two in each micro-batch, and they take turns in
one pair of processes. The baseline is Transformers' model, on the examples sorted by length. Its
stages must exchange tensors of one shape, so only those are padded: each stage trims a micro-batch
to its longest example before it computes.
"""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.support.arguments import BASE, TINY, Parser
from benchmarks.support.baseline import by_length, collate, fused_adamw, load_model, unpack_examples
from benchmarks.support.ours import RATE, Streams, squad_job
from benchmarks.support.processes import in_joined_processes, seconds_together
from benchmarks.support.turns import Timing
from ipu_lm.backends.session import Session, open_target
from ipu_lm.core import distributed
from ipu_lm.core.state import State
from ipu_lm.program.planner import plan_program

ORDERS = ["zero_bubble", "1f1b", "interleaved"]
# Each of torch's schedules, with the process that runs each part of the model.
SCHEDULES = {
    **dict.fromkeys(["GPipe", "1F1B"], (0, 1)),
    **dict.fromkeys(["Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"], (0, 1, 0, 1)),
    **dict.fromkeys(["ZBVZeroBubble", "DualPipeV"], (0, 1, 1, 0)),
}


class PartOfBert(nn.Module):
    def __init__(self, model: Any, index: int, parts: int, is_half: bool = False) -> None:
        super().__init__()
        layers, self.is_half = model.bert.encoder.layer, is_half
        self.embeddings = model.bert.embeddings if index == 0 else None
        self.layers = layers[len(layers) * index // parts : len(layers) * (index + 1) // parts]
        self.head = model.qa_outputs if index == parts - 1 else None

    def forward(self, inputs: Tensor, token_type_ids: Tensor, attention_mask: Tensor) -> Tensor:
        longest = int(attention_mask.sum(1).max())
        hidden, real = inputs[:, :longest], attention_mask[:, None, None, :longest].bool()
        mask = None if real.all() else torch.where(real, 0.0, -1e9)
        padding = (0, 0, 0, inputs.shape[1] - longest)
        with torch.autocast("cpu", torch.bfloat16, self.is_half):
            if self.embeddings is not None:
                types = token_type_ids[:, :longest]
                hidden = self.embeddings(input_ids=hidden, token_type_ids=types)
            for layer in self.layers:
                result = layer(hidden, mask)
                hidden = result[0] if isinstance(result, tuple) else result
            if self.head is None:
                return functional.pad(hidden.float(), padding)
            return functional.pad(self.head(hidden).float(), padding, value=-1e9)


def torch_steps(
    name: str, schedules: Sequence[str], streams: Streams, precision: str
) -> dict[str, Callable[[], None]]:
    """A step under each schedule. They share one model, and those placed alike an optimiser."""
    from torch.distributed import pipelining

    model, batch = load_model(name).train(), collate(by_length(unpack_examples(streams)))
    shared = {name: batch[name] for name in ("token_type_ids", "attention_mask")}
    labels = torch.stack([batch["start_positions"], batch["end_positions"]], dim=1)

    @lru_cache(maxsize=None)
    def placed(places: Sequence[int]) -> tuple[dict[int, nn.Module], list[Any], Any]:
        own = [index for index, rank in enumerate(places) if rank == distributed.rank()]
        parts = {i: PartOfBert(model, i, len(places), precision == "bfloat16") for i in own}
        parameters = [tensor for part in parts.values() for tensor in part.parameters()]
        return dict(parts), parameters, fused_adamw(parameters)

    def step_of(kind: str) -> Callable[[], None]:
        count, (parts, parameters, optimizer) = len(SCHEDULES[kind]), placed(SCHEDULES[kind])
        cpu = torch.device("cpu")
        stages = [pipelining.PipelineStage(part, i, count, cpu) for i, part in parts.items()]
        schedule = getattr(pipelining, f"Schedule{kind}")(
            stages if count > 2 else stages[0], len(streams["input_ids"]), functional.cross_entropy
        )
        inputs = [batch["input_ids"]] if 0 in parts else []

        def step() -> None:
            schedule.step(*inputs, target=labels if count - 1 in parts else None, **shared)
            square = nn.utils.get_total_norm([tensor.grad for tensor in parameters]) ** 2
            torch.distributed.all_reduce(square)
            nn.utils.clip_grads_with_norm_(parameters, 1.0, square.sqrt())
            optimizer.step()
            optimizer.zero_grad()

        return step

    return {f"torch, {kind}": step_of(kind) for kind in schedules}


def compare(arguments: Any, streams: Streams) -> dict[str, Timing]:
    job = squad_job(arguments.model, 32, precision=arguments.precision, micro_batch_size=1)
    task, steps = job.task(), {}
    with ExitStack() as stack:
        target = stack.enter_context(open_target(job.settings.execution))
        for order in arguments.orders:
            settings = dataclasses.replace(
                job.settings.execution,
                schedule="pipelined",
                data_parallel=1,
                pipeline_order=order,
            )
            rows, optimizer = arguments.micro_batches, job.settings.optimizer
            program = plan_program(task.graph, target, settings, rows=rows, optimizer=optimizer)
            # While a session is open, glibc keeps freed memory for the baseline too.
            session = Session(task.graph, program, target, State(task.initial_weights(None)))
            stack.enter_context(session)
            steps[f"ipu-lm, {order}"] = partial(session.run, {**streams, "learning_rate": RATE})
        steps.update(torch_steps(arguments.model, arguments.schedules, streams, target.precision))
        timings = {name: Timing() for name in steps}
        for number in range(arguments.rounds + 1):
            for name, step in steps.items():
                seconds = seconds_together(step)
                timings[name].seconds += [seconds] if number else []
                if distributed.rank() == 0:
                    label = f"round {number}" if number else "warm-up"
                    print(f"{label}: {name} {seconds:.2f} s", flush=True)
    return timings


def main() -> None:
    parser = Parser(__doc__)
    parser.option("model", BASE, "a BERT checkpoint's name or folder", quick=TINY)
    parser.option("precision", "float32", "of both sides", choices=("float32", "bfloat16"))
    parser.option("micro_batches", 4, "in a step")
    parser.option("rounds", 3, "timed steps, after one to warm up", quick=1)
    parser.option("orders", ORDERS, "ours", quick=ORDERS[:2], choices=ORDERS)
    parser.option("schedules", list(SCHEDULES), "torch's", quick=["1F1B"], choices=SCHEDULES)
    arguments = parser.parse()

    (step,) = squad_job(arguments.model, 16 * arguments.micro_batches).steps(1)
    pairs = np.flatnonzero(np.count_nonzero(step["label_weights"], axis=1) == 2)
    chosen = pairs[np.linspace(0, len(pairs) - 1, arguments.micro_batches).astype(int)]
    streams = {name: stream[chosen] for name, stream in step.items()}
    timings = in_joined_processes(2, compare, arguments, streams)

    samples, tokens = 2 * len(chosen), np.count_nonzero(streams["segment_ids"])
    print(
        f"\n{arguments.model}, {arguments.precision}, {samples} examples of {tokens} tokens in all"
    )
    print(f"{'':32}{'samples/s':>12}{'time':>9}{'(range)':>15}")
    for name, timing in timings.items():
        ratios = timing.ratios(next(iter(timings.values())))
        spread = f"({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{name:32}{timing.rate(samples):12.2f}{np.median(ratios):8.2f}x{spread:>15}")


if __name__ == "__main__":
    main()
