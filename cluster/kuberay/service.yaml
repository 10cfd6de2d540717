# kubectl apply -f cluster/kuberay/service.yaml
# Serves a run at dist-gnn-model-serve-svc:8000, inside Kubernetes. The secret `store-credentials` holds the
# object store's credentials, and the DIST_GNN_TOKEN that clients send.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: dist-gnn-model
spec:
  serveConfigV2: |
    applications:
      - name: dist-gnn
        import_path: dist_gnn.runtime.serve:application
        args: {run: "s3://BUCKET/runs/mine", fanouts: [25, 25], follow: true}
        deployments: [{name: Replica, num_replicas: 4}]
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
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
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
