"""Fine-tune Whisper on recordings and their transcripts, then transcribe the first of them.

    python examples/whisper.py recordings
    python examples/whisper.py recordings --backend popxl --emulate

The folder holds NAME.wav, of up to 30 seconds, with its words in NAME.txt. The sound must be 16-bit
mono at 16 kHz, which `ffmpeg -i SOURCE -ac 1 -ar 16000 NAME.wav` writes.
"""

from __future__ import annotations

import argparse
import wave
from pathlib import Path

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import ipu_lm

RATE, LONGEST_SECONDS = 16_000, 30


def read_sound(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise SystemExit(f"error: {path} is not 16-bit mono at 16 kHz")
        if file.getnframes() > LONGEST_SECONDS * RATE:
            raise SystemExit(f"error: {path} is longer than {LONGEST_SECONDS} seconds")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15


def read_example(path: Path, processor: WhisperProcessor) -> dict:
    (features,) = processor.feature_extractor(read_sound(path), sampling_rate=RATE).input_features
    tokens = processor.tokenizer(path.with_suffix(".txt").read_text("utf-8").strip()).input_ids
    # The model puts the start token before its labels itself.
    return {"input_features": features, "labels": tokens[1:]}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of recordings and transcripts")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="english")
    parser.add_argument("--save", default="runs/whisper", help="a folder for the model")
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--emulate", action="store_true")
    settings = vars(parser.parse_args(arguments))
    folder, name, save = settings.pop("folder"), settings.pop("model"), settings.pop("save")

    prompt = {"language": settings.pop("language"), "task": "transcribe"}
    processor = WhisperProcessor.from_pretrained(name)
    processor.tokenizer.set_prefix_tokens(**prompt)
    data = [read_example(path, processor) for path in sorted(folder.glob("*.wav"))]
    if not data:
        raise SystemExit(f"error: {folder} has no .wav files")
    model = WhisperForConditionalGeneration.from_pretrained(name)

    graph = ipu_lm.to_graph(model, data)
    losses = ipu_lm.train(graph, data, global_batch_size=8, micro_batch_size=1, **settings).losses
    model.save_pretrained(save)
    processor.save_pretrained(save)

    print(f"Loss: {losses[0]:.2f} at first, {losses[-1]:.2f} after {len(losses)} steps")
    tokens = model.eval().generate(torch.tensor(data[0]["input_features"])[None], **prompt)
    print("Heard:", processor.batch_decode(tokens, skip_special_tokens=True)[0].strip())


if __name__ == "__main__":
    main()
