"""Every use of a private name of Ray's. `tests/runtime/test_ray_internals.py` tries each on a real Ray."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import ray
from ray._common.utils import get_system_memory
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def loopback_only() -> AbstractContextManager[None]:
    """Ray reads its variable for this once, when it is imported."""
    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


def forget_token() -> None:
    """Ray reads the token once per process, but each private Ray has its own."""
    AuthenticationTokenLoader.instance().reset_cache()


def usable_cpus() -> int:
    """The cores that Ray would count. It respects a container's limit."""
    return int(ray._private.utils.get_num_cpus())


def usable_memory() -> int:
    """This machine's, in bytes. It respects a container's limit."""
    return int(get_system_memory())


def session_folder() -> str:
    """A folder that all of Ray's processes on this host share, and that ends with the cluster."""
    return ray._private.worker.global_worker.node.get_session_dir_path()


def notices_to_stderr() -> AbstractContextManager[None]:
    """Ray announces a lost machine on stdout, where it would spoil a result."""
    show = ray._private.worker.print_to_stdstream

    def to_stderr(notice: dict[str, object], ignore_prefix: bool) -> None:
        show(notice | {"is_err": True}, ignore_prefix)

    return _replaced(ray._private.worker, "print_to_stdstream", to_stderr)


def expire_resource_requests(seconds: int) -> None:
    """In Train's controller: how long a job's claim on the cluster lasts unless it is renewed."""
    from ray.train.v2._internal.execution.scaling_policy import autoscaling_coordinator_client

    autoscaling_coordinator_client.AUTOSCALING_REQUESTS_EXPIRE_TIME_S = seconds
