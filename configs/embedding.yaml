# A vector and a cluster for each node. It needs no labels.
# dist-gnn train configs/embedding.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/embedding
task: embedding
model:
  name: graphsage
  hidden: 64
  dropout: 0
  clusters: 8
train:
  negatives: 5
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
