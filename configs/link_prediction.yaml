# Scores pairs of nodes. It needs no labels.
# dist-gnn train configs/link_prediction.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/link_prediction
task: link_prediction
model:
  name: gcn
  hidden: 128
  dropout: 0
train:
  negatives: 1
  metric: roc_auc  # or mrr, hits@1, hits@3, hits@10
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
