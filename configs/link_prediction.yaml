# Scores pairs of nodes. It needs no labels.
# dist-gnn train configs/link_prediction.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/link_prediction
task: link_prediction
