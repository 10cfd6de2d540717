"""Reaching a Ray cluster: the one that is given, or a private one for this call."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import ray

from dist_gnn.errors import UserError
from dist_gnn.runtime import ray_internals
from dist_gnn.runtime.capacity import GPUS_VARIABLE

_FEW_WORKERS = 4  # a private Ray has room for this many workers, even on a machine with fewer cores


def _init(address: str, **options: object) -> None:
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a block. Afterwards, Ray's changes to the environment are undone too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _usable_gpus() -> int:
    """The number of GPUs that torch can use. Ray would count GPUs even under a CPU build of torch."""
    import torch

    return torch.cuda.device_count()


@contextmanager
def _private_ray(workers: int, may_use_gpus: bool) -> Iterator[None]:
    """Run a Ray on this machine that only this process can use, and end its processes afterwards."""
    earlier_children = set(psutil.Process().children(recursive=True))
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",  # other users of this host can reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",
        GPUS_VARIABLE: "",  # cleared, because the user set it for another cluster
    }
    # Ray's sockets live in this folder, and a socket's path must be short.
    with (
        ExitStack() as at_the_end,
        tempfile.TemporaryDirectory(prefix="dist-gnn-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        _environment(environment),
        ray_internals.loopback_only(),
    ):
        # Without this file in its home folder, Ray's head queries cloud metadata addresses to learn which
        # cloud it runs in. So the head gets `folder` as its home, and the workers get the real home back.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        real_home = {"env_vars": {"HOME": str(Path.home())}}
        ray_internals.forget_token()
        at_the_end.callback(ray_internals.forget_token)
        try:
            with _environment({"HOME": folder}):
                cpus = max(ray_internals.usable_cpus(), min(workers, _FEW_WORKERS))
                options = {"include_dashboard": False, "object_store_memory": 300 << 20, "_temp_dir": folder}
                gpus = _usable_gpus() if may_use_gpus else 0
                _init("local", num_cpus=cpus, num_gpus=gpus, runtime_env=real_home, **options)
            yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - earlier_children
            ours = [process for process in started if _belongs_to_ray(process, folder)]
            ray.shutdown()
            for process in ours:  # workers outlive their raylet by some seconds
                with suppress(psutil.Error):
                    process.kill()


def _belongs_to_ray(process: psutil.Process, folder: str) -> bool:
    """Whether the process is one of this Ray's daemons, or descends from one."""
    with suppress(psutil.Error):
        return any(folder in " ".join(ancestor.cmdline()) for ancestor in (process, *process.parents()))
    return False


@contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    if address.startswith(("http", "ray://")):
        raise UserError(
            f"RAY_ADDRESS is {address}, which is outside the cluster. Use `ray job submit`, or unset it."
        )
    try:
        _init(address)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def ray_session(workers: int, may_use_gpus: bool = True) -> Iterator[None]:
    """Stay connected to Ray during the block.

    Uses the caller's connection if there is one, or else joins `RAY_ADDRESS`, or else starts a private Ray.
    """
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ray_internals.notices_to_stderr():
        if ray.is_initialized():
            yield
        elif address == "local":
            with _private_ray(workers, may_use_gpus):
                yield
        else:
            with _joined_cluster(address):
                yield
