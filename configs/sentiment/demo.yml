# A small LSTM that learns its own word vectors, on synthetic reviews. It needs no network or files.
model:
  layers: 2
  hidden_size: 16
  sequence_length: 40
lstm:
  embed_size: 16
  learned_words: 100
data:
  dataset: synthetic
training:
  global_batch_size: 32
  epochs: 4
learning_rate:
  maximum: 2.0e-2
  warmup_proportion: 0.05
execution:
  data_parallel: auto
  phased:
    micro_batch_size: 32
  pipelined:
    micro_batch_size: 8
output:
  log_steps: 25
  wandb: false
