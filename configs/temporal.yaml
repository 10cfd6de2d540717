# For a graph with times. Each example sees only its own past. Afterwards: dist-gnn predict … --at TIME
# dist-gnn train configs/temporal.yaml graph=graphs/mine output=runs/mine target=user labels=churn.csv
graph: graphs/mine
output: runs/temporal
target: null  # the type to predict, if several have labels
labels: null  # a table of id, time and label; an id may come at many times
train:
  split_times: null  # [first val, first test]; without them and a `split`, 60/20/20 in time order
  threshold: auto  # with two classes: the best F1 on the validation set
