graph: /srv/sample/graph
output: /srv/sample/run
seed: 0
task: node_classification
model:
  name: graphsage
  hidden: 4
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
  edge_features: true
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
  epochs: 2
  batch_size: 1024
  lr: 0.01
  weight_decay: 0.0
  patience: null
  metric: accuracy
  class_weights: null
  negatives: 1
  inductive: true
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
