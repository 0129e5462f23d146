"""The layouts that a graph may have under the settings: its phases, or its place in a pipeline."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.memory import MemoryModel
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.program import Batch, Layout
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import BackendSpec, Target


@dataclass(frozen=True)
class Request:
    """A graph's costs with all else that decides its layout. With no optimiser it only infers."""

    costs_with: Callable[[int], GraphCosts]  # so many slices of its vocabulary
    target: Target
    settings: ExecutionSettings
    rows: int
    optimizer: Optimizer | None
    slices: int = 1

    @property
    def costs(self) -> GraphCosts:
        return self.costs_with(self.slices)

    def layout(
        self, sizes: Sequence[int], devices: Sequence[int], batch: Batch, **choices: Any
    ) -> Layout:
        """The layout whose blocks have `sizes` stages and lie on `devices`."""
        first_trained = self.costs.first_trained if self.optimizer else len(self.costs.stages)
        blocks = self.costs.blocks(sizes, devices)
        return Layout(
            blocks, batch, self.optimizer, first_trained, vocabulary_slices=self.slices, **choices
        )

    def memory(self, layout: Layout) -> MemoryModel:
        return MemoryModel(self.costs_with(layout.vocabulary_slices), self.target, layout)

    def layer_counts(self, setting: str) -> tuple[int, ...] | None:
        """The layers in each part under `layers_per_phase` or `layers_per_ipu`; None for auto."""
        split, layers = getattr(self.settings, setting), self.costs.layers
        if split == "auto":
            return None
        if isinstance(split, int):
            if split < 1:
                raise UserError(f"{flag(setting, split)} places no layer; use 1 to {layers}")
            return in_groups(layers, split)
        if not split or min(split) < 0 or sum(split) != layers:
            example = in_groups(layers, math.ceil(layers / max(1, len(split))))
            raise UserError(
                f"{flag(setting, split)} places {sum(split)} layers, but the model has {layers}; "
                f"use counts that add up to {layers}, such as {_value(example)}, or auto"
            )
        return tuple(split)

    def batch(self, devices: int, fewest_micro_batches: int = 1) -> Batch:
        """How a step is divided, when each replica takes `devices` devices."""
        size = self.settings.micro_batch_size
        replicas = self._replicas(devices, math.ceil(self.rows / (size * fewest_micro_batches)))
        micro_batches = max(fewest_micro_batches, math.ceil(self.rows / (size * replicas)))
        return Batch(size, micro_batches, replicas, self.settings.device_iterations, self.rows)

    def _replicas(self, devices: int, useful: int) -> int:
        target, asked = self.target, self.settings.data_parallel
        if target.plays_all_devices:
            return 1 if asked == "auto" else asked
        if target.spec.uses_processes:
            return self._replicas_of_processes(devices)
        available, kind = _power_of_two_within(target.devices), target.spec.device
        if devices > available:
            asking = self.settings.implied_schedules().get("pipelined", "layers_per_ipu")
            raise UserError(
                f"--{asking} needs {devices} {kind}s, but {target.name} offers {available}; "
                f"use at most {available} devices, or auto"
            )
        most = _power_of_two_within(available // devices)
        if asked == "auto":
            return min(most, _power_of_two_within(2 * useful - 1))
        if asked * devices > available:
            raise UserError(
                f"--data_parallel {asked} with {devices} {kind}(s) each needs {asked * devices} "
                f"{kind}s, but {target.name} offers {available}; "
                f"use at most {available // devices}, or auto"
            )
        return asked

    def _replicas_of_processes(self, devices: int) -> int:
        processes, asked = self.target.devices, self.settings.data_parallel
        if processes % devices:
            valid = ", ".join(str(count) for count in divisors(processes))
            asking = self.settings.implied_schedules()["pipelined"]
            raise UserError(
                f"--{asking} makes {devices} pipeline stages, which don't divide {processes} "
                f"processes; make {valid} stages, or start a multiple of {devices} processes"
            )
        if asked not in ("auto", processes // devices):
            raise UserError(
                f"--data_parallel {asked} with {devices} device(s) each needs "
                f"{int(asked) * devices} processes, but there are {processes}; "
                f"use --data_parallel {processes // devices} or auto"
            )
        return processes // devices


def phase_layouts(request: Request) -> Iterator[Layout]:
    """Every layout that the settings allow, fastest first: least offloaded, then fewest phases."""
    asked, offloads = request.settings.offload, request.target.spec.schedules["phased"]
    batch = request.batch(devices=1)
    for offload in offloads if asked == "auto" else (asked,):
        # Larger phases would recompute just as much, and hold more of what was moved out for room.
        only_finest = offload == "disk" or "none" not in offloads
        for sizes in _phase_sizes(request, only_finest):
            yield request.layout(sizes, [0] * len(sizes), batch, offload=offload)


def _phase_sizes(request: Request, only_finest: bool) -> list[Sequence[int]]:
    stages, layers = len(request.costs.stages), request.costs.layers

    def around(counts: Sequence[int]) -> list[int]:
        """Add a phase for each slice of the embeddings and of the head around the layers'."""
        first, *middle, last = request.costs.with_slices([1, *counts, 1])
        return [*[1] * first, *middle, *[1] * last]

    counts = request.layer_counts("layers_per_phase")
    if counts is not None:
        if layers and 0 in counts:
            raise UserError(f"{flag('layers_per_phase', counts)} has an empty phase; use 1 or more")
        return [[stages] if len(counts) == 1 else around(counts)]
    finest = [1] * stages
    if only_finest:
        return [finest]
    sizes = sorted({math.ceil(layers / phases) for phases in range(2, layers + 1)}, reverse=True)
    return [[stages], *(around(in_groups(layers, size)) for size in sizes if size > 1), finest]


def pipeline_layouts(request: Request) -> list[Layout]:
    """Every layout that the settings allow, fastest first. An `auto` split is the best balanced."""
    counts = request.layer_counts("layers_per_ipu")
    if counts is not None:
        depth = request.settings.pipeline_stages
        if depth not in ("auto", len(counts)):
            raise UserError(
                f"--pipeline_stages is {depth}, but {flag('layers_per_ipu', counts)} makes "
                f"{len(counts)}; give one of them, and leave the other at auto"
            )
        layouts = list(_variants(request, _given_sizes(request, counts)))
        _refuse_split_weights(request, layouts[0])
    else:
        layouts = list(_balanced_layouts(request))
    return sorted(layouts, key=lambda layout: _duration(request, layout))


def _returning(request: Request, devices: int) -> dict[int, int]:
    """Map each stage of a tied head to the embedding stage whose device it must run on.

    The result is empty unless the back end keeps each weight on one device.

    Each of that head's stages is given with the stage of the embeddings whose device it takes.
    """
    costs = request.costs
    if not request.target.spec.ties_on_one_device or devices == 1:
        return {}
    embeddings = range(costs.origins.count(0))
    head = range(costs.origins.index(costs.origins[-1]), len(costs.stages))
    if costs.names_read(embeddings).isdisjoint(costs.names_read(head)):
        return {}
    sharers = (
        next((i for i in embeddings if costs.names_read([i]) & costs.names_read([stage])), 0)
        for stage in head
    )
    return dict(zip(head, itertools.accumulate(sharers, max)))


def _given_sizes(request: Request, counts: Sequence[int]) -> list[int]:
    """The number of stages on each device, leaving out a head that returns to the first."""
    sizes = list(counts)
    sizes[0] += 1
    if request.costs.origins[-1] > 0 and not _returning(request, len(counts)):
        sizes[-1] += 1
    if 0 in sizes:
        raise UserError(
            f"{flag('layers_per_ipu', counts)} leaves device {sizes.index(0)} with nothing to run; "
            "give it a layer, or use auto"
        )
    sizes = request.costs.with_slices(sizes)
    if min(sizes) < (blocks := _blocks_per_device(request, len(sizes))):
        raise UserError(
            f"{flag('layers_per_ipu', counts)} gives device {sizes.index(min(sizes))} too little "
            f"to cut into {blocks} interleaved blocks; give it more layers, or use "
            "--pipeline_order zero_bubble"
        )
    return sizes


def _blocks_per_device(request: Request, devices: int) -> int:
    settings = request.settings
    interleaves = settings.pipeline_order == "interleaved" and request.optimizer and devices > 1
    return settings.blocks_per_device if interleaves else 1


def _dealt(stages: int, blocks: int, device: int, devices: int) -> list[int]:
    """The sizes of a device's interleaved blocks. The embeddings and the head count as no layer."""
    first, last = device == 0, device == devices - 1
    size, extra = divmod(stages - first - last, blocks)
    sizes = [size + (index < extra) for index in range(blocks)]
    if first and not size:
        sizes.reverse()
    sizes[0] += first
    sizes[-1] += last
    return sizes


def _pipeline(request: Request, sizes: Sequence[int], recompute: bool, offload: str) -> Layout:
    """The pipeline with so many stages on each device, followed by any head that returns."""
    blocks = _blocks_per_device(request, len(sizes))
    laps = zip(*(_dealt(size, blocks, device, len(sizes)) for device, size in enumerate(sizes)))
    places = [device for lap in laps for device, size in enumerate(lap) for _ in range(size)]
    places += [places[stage] for stage in _returning(request, len(sizes)).values()]
    devices, lengths = zip(*((device, len([*run])) for device, run in itertools.groupby(places)))
    order: str = request.settings.pipeline_order
    fewest = 1
    if request.target.spec.lockstep:
        # Such a pipeline is compiled only if a step can fill it.
        order, fewest = "lockstep", 2 * len(devices) - 1 if request.optimizer else len(devices)
    batch = request.batch(len(sizes), fewest)
    return request.layout(
        lengths, devices, batch, order=order, recompute=recompute, offload=offload
    )


def _variants(request: Request, sizes: Sequence[int]) -> Iterator[Layout]:
    """A split with each choice of recomputation and of where the optimiser state lives."""
    settings, spec = request.settings, request.target.spec
    if spec.reads("available_memory_proportion"):
        _check_memory_proportions(request, len(sizes))
    recomputes = [True] if spec.lockstep else [False, True]
    offloads = spec.schedules["pipelined"] if settings.offload == "auto" else (settings.offload,)
    if settings.recompute != "auto":
        recomputes = [settings.recompute]
    if not request.optimizer:
        recomputes, offloads = [False], ("none",)
    for recompute, offload in itertools.product(recomputes, offloads):
        yield _pipeline(request, sizes, recompute, offload)


def _check_memory_proportions(request: Request, devices: int) -> None:
    given = len(request.settings.available_memory_proportion)
    if given not in (1, devices):
        raise UserError(
            f"--available_memory_proportion has {given} values for a pipeline of {devices} IPU(s); "
            "give one value, or one for each IPU"
        )


def _split_weights(request: Request, blocks: Sequence[range]) -> set[str]:
    """Parameters that these blocks share with other stages, where the back end cannot."""
    if not request.target.spec.ties_on_one_device:
        return set()
    costs, inside = request.costs, {stage for block in blocks for stage in block}
    outside = set(range(len(costs.stages))) - inside
    return costs.names_read(inside) & costs.names_read(outside)


def _refuse_split_weights(request: Request, layout: Layout) -> None:
    for device in range(layout.depth):
        shared = _split_weights(request, list(layout.stages_on(device).values()))
        if shared:
            spec = request.target.spec
            others = other_backends(spec, lambda other: not other.ties_on_one_device)
            raise UserError(
                f"{spec.name} keeps a shared weight on one {spec.device}, but "
                f"{flag('layers_per_ipu', layout.layer_counts())} spreads {min(shared)}; use "
                f"--layers_per_ipu auto, or {others}"
            )


def _depths(request: Request) -> list[int]:
    """The numbers of devices that an `auto` pipeline may have."""
    target, replicas = request.target, request.settings.data_parallel
    stages = len(request.costs.stages)
    if request.settings.pipeline_stages != "auto":
        return [request.settings.pipeline_stages]
    if target.plays_all_devices:
        return [min(2, stages)]
    if not target.spec.uses_processes:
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
        stages = len(request.costs.stages) - len(_returning(request, depth))
        blocks = _blocks_per_device(request, depth)
        if depth * blocks > stages:
            if blocks > 1:
                raise UserError(
                    f"{depth} devices with {blocks} interleaved blocks each need {depth * blocks} "
                    f"stages, and this model has {stages}; use fewer --pipeline_stages or "
                    "--blocks_per_device, or --pipeline_order zero_bubble"
                )
            continue
        sizes = [stages - (depth - 1) * blocks] + [blocks] * (depth - 1)
        for variant in _variants(request, sizes):
            layout = _balanced(request, variant)
            if layout and len(layout.blocks) != len(variant.blocks):
                # The head returns to more devices than was assumed, so each block holds more.
                layout = _balanced(request, layout)
            if layout:
                found = True
                yield layout
    if not found and request.settings.pipeline_stages != "auto":
        raise UserError(
            f"{flag('pipeline_stages', request.settings.pipeline_stages)} is more devices than "
            f"this model, with its {len(request.costs.stages)} stages and any shared weights, can "
            "be spread over; use fewer, or auto"
        )
    if not found:
        raise UserError(
            "--available_memory_proportion has a value for more IPUs than this model can be "
            "spread over; give one value"
        )


def _balanced(request: Request, layout: Layout) -> Layout | None:
    """Move the cuts so that the busiest device has least to do, among the splits that fit."""
    memory, devices = request.memory(layout), layout.depth
    returning, laps = _returning(request, devices), _blocks_per_device(request, devices)

    @functools.lru_cache(maxsize=None)
    def with_returning(stages: range) -> list[range]:
        head = [stage for stage, sharer in returning.items() if sharer in stages]
        return [stages, range(head[0], head[-1] + 1)] if head else [stages]

    @functools.lru_cache(maxsize=None)
    def spreads_weights(stages: range) -> bool:
        return bool(_split_weights(request, with_returning(stages)))

    def burden(device: int, stages: range) -> tuple[float, int]:
        last = max(devices, min(devices + device, len(layout.blocks) - 1))
        blocks = dict(zip((device, last), with_returning(stages)))
        if spreads_weights(stages) or len(stages) < laps:
            return math.inf, 0
        if laps > 1:  # Layers are taken to be alike, so these can stand for those that it gets.
            sizes = _dealt(len(stages), laps, device, devices)
            edges = list(itertools.accumulate([stages.start, *sizes]))
            blocks = {device + lap * devices: range(*edges[lap : lap + 2]) for lap in range(laps)}
        # In a lone process, moving a cut moves nothing out of its memory.
        alone = request.target.plays_all_devices
        excess = 0 if alone else memory.pipeline_device("", blocks).excess
        return excess, request.costs.step_work(layout, blocks)

    excess, cuts = _best_cuts(len(request.costs.stages) - len(returning), devices, burden)
    if excess == math.inf:
        return None
    return _pipeline(request, list(map(len, cuts)), layout.recompute, layout.offload)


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
    """Estimate a step's work: the busiest device's micro-batches, plus filling the pipeline."""
    busiest = max(
        request.costs.step_work(layout, layout.stages_on(device)) for device in range(layout.depth)
    )
    return busiest * (layout.batch.micro_batches + len(layout.blocks) - 1)


def in_groups(layers: int, size: int) -> tuple[int, ...]:
    """Divide `layers` into groups of `size`, with any remainder in a last group."""
    return tuple(min(size, layers - start) for start in range(0, layers, max(1, size))) or (0,)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def flag(setting: str, value: object) -> str:
    return f"--{setting} {_value(value)}"


def other_backends(spec: BackendSpec, is_able: Callable[[BackendSpec], bool]) -> str:
    """A remedy such as `--backend cpu or cuda`."""
    *names, last = (other.name for other in spec.alternatives(is_able))
    return f"--backend {', '.join(names)} or {last}" if names else f"--backend {last}"


def _value(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, (tuple, list)) else str(value)


def _power_of_two_within(number: int) -> int:
    return 1 << (max(1, number).bit_length() - 1)
