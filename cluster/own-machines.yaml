# ray up cluster/own-machines.yaml
# Machines that you reach over SSH, each with Docker, and logged in to the registry.
# Use the CUDA image if they have GPUs.
cluster_name: dist-gnn
min_workers: 2  # as many as worker_ips
max_workers: 2

provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]
auth:
  ssh_user: USER

docker:
  image: REGISTRY/dist-gnn:cpu  # built from cluster/Dockerfile
  container_name: ray
  run_options:
    - --ulimit=nofile=65536:65536
    - --env=RAY_AUTH_MODE=token
    - --volume=/mnt/shared:/mnt/shared  # for graphs and runs, unless they are on S3

# Made by `ray get-auth-token --generate`.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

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
