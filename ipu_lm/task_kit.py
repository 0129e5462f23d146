"""The public names for writing a task with its own packing, label weights and export."""

from ipu_lm.api.tasks import run_task
from ipu_lm.core.options import option
from ipu_lm.core.storage import write_folder
from ipu_lm.data.feed import PackedFeed
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.task import Infer, Monitor, Scores, Task

__all__ = [
    "Infer",
    "Monitor",
    "PackedFeed",
    "RunSettings",
    "Scores",
    "Task",
    "option",
    "run_task",
    "write_folder",
]
