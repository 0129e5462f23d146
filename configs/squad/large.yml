# BERT-large on SQuAD 1.1, with the training settings of Graphcore's example.
model:
  hf_model: google-bert/bert-large-uncased
  sequence_length: 384
training:
  global_batch_size: 128
  epochs: 2
learning_rate:
  maximum: 6.0e-5
  warmup_proportion: 0.1
execution:
  precision: fastest
  grow_micro_batches: true
  data_parallel: auto
  half_partials: true
  phased:
    micro_batch_size: 4
    io_tiles: 64
    available_memory_proportion: [0.4]
  pipelined:
    micro_batch_size: 2
