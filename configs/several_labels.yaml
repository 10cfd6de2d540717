# Node classification where each label is a list of classes.
# dist-gnn train configs/several_labels.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/several_labels
train:
  metric: micro_f1  # or macro_f1, roc_auc, average_precision
