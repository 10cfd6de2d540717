# For a graph with times. Each example sees only its own past. Afterwards: dist-gnn predict … --at TIME
# dist-gnn train configs/temporal.yaml graph=graphs/mine output=runs/mine target=user labels=churn.csv
graph: graphs/mine
output: runs/temporal
target: null  # the type to predict, if several have labels
labels: null  # a table of id, time and label; an id may come at many times
model:
  name: graphsage
  hidden: 64
  layers: 2
  dropout: 0.3
  dense_layers: 1
  windows: auto  # counts, sums and means of the neighbours; or lengths, such as [7 days, 28 days]
sampling:
  method: latest
  fanouts: [10, 3]  # the most recent neighbours, for each relation
train:
  metric: auto
  split_times: null  # [first val, first test]; without them and a `split`, 60/20/20 in time order
  batch_size: 512
  averaging: 0.99  # of the weights, which steadies the validation score
  lr: 0.005
  weight_decay: auto
  epochs: 1000  # at most
  patience: auto
  schedule: plateau
  calibrate: true
  threshold: auto  # with two classes: the best F1 on the validation set
