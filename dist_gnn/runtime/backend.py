"""Ray Train's backend. It sets up no process group: `process_group` does, on the machine's own address."""

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.scaling_policy import autoscaling_coordinator_client

# Train's controller imports this module. A killed job's claim on the cluster lasts until it expires,
# and keeps the next elastic job waiting: three minutes by default. A live job renews it every 20 s.
autoscaling_coordinator_client.AUTOSCALING_REQUESTS_EXPIRE_TIME_S = 30


class _SharedGpusBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a machine's other GPUs to copy between them


class SharedGpus(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpusBackend
