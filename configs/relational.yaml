# For a graph from `partition --schema`. GraphSAGE then has a weight for each relation (R-GCN).
# dist-gnn train configs/relational.yaml graph=graphs/shop output=runs/shop
graph: graphs/shop
output: runs/relational
target: null  # the type to predict, if several have labels
labels: null  # a table of id, label and split, instead of the stored labels
model:
  name: graphsage
  hidden: 128
  layers: 2
  dropout: 0.5
  edge_inputs: false  # true makes the edges' features part of the messages
sampling:
  fanouts: null  # 15, 10, 5, … for each relation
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
