"""The GPU that Ray gave this process."""

import ray
import torch

from dist_gnn.errors import UserError


def has_gpu() -> bool:
    """Whether Ray gave it one. One that torch cannot see is an error, or the job would crawl on the CPU."""
    if not ray.get_gpu_ids():
        return False
    if not torch.cuda.is_available():
        cause = (
            f"Check its NVIDIA driver against CUDA {torch.version.cuda}, and that the container is given GPUs"
            if torch.version.cuda
            else "That is a CPU build: install a CUDA build"
        )
        raise UserError(
            f"Ray gave a GPU to a worker on {ray.util.get_node_ip_address()}, but torch {torch.__version__} "
            f"finds none there. {cause}. To use CPUs, set cluster.gpus=0 or DIST_GNN_GPUS=0."
        )
    return True
