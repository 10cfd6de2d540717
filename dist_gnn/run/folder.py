"""The files of a run. docs/reference/formats.md lists them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from dist_gnn.errors import Damaged, UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.output_folder import Files, Listing, OutputFolder
from dist_gnn.files.ownership import refuse_file
from dist_gnn.files.snapshot import TAG
from dist_gnn.run.migration import moved_files

T = TypeVar("T")

MODEL_JSON = "model.json"
WEIGHTS = "model.safetensors"
DISTRIBUTIONS = "distributions.safetensors"  # of training's columns, degrees and scores, to measure drift
CONFIG = "config.yaml"
MODEL_SOURCE = "model_source.py"  # a copy of a user's model file, for the record. It is never run
STATUS = "status.json"
RESULT = "result.json"
METRICS = "metrics.jsonl"
EVENTS = "tensorboard/events.out.tfevents.0.dist-gnn"
LOGS = (METRICS, EVENTS)  # they grow in place while the run goes on, and are committed at its end
CHECKPOINTS = "checkpoints"
SUCCESSOR = ".dist-gnn-next"  # has the logs of a run that is to replace another
CHECKPOINT = re.compile(rf"{CHECKPOINTS}/epoch-\d+-step-\d+-([0-9a-f]{{8}})(-{TAG})?\.safetensors")


@dataclass(frozen=True)
class RunFiles:
    """One run's files, as one commit names them."""

    run: Location
    paths: Files

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def file(self, name: str) -> Location:
        return self.run / self.paths[name]

    def read(self, name: str) -> bytes:
        if not self.file(name).exists():
            raise Damaged(
                f"{self.file(name)} is missing. Restore it. Or remove {self.run / RunFolder.POINTER}, "
                f"and the copy {self.run / name} is read instead."
            )
        return self.file(name).read()

    def parsed(self, name: str) -> dict[str, Any]:
        """The content of one of the run's JSON files, or {} if it has no such file."""
        try:
            return json.loads(self.read(name)) if name in self else {}
        except ValueError as error:
            raise Damaged(f"{self.file(name)} is damaged. Restore it, or train with --overwrite.") from error

    @property
    def checkpoints(self) -> list[str]:
        """The checkpoints' names, newest first."""
        return sorted(filter(CHECKPOINT.fullmatch, self.paths), reverse=True)

    @property
    def has_work(self) -> bool:
        """Whether the run has a checkpoint, weights or a result. Otherwise replacing it loses nothing."""
        return bool(RESULT in self or WEIGHTS in self or self.checkpoints)


class RunFolder(OutputFolder):
    COMMAND = "train"
    POINTER = "snapshot.json"
    COPIED = (MODEL_JSON, CONFIG, MODEL_SOURCE, WEIGHTS, DISTRIBUTIONS, STATUS, *LOGS, RESULT)
    OUR_FILES = re.compile(
        rf"(files-{TAG}|{re.escape(SUCCESSOR)})/.+|{CHECKPOINT.pattern}|{CHECKPOINTS}/\..+\.draft|\.launch-\w{{32}}"
    )

    def copies_to_make(self, listing: Listing) -> list[str]:
        return [name for name in self.COPIED if name in listing.files or name not in LOGS]

    def in_use(self, listing: Listing) -> set[str]:
        return listing.paths | {f"{SUCCESSOR}/{name}" for name in LOGS if listing.successor}

    def listing_without_pointer(self) -> Listing:
        """List a folder that has no pointer, such as a copy of some files of a run."""
        if not self.location.is_folder():
            return Listing()
        present = self.location.files()

        def run_files_in(folder: str) -> Files:
            names = (path.removeprefix(folder) for path in present if path.startswith(folder))
            return {
                name: folder + name for name in names if name in self.COPIED or CHECKPOINT.fullmatch(name)
            }

        files, successor = run_files_in(""), run_files_in(f"{SUCCESSOR}/")
        if moved := moved_files(self.location / SUCCESSOR):
            return Listing(files={name: path for name, path in (files | successor).items() if name in moved})
        return Listing(files=files, successor=successor)

    def _is_a_run(self, files: RunFiles) -> bool:
        """Whether these files are a run of ours. Another tool may use the same names."""
        with suppress(UserError, TypeError):
            return bool(files.checkpoints) or {"format", "config", "fingerprint", "labels"} <= set(
                files.parsed(MODEL_JSON)
            )
        return False

    def check_usable(self) -> None:
        """Refuse a folder in which training would replace someone else's file."""
        refuse_file(self.location, "Choose a folder as the output.")

        def check(listing: Listing) -> None:
            if listing.commit or self._is_a_run(RunFiles(self.location, listing.files)):
                return
            names = (*self.COPIED, CHECKPOINTS, self.POINTER)
            if clashes := [name for name in names if (self.location / name).exists()]:
                raise UserError(
                    f"{self.location} is not a run, and training would replace its {listed(clashes)}. "
                    "Choose another output."
                )

        self.read(check)


def read_run(run: Location, read: Callable[[RunFiles], T]) -> T:
    """`read(files)`, which sees one commit's files even while the run is trained or replaced."""
    return RunFolder(run).read(lambda listing: read(RunFiles(run, listing.files)))


def is_run_file(file: Location) -> bool:
    """Whether `file` is a run's pointer, a file that the pointer names, or a copy of a named file."""
    name = file.name
    for _ in range(3):
        file = file.parent
        if (file / MODEL_JSON).exists():
            with suppress(UserError):
                listing = RunFolder(file).listing()
                if name in (RunFolder.POINTER, *RunFolder.COPIED, *listing.paths):
                    return True
        name = f"{file.name}/{name}"
    return False
