"""LoRA on a Llama of 6.7 billion random bfloat16 weights: its memory, speed and plan (Linux).

  train  run_finetune.py, offloading to disk: loading, updates, a checkpoint, the export and scoring
  plan   its --plan for a POD4 on PopXL at 512 tokens, and the emulator's count for that program

Each line of the run's log is shown with the peak resident memory so far.
"""

from __future__ import annotations

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

import torch
import transformers
from torch import Tensor

import ipu_lm
from benchmarks.offload_memory import GIB, watch
from benchmarks.planner_vocabulary import counted_bytes
from benchmarks.support.arguments import SKIPPED, Parser
from ipu_lm.core.meta_init import meta_parameters
from ipu_lm.interop.export import write_weight_files
from ipu_lm.program.target import IPU_MEMORY, Target
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.tasks.finetune import demo
from ipu_lm.tasks.finetune.task import FinetuneTask
from ipu_lm.training.trainer import training_plan

PARTS = ["train", "plan"]
LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
SMALL = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 2}


def write_model(folder: Path, config: Any, with_weights: bool) -> None:
    """Write a model with the demo's tokenizer, a shard at a time."""
    config.save_pretrained(folder)
    for path in demo.model_folder().glob("tokenizer*"):
        shutil.copy(path, folder)
    with meta_parameters():
        shapes = {n: p.shape for n, p in transformers.LlamaForCausalLM(config).named_parameters()}
    # Drawing billions of numbers would take minutes. No row starts where another does.
    block = (0.02 * torch.randn(1_000_003, generator=torch.manual_seed(0))).bfloat16()

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for number, (name, shape) in enumerate(shapes.items()):
            values = block.roll(7919 * number).repeat(shape.numel() // len(block) + 1)
            yield name, values[: shape.numel()].view(shape) + (len(shape) == 1)

    if with_weights:
        write_weight_files(folder, tensors())


def write_texts(path: Path, count: int, tokens: int) -> None:
    """Each digit is a token."""
    digits = random.Random(count)
    texts = ("".join(digits.choices("0123456789", k=tokens)) for _ in range(count))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def show_plan(folder: Path, config: Any) -> None:
    """All layers are alike, so the program whose tensors are counted has only one."""
    flags = {"backend": "popxl", "target": "pod4", "sequence_length": 512, "lora_rank": 8}
    flags.update(hf_model=str(folder), output_dir=str(folder))
    write_model(folder, config, with_weights=False)
    ipu_lm.finetune(**flags, plan=True)

    write_model(folder, type(config)(**{**config.to_dict(), "num_hidden_layers": 1}), False)
    settings = find_task("finetune").settings(None, flags)
    task = FinetuneTask(settings)
    target = Target("popxl", 4, IPU_MEMORY, "float16", emulated=True)
    program = training_plan(task, settings, target, settings.training.global_batch_size).program
    print(
        f"PopXL's live tensors, counted: {counted_bytes(task.graph, program, target) / 1e6:.0f} MB"
    )


def train(folder: Path, config: Any, arguments: Any) -> None:
    model = Path(arguments.model or folder / "model")
    if not model.exists():
        write_model(model, config, with_weights=True)
    write_texts(folder / "train.jsonl", arguments.batch * arguments.steps, arguments.tokens)
    write_texts(folder / "validation.jsonl", 1, 16)
    flags = {
        "hf_model": model,
        "lora_rank": 8,
        "layers_per_phase": 1,
        "offload": "disk",
        "backend": "cpu",
        "precision": arguments.precision,
        "sequence_length": arguments.tokens,
        "global_batch_size": arguments.batch,
        "steps": arguments.steps,
        "train_file": folder / "train.jsonl",
        "validation_file": folder / "validation.jsonl",
        "output_dir": folder / "run",
        "wandb": False,
    }
    peak, scratch = watch("run_finetune.py", flags, str(folder / "cache"))
    saved = (folder / "run" / "checkpoints" / f"step-{arguments.steps}").iterdir()
    checkpoint = sum(path.stat().st_size for path in saved)
    last = json.loads((folder / "run" / "log.jsonl").read_text().splitlines()[-1])
    print(
        f"\n{arguments.precision}, {arguments.batch} x {arguments.tokens} tokens a step: peak "
        f"{peak / GIB:.2f} GiB, scratch file {scratch / GIB:.2f} GiB, checkpoint "
        f"{checkpoint / 2**20:.2f} MiB, {last['tokens_per_second']:.1f} tokens/s"
    )


def main() -> int:
    parser = Parser(__doc__)
    parser.option("parts", PARTS, "which to run", choices=PARTS)
    parser.option("layers", 32, "of the model", quick=2)
    parser.option("tokens", 256, "in each example", quick=16)
    parser.option("batch", 1, "examples a step")
    parser.option("steps", 2, "updates, of which the last is timed")
    parser.option("precision", "bfloat16", "of the training", quick="float32")
    parser.option("folder", tempfile.gettempdir(), "on a disk, not tmpfs, with 30 GB free")
    parser.option("model", "", "a folder in which to keep the random model between runs")
    arguments = parser.parse()
    if sys.platform != "linux":
        print("Skipped: it reads Linux's /proc")
        return SKIPPED

    config = transformers.LlamaConfig(
        vocab_size=32000,
        num_hidden_layers=arguments.layers,
        torch_dtype="bfloat16",
        **(SMALL if arguments.quick else LLAMA_7B),
    )
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if "train" in arguments.parts:
            train(Path(folder), config, arguments)
        if "plan" in arguments.parts:
            show_plan(Path(folder, "plan"), config)
    return 0


if __name__ == "__main__":
    sys.exit(main())
