# LoRA on a small Llama of random weights, with synthetic chats. It needs no network and no files.
model:
  sequence_length: 96
data:
  dataset: synthetic
training:
  global_batch_size: 16
  epochs: 3
learning_rate:
  maximum: 1.0e-2
  warmup_proportion: 0.05
execution:
  data_parallel: auto
  phased:
    micro_batch_size: 4
  pipelined:
    micro_batch_size: 1
output:
  log_steps: 10
  wandb: false
