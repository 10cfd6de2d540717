# For nodes with few features or none. The model learns from what the graph itself knows.
# dist-gnn train configs/featureless.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/featureless
model:
  name: graphsage
  embeddings: true  # a vector for each id; or a list of types
  label_inputs: true  # the training nodes' labels
  degree_inputs: true
