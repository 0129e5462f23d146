# A small BERT from random weights, on synthetic questions. It needs no network and no files.
model:
  hf_model: null
  layers: 2
  hidden_size: 64
  heads: 4
  sequence_length: 128
  max_positional_length: 128
  dropout_prob: 0.0
  initializer_range: 0.1  # at BERT's 0.02, so narrow a model learns very slowly
data:
  dataset: synthetic
training:
  global_batch_size: 32
  steps: 200
learning_rate:
  maximum: 3.0e-3
  warmup_proportion: 0.1
execution:
  data_parallel: auto
  phased:
    micro_batch_size: 8
  pipelined:
    micro_batch_size: 4
output:
  log_steps: 25
  wandb: false
