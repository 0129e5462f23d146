# A bidirectional LSTM on IMDB, pooled over time. Give it frozen vectors with --glove_path.
model:
  layers: 1
  hidden_size: 64
  sequence_length: 500
  dropout_prob: 0.2
lstm:
  learned_words: 5000
  pooling: max
training:
  global_batch_size: 64
  epochs: 5
learning_rate:
  maximum: 1.0e-2
  warmup_proportion: 0.03
execution:
  data_parallel: auto
  phased:
    micro_batch_size: 16
  pipelined:
    micro_batch_size: 8
output:
  log_steps: 50
