# A number for each node.
# dist-gnn train configs/node_regression.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/node_regression
task: node_regression
