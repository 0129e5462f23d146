# Hetu's BERT-base: ReLU, Xavier weights and plain SGD. Give its shards, or text, as --input_files.
model:
  activation: relu
  initializer: xavier
  sequence_length: 512
training:
  global_batch_size: 6
  epochs: 1
optimizer:
  name: sgd
  weight_decay: 0.0
  gradient_clipping: 0.0
learning_rate:
  function: constant
  maximum: 1.0e-4
execution:
  precision: fastest
  grow_micro_batches: true
  data_parallel: auto
  phased:
    micro_batch_size: 2
    io_tiles: 64
    available_memory_proportion: [0.4]
  pipelined:
    micro_batch_size: 1
