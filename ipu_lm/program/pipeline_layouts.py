"""The ways to place a graph's stages on the devices of a pipeline."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Callable, Iterator, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.program.layout import Layout, consecutive
from ipu_lm.program.request import Request, divisors, flag


def pipeline_layouts(request: Request) -> list[Layout]:
    """Every layout that the settings allow, fastest first. An `auto` split is the best balanced."""
    counts = request.layer_counts("layers_per_ipu")
    if counts is not None:
        layouts = list(_variants(request, _given_sizes(request, counts)))
        _refuse_split_weights(request, layouts[0])
    else:
        layouts = list(_balanced_layouts(request))
    return sorted(layouts, key=lambda layout: _duration(request, layout))


def _head_returns(request: Request, devices: int) -> bool:
    """PopTorch keeps a weight on one IPU, so a tied head runs where the embeddings are."""
    reads = request.costs.reads
    return request.target.backend == "poptorch" and devices > 1 and bool(reads[0] & reads[-1])


def _given_sizes(request: Request, counts: Sequence[int]) -> list[int]:
    """The number of stages on each device, leaving out a head that returns to the first."""
    sizes = list(counts)
    sizes[0] += 1
    if len(request.costs.stages) > 1 and not _head_returns(request, len(counts)):
        sizes[-1] += 1
    if 0 in sizes:
        raise UserError(
            f"{flag('layers_per_ipu', counts)} leaves device {sizes.index(0)} with nothing to run; "
            "give it a layer, or use auto"
        )
    return sizes


def _variants(request: Request, sizes: Sequence[int]) -> Iterator[Layout]:
    """A split with each choice of recomputation and of where the optimiser state lives."""
    settings, training, devices = request.settings, request.training, len(sizes)
    placement = tuple(range(devices))
    if _head_returns(request, devices):
        sizes, placement = [*sizes, 1], (*placement, 0)
    order: str = settings.pipeline_order
    fewest, recomputes, offloads = 1, [False, True], ["none"]
    if request.target.backend == "poptorch":
        _check_memory_proportions(request, devices)
        order, recomputes = "lockstep", [True]
        # PopTorch compiles no pipeline that a step cannot fill.
        fewest = 2 * len(sizes) - 1 if training else len(sizes)
        offloads = ["none", "ram"] if settings.offload == "auto" else [settings.offload]
    if settings.recompute != "auto":
        recomputes = [settings.recompute]
    if not training:
        recomputes, offloads = [False], ["none"]
    batch = request.batch(devices, fewest)
    for recompute, offload in itertools.product(recomputes, offloads):
        yield Layout(
            consecutive(sizes),
            placement,
            batch,
            training,
            offload,
            order,
            recompute,
            request.moments,
        )


def _check_memory_proportions(request: Request, devices: int) -> None:
    given = len(request.settings.available_memory_proportion)
    if given not in (1, devices):
        raise UserError(
            f"--available_memory_proportion has {given} values for a pipeline of {devices} IPU(s); "
            "give one value, or one for each IPU"
        )


def _split_weights(request: Request, blocks: Sequence[range]) -> set[str]:
    """Parameters that these blocks share with other stages, where the back end cannot."""
    if request.target.backend != "poptorch":
        return set()
    costs, inside = request.costs, {stage for block in blocks for stage in block}
    outside = set(range(len(costs.stages))) - inside
    return costs.names_read(inside) & costs.names_read(outside)


def _refuse_split_weights(request: Request, layout: Layout) -> None:
    for device in range(layout.devices):
        shared = _split_weights(request, list(layout.blocks_on(device).values()))
        if shared:
            raise UserError(
                f"poptorch keeps a shared weight on one IPU, but "
                f"{flag('layers_per_ipu', layout.layer_counts())} spreads {min(shared)}; "
                "use --layers_per_ipu auto, or --backend popxl, cpu or cuda"
            )


def _depths(request: Request) -> list[int]:
    """The numbers of devices that an `auto` pipeline may have."""
    target, replicas = request.target, request.settings.data_parallel
    stages = len(request.costs.stages)
    if target.plays_all_devices:
        return [min(2, stages)]
    if target.is_ipu:
        proportions = len(request.settings.available_memory_proportion)
        room = max(1, target.devices // (1 if replicas == "auto" else replicas))
        return [proportions] if proportions > 1 else [2**n for n in range(room.bit_length())]
    possible = [depth for depth in divisors(target.devices) if depth <= stages]
    if replicas == "auto":
        return possible[-1:]
    valid = [target.devices // depth for depth in reversed(possible)]
    if replicas not in valid:
        raise UserError(
            f"--data_parallel {replicas} leaves no pipeline of this model for {target.devices} "
            f"processes; use {', '.join(map(str, valid))} or auto"
        )
    return [target.devices // replicas]


def _balanced_layouts(request: Request) -> Iterator[Layout]:
    found = False
    for depth in _depths(request):
        stages = len(request.costs.stages) - _head_returns(request, depth)
        if depth > stages:
            continue
        for variant in _variants(request, [1] * (depth - 1) + [stages - depth + 1]):
            layout = _balanced(request, variant)
            if layout:
                found = True
                yield layout
    if not found:
        raise UserError(
            "--available_memory_proportion has a value for more IPUs than this model can be "
            "spread over; give one value"
        )


def _balanced(request: Request, layout: Layout) -> Layout | None:
    """Move the cuts so that the busiest device has least to do, among the splits that fit."""
    memory, devices = request.memory(layout), layout.devices
    returning = dict(list(enumerate(layout.blocks))[devices:])

    def blocks_on(device: int, stages: range) -> dict[int, range]:
        return {device: stages, **(returning if device == 0 else {})}

    @functools.lru_cache(maxsize=None)
    def spreads_weights(is_first: bool, stages: range) -> bool:
        return bool(_split_weights(request, [stages, *(returning.values() if is_first else ())]))

    def burden(device: int, stages: range) -> tuple[float, int]:
        blocks = blocks_on(device, stages)
        if spreads_weights(device == 0, stages):
            return math.inf, 0
        # In a lone process, moving a cut moves nothing out of its memory.
        alone = request.target.plays_all_devices
        excess = 0 if alone else memory.pipeline_device("", blocks).excess
        return excess, layout.work(request.costs, blocks)

    excess, cuts = _best_cuts(layout.blocks[devices - 1].stop, devices, burden)
    if excess == math.inf:
        return None
    return dataclasses.replace(layout, blocks=(*cuts, *returning.values()))


def _best_cuts(
    stages: int, devices: int, burden: Callable[[int, range], tuple[float, int]]
) -> tuple[float, tuple[range, ...]]:
    """Minimise the largest excess of memory, then the most work, then the spread of work.

    `best[n]` is the score and the cuts for the first n stages on the devices so far.
    """
    best: dict[int, tuple[tuple[float, int, int], tuple[range, ...]]] = {0: ((0, 0, 0), ())}
    for device in range(devices):
        later = devices - device - 1
        extended = {}
        for stop in range(device + 1, stages - later + 1) if later else [stages]:
            options = []
            for start, ((worst, most, squares), cuts) in best.items():
                if start < stop:
                    excess, work = burden(device, range(start, stop))
                    score = (max(worst, excess), max(most, work), squares + work**2)
                    options.append((score, (*cuts, range(start, stop))))
            extended[stop] = min(options, key=lambda option: option[0])
        best = extended
    score, cuts = best[stages]
    return score[0], cuts


def _duration(request: Request, layout: Layout) -> int:
    """A step lasts as long as its micro-batches take on the busiest device, plus filling up."""
    busiest = max(
        layout.work(request.costs, layout.blocks_on(device)) for device in range(layout.devices)
    )
    return busiest * (layout.batch.micro_batches + len(layout.blocks) - 1)
