# ray up cluster/gcp.yaml
# A head that takes no work, and up to four spot machines with four GPUs each.
cluster_name: dist-gnn
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: PROJECT
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: IMAGE  # one with Docker and the NVIDIA container toolkit, such as a Deep Learning VM
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    initialization_commands:  # these replace the ones below
      - gcloud auth configure-docker --quiet $(echo REGISTRY | cut -d/ -f1)
      # The driver is installed at first boot. A container that starts before then gets no GPU.
      - timeout 900 bash -c 'until nvidia-smi; do sleep 10; done'
    node_config:
      machineType: g2-standard-48
      scheduling: {provisioningModel: SPOT, onHostMaintenance: TERMINATE, instanceTerminationAction: DELETE}
      metadata:
        items: [{key: install-nvidia-driver, value: "True"}]
      serviceAccounts:  # workers read and write the bucket too
        - email: ray-autoscaler-sa-v1@PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 1000  # for shards
            sourceImage: IMAGE

docker:
  image: REGISTRY/dist-gnn:cuda  # built from cluster/Dockerfile.cuda
  container_name: ray
  run_options:
    - --ulimit=nofile=65536:65536
    - --env=RAY_AUTH_MODE=token
    - --env=DIST_GNN_GPUS=1  # cluster.gpus=auto asks for GPUs, even while no machine has one

# Made by `ray get-auth-token --generate`.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

# On each new machine, before the image is pulled.
initialization_commands:
  - gcloud auth configure-docker --quiet $(echo REGISTRY | cut -d/ -f1)

# The image has everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
