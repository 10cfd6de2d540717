#!/bin/bash
# sbatch cluster/slurm.sbatch configs/graphsage.yaml graph=/shared/graph output=/shared/run
# Submit it with dist-gnn's environment active, on a file system that all nodes share. It takes a
# worker per GPU. A job that is requeued resumes.
#SBATCH --job-name=dist-gnn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --no-kill
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Another node looks the head up: on the head itself, its name often means 127.0.1.1.
head=$(srun --nodes=1 --ntasks=1 --nodelist="${nodes[-1]}" getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')
port=$((20000 + SLURM_JOB_ID % 10000))
gpus=${SLURM_GPUS_ON_NODE:-0}
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
export DIST_GNN_SCRATCH=${DIST_GNN_SCRATCH:-${TMPDIR:-/tmp}/dist-gnn-$USER}  # a local disk

start() {
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
    ray start --block --disable-usage-stats --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus" "${@:2}" &
}
start "${nodes[0]}" --head --node-ip-address="$head" --port="$port" --include-dashboard=false
for node in "${nodes[@]:1}"; do
  start "$node" --address="$head:$port"
done

export RAY_ADDRESS=$head:$port
all_joined="import ray, sys; ray.init(); sys.exit(sum(n['Alive'] for n in ray.nodes()) < ${#nodes[@]})"
for _ in {1..30}; do
  python -c "$all_joined" 2>/dev/null && break
  sleep 5
done
each=$((gpus > 0 ? gpus : 1))
python -m dist_gnn train "$1" "cluster.workers=[$each,$((each * ${#nodes[@]}))]" "${@:2}"
