"""All uses of Ray's private API. `tests/runtime/test_ray_internals.py` tries each on a real Ray."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

import ray
from ray._common.utils import get_system_memory
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader
from ray.experimental import internal_kv


def loopback_only() -> AbstractContextManager[object]:
    """Make Ray listen on loopback only.

    Ray reads its environment variable for this only at import, so the constant is patched instead.
    """
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def forget_token() -> None:
    """Make Ray read its auth mode and token from the environment again. Each private Ray has a new token."""
    ray._config.initialize("")  # Ray 2.58 otherwise keeps the mode that it found at import
    AuthenticationTokenLoader.instance().reset_cache()


def usable_cpus() -> int:
    """The number of cores that Ray would count, within a container's limit."""
    return int(ray._private.utils.get_num_cpus())


def usable_memory() -> int:
    """This machine's memory in bytes, within its container's limit."""
    return int(get_system_memory())


def session_folder() -> str:
    """A folder that all of Ray's processes on this host share, and that ends with the cluster."""
    return ray._private.worker.global_worker.node.get_session_dir_path()


def notices_to_stderr() -> AbstractContextManager[object]:
    """Send Ray's notices of lost machines to stderr. On stdout they would mix with a command's result."""
    show = ray._private.worker.print_to_stdstream

    def to_stderr(notice: dict[str, object], ignore_prefix: bool) -> None:
        show(notice | {"is_err": True}, ignore_prefix)

    return patch.object(ray._private.worker, "print_to_stdstream", to_stderr)


def expire_resource_requests(seconds: int) -> None:
    """Set how long a job's request for resources lasts unless renewed. Call it in Ray Train's controller."""
    from ray.train.v2._internal.execution.scaling_policy import autoscaling_coordinator_client

    autoscaling_coordinator_client.AUTOSCALING_REQUESTS_EXPIRE_TIME_S = seconds


def on_restart(tell: Callable[[Exception | None], object]) -> object:
    """A Ray Train callback that calls `tell` once for each restart: with its error, or None for a resize.

    The public `after_exception` misses resizes and drained machines, and may repeat an error, so this
    uses a private hook.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2._internal.execution.controller.state import ResizingState, RestartingState

    class OnRestart(ControllerCallback):
        def after_controller_state_update(self, previous_state: object, current_state: object) -> None:
            if current_state is previous_state:  # an elastic job is waiting for room
                return
            if isinstance(current_state, RestartingState):
                tell(current_state.training_failed_error)
            elif isinstance(current_state, ResizingState):
                tell(None)

    return OnRestart()


def publish(key: str, value: bytes) -> None:
    """Store a value for the whole cluster. It lasts as long as the cluster's head does."""
    internal_kv._internal_kv_put(key.encode(), value, overwrite=True, namespace=b"dist-gnn")


def look_up(key: str) -> bytes | None:
    """The value that `publish` stored under this key, or None."""
    return internal_kv._internal_kv_get(key.encode(), namespace=b"dist-gnn")
