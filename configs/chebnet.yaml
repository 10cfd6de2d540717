# dist-gnn train configs/chebnet.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/chebnet
model:
  name: chebnet
  hidden: 128
  layers: 2
  dropout: 0.5
  order: 2  # a layer spends this many hops
  lambda_max: 2  # auto computes it
sampling:
  exact_outer: true  # the first layer sees all neighbours, and is computed once
train:
  metric: auto  # ROC AUC for two classes, and otherwise accuracy
  batch_size: 1024
  lr: 0.01
  weight_decay: auto
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
  calibrate: true
cluster:
  workers: 2
