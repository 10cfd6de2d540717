# Node classification where some classes are rare.
# dist-gnn train configs/rare_classes.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/rare_classes
train:
  class_weights: balanced
  metric: average_precision  # or roc_auc, macro_f1
