# Node classification where each label is a list of classes.
# dist-gnn train configs/several_labels.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/several_labels
model:
  name: graphsage
  hidden: 128
sampling:
  exact_outer: true
train:
  metric: micro_f1
  weight_decay: auto
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
  calibrate: true
