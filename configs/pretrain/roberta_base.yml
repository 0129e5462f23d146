# RoBERTa-base: masked LM alone, in large batches.
model:
  model_type: roberta
  sequence_length: 512
data:
  dataset: wikimedia/wikipedia
  dataset_config: 20231101.en
masking:
  sentence_task: none
  short_seq_prob: 0.0
training:
  global_batch_size: 8192
  steps: 500000
optimizer:
  beta2: 0.98
  gradient_clipping: 0.0
learning_rate:
  maximum: 6.0e-4
  warmup_proportion: 0.048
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
