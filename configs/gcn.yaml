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
  epochs: 20
  batch_size: 1024
  lr: 0.01
  weight_decay: 0.0005
  patience: 5
cluster:
  workers: 2
