# A number for each graph. Partition with --graphs.
# dist-gnn train configs/graph_regression.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/graph_regression
task: graph_regression
model:
  readout: mean  # or sum, max
