"""`ipu-lm finetune` against plain Transformers and PEFT, which get each example alone."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ipu_lm
from ipu_lm.tasks.finetune import task
from tests.finetune.models import PAIRS, finetune, plain_loss, save_model, write_lines
from tests.runs import log_of, metrics_of, only_error

RATE = 64  # so large that the weights' own rounding hides no gradient
ONE_STEP_OF_SGD = {
    "optimizer": "sgd",
    "learning_rate": RATE,
    "function": "constant",
    "warmup_steps": 0,
    "weight_decay": 0,
    "gradient_clipping": 0,
    "precision": "float32",
}
EXECUTIONS = {
    "phased": {"layers_per_phase": 1},
    "pipelined": {"pipeline_stages": 2, "micro_batch_size": 2},
    "popxl": {"backend": "popxl", "emulate": True, "data_parallel": 1, "vocabulary_slices": 2},
    "poptorch": {"backend": "poptorch", "emulate": True, "data_parallel": 1},
}
slow = pytest.mark.slow


def with_adapter(model):
    """PEFT's own, with both factors at random, since a zero one hides the other's gradient."""
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear")
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained("start")
    return adapted.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "family, execution",
    [
        ("llama", "phased"),
        ("gpt2", "pipelined"),
        pytest.param("llama", "pipelined", marks=slow),
        pytest.param("llama", "popxl", marks=slow),
        pytest.param("llama", "poptorch", marks=slow),
        pytest.param("gemma2", "phased", marks=slow),  # whose window is shorter than an example
        pytest.param("t5", "phased", marks=slow),
    ],
)
def test_the_adapters_gradients_are_pefts_on_unpacked_examples(family, execution, capsys):
    model, tokenizer = save_model(family)
    adapted = with_adapter(model)
    loss = plain_loss(adapted, tokenizer)
    loss.backward()
    lora = {"load": "start", "lora_rank": 4, "lora_alpha": 6}
    assert finetune(**lora, **ONE_STEP_OF_SGD, **EXECUTIONS[execution], do_eval=False) == 0

    assert f"5 examples in up to {5 if family == 't5' else 2} rows" in capsys.readouterr().out
    assert log_of()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    after = load_file("run/adapter/adapter_model.safetensors")
    trained = {n.replace(".default", ""): p for n, p in adapted.named_parameters() if "lora_" in n}
    assert after.keys() == trained.keys()
    for name, parameter in trained.items():
        gradient = (parameter.detach() - after[name]) / RATE
        torch.testing.assert_close(gradient, parameter.grad, rtol=1e-3, atol=2e-6, msg=name)


@pytest.mark.parametrize(
    "family, rank", [("llama", 8), ("gpt2", 8), pytest.param("t5", 0, marks=slow)]
)
def test_the_adapter_and_the_merged_model_give_the_runs_loss(family, rank):
    model, tokenizer = save_model(family, dtype=torch.bfloat16)
    before = plain_loss(model, tokenizer).item()
    assert finetune(lora_rank=rank, steps=3) == 0
    metrics = metrics_of()
    assert metrics["loss"] < before - 0.05
    assert metrics["perplexity"] == pytest.approx(torch.tensor(metrics["loss"]).exp().item())
    opened = [type(model).from_pretrained("run/model")]
    if rank:
        config = json.loads(Path("run/adapter/adapter_config.json").read_text())
        assert Path(config["base_model_name_or_path"]) == Path("base").resolve()
        opened.append(peft.PeftModel.from_pretrained(model, "run/adapter"))
    assert Path("run/adapter").exists() == bool(rank)
    for each in opened:
        assert plain_loss(each, tokenizer).item() == pytest.approx(metrics["loss"], rel=1e-4)


def test_a_large_model_is_merged_in_its_stored_type_and_scoring_trains_nothing(monkeypatch):
    model, tokenizer = save_model("llama", dtype=torch.bfloat16)
    assert finetune(do_train=False, output_dir="scored") == 0
    assert metrics_of("scored")["loss"] == pytest.approx(plain_loss(model, tokenizer).item(), 1e-4)
    assert not Path("scored/model").exists()
    monkeypatch.setattr(task, "_LARGEST_IN_FLOAT32", 0)
    assert finetune(do_eval=False, lora_target_modules="q_proj,v_proj") == 0
    base, merged = (load_file(f"{folder}/model.safetensors") for folder in ("base", "run/model"))
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    changed = {name.split(".")[-2] for name in base if not torch.equal(base[name], merged[name])}
    assert changed == {"q_proj", "v_proj"}


@slow
def test_the_demo_learns_its_chats_and_shows_what_it_trains(capsys):
    result = ipu_lm.finetune("demo", backend="cpu", steps=50)
    printed = capsys.readouterr().out
    assert "<|end|><|assistant|>[[The snow is white.<|end|>]]" in printed
    assert "> What colour is the sky?\nThe sky is blue.\n" in printed
    assert result.metrics["loss"] < 0.1
    assert result.model.generate("Describe the rose.") == "The rose is red."


@slow
def test_a_data_set_is_scored_on_its_own_split_and_a_file_on_a_held_out_share(capsys):
    save_model("llama")
    records = [{"question": one, "answer": two} for one, two in PAIRS]
    Path("set").mkdir()
    write_lines("set/train.jsonl", records)
    write_lines("set/test.jsonl", records[:2])
    assert finetune(train_file=None, validation_file=None, dataset="set") == 0
    printed = capsys.readouterr().out
    assert "Training data: 5 examples" in printed and "Validation data: 2 examples" in printed
    assert finetune(validation_file=None, eval_steps=1, steps=2, output_dir="held") == 0
    printed = capsys.readouterr().out
    assert "Training data: 4 examples" in printed and "Validation data: 1 examples" in printed
    assert metrics_of("held")["loss"] == min(e["loss"] for e in log_of("held", "validation.jsonl"))


@slow
def test_a_recurrent_model_gets_one_example_in_a_row(capsys):
    _, tokenizer = save_model("llama")
    config = transformers.MambaConfig(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1)
    model = transformers.MambaForCausalLM(config).eval()
    model.save_pretrained("base")
    assert finetune(do_train=False, sequence_length=24, lora_target_modules="in_proj") == 0
    assert "can't keep examples apart" in capsys.readouterr().out
    assert metrics_of()["loss"] == pytest.approx(plain_loss(model, tokenizer).item(), rel=1e-5)
    assert finetune(output_dir="other") == 1
    assert "Choose other --lora_target_modules" in only_error(capsys)


def test_a_target_module_that_does_not_exist_is_named(capsys):
    save_model("llama")
    capsys.readouterr()
    assert finetune(lora_target_modules=["q_proj", "v_prj"]) == 1
    assert "no linear layer v_prj" in (error := only_error(capsys)) and "mean v_proj?" in error


def test_an_adapter_in_the_output_folder_is_not_overwritten(capsys):
    save_model("llama")
    Path("run/adapter").mkdir(parents=True)
    capsys.readouterr()
    assert finetune() == 1
    assert "adapter would be overwritten" in only_error(capsys)


def test_an_encoder_is_refused(capsys):
    save_model("bert")
    capsys.readouterr()
    assert finetune() == 1
    assert "neither a decoder nor an encoder-decoder" in only_error(capsys)


def test_a_models_own_code_is_never_run(capsys):
    save_model("llama")
    Path("base/own.py").write_text("open('ran', 'w')")
    config = json.loads(Path("base/config.json").read_text())
    config.update(model_type="own", auto_map={"AutoModelForCausalLM": "own.Model"})
    Path("base/config.json").write_text(json.dumps(config))
    capsys.readouterr()
    assert finetune() == 1
    assert "never run" in only_error(capsys) and not Path("ran").exists()
