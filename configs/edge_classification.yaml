# A class for each edge. The edge table needs a label column.
# dist-gnn train configs/edge_classification.yaml graph=graphs/mine output=runs/mine
graph: graphs/mine
output: runs/edge_classification
task: edge_classification
