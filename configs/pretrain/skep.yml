# SKEP, with Senta's defaults, on film reviews. It is meant to continue a pre-trained model, such as
# --hf_model FacebookAI/roberta-base. Without --lexicon, sentiment words are mined from the text.
model:
  sequence_length: 512
  initializer: truncated_normal
data:
  dataset: stanfordnlp/imdb
  tokens_per_step: 1024
masking:
  masking_strategy: skep
  sentence_task: none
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
