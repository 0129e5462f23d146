# The model and training settings of MindSpore's LSTM example, which uses glove.6B.300d.txt.
# docs/sentiment.md has the flags for its warm-up and cosine rate.
classifier:
  keep: start
model:
  layers: 2
  hidden_size: 100
  sequence_length: 500
lstm:
  pooling: ends
training:
  global_batch_size: 64
  epochs: 20
optimizer:
  name: sgd
  momentum: 0.9
  weight_decay: 0
  gradient_clipping: 0
learning_rate:
  function: constant
  maximum: 0.1
execution:
  data_parallel: auto
  phased:
    micro_batch_size: 16
  pipelined:
    micro_batch_size: 8
output:
  log_steps: 50
