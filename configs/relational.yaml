# For a graph from `partition --schema`. GraphSAGE then has a weight for each relation (R-GCN).
# dist-gnn train configs/relational.yaml graph=graphs/shop output=runs/shop
graph: graphs/shop
output: runs/relational
target: null  # the type to predict, if several have labels
labels: null  # a table of id, label and split, instead of the stored labels
model:
  name: graphsage
  edge_inputs: false  # true makes the edges' features part of the messages
cluster:
  workers: 2
