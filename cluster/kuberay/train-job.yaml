# kubectl apply -f cluster/kuberay/train-job.yaml
# Trains on the cluster of cluster.yaml. Applied again after a failure, it resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dist-gnn-train
spec:
  clusterSelector: {ray.io/cluster: dist-gnn}
  entrypoint: >-
    python -m dist_gnn train /opt/dist-gnn/configs/graphsage.yaml
    graph=s3://BUCKET/graphs/mine output=s3://BUCKET/runs/mine 'cluster.workers=[2,8]'
