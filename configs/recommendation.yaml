# Ranks all destinations for each source. Afterwards: dist-gnn predict runs/mine --top 10 --out top.csv
# dist-gnn train configs/recommendation.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/recommendation
task: link_prediction
target: null  # the relation to recommend along, if there are several
model:
  name: graphsage
  hidden: 64
  layers: 1
  dropout: 0
  embeddings: true
  degree_inputs: true
sampling:
  fanouts: 100
train:
  link_loss: ranking
  negatives: 1000
  lr: 0.005
  weight_decay: 0.0001
  metric: auto  # recall@20, or map@K for a query; or any recall@K, ndcg@K or map@K
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
