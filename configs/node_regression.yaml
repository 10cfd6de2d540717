# A number for each node.
# dist-gnn train configs/node_regression.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/node_regression
task: node_regression
model:
  name: graphsage
  hidden: 128
sampling:
  exact_outer: true
train:
  metric: r2  # or rmse, mae
  weight_decay: auto
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
