"""Settings that decide speed and memory, and never what is learned."""

from dataclasses import dataclass
from typing import Dict, Literal, Optional, Tuple, Union

from ipu_lm.core.options import NoEffect, option
from ipu_lm.program.target import BACKENDS

Auto = Literal["auto"]
LayerSplit = Union[Auto, int, Tuple[int, ...]]

SPLITS = {"phased": "layers_per_phase", "pipelined": "layers_per_ipu"}
# The settings that ask for a schedule when they are not `auto`.
IMPLIED_SCHEDULES = {
    "layers_per_phase": "phased",
    "layers_per_ipu": "pipelined",
    "pipeline_stages": "pipelined",
}

NO_TRAINING = NoEffect("without training", lambda run: not run.actions.do_train)
_HERE = "on the {target.backend} back end"
_UNREAD = NoEffect(_HERE, lambda run: not run.target.spec.reads(run.option))
_ALREADY_IN_RAM = NoEffect(
    _HERE, lambda run: run.execution.offload == "ram" and not run.target.spec.memory.separate
)
_NOT_HALF = NoEffect("in {target.precision}", lambda run: run.target.precision != "float16")
_PIPELINED = NoEffect(
    "in a pipeline", lambda run: run.execution.schedule_on(run.target.backend) == "pipelined"
)
_PHASED = NoEffect("in the phased schedule", lambda run: not _PIPELINED.applies(run))
_NOT_INTERLEAVED = NoEffect(
    "without --pipeline_order interleaved",
    lambda run: run.execution.pipeline_order != "interleaved",
)
_FIXED_SCALE = NoEffect(
    "without --dynamic_loss_scaling", lambda run: not run.execution.dynamic_loss_scaling
)
_SCALING_RULE = (NO_TRAINING, _NOT_HALF, _FIXED_SCALE)


@dataclass(frozen=True)
class ExecutionSettings:
    """Where and how a program runs."""

    backend: str = option(
        "auto", "auto takes an IPU, else CUDA, else the CPU", choices=lambda: ("auto", *BACKENDS)
    )
    emulate: bool = option(False, "run an IPU back end on the emulator, without the SDK")
    precision: Literal["auto", "fastest", "float32", "float16", "bfloat16"] = option(
        "auto",
        "auto is float16 on an IPU, bfloat16 on a GPU that has it, else float32; fastest is "
        "also bfloat16 on a CPU that has it",
    )
    schedule: Literal["auto", "phased", "pipelined"] = option(
        "auto", "auto is phased, unless the back end or another setting needs a pipeline"
    )
    layers_per_phase: LayerSplit = option(
        "auto",
        "layers in each phase: a number or a list; implies phased",
        minimum=1,
        idle=[_PIPELINED],
    )
    layers_per_ipu: LayerSplit = option(
        "auto",
        "layers on each device: a number or a list; implies pipelined",
        minimum=0,
        idle=[_PHASED],
    )
    pipeline_stages: Union[Auto, int] = option(
        "auto", "devices in each replica's pipeline; implies pipelined", minimum=1, idle=[_PHASED]
    )
    vocabulary_slices: Union[Auto, int] = option(
        "auto",
        "parts that the embedding and its head are cut into; auto cuts only to fit",
        minimum=1,
    )
    pipeline_order: Literal["1f1b", "afab", "interleaved", "zero_bubble"] = option(
        "1f1b",
        "the order of a pipeline's passes; interleaved and zero_bubble leave devices less idle",
        idle=[NO_TRAINING, _PHASED],
    )
    blocks_per_device: int = option(
        2,
        "blocks into which the interleaved order cuts each device's layers",
        minimum=2,
        idle=[NO_TRAINING, _PHASED, _NOT_INTERLEAVED],
    )
    recompute: Union[Auto, bool] = option(
        "auto",
        "whether a pipeline recomputes activations; auto does on an IPU, or to fit",
        idle=[NO_TRAINING, _PHASED],
    )
    offload: Literal["auto", "ram", "disk"] = option(
        "auto",
        "where idle phases wait; on PopTorch, ram keeps the optimiser state off chip",
        idle=[_ALREADY_IN_RAM],
    )
    micro_batch_size: int = option(4, "rows that a device computes at once", minimum=1)
    grow_micro_batches: bool = option(
        False,
        "on a GPU, double the phased micro-batch while it fits; off if --micro_batch_size is given",
        yields_to="micro_batch_size",
        idle=[_UNREAD, _PIPELINED],
    )
    data_parallel: Union[Auto, int] = option(
        "auto", "replicas; auto fills the devices at hand", minimum=1
    )
    device_iterations: int = option(1, "updates for each call to the device", minimum=1)
    rows_per_step: Union[Auto, int] = option(
        "auto", "rows that the program has room for; auto is the fullest step's", minimum=1
    )
    loss_scaling: float = option(
        1.0, "scale of the backward pass in float16", above=0, idle=[NO_TRAINING, _NOT_HALF]
    )
    dynamic_loss_scaling: bool = option(
        False, "adapt the loss scale (CPU and CUDA back ends)", idle=[NO_TRAINING, _NOT_HALF]
    )
    incr_every_n_steps: int = option(
        1000,
        "raise a dynamic scale after more finite steps in a row than this",
        minimum=0,
        idle=_SCALING_RULE,
    )
    decr_every_n_nan_or_inf: int = option(
        2,
        "lower a dynamic scale after more overflows in a row than this",
        minimum=0,
        idle=_SCALING_RULE,
    )
    incr_ratio: float = option(
        2.0, "factor that raises a dynamic scale", above=1, idle=_SCALING_RULE
    )
    decr_ratio: float = option(
        0.8, "factor that lowers a dynamic scale", above=0, below=1, idle=_SCALING_RULE
    )
    stochastic_rounding: bool = option(
        True, "round float16 results at random on an IPU", idle=[_UNREAD, _NOT_HALF]
    )
    half_partials: bool = option(
        False, "add up float16 products in float16 on an IPU, for speed", idle=[_UNREAD, _NOT_HALF]
    )
    io_tiles: int = option(
        0, "tiles of each IPU kept for transfers (PopXL)", minimum=0, idle=[_UNREAD]
    )
    available_memory_proportion: Tuple[float, ...] = option(
        (0.28,),
        "share of an IPU's memory for matmul temporaries: one value, or one for each IPU",
        above=0,
        maximum=1,
        idle=[_UNREAD],
    )
    streaming_bandwidth: float = option(
        20.0,
        "GB/s between an IPU and its Streaming Memory, for a plan's step time",
        above=0,
        idle=[_UNREAD],
    )
    executable_cache_dir: Optional[str] = option(
        "~/.cache/ipu-lm/executables",
        "where compiled IPU programs are kept; None keeps none",
        idle=[_UNREAD],
    )
    target: Literal["auto", "pod4", "pod16", "pod64", "bow-pod4", "bow-pod16", "bow-pod64"] = (
        option("auto", "the IPU system to plan, compile or emulate for; auto is this machine")
    )

    def implied_schedules(self) -> Dict[str, str]:
        """Each schedule that a setting other than `schedule` asks for, with that setting."""
        given = (name for name in IMPLIED_SCHEDULES if getattr(self, name) != "auto")
        return {IMPLIED_SCHEDULES[name]: name for name in given}

    def schedule_on(self, backend: str) -> str:
        """The schedule named, or else the back end's only one, or else the one implied."""
        if self.schedule != "auto":
            return self.schedule
        if backend != "auto" and len(BACKENDS[backend].schedules) == 1:
            return next(iter(BACKENDS[backend].schedules))
        return "pipelined" if "pipelined" in self.implied_schedules() else "phased"
