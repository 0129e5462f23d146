"""What a run starts from: its tokenizer, an earlier adapter or checkpoint, a saved data set."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.tasks.finetune.lora import Lora
from ipu_lm.tasks.finetune.settings import LoraSettings
from ipu_lm.training.checkpoints import latest_checkpoint
from tests.finetune.models import PAIRS, finetune, save_model


def task_of(**values):
    spec = find_task("finetune")
    return spec.make_task(
        spec.settings("demo", {"hf_model": "base", "sequence_length": 32, **values})
    )


def change_json(path, **values):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **values}))


def test_a_tokenizer_must_have_the_models_vocabulary():
    _, tokenizer = save_model("llama")
    tokenizer.save_pretrained("other")
    assert task_of(tokenizer="other").encoder.has_template
    model = json.loads(Path("other/tokenizer.json").read_text())["model"]
    model["vocab"].update(a=model["vocab"]["b"], b=model["vocab"]["a"])
    change_json("other/tokenizer.json", model=model)
    with pytest.raises(UserError, match=r"another vocabulary .* is 'b', and not 'a'"):
        task_of(tokenizer="other").feed()


def test_a_token_that_the_model_has_no_embedding_for_is_named():
    _, tokenizer = save_model("llama")
    tokenizer.add_tokens(["grass?"])
    tokenizer.save_pretrained("base")
    with pytest.raises(
        UserError, match=r"synthetic chat \d+: .* 'grass\?', but the model has only"
    ):
        task_of().feed()


def test_in_a_mixture_of_experts_only_the_linear_layers_are_adapted():
    sizes = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1}
    with torch.device("meta"):
        model = transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**sizes))
    linear = {name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    Lora.of(LoraSettings(), model, "M").add_to(model)
    adapted = {name for name, each in model.named_modules() if hasattr(each, "lora_A")}
    assert adapted == linear - {"lm_head"}


def test_a_base_that_learns_a_template_stops_at_its_end_of_turn():
    _, tokenizer = save_model("llama", template=False)
    tokenizer.chat_template = "{% for m in messages %}<|user|>{{ m.content }}<|tool|>{% endfor %}"
    tokenizer.save_pretrained("instruct")
    task = task_of(tokenizer="instruct")
    task.export(Path("model"), task.initial_weights(None), True)
    ends = transformers.GenerationConfig.from_pretrained("model").eos_token_id
    assert tokenizer.convert_ids_to_tokens(ends) == ["<|end|>", "<|tool|>"]


@pytest.mark.parametrize(
    "key, value",
    [("init_lora_weights", "pissa_niter_4"), ("init_lora_weights", "olora"), ("use_rslora", True)],
)
def test_an_adapter_that_only_looks_like_plain_lora_is_refused(key, value):
    save_model("llama")
    task = task_of()
    task.export(Path("model"), task.initial_weights(None), True)
    change_json("adapter/adapter_config.json", **{key: value})
    with pytest.raises(UserError, match=f"not a plain LoRA adapter, since its {key} is {value}"):
        task.initial_weights("adapter")


@pytest.mark.slow
def test_a_run_with_dropout_resumes_exactly_and_another_base_is_warned_of(capsys):
    save_model("llama")
    run = {"steps": 3, "save_steps": 1, "global_batch_size": 2, "lora_dropout": 0.3}
    assert finetune(**run, do_eval=False) == 0
    whole = load_file("run/adapter/adapter_model.safetensors")
    for folder in "run/checkpoints/step-3", "run/model", "run/adapter":
        shutil.rmtree(folder)
    assert finetune(**run, do_eval=False) == 0
    assert "Resuming from" in capsys.readouterr().out
    resumed = load_file("run/adapter/adapter_model.safetensors")
    assert all(resumed[name].equal(whole[name]) for name in whole)

    save_model("llama", "other", initializer_range=0.05)
    for base, warnings in ("base", 0), ("other", 2):
        task = task_of(hf_model=base)
        task.initial_weights("run/adapter")
        task.loaded_weights(latest_checkpoint("run/checkpoints"))
        assert "".join(capsys.readouterr()).count("trained on another base") == warnings


@pytest.mark.slow
def test_a_data_set_that_was_saved_to_disk_is_read_with_its_splits_or_without():
    datasets = pytest.importorskip("datasets")
    save_model("llama")
    split = datasets.Dataset.from_list([{"prompt": a, "completion": b} for a, b in PAIRS])
    split.save_to_disk("one")
    datasets.DatasetDict(train=split, test=split.select([0, 1])).save_to_disk("both")
    assert [len(task_of(dataset=name).evaluation().examples) for name in ("one", "both")] == [1, 2]
