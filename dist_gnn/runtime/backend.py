"""Ray Train's backend. It sets up no process group: `process_group` does, on the machine's own address."""

from ray.train.backend import Backend, BackendConfig


class _SharedGpusBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a machine's other GPUs to copy between them


class SharedGpus(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpusBackend
