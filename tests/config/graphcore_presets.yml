# In the shape of the files in Graphcore's PopXL BERT example.
twelve: &twelve
  model:
    layers: 12
    hidden_size: 768
    sequence_length: 256
    attention:
      heads: 12
  training:
    global_batch_size: 64
    epochs: 4
    optimizer:
      name: adamw
      learning_rate:
        function: linear
        maximum: 3e-5
  checkpoint:
    save: "twelve.npz"

small: &small
  model:
    layers: 2
    hidden_size: 16
    sequence_length: 64
    embedding:
      max_positional_length: 64
    mlm:
      mask_tokens: 6
    attention:
      heads: 2
  training:
    global_batch_size: 32
    steps: 2
    optimizer:
      optimizer: adamw

phased:
  base:
    <<: *twelve
    execution:
      micro_batch_size: 2
      data_parallel: 16
  renamed: *twelve
  bare: {}
  base_128: &sixteen_replicas
    <<: *small
    execution:
      io_tiles: 32
      loss_scaling: 512.0
      data_parallel: 16
      available_memory_proportion: [0.3]
  small: *sixteen_replicas
