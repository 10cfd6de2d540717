# A class for each graph. Partition with --graphs.
# dist-gnn train configs/graph_classification.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/graph_classification
task: graph_classification
model:
  name: gin
  hidden: 64
  layers: 3
  dropout: 0
  readout: sum  # or mean, max
sampling:
  fanouts: -1
train:
  metric: auto  # ROC AUC for two classes, and otherwise accuracy
  batch_size: 32  # graphs
  lr: 0.003
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
  calibrate: true
