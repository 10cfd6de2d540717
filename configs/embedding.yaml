# A vector and a cluster for each node. It needs no labels.
# dist-gnn train configs/embedding.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/embedding
task: embedding
model:
  clusters: 8
