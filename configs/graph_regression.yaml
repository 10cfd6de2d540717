# A number for each graph. Partition with --graphs.
# dist-gnn train configs/graph_regression.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/graph_regression
task: graph_regression
model:
  name: mpnn
  hidden: 64
  layers: 3
  dropout: 0
  readout: mean  # or sum, max
sampling:
  fanouts: -1
train:
  batch_size: 32  # graphs
  lr: 0.003
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
