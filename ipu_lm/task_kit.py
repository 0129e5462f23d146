"""For a task of your own, which runs as the built-in ones do: with checkpoints and resuming."""

from typing import TYPE_CHECKING

from ipu_lm.exports import export_lazily

if TYPE_CHECKING:
    from ipu_lm.api.tasks import run_task as run_task
    from ipu_lm.core.options import option as option
    from ipu_lm.core.storage import write_folder as write_folder
    from ipu_lm.data.feed import PackedFeed as PackedFeed
    from ipu_lm.training.inference import Infer as Infer
    from ipu_lm.training.settings import RunSettings as RunSettings
    from ipu_lm.training.task import Monitor as Monitor
    from ipu_lm.training.task import Scores as Scores
    from ipu_lm.training.task import Task as Task

export_lazily(
    globals(),
    {
        "run_task": "api.tasks",
        "PackedFeed": "data.feed",
        "option": "core.options",
        "write_folder": "core.storage",
        "Infer": "training.inference",
        "RunSettings": "training.settings",
        "Monitor": "training.task",
        "Scores": "training.task",
        "Task": "training.task",
    },
)
