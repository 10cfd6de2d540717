# dist-gnn train configs/gcn.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/gcn
model:
  name: gcn
  norm: symmetric  # mean, none
cluster:
  workers: 2
