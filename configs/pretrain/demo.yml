# A small BERT from random weights, on synthetic text. It needs no network and no files.
model:
  layers: 2
  hidden_size: 64
  heads: 4
  sequence_length: 32
  dropout_prob: 0.0
data:
  dataset: synthetic
training:
  global_batch_size: 32
  steps: 400
learning_rate:
  maximum: 3.0e-3
  warmup_proportion: 0.1
validation:
  eval_steps: 200
  max_eval_steps: 8
execution:
  data_parallel: auto
  phased:
    micro_batch_size: 32
  pipelined:
    micro_batch_size: 4
output:
  log_steps: 50
  wandb: false
