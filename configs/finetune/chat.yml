# LoRA on a small chat model, with GSM8K's problems. --hf_model takes any other decoder.
model:
  hf_model: HuggingFaceTB/SmolLM2-135M-Instruct
  sequence_length: 1024
lora:
  lora_rank: 8
data:
  dataset: openai/gsm8k
  dataset_config: main
training:
  global_batch_size: 16
optimizer:
  epsilon: 1.0e-8
  weight_decay: 0.0
learning_rate:
  maximum: 5.0e-4
  function: constant
execution:
  precision: fastest
  grow_micro_batches: true
  data_parallel: auto
  loss_scaling: 256
  micro_batch_size: 1
