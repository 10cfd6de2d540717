"""`metrics.jsonl` and the TensorBoard events, which users watch while a run goes on."""

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO

from dist_gnn.files import Location, reporting
from dist_gnn.run.folder import EVENTS, LOGS, METRICS


def _events(entries: Sequence[dict[str, Any]]) -> bytes:
    """The epochs as TensorBoard records, in bytes, because TensorBoard's writer cannot reach every store."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    with NamedTemporaryFile() as file:
        with closing(RecordWriter(file.name)) as records:
            for entry in entries:
                event = Event(wall_time=time.time(), step=entry["epoch"])
                for name, value in entry.items():
                    if name != "epoch" and value is not None:
                        event.summary.value.add(tag=name, simple_value=value)
                records.write(event.SerializeToString())
        return file.read()


def _encoded(entries: Sequence[dict[str, Any]]) -> dict[str, bytes]:
    return {
        METRICS: "".join(json.dumps(entry) + "\n" for entry in entries).encode(),
        EVENTS: _events(entries),
    }


def logged_epochs(run: Location) -> list[dict[str, Any]]:
    """The epochs in `metrics.jsonl`, without a last line that is still being written."""
    return [json.loads(line) for line in ((run / METRICS).read_if_there() or b"").split(b"\n")[:-1]]


class Logs:
    def __init__(self, folder: Location, entries: Sequence[dict[str, Any]], stack: ExitStack) -> None:
        """Rewrite the logs to hold only `entries`, which drops any epochs logged after the checkpoint."""
        self.contents = _encoded(entries)
        self._folder = folder
        # The files stay open. If another `train` takes over the run and replaces them, this command then
        # appends only to the old files, and cannot spoil the new logs.
        self._open_files = dict[str, BinaryIO]()
        for name in LOGS:
            (folder / name).write(self.contents[name])
            if folder.is_local:
                with reporting("write", folder / name):
                    self._open_files[name] = stack.enter_context(open((folder / name).uri, "ab", buffering=0))  # noqa: SIM115

    def add(self, entry: dict[str, Any]) -> None:
        for name, more in _encoded([entry]).items():
            self.contents[name] += more
            if self._folder.is_local:
                with reporting("write", self._folder / name):
                    self._open_files[name].write(more)
            else:  # an object store cannot append
                (self._folder / name).write(self.contents[name])
