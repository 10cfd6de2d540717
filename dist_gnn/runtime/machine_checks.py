"""Running `check`'s test of a machine on every live machine of a cluster."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_ANSWER_SECONDS = 120
# The task reserves nothing, so that a busy machine answers too. Ray would then hide the GPUs from it,
# unless this variable is set.
_SEES_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


@ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=_SEES_GPUS)
def _describe_here(describe: bytes) -> dict[str, Any]:
    return ray.cloudpickle.loads(describe)()


def _description(task: Any, offered_gpus: int) -> dict[str, Any]:
    """What one machine's task returned, with any failure of the task listed under `problems`."""
    try:
        facts = ray.get(task, timeout=0)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(task, force=True)
        return {"problems": [f"It gave no answer in {_ANSWER_SECONDS} s. Open all ports between machines."]}
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        return {"problems": [f"It cannot run dist-gnn: {cause!r}. Install it there as on the head."]}
    if offered_gpus > len(facts["gpus"]):
        facts["problems"].append(
            f"Ray counts {offered_gpus} GPU(s), but torch sees {len(facts['gpus'])}. "
            "Check the NVIDIA driver, and that torch is a CUDA build."
        )
    return facts


def check_machines(describe: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
    """Call `describe` on each live machine. Returns each result, with the machine's `address` and `cpus`.

    `describe` returns a dict that has `gpus` and `problems`.
    """
    nodes = [node for node in ray.nodes() if node["Alive"]]
    nodes.sort(key=lambda node: node["NodeManagerAddress"])
    # The task unpickles `describe` itself, so that a failed import comes back as the task's error.
    pickled = ray.cloudpickle.dumps(describe)
    tasks = [
        _describe_here.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote(pickled)
        for node in nodes
    ]
    ray.wait(tasks, num_returns=len(tasks), timeout=_ANSWER_SECONDS)
    return [
        {"address": node["NodeManagerAddress"], "cpus": int(node["Resources"].get("CPU", 0))}
        | _description(task, int(node["Resources"].get("GPU", 0)))
        for node, task in zip(nodes, tasks, strict=True)
    ]
