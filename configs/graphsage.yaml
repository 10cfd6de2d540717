# dist-gnn train configs/graphsage.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/graphsage
model:
  name: graphsage
  aggregator: mean  # max, pool, lstm
cluster:
  workers: 2
