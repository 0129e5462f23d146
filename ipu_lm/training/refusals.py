"""Settings that no task could run with, refused before anything is opened."""

from __future__ import annotations

import dataclasses

from ipu_lm.core.errors import UserError, without_secrets
from ipu_lm.training import save_hook
from ipu_lm.training.settings import RunSettings


def refuse_bad_settings(settings: RunSettings) -> None:
    actions = settings.actions
    if not (actions.do_train or actions.do_eval or settings.output.save):
        raise UserError("--do_train and --do_eval are both False, which leaves nothing to do")
    if actions.profile and not actions.do_train:
        raise UserError("--profile records the first updates, and --do_train False makes none")
    save_hook.parse_command(actions.on_save)
    # Settings are copied to config.yml, checkpoints and Weights & Biases, all but --on_save.
    for section in dataclasses.asdict(settings).values():
        for name, value in section.items():
            if name != "on_save" and without_secrets(str(value)) != str(value):
                raise UserError(
                    f"--{name} holds a key or an address with a password or query, which would be "
                    "saved with the run. Download the file first, or set HF_TOKEN"
                )
