# dist-gnn train configs/chebnet.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/chebnet
model:
  name: chebnet
  order: 2  # a layer spends this many hops
  lambda_max: 2  # auto computes it
cluster:
  workers: 2
