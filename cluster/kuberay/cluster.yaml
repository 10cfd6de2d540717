# kubectl apply -f cluster/kuberay/cluster.yaml
# A head that takes no work, and up to four pods with two GPUs each. The secret `store-credentials`
# is yours. KubeRay keeps the cluster's token in another, `dist-gnn`.
# Reach the dashboard with `kubectl port-forward`.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: dist-gnn
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2}
  authOptions: {mode: token}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray
            image: REGISTRY/dist-gnn:cuda
            envFrom: [{secretRef: {name: store-credentials}}]
            env: [{name: DIST_GNN_GPUS, value: "1"}]  # cluster.gpus=auto asks for GPUs, even while no pod has one
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: REGISTRY/dist-gnn:cuda
              envFrom: [{secretRef: {name: store-credentials}}]
              env: [{name: DIST_GNN_SCRATCH, value: /scratch}]
              volumeMounts: [{name: scratch, mountPath: /scratch}]
              resources:
                limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "2"}
          volumes: [{name: scratch, emptyDir: {}}]
