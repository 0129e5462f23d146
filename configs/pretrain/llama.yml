# A Llama of 8 layers of 512 from random weights, which has 51 million of them.
model:
  model_type: llama
  sequence_length: 512
data:
  dataset: Salesforce/wikitext
  dataset_config: wikitext-103-raw-v1
training:
  global_batch_size: 32
  steps: 7000
optimizer:
  beta2: 0.95
  epsilon: 1.0e-8
  weight_decay: 0.1
learning_rate:
  function: cosine
  maximum: 1.0e-3
  warmup_proportion: 0.05
validation:
  max_eval_steps: 2
execution:
  precision: fastest
  grow_micro_batches: true
  data_parallel: auto
  loss_scaling: 256
  phased:
    micro_batch_size: 2
  pipelined:
    micro_batch_size: 1
