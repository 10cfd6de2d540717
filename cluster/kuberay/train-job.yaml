# kubectl replace --force -f cluster/kuberay/train-job.yaml
# Trains on the cluster of cluster.yaml. The same command resumes after a failure, where
# `kubectl apply` would find the job unchanged and do nothing.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dist-gnn-train
spec:
  clusterSelector: {ray.io/cluster: dist-gnn}
  entrypoint: >-
    python -m dist_gnn train /opt/dist-gnn/configs/graphsage.yaml
    graph=s3://BUCKET/graphs/mine output=s3://BUCKET/runs/mine 'cluster.workers=[2,8]'
