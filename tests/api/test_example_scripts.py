"""The example scripts run on tiny models, learn what there is to learn, and save it."""

import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from examples import entities, images, whisper
from tests.runs import ROOT, flags, log_of

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES.update(intermediate_size=16, initializer_range=0.1)


@pytest.mark.parametrize("name", ["entities", "images", "whisper"])
def test_each_has_under_100_lines(name):
    assert len((ROOT / "examples" / f"{name}.py").read_text().splitlines()) < 100


def test_entity_f1_counts_whole_entities():
    tags = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    row = {"labels": [-100, 1, -100, 2, 0, 3, 3, 4]}  # a person and two places
    predicted = np.eye(5)[[3, 1, 0, 2, 0, 3, 4, 4]]  # the person, and one longer place
    assert entities.entity_f1([predicted], [row], tags) == pytest.approx(100 * 2 * 1 / (3 + 2))


def test_both_kinds_of_entity_file_are_read():
    Path("conll").write_text("-DOCSTART- -X- O\n\nAda NNP B-NP B-PER\nran VBD B-VP O\n")
    Path("universal").write_text("# text = Ada ran\n1\tAda\tB-PER\t-\tx\n2\tran\tO\t-\t-\n\n")
    for name in "conll", "universal":
        assert entities.read_sentences(name) == [[("Ada", "B-PER"), ("ran", "O")]]


@pytest.mark.slow
def test_entities_are_learned_and_found_by_the_saved_model():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "ada", "##m", "saw", "new", "york", "rome", "so"]
    Path("bert").mkdir()
    Path("bert/vocab.txt").write_text("\n".join([*words, "[MASK]"]))
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words) + 1, **SIZES)
    transformers.BertModel(config).save_pretrained("bert")
    sentences = [
        "so O\n" * wait + f"{person} B-PER\nsaw O\n{place}\n"
        for wait in range(3)
        for person in ("ada", "adam")
        for place in ("rome B-LOC", "new B-LOC\nyork I-LOC")
    ]
    Path("tagged").write_text("\n".join(sentences))

    settings = flags(model="bert", save="tuned", backend="cpu", learning_rate=0.02, epochs=20)
    assert entities.main(["tagged", "tagged", *settings]) == 100
    tagger = transformers.pipeline("token-classification", "tuned")
    assert [each["entity"] for each in tagger("ada saw new york")] == ["B-PER", "B-LOC", "I-LOC"]


@pytest.mark.slow
def test_pictures_are_learned_and_classified_by_the_saved_model():
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit")
    for colour in "red", "green", "blue":
        Path("pictures", colour).mkdir(parents=True)
        for side in range(10, 16):
            Image.new("RGB", (side, 20), colour).save(f"pictures/{colour}/{side}.png")

    settings = flags(model="vit", output_dir="run", backend="cpu", learning_rate=0.01, epochs=4)
    images.main(["pictures", "pictures", *settings])
    assert [line["step"] for line in log_of("run", "validation.jsonl")] == [2, 4, 6, 8]
    classifier = transformers.pipeline("image-classification", "run/classifier")
    for colour in "red", "green", "blue":
        assert classifier(Image.new("RGB", (30, 30), colour))[0]["label"] == colour


def write_tone(path, hertz, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        tone = 9000 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)
        file.writeframes(tone.astype("<i2").tobytes())


def test_sound_at_another_rate_is_refused():
    write_tone("fast.wav", 200, rate=44_100)
    with pytest.raises(SystemExit, match=r"fast\.wav is not 16-bit mono at 16 kHz"):
        whisper.read_sound(Path("fast.wav"))


@pytest.mark.slow
@pytest.mark.full_size
def test_whisper_learns_a_transcript(capsys):
    name = "openai/whisper-tiny"
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    both = {f"{part}_{key}": size for key, size in sizes.items() for part in ("encoder", "decoder")}
    torch.manual_seed(0)
    both.update(d_model=16, max_source_positions=50)  # It hears one second, not 30.
    config = transformers.WhisperConfig.from_pretrained(name, **both)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(name, max_length=12)
    model.save_pretrained("whisper")
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    tokenizer = transformers.WhisperTokenizer.from_pretrained(name)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained("whisper")
    Path("sound").mkdir()
    for number, text in enumerate(["a low tone", "a low tone again"]):
        write_tone(f"sound/{number}.wav", 200)
        Path(f"sound/{number}.txt").write_text(text)

    settings = flags(model="whisper", save="tuned", backend="cpu", learning_rate=0.03, epochs=60)
    whisper.main(["sound", *settings])
    assert "Heard: a low tone" in capsys.readouterr().out.splitlines()[-1]
    assert Path("tuned/model.safetensors").is_file()
