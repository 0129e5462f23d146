"""Tiny decoders in folders, as Transformers saves them."""

import torch
import transformers

VOCABULARY = 48


def save_llama(folder, dtype=torch.bfloat16, seed=0, shard="3KB", safetensors=True, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, **changes}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, **sizes)
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    if safetensors:
        model.save_pretrained(folder, max_shard_size=shard)
    else:
        config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder
