"""The `output` of one call of `train`: claiming it, opening the run in it, and replacing an earlier run."""

import logging
import uuid
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.claims import claiming
from dist_gnn.files.successor import SUCCESSOR, promote
from dist_gnn.run.checkpoints import latest_checkpoint
from dist_gnn.run.folder import LAUNCH, RESULT, RunFolder
from dist_gnn.run.model_spec import MODEL_JSON, ModelSpec

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Output:
    location: Location
    replaces: bool  # an earlier run, which stays whole until this one has finished
    resumes: bool
    claim: str = field(default_factory=lambda: LAUNCH + uuid.uuid4().hex)  # a file that workers look for

    @property
    def folder(self) -> RunFolder:
        """Where the run is written."""
        return RunFolder(self.location / SUCCESSOR if self.replaces else self.location)

    def claimed(self) -> AbstractContextManager[None]:
        return claiming(self.location, self.claim)

    def check_claim(self) -> None:
        """On a worker: is this the folder that the driver claimed, and is it still ours?"""
        if not (self.location / self.claim).exists():
            raise UserError(
                f"Not every machine can reach the output {self.location}, or another `train` has taken it "
                "over. Give each run its own folder on a shared file system, or a URI such as s3://bucket/run."
            )

    def open(self, model_spec: ModelSpec) -> None:
        """The first change to the run's files. It ends any other call's claim."""
        folder = self.folder
        if self.resumes and not latest_checkpoint(folder.checkpoints):
            raise UserError(
                f"{folder.checkpoints} is gone, so the run cannot go on. "
                "Give it as train.init_from, with another output."
            )
        claims = {name for name in self.location.files(recursive=False) if name.startswith(LAUNCH)}
        self.location.remove_files(claims - {self.claim})
        folder.location.remove_files([RESULT] if self.resumes else folder.own_files())
        if self.replaces:
            log.info("The run in %s stays as it is until this one has finished.", self.location)
        model_spec.write(folder.location)
        folder.write_config(model_spec.config)

    def close(self) -> None:
        """Once the run has finished."""
        if self.replaces:
            promote(self.location, MODEL_JSON, RunFolder(self.location).own_files())
