# GPT-2 small from random weights, with half a million tokens in an update.
model:
  model_type: gpt2
  sequence_length: 1024
  dropout_prob: 0.0
data:
  dataset: wikimedia/wikipedia
  dataset_config: 20231101.en
training:
  global_batch_size: 512
  steps: 20000
optimizer:
  beta2: 0.95
  epsilon: 1.0e-8
  weight_decay: 0.1
learning_rate:
  function: cosine
  maximum: 6.0e-4
  warmup_proportion: 0.035
validation:
  max_eval_steps: 4
execution:
  precision: fastest
  grow_micro_batches: true
  data_parallel: auto
  loss_scaling: 256
  micro_batch_size: 1
