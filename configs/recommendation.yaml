# Ranks all destinations for each source. Afterwards: dist-gnn predict runs/mine --top 10 --out top.csv
# dist-gnn train configs/recommendation.yaml graph=graphs/mine output=runs/mine
# With times, add: "query=PREDICT LIST_DISTINCT(purchase.product, 0, 7, days) RANK TOP 10 FOR EACH user"
graph: graphs/demo
output: runs/recommendation
task: link_prediction
target: null  # the relation to recommend along, if there are several
train:
  link_loss: ranking
