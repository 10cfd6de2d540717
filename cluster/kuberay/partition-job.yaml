# kubectl replace --force -f cluster/kuberay/partition-job.yaml
# Partitions on four pods of its own, which may be spot machines. They spill to the bucket, beside the graph.
# The same command goes on from the last finished stage after a failure.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dist-gnn-partition
spec:
  shutdownAfterJobFinishes: true
  entrypoint: >-
    python -m dist_gnn partition --nodes s3://BUCKET/export/nodes --edges s3://BUCKET/export/edges
    --out s3://BUCKET/graphs/mine --parts 64 --workers 32 --memory 2GB --wait 900
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", object-store-memory: "2000000000"}
      template:
        spec:
          containers:
            - name: ray
              image: REGISTRY/dist-gnn:cpu
              envFrom: [{secretRef: {name: store-credentials}}]
              resources:  # the driver holds some numbers for each node
                limits: {cpu: "4", memory: 24Gi, ephemeral-storage: 20Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {object-store-memory: "2000000000"}
        template:
          spec:
            containers:
              - name: ray
                image: REGISTRY/dist-gnn:cpu
                envFrom: [{secretRef: {name: store-credentials}}]
                env: [{name: DIST_GNN_SCRATCH, value: /scratch}]
                volumeMounts: [{name: scratch, mountPath: /scratch}]
                resources:
                  limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 100Gi}
            volumes: [{name: scratch, emptyDir: {}}]
