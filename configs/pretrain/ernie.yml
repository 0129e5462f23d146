# ERNIE at BERT-base's size, with Senta's defaults. Give its tasks as --task_group_path, or text as
# --input_files, and for one of Baidu's own models, --model_config and --tokenizer.
model:
  model_type: ernie
  sequence_length: 512
  initializer: truncated_normal
data:
  tokens_per_step: 1024
masking:
  masking_strategy: unit
training:
  steps: 1000000
learning_rate:
  function: polynomial
  maximum: 1.0e-4
  warmup_proportion: 0.005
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
output:
  save_steps: 10000
  log_steps: 2
