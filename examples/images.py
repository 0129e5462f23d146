"""Fine-tune a Vision Transformer, or any image classifier of Transformers, on folders of pictures.

    python examples/images.py photos/train photos/test
    python examples/images.py photos/train photos/test --backend poptorch --emulate

Each of the two folders has one folder of pictures for each class, such as photos/train/cat/.
The run validates after each epoch and keeps the best weights. The same command resumes it.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import ipu_lm


class Pictures(torch.utils.data.Dataset):
    """The pictures under a folder, each read only when a step needs it."""

    def __init__(self, folder: Path, classes: list[str], processor) -> None:
        suffixes = Image.registered_extensions()
        self.paths = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in suffixes)
        self.classes, self.processor = classes, processor

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict:
        path = self.paths[index]
        with Image.open(path) as picture:
            (pixels,) = self.processor(picture.convert("RGB"))["pixel_values"]
        return {"pixel_values": pixels, "labels": self.classes.index(path.parent.name)}


def accuracy(outputs: dict, inputs: dict) -> float:
    return (outputs["logits"].argmax(-1) == inputs["labels"]).mean()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs=2, type=Path, help="to train on, and to validate on")
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--output_dir", default="runs/images")
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--emulate", action="store_true")
    settings = vars(parser.parse_args(arguments))
    folders, name = settings.pop("folders"), settings.pop("model")

    classes = sorted(path.name for path in folders[0].iterdir() if path.is_dir())
    processor = AutoImageProcessor.from_pretrained(name)
    train, validation = (Pictures(folder, classes, processor) for folder in folders)
    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(
        name, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True
    )

    ipu_lm.train(
        ipu_lm.to_graph(model, train),
        train,
        global_batch_size=16,
        function="cosine",
        validation=validation,
        metric=accuracy,
        **settings,
    )
    model.save_pretrained(Path(settings["output_dir"], "classifier"))
    processor.save_pretrained(Path(settings["output_dir"], "classifier"))


if __name__ == "__main__":
    main()
