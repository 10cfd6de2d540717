"""What `inspect` says of a run."""

import time
from typing import Any

from dist_gnn.config import parse_yaml
from dist_gnn.files import Location
from dist_gnn.files.successor import SUCCESSOR
from dist_gnn.run.folder import CONFIG, LAUNCH, RESULT, STATUS, RunFolder

_QUIET_SECONDS = 600
_ACTIVITIES = ("sampling", "fetching", "computing", "waiting")


def _status(location: Location, checkpoint_seconds: float) -> dict[str, Any]:
    """Whether an unfinished run is going. A killed driver leaves its claim behind, so silence counts too."""
    files = location.files()
    quiet = time.time() - max(info.mtime.timestamp() for info in files.values())
    is_live = any(name.startswith(LAUNCH) for name in files) and quiet < _QUIET_SECONDS + checkpoint_seconds
    return {"status": "running" if is_live else "interrupted", "seconds_since_progress": max(0, round(quiet))}


def describe_run(location: Location) -> dict[str, Any]:
    folder = RunFolder(location)
    config = parse_yaml((location / CONFIG).read(), CONFIG)
    result = folder.read(RESULT)
    about = {"kind": "run"} | (
        {"status": "finished"} if result else _status(location, config["cluster"]["checkpoint_seconds"])
    )
    about |= {"task": config["task"], "model": config["model"]["name"], "graph": config["graph"]}
    about |= {key: config[key] for key in ("target", "labels") if config.get(key)}
    if (location / SUCCESSOR / CONFIG).exists():
        about["unfinished_successor"] = str(location / SUCCESSOR)
    if not result:
        epochs = folder.epochs()
        result = {
            "metric": config["train"]["metric"],
            "val": epochs[-1]["val"] if epochs else None,
            "epochs": epochs,
        }
        result |= {key: value for key, value in folder.read(STATUS).items() if key != "running"}
    seconds = {
        name: float(sum(entry[f"{name}_seconds"] for entry in result["epochs"])) for name in _ACTIVITIES
    }
    return about | result | {"seconds": seconds}
