"""What `inspect` says of a run."""

import time
from functools import partial
from typing import Any

from dist_gnn.config import parse_yaml
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.output_folder import Listing
from dist_gnn.run.folder import CONFIG, MODEL_JSON, RESULT, STATUS, SUCCESSOR, RunFiles, RunFolder
from dist_gnn.training.recording.logs import logged_epochs

_QUIET_SECONDS = 600
_ACTIVITIES = ("sampling", "fetching", "computing", "waiting")


def _status(location: Location, listing: Listing, checkpoint_seconds: float) -> dict[str, Any]:
    """Whether an unfinished run is still running, or was interrupted.

    A killed driver leaves its claim behind, so a run whose files have long been unchanged is interrupted too.
    """
    quiet = time.time() - max(info.mtime.timestamp() for info in location.files().values())
    is_live = listing.writer and quiet < _QUIET_SECONDS + checkpoint_seconds
    return {"status": "running" if is_live else "interrupted", "seconds_since_progress": max(0, round(quiet))}


def _described(location: Location, listing: Listing) -> dict[str, Any]:
    files = RunFiles(location, listing.files)
    if CONFIG not in files or MODEL_JSON not in files:
        raise UserError(
            f"{location} is neither a complete graph nor a run. Give partition's --out, or train's output."
        )
    config = parse_yaml(files.read(CONFIG), CONFIG)
    result = files.parsed(RESULT)
    about: dict[str, Any] = {"kind": "run", "status": "finished"}
    if not result:
        about |= _status(location, listing, config["cluster"]["checkpoint_seconds"])
    about |= {"task": config["task"], "model": config["model"]["name"], "graph": config["graph"]}
    about |= {key: config[key] for key in ("target", "labels") if config.get(key)}
    if listing.successor:
        about["unfinished_successor"] = str(location / SUCCESSOR)
    if not result:
        epochs = logged_epochs(location)
        result = {
            "metric": config["train"]["metric"],
            "val": epochs[-1]["val"] if epochs else None,
            "epochs": epochs,
        }
        result |= {key: value for key, value in files.parsed(STATUS).items() if key != "running"}
    seconds = {
        name: float(sum(entry[f"{name}_seconds"] for entry in result["epochs"])) for name in _ACTIVITIES
    }
    return about | result | {"seconds": seconds}


def describe_run(location: Location) -> dict[str, Any]:
    """A run's status, main settings, scores so far, and where its time went."""
    return RunFolder(location).read(partial(_described, location))
