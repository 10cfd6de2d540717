"""The files of a run, apart from its model and checkpoints."""

import json
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from dist_gnn.config import Config
from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.successor import finish_promotion
from dist_gnn.run.checkpoints import checkpoint_names
from dist_gnn.run.model_spec import MODEL_JSON
from dist_gnn.run.saved import WEIGHTS

CONFIG = "config.yaml"
STATUS = "status.json"
METRICS = "metrics.jsonl"
RESULT = "result.json"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
LAUNCH = ".launch-"  # begins the name of a file that is there while a driver is
_EVENTS = f"{TENSORBOARD}/events.out.tfevents.0.dist-gnn"
_NAMES = (RESULT, WEIGHTS, METRICS, _EVENTS, STATUS, CONFIG, MODEL_JSON)


def is_run_file(file: Location) -> bool:
    inner = f"{file.parent.name}/{file.name}"
    return (
        file.name in RunFolder(file.parent).own_files() or inner in RunFolder(file.parent.parent).own_files()
    )


def _events(entries: Sequence[dict[str, Any]]) -> bytes:
    """TensorBoard records. Its own writers cannot reach every `pyarrow.fs` store."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    records = b""
    for entry in entries:
        event = Event(wall_time=time.time(), step=entry["epoch"])
        for name, value in entry.items():
            if name != "epoch" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        data = event.SerializeToString()
        for piece in (struct.pack("<Q", len(data)), data):
            records += piece + struct.pack("<I", masked_crc32c(piece))
    return records


def _lines(entries: Sequence[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


@dataclass(frozen=True)
class RunFolder:
    location: Location

    @property
    def checkpoints(self) -> Location:
        return self.location / CHECKPOINTS

    @property
    def _event_file(self) -> Location:
        return self.location / _EVENTS

    def own_files(self) -> list[str]:
        """The files here that training wrote, with `model.json` last."""
        checkpoints = [f"{CHECKPOINTS}/{name}" for name in checkpoint_names(self.checkpoints)]
        if not checkpoints and not self._has_our_model_json():
            return []
        return checkpoints + [name for name in _NAMES if (self.location / name).exists()]

    def _has_our_model_json(self) -> bool:
        with suppress(UserError, TypeError):
            return {"format", "config", "fingerprint", "labels"} <= set(self.read(MODEL_JSON))
        return False

    def check_usable(self) -> None:
        """Refuse a folder in which training would replace someone else's file."""
        if self.location.exists() and not self.location.is_folder():
            raise UserError(f"The output {self.location} is a file. Choose a folder.")
        finish_promotion(self.location)
        clashes = [name for name in (*_NAMES, CHECKPOINTS) if (self.location / name).exists()]
        if clashes and not self.own_files():
            raise UserError(
                f"{self.location} is no run, and training would replace its {listed(clashes)}. "
                "Choose another output."
            )

    def has_work(self) -> bool:
        """A run that never got as far as a checkpoint has nothing to lose."""
        return any(name in (RESULT, WEIGHTS) or name.startswith(CHECKPOINTS) for name in self.own_files())

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file; empty if it is missing."""
        try:
            return json.loads((self.location / name).read()) if (self.location / name).exists() else {}
        except ValueError as error:
            raise UserError(f"{self.location / name} is damaged. Delete it and run `train` again.") from error

    def write(self, name: str, content: dict[str, Any]) -> None:
        (self.location / name).write(json.dumps(content, indent=1).encode())

    def write_config(self, config: Config) -> None:
        (self.location / CONFIG).write(
            yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False).encode()
        )

    def note_start(self, layout: dict[str, int]) -> int:
        """Returns the number of restarts: starts that followed one that never finished."""
        status = self.read(STATUS)
        restarts = status.get("restarts", 0) + status.get("running", False)
        self.write(STATUS, status | {"running": True, "restarts": restarts} | layout)
        return restarts

    def note_result(self, result: dict[str, Any]) -> None:
        self.write(RESULT, result)
        self.write(STATUS, self.read(STATUS) | {"running": False})

    def epochs(self) -> list[dict[str, Any]]:
        """The epochs logged so far. A line still being written is left out."""
        file = self.location / METRICS
        return [json.loads(line) for line in file.read().split(b"\n")[:-1]] if file.exists() else []

    def reset_epochs(self, entries: Sequence[dict[str, Any]]) -> None:
        """Forget what was logged after the checkpoint that a run resumes from."""
        (self.location / METRICS).write(_lines(entries))
        self._event_file.write(_events(entries))

    def add_epoch(self, entry: dict[str, Any]) -> None:
        (self.location / METRICS).append(_lines([entry]))
        self._event_file.append(_events([entry]))
