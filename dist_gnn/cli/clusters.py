"""The command that tries a cluster."""

import json
import sys
from typing import Annotated, Any

from typer import Option

import dist_gnn
from dist_gnn.cli.console import showing_progress
from dist_gnn.cli.graphs import AsJson, Wait


def _print_machine(machine: dict[str, Any]) -> None:
    lines = {"CPUs": machine["cpus"]}
    if "versions" in machine:
        scratch = machine["scratch"]
        lines |= {
            "GPUs": ", ".join(machine["gpus"]) or "none",
            "versions": ", ".join(
                f"{name} {found or 'missing'}" for name, found in machine["versions"].items()
            ),
            "DGL": "a CUDA build" if machine["dgl_cuda"] else "not a CUDA build",
            "scratch": scratch and f"{scratch['free_bytes'] / 1e9:,.1f} GB free in {scratch['folder']}",
        }
        lines |= {name: machine[name] for name in ("graph", "output") if name in machine}
    print(machine["address"])
    for name, value in lines.items():
        print(f"  {name:<9} {'FAILED' if value is None else value}")


def check(
    graph: Annotated[str | None, Option(help="A stored graph that every machine must read.")] = None,
    output: Annotated[str | None, Option(help="A folder or URI that every machine must write to.")] = None,
    workers: Annotated[
        int | None,
        Option(help="Workers to try; by default one for each live GPU, or else machine. 0 needs no Ray."),
    ] = None,
    wait: Wait = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a cluster is ready, or what to fix.

    Example: dist-gnn check --graph s3://bucket/graph --output s3://bucket/run
    """
    with showing_progress():
        found = dist_gnn.check(graph=graph, output=output, workers=workers, wait=wait)
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        for machine in found["machines"]:
            _print_machine(machine)
        if trial := found["trial"]:
            print(
                f"{trial['workers']} worker(s) on {trial['machines']} machine(s) trained on "
                f"{trial['device'].upper()}. Their losses are within {trial['loss_difference']:.1e} "
                "of one CPU process's."
            )
        if not found["problems"]:
            print("Ready.")
    sys.stdout.flush()
    for warning in found["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    if found["problems"]:
        raise dist_gnn.UserError("\n- ".join(["The cluster is not ready.", *found["problems"]]))
