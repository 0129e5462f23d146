# All of T5-small, on the pairs in your --train_file. --hf_model takes any other encoder-decoder.
model:
  hf_model: google-t5/t5-small
  sequence_length: 256
lora:
  lora_rank: 0
training:
  global_batch_size: 16
  epochs: 3
optimizer:
  epsilon: 1.0e-8
  weight_decay: 0.0
learning_rate:
  maximum: 3.0e-4
execution:
  precision: fastest
  grow_micro_batches: true
  data_parallel: auto
  phased:
    micro_batch_size: 8
  pipelined:
    micro_batch_size: 2
