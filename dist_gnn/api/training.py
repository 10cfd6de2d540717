"""Training."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from dist_gnn.api import PathLike
from dist_gnn.errors import UserError

log = logging.getLogger("dist_gnn")


def train(
    config: PathLike | Mapping[str, Any],
    *overrides: str,
    overwrite: bool = False,
    dry_run: bool = False,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Train a model, or resume a run.

    Example: dist-gnn train configs/graphsage.yaml graph=graphs/mine output=runs/mine

    Returns what `result.json` holds. In Python, `config` may be a mapping, nested or with dotted keys, and
    `on_epoch` is called in this thread with each entry of `epochs` as it ends.

    Args:
        config: A YAML file.
        overrides: Settings as key=value.
        dry_run: Check everything, and estimate disk, memory and time. Nothing is written.
    """
    from dist_gnn.config import build_config, parse_overrides, parse_yaml
    from dist_gnn.files import Location

    settings = config
    if not isinstance(config, Mapping):
        if not Location(config).exists():
            raise UserError(
                f"The config {config} does not exist. Give a YAML file; `dist-gnn examples` writes some."
            )
        settings = parse_yaml(Location(config).read(), str(config)) or {}
    if not isinstance(settings, Mapping):
        raise UserError(f"{config} holds no settings. It needs lines such as `graph: graphs/cora`.")
    checked = build_config(settings, parse_overrides(overrides))

    import pyarrow as pa

    from dist_gnn.files.snapshot import probing
    from dist_gnn.runtime import refuse_uploaded_folder, runner, task_pool
    from dist_gnn.store.run_folder import RunFolder
    from dist_gnn.training import loop
    from dist_gnn.training.estimate import estimate
    from dist_gnn.training.plan import make_plan

    refuse_uploaded_folder(Location(checked.output))
    with ExitStack() as stack:
        pool = task_pool(checked.cluster, pa.cpu_count(), "dist_gnn.training.fitting")
        plan = make_plan(checked, overwrite, partial(stack.enter_context, pool))
    if not dry_run and (result := plan.finished_result):
        log.info(
            "%s is already finished. Raise train.epochs to go on, or add --overwrite.", plan.output.location
        )
        RunFolder(plan.output.location).tidy()
        return result
    RunFolder(plan.output.location).check_store()
    with runner(plan.model_spec.config.cluster) as start:
        if dry_run:
            with probing(plan.output.location) as probe:
                return start(partial(estimate, plan, probe), print)
        with plan.output.claimed(plan.model_spec) as run:
            return start(partial(loop.train, plan, run), on_epoch or (lambda _: None))


def examples(out: PathLike = "configs") -> list[str]:
    """Write the example configs, for `train`. Files that are already there are kept.

    Example: dist-gnn examples --out configs

    Args:
        out: The folder to fill.
    """
    from importlib.resources import files

    from dist_gnn.files import Location

    configs = sorted((files("dist_gnn") / "configs").iterdir(), key=str)
    for config in configs:
        if not (Location(out) / config.name).exists():
            (Location(out) / config.name).write(config.read_bytes())
    return [config.name for config in configs]
