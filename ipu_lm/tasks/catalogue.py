"""The built-in tasks. A new one needs its own folder and a place in this list."""

from ipu_lm.config.schema import suggestion
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.commands import TaskSpec
from ipu_lm.tasks.finetune.command import FINETUNE
from ipu_lm.tasks.pretrain.command import PRETRAIN
from ipu_lm.tasks.sentiment.command import SENTIMENT
from ipu_lm.tasks.squad.command import SQUAD

TASKS = (SQUAD, SENTIMENT, PRETRAIN, FINETUNE)


def find_task(name: str) -> TaskSpec:
    tasks = {task.name: task for task in TASKS}
    if name not in tasks:
        raise UserError(f"{name} is not one of {', '.join(tasks)}{suggestion(name, tasks)}")
    return tasks[name]
