"""Our Ray Train backend. It sets up no process group, since `process_group.py` does that."""

from ray.train.backend import Backend, BackendConfig

from dist_gnn.runtime import ray_internals

# Train's controller imports this module. A killed job's claim on the cluster lasts until it expires,
# and keeps the next elastic job waiting: three minutes by default. A live job renews it every 20 s.
ray_internals.expire_resource_requests(30)


class _SharedGpusBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a machine's other GPUs to copy between them


class SharedGpus(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpusBackend
