# Ranks all destinations for each source. Afterwards: dist-gnn predict runs/mine --top 10 --out top.csv
# dist-gnn train configs/recommendation.yaml graph=graphs/mine output=runs/mine
# With times, add: "query=PREDICT LIST_DISTINCT(purchase.product, 0, 7, days) RANK TOP 10 FOR EACH user"
graph: graphs/demo
output: runs/recommendation
task: link_prediction
target: null  # the relation to recommend along, if there are several
model:
  name: graphsage
  hidden: 64
  layers: 1
  dropout: 0
  embeddings: auto
  degree_inputs: true
  windows: auto  # with times: how much each destination was chosen lately
  repeats: auto  # true: also recommend what a source has had before
sampling:
  fanouts: 20
train:
  link_loss: ranking
  negatives: 1000
  lr: 0.02
  averaging: 0.99  # of the weights. With it, a constant rate does better than `plateau`
  weight_decay: 0.0005
  metric: auto  # recall@20, or map@K for a query; or any recall@K, ndcg@K or map@K
  epochs: 1000  # at most
  patience: auto
