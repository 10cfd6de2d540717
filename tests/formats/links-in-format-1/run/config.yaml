graph: /srv/sample/links/graph
output: /srv/sample/links/run
seed: 0
task: link_prediction
model:
  name: graphsage
  hidden: 4
  layers: 2
  dropout: 0.0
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
  - -1
  - -1
  eval_fanouts: null
  method: neighbour
  cache: 0.2
train:
  epochs: 1
  batch_size: 8
  lr: 0.01
  weight_decay: 0.0
  patience: null
  metric: roc_auc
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
  max_failures: 3
  checkpoint_seconds: 30.0
  scratch: null
