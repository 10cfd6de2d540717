"""A run's record of why it started again, which is a part of `status.json`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from dist_gnn.failures import Failure

_UNSEEN = "The command was interrupted or killed, or its machine was lost."


def restarts_so_far(status: dict[str, Any], failures: Sequence[Failure]) -> dict[str, Any]:
    """The number and causes of restarts, from the last start's `status` and this command's `failures`."""
    known = status.get("restart_causes", [])
    new = [status["failure"]] if "failure" in status else []
    new += [cause for cause in map(asdict, failures) if cause not in known]
    if status.get("running") and not new:
        new = [asdict(Failure(_UNSEEN))]
    return {"restarts": status.get("restarts", 0) + len(new), "restart_causes": known + new}
