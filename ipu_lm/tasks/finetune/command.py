"""The commands `ipu-lm finetune` and `ipu-lm generate`."""

import sys
from functools import partial
from typing import Any, Mapping, Sequence

from ipu_lm.config.files import CONFIGS, Presets
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.commands import Command, TaskSpec, log_to_stderr, print_json_lines, read_flags
from ipu_lm.tasks.finetune.settings import FinetuneSettings, Request

_SUMMARY = "Write a reply to a prompt, with a model, a run or an adapter."


def generate(arguments: Sequence[str]) -> int:
    """Print the reply to a prompt, or a line of JSON for each prompt in a file."""
    request, execution = read_flags("generate", _SUMMARY, Request, arguments, ("prompt",))
    if (request.prompt is None) == (request.input_file is None):
        raise UserError("give either --prompt or --input_file")
    if request.prompt_column and not request.input_file:
        raise UserError("--prompt_column goes with --input_file")
    if not request.temperature and (request.top_p < 1 or request.seed is not None):
        raise UserError("--top_p and --seed are for sampling, which needs a --temperature above 0")
    with log_to_stderr():
        from ipu_lm.core.distributed import rank
        from ipu_lm.tasks.finetune.generator import TextGenerator, as_chat
        from ipu_lm.tasks.finetune.records import ChatReader

        if request.input_file:
            reader = ChatReader(request.prompt_column, prompts_alone=True)
            chats = reader.read_file(request.input_file)
        else:
            chats = [as_chat(request.prompt, "--prompt")]
        execution.update(hf_revision=request.hf_revision, sequence_length=request.sequence_length)
        generator = TextGenerator(str(request.model), **execution)
        prompts = list(map(generator._tokens, chats))  # so that a bad one costs no waiting
    output = partial(print, end="", file=sys.stdout, flush=True)
    streams = sys.stdout.isatty() and not request.input_file and rank() == 0
    for chat, ids in zip(chats, prompts):
        with log_to_stderr():
            reply = generator._reply(ids, request, output if streams else None)
        if request.input_file:
            print_json_lines([{"prompt": chat.messages[-1]["content"], "reply": reply}])
        elif rank() == 0:
            print("" if streams else reply)
        sys.stdout.flush()
    return 0


def _make_task(settings: FinetuneSettings) -> Any:
    from ipu_lm.tasks.finetune.task import FinetuneTask

    return FinetuneTask(settings)


def _open_model(source: str, settings: FinetuneSettings, execution: Mapping[str, Any]) -> Any:
    from ipu_lm.tasks.finetune.generator import TextGenerator

    return TextGenerator(source, **execution)


FINETUNE = TaskSpec(
    "finetune",
    "Fine-tune a decoder or an encoder-decoder on chats, with LoRA.",
    FinetuneSettings,
    Presets(CONFIGS / "finetune", "chat"),
    _make_task,
    _open_model,
    {"generate": Command(_SUMMARY, generate)},
)
