# BERT-large at length 512, with the training settings of Graphcore's PopXL example.
# It continues a large_128 run: give that run's folder as --load.
model:
  layers: 24
  hidden_size: 1024
  sequence_length: 512
data:
  dataset: wikimedia/wikipedia
  dataset_config: 20231101.en
masking:
  mask_tokens: 76
training:
  global_batch_size: 2048
  steps: 6250
learning_rate:
  maximum: 5.3e-4
  warmup_proportion: 0.00625
execution:
  precision: fastest
  grow_micro_batches: true
  data_parallel: auto
  loss_scaling: 4096
  half_partials: true
  phased:
    micro_batch_size: 2
    io_tiles: 64
    available_memory_proportion: [0.4]
  pipelined:
    micro_batch_size: 2
