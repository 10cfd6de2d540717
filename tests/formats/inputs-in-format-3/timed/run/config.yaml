graph: /srv/sample/timed/graph
output: /srv/sample/timed/run
seed: 0
task: node_classification
target: null
labels: null
query: null
model:
  name: graphsage
  hidden: 2
  layers: 2
  dropout: 0.5
  input_dropout: 0.0
  residual: false
  gate: false
  layer_norm: false
  aggregator: mean
  norm: symmetric
  order: 2
  lambda_max: 2.0
  heads: 4
  tolerance: 0.05
  max_hops: 4
  eigenvectors: 128
  feature_bits: null
  edge_features: true
  edge_inputs: false
  embeddings: true
  embedding_width: 2
  max_embeddings: 1000000
  label_inputs: false
  degree_inputs: true
  windows:
  - 3 days
  - 10 days
  repeats: auto
  dense_layers: 0
  readout: mean
  clusters: 0
sampling:
  fanouts:
  - 15
  - 10
  exact_outer: false
  eval_fanouts: null
  method: neighbour
  cache: 0.2
train:
  epochs: 1
  batch_size: 1024
  lr: 0.01
  schedule: constant
  weight_decay: 0.0
  patience: null
  averaging: 0.0
  refit: false
  metric: accuracy
  class_weights: null
  calibrate: false
  threshold: null
  negatives: 1
  link_loss: binary
  inductive: auto
  split_times: null
  every: null
  precision: fp32
  init_from: null
cluster:
  workers: 0
  gpus: auto
  gpu_features: auto
  cpus: auto
  replicate_edges: true
  max_failures: 3
  wait_seconds: null
  checkpoint_seconds: 30.0
  scratch: null
