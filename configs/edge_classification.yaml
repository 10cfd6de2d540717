# A class for each edge. The edge table needs a label column.
# dist-gnn train configs/edge_classification.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/edge_classification
task: edge_classification
model:
  name: mpnn
  hidden: 64
  dropout: 0
  edge_features: true
train:
  metric: auto  # ROC AUC for two classes, and otherwise accuracy
  lr: 0.003
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
  calibrate: true
