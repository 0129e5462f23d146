# ALBERT-base, with Google's defaults but for masking 15% of a long example, not 20 tokens.
model:
  model_type: albert
  sequence_length: 512
  initializer: truncated_normal
data:
  dataset: wikimedia/wikipedia
  dataset_config: 20231101.en
masking:
  masking_strategy: ngram
  sentence_task: sentence_order
training:
  global_batch_size: 4096
  steps: 125000
optimizer:
  name: lamb
  bias_correction: false
learning_rate:
  function: polynomial
  maximum: 1.76e-3
  warmup_proportion: 0.025
execution:
  precision: fastest
  grow_micro_batches: true
  data_parallel: auto
  loss_scaling: 4096
  phased:
    micro_batch_size: 2
    io_tiles: 64
    available_memory_proportion: [0.4]
  pipelined:
    micro_batch_size: 2
output:
  save_steps: 5000
  keep_checkpoints: 5
