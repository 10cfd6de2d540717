# dist-gnn train configs/gcn.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/gcn
model:
  name: gcn
  hidden: 128
  layers: 2
  dropout: 0.5
  norm: symmetric  # mean, none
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
