"""Contenders that take turns, so that a machine's changing speed touches them all alike."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Callable, Mapping, Sequence

import torch

from benchmarks.support.processes import fresh_process, in_fresh_process, peak_memory
from ipu_lm.core.cpu import this_cpu

Round = Callable[[int], Any]  # does the numbered round's work; round 0 warms up
Contender = Callable[[], Round]  # called once, in a process of its own, and not timed

_LONGEST_PAUSE_SECONDS = 5
_prepared: dict[str, Round] = {}  # in a contender's process


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)  # of each round but the warm-up
    peak: int = 0  # bytes: resident or, if it used a GPU, allocated there
    result: Any = None  # of the last round

    def rate(self, work: float | Sequence[float]) -> float:
        """The median of each round's work a second."""
        amounts = work if isinstance(work, Sequence) else [work] * len(self.seconds)
        return median(amount / seconds for amount, seconds in zip(amounts, self.seconds))

    def ratios(self, other: Timing) -> list[float]:
        """Round by round, since rounds differ in their work."""
        return [mine / theirs for mine, theirs in zip(self.seconds, other.seconds)]


def take_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Timing]:
    """They run one at a time: a round each to warm up, and then the rounds that count."""
    timings = {name: Timing() for name in contenders}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(fresh_process()) for name in contenders}
        for name, process in processes.items():
            print(f"preparing {name}", flush=True)
            process.submit(_prepare, name, contenders[name]).result()
        for number in range(rounds + 1):
            for name, timing in timings.items():
                played = processes[name].submit(_play, name, number)
                seconds, timing.peak, timing.result = played.result()
                if number:
                    timing.seconds.append(seconds)
                label = f"round {number}" if number else "warm-up"
                print(f"{label}: {name} {seconds:.2f} s", flush=True)
                # The system may still be taking back this one's memory, at the next one's cost.
                time.sleep(min(seconds / 5, _LONGEST_PAUSE_SECONDS))
    return timings


def print_comparison(
    title: str, timings: Mapping[str, Timing], unit: str, work: float | Sequence[float]
) -> None:
    """Each contender's `work` a second, its time as a multiple of the first's, and its memory."""
    first = next(iter(timings.values()))
    machine = f"{torch.get_num_threads()} threads of {this_cpu().name}"
    print(f"\n{title}; {machine}, median of {len(first.seconds)} rounds")
    print(f"{'':32}{unit + '/s':>12}{'time':>9}{'(range)':>15}{'peak GiB':>10}")
    for name, timing in timings.items():
        ratios = timing.ratios(first)
        spread = f"({min(ratios):.2f}-{max(ratios):.2f})"
        print(
            f"{name:32}{timing.rate(work):12.2f}{median(ratios):8.2f}x{spread:>15}"
            f"{timing.peak / 2**30:10.2f}"
        )


def fastest_size(sizes: Sequence[int], make_trial: Callable[[], Callable[[int], None]]) -> int:
    """The batch size with which a trial ends soonest. Each is tried twice, and its best counts.

    Trials have their own process, or the largest size would set the contender's peak memory.
    """
    return sizes[0] if len(sizes) == 1 else in_fresh_process(_try_sizes, sizes, make_trial)


def _try_sizes(sizes: Sequence[int], make_trial: Callable[[], Callable[[int], None]]) -> int:
    trial = make_trial()
    seconds = dict.fromkeys(sizes, float("inf"))
    for size in [*sizes, *reversed(sizes)]:
        seconds[size] = min(seconds[size], _timed(trial, size)[0])
    best = min(sizes, key=seconds.__getitem__)
    trials = ", ".join(f"{size} in {each:.2f} s" for size, each in seconds.items())
    print(f"  the fastest batch size is {best} ({trials})", flush=True)
    return best


def _timed(function: Callable[[int], Any], argument: int) -> tuple[float, Any]:
    _wait_for_gpu()
    began = time.perf_counter()
    result = function(argument)
    _wait_for_gpu()
    return time.perf_counter() - began, result


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _prepare(name: str, contender: Contender) -> None:
    _prepared[name] = contender()


def _play(name: str, number: int) -> tuple[float, int, Any]:
    seconds, result = _timed(_prepared[name], number)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else peak_memory()
    return seconds, peak, result
