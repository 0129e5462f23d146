"""The settings that every task has."""

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
from dataclasses import dataclass, field
from typing import Iterable, Literal, Optional, Tuple

from ipu_lm.core.options import option
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.settings import ExecutionSettings


@dataclass(frozen=True)
class Actions:
    do_train: bool = option(True, "train, or continue the run in the output folder")
    do_eval: bool = option(True, "score the validation data")
    plan: bool = option(False, "print the plan, draw its timeline and stop")
    compile_only: bool = option(False, "fill the executable cache and stop, attaching to no IPU")
    profile: bool = option(False, "write the first updates' timeline to trace.json, for Perfetto")
    max_hours: Optional[float] = option(
        None, "save and stop before this much time has passed; the same command resumes", above=0
    )
    on_save: Optional[str] = option(
        None, "a command to run with each new checkpoint's path; a flag only, never from a file"
    )
    # The settings that came from the user, and not from our presets or defaults.
    given: Tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class TrainingSettings:
    global_batch_size: int = option(32, "examples in each update", minimum=1)
    epochs: int = option(1, "passes over the training data", minimum=1)
    steps: Optional[int] = option(None, "updates in all; overrides epochs", minimum=1)
    seed: int = option(42, "decides new weights, data order and dropout", minimum=0, below=2**32)
    load: Optional[str] = option(
        None,
        "starting weights: a checkpoint (ours or Graphcore's), run folder or Transformers model",
        path=True,
    )
    resume_from: Optional[str] = option(
        None, "continue this checkpoint in a new folder; the rate and steps may change", path=True
    )


@dataclass(frozen=True)
class RateSettings:
    function: Literal["linear", "constant", "polynomial", "noam", "cosine"] = option(
        "linear", "the rate after warm-up"
    )
    maximum: float = option(6e-5, "the peak learning rate", minimum=0, aliases=("learning_rate",))
    warmup_proportion: float = option(0.0, "share of updates that warm up", minimum=0, maximum=1)
    warmup_steps: Optional[int] = option(
        None, "updates that warm up; overrides warmup_proportion", minimum=0
    )
    start_warmup_step: int = option(0, "updates at the initial rate before warm-up", minimum=0)
    decay_steps: Optional[int] = option(
        None, "the update at which the rate has fallen fully; by default the last", minimum=1
    )
    poly_power: float = option(1.0, "exponent of the polynomial decay", above=0)
    initial_rate: Optional[float] = option(
        None, "where warm-up starts; by default 1e-7 for linear and constant, else 0", minimum=0
    )
    final_rate: Optional[float] = option(
        None, "where the decay ends; by default 1e-7 for linear, else 0", minimum=0
    )


@dataclass(frozen=True)
class OutputSettings:
    output_dir: Optional[str] = option(
        None, "where results go; by default a folder under runs/ named from the settings"
    )
    save: Optional[str] = option(
        None, "also write the final weights in Graphcore's format, to a folder or wandb://NAME"
    )
    save_precision: Literal["auto", "float16", "float32"] = option(
        "auto", "of --save; auto is float16 for a run in float16, else float32"
    )
    save_steps: Optional[int] = option(
        None, "updates between checkpoints; there is also one every 30 minutes", minimum=1
    )
    keep_checkpoints: int = option(2, "how many of the newest checkpoints stay", minimum=1)
    log_steps: int = option(1, "updates between printed lines; log.jsonl has them all", minimum=1)
    log_level: Optional[Literal["debug", "info", "warning", "error", "critical"]] = option(
        None, "how much to print; by default APP_LOG_LEVEL, or info"
    )
    wandb: bool = option(True, "report to Weights & Biases, if logged in")


@dataclass(frozen=True)
class RunSettings:
    """Each field is a section. A task adds its own."""

    actions: Actions
    training: TrainingSettings
    optimizer: Optimizer
    learning_rate: RateSettings
    execution: ExecutionSettings
    output: OutputSettings

    def idle_settings(self) -> Iterable[Tuple[bool, Tuple[str, ...], str]]:
        """A task's own rules: whether some settings have no effect, their names, and why."""
        return ()
