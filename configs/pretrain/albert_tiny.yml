# A two-layer ALBERT that learns on one CPU core.
model:
  model_type: albert
  layers: 2
  hidden_size: 128
  sequence_length: 128
  embedding_size: 64
  initializer: truncated_normal
data:
  dataset: Salesforce/wikitext
  dataset_config: wikitext-2-raw-v1
masking:
  masking_strategy: ngram
  sentence_task: sentence_order
training:
  global_batch_size: 32
  steps: 3000
learning_rate:
  maximum: 1.0e-3
  warmup_proportion: 0.05
validation:
  eval_steps: 500
  max_eval_steps: 8
execution:
  data_parallel: auto
  phased:
    micro_batch_size: 16
  pipelined:
    micro_batch_size: 4
output:
  log_steps: 25
