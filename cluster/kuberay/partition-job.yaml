# kubectl apply -f cluster/kuberay/partition-job.yaml
# Partitions on one pod of its own, which needs disk rather than memory.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dist-gnn-partition
spec:
  shutdownAfterJobFinishes: true
  entrypoint: >-
    python -m dist_gnn partition --nodes s3://BUCKET/export/nodes --edges s3://BUCKET/export/edges
    --out s3://BUCKET/graphs/mine --parts 64 --memory 8GB --scratch /scratch
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {object-store-memory: "200000000"}
      template:
        spec:
          containers:
            - name: ray
              image: REGISTRY/dist-gnn:cpu
              envFrom: [{secretRef: {name: store-credentials}}]
              volumeMounts: [{name: scratch, mountPath: /scratch}]
              resources:
                limits: {cpu: "8", memory: 24Gi, ephemeral-storage: 500Gi}
          volumes: [{name: scratch, emptyDir: {}}]
