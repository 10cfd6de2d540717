"""Training."""

import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from dist_gnn.api import PathLike
from dist_gnn.errors import UserError

if TYPE_CHECKING:
    from dist_gnn.config import Config

log = logging.getLogger("dist_gnn")


def _read_config(
    config: PathLike | Mapping[str, Any], overrides: Iterable[str]
) -> tuple["Config", list[str]]:
    """The config, and the keys that `overrides` set. Without a file, `config` is the first override."""
    from dist_gnn.config import build_config, flatten, parse_overrides, parse_yaml
    from dist_gnn.files import Location
    from dist_gnn.runtime import has_cluster

    settings = config
    if isinstance(config, str) and re.match(r"[\w.]+=", config) and not os.path.exists(config):
        settings, overrides = {}, [config, *overrides]
    elif not isinstance(config, Mapping):
        if not Location(config).exists():
            raise UserError(
                f"The config {config} does not exist. Give a YAML file; `dist-gnn examples` writes some."
            )
        settings = parse_yaml(Location(config).read(), str(config)) or {}
    if not isinstance(settings, Mapping):
        raise UserError(f"{config} holds no settings. It needs lines such as `graph: graphs/cora`.")
    overriding = parse_overrides(overrides)
    checked = build_config(settings, overriding)
    if "cluster.workers" not in checked.given and not has_cluster():
        checked = checked.changed({"cluster.workers": 0})
    return checked, list(flatten(overriding))


def train(
    config: PathLike | Mapping[str, Any],
    *overrides: str,
    overwrite: bool = False,
    dry_run: bool = False,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Train a model, or resume a run.

    Example: dist-gnn train graph=graphs/mine output=runs/mine

    Returns what `result.json` holds. In Python, `config` may be a mapping, nested or with dotted keys, and
    `on_epoch` is called in this thread with each entry of `epochs` as it ends.

    Args:
        config: A YAML file of settings. It may be left out.
        overrides: Settings as key=value, which override the file's.
        overwrite: Start again, and replace the run that is already in `output`.
        dry_run: Check everything, and estimate disk, memory and time, even for a cluster that does not
            exist yet. No run is written.
    """
    checked, _ = _read_config(config, overrides)

    from dist_gnn.run.folder import RunFolder
    from dist_gnn.runtime.dry_run import costs
    from dist_gnn.runtime.training import planned, run_plan

    if dry_run:
        return costs(checked, overwrite)
    plan = planned(checked, overwrite)
    output = plan.output.location
    if result := plan.finished_result:
        limit = "epochs" if len(result["epochs"]) >= plan.model_spec.config.train.epochs else "patience"
        log.info("%s is already finished. Raise train.%s to go on, or add --overwrite.", output, limit)
        RunFolder(output).tidy()
        return result
    return run_plan(plan, on_epoch)


def tune(
    config: PathLike | Mapping[str, Any], *overrides: str, minutes: float, overwrite: bool = False
) -> dict[str, Any]:
    """Search settings and inputs by validation score, and leave the best as a run in `output`.

    Example: dist-gnn tune graph=graphs/mine output=runs/mine --minutes 30

    Returns the best run's result, with its changed `settings`, all `trials`, and the changes that `helped`.

    Args:
        config: A YAML file, whose settings are the first trial. It may be left out.
        overrides: Settings as key=value. The search leaves these as they are.
        minutes: How long the search may take. The same command resumes it, and more minutes extend it.
        overwrite: Start the search again, and replace what is already in `output`.
    """
    began = time.time()
    if not 0 < minutes < math.inf:
        raise UserError(f"--minutes is {minutes}. Give a positive number.")
    checked, fixed = _read_config(config, overrides)

    from dist_gnn.files import Location
    from dist_gnn.runtime import has_cluster, refuse_uploaded_folder
    from dist_gnn.runtime.tuning.search import Search

    refuse_uploaded_folder(Location(checked.output))
    if not has_cluster():
        checked = checked.changed({"cluster.workers": 0})
    search = Search(checked, fixed, 60 * minutes, began, overwrite)
    if has_cluster():
        from dist_gnn.runtime.tuning.ray_tune import run_trials

        run_trials(search.next_job, search.take, checked.cluster)
    else:
        while job := search.next_job():
            search.take(job.run())
    return search.finish()


def examples(out: PathLike = "configs") -> list[str]:
    """Write the example configs, for `train`. Files that are already there are kept.

    Example: dist-gnn examples --out configs

    Returns the configs' file names.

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
