# Node classification where some classes are rare.
# dist-gnn train configs/rare_classes.yaml graph=graphs/mine output=runs/mine
graph: graphs/demo
output: runs/rare_classes
model:
  name: graphsage
  hidden: 128
  residual: true
  layer_norm: true
sampling:
  exact_outer: true
train:
  class_weights: balanced
  metric: average_precision  # or roc_auc, macro_f1
  weight_decay: auto
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
  calibrate: true
