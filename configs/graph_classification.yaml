# A class for each graph. Partition with --graphs.
# dist-gnn train configs/graph_classification.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/graph_classification
task: graph_classification
model:
  readout: sum  # or mean, max
