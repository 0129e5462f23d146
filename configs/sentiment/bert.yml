# BERT-base on IMDB. --hf_model takes any other encoder that ipu-lm reads.
classifier:
  architecture: encoder
model:
  hf_model: google-bert/bert-base-uncased
  sequence_length: 512
training:
  global_batch_size: 32
  epochs: 3
learning_rate:
  maximum: 3.0e-5
  warmup_proportion: 0.1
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
