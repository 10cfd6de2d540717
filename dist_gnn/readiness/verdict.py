"""From what the machines and the trial showed, to what the user must fix."""

from typing import Any

import numpy as np

from dist_gnn.readiness.trial import TOLERANCE

Facts = dict[str, Any]


def compared(trial: Facts, alone: Facts) -> Facts:
    """The trial, with the largest gap between its losses and those of one CPU process."""
    gap = float(np.abs(np.subtract(trial["losses"], alone["losses"])).max())
    return {name: trial[name] for name in ("workers", "machines", "device")} | {"loss_difference": gap}


def problems(machines: list[Facts], trial: Facts | None) -> list[str]:
    found = [f"{machine['address']}: {problem}" for machine in machines for problem in machine["problems"]]
    if trial and not trial["loss_difference"] <= TOLERANCE:  # true of NaN too
        found.append(
            f"The workers' losses differ from one CPU process's by {trial['loss_difference']:.2g}. "
            "Give all machines the same versions. On GPUs, try DIST_GNN_KERNELS=torch and NCCL_P2P_DISABLE=1."
        )
    return found


def warnings(machines: list[Facts]) -> list[str]:
    """What does not stop a job, but may slow or surprise it."""
    described = [machine for machine in machines if "versions" in machine]
    found = [
        f"{machine['address']} has GPUs but no CUDA build of DGL, so torch's kernels are used there."
        for machine in described
        if machine["gpus"] and not machine["dgl_cuda"]
    ]
    for package in described[0]["versions"] if described else ():
        where = {machine["versions"][package]: machine["address"] for machine in described}
        if len(where) > 1:
            versions = ", ".join(f"{version} on {address}" for version, address in where.items())
            found.append(f"The machines have different versions of {package}: {versions}.")
    return found
