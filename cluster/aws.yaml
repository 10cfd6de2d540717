# ray up cluster/aws.yaml
# A head that takes no work, and up to four spot machines with four GPUs each.
cluster_name: dist-gnn
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # spot machines cannot be stopped
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI  # one with Docker and the NVIDIA container toolkit, such as the Deep Learning Base AMI
      IamInstanceProfile: {Name: HEAD_PROFILE}  # as the workers', and may start machines with theirs
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: AMI
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: WORKER_PROFILE}  # may pull the image, and read and write the bucket
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3}}]  # for shards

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
  - aws ecr get-login-password --region us-west-2 | docker login --username AWS --password-stdin REGISTRY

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
