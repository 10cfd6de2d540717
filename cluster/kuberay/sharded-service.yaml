# kubectl apply -f cluster/kuberay/sharded-service.yaml
# As service.yaml, at dist-gnn-shards-serve-svc:8000, for a graph that is too large for one pod's disk.
# Each of four pods keeps a quarter of it. `shards` and the three counts of pods must agree.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: dist-gnn-shards
spec:
  serveConfigV2: |
    applications:
      - name: dist-gnn
        import_path: dist_gnn.runtime.serve:application
        args: {run: "s3://BUCKET/runs/mine", fanouts: [25, 25], follow: true, shards: 4}
        deployments: [{name: Replica, max_replicas_per_node: 1}]
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: REGISTRY/dist-gnn:cpu
              envFrom: [{secretRef: {name: store-credentials}}]
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: REGISTRY/dist-gnn:cpu
                envFrom: [{secretRef: {name: store-credentials}}]
                env: [{name: DIST_GNN_SCRATCH, value: /scratch}]
                volumeMounts: [{name: scratch, mountPath: /scratch}]
                resources:
                  limits: {cpu: "4", memory: 16Gi}
            volumes: [{name: scratch, emptyDir: {}}]
