# A two-layer BERT that learns on one CPU core.
model:
  layers: 2
  hidden_size: 128
  sequence_length: 128
  dropout_prob: 0.0
data:
  dataset: Salesforce/wikitext
  dataset_config: wikitext-2-raw-v1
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
