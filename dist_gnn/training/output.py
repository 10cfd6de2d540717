"""The `output` of one call of `train`: claiming it, and committing the run's files to it."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import yaml

from dist_gnn.files import Location
from dist_gnn.files.output_folder import Claim, Files, Listing
from dist_gnn.prediction.model_spec import ModelSpec
from dist_gnn.store.run_folder import (
    CHECKPOINT,
    CONFIG,
    EVENTS,
    LOGS,
    MODEL_JSON,
    RESULT,
    SUCCESSOR,
    RunFiles,
    RunFolder,
)

log = logging.getLogger("dist_gnn")


def _written(claim: Claim, contents: Mapping[str, bytes]) -> Files:
    """Writes files for the claim's next commit."""
    tag = claim.snapshot.tag()
    paths = {}
    for name, content in contents.items():
        if CHECKPOINT.fullmatch(name):
            paths[name] = name.replace(".", f"-{tag}.")
        else:  # under its own name, TensorBoard would show the events as a second run
            paths[name] = f"files-{tag}/{'events' if name == EVENTS else name}"
        (claim.folder.location / paths[name]).write(content)
    return paths


def _runs_in(location: Location, listing: Listing) -> list[tuple[str | None, bool]]:
    """What a plan rests on. It stays the same while a run only advances."""
    return [
        (each.get(MODEL_JSON), RunFiles(location, each).has_work)
        for each in (listing.files, listing.successor)
    ]


@dataclass(frozen=True)
class RunOutput:
    """What `train` means to do with its output, having seen `listing` there."""

    location: Location
    listing: Listing
    replaces: bool  # an earlier run, which stays whole until this one has finished
    resumes: bool

    def _begin(self, model_spec: ModelSpec, claim: Claim) -> Listing:
        if _runs_in(self.location, claim.listing) != _runs_in(self.location, self.listing):
            raise claim.snapshot.conflict()
        runs = {"files": claim.listing.files, "successor": claim.listing.successor}
        own = "successor" if self.replaces else "files"
        dropped = (MODEL_JSON, CONFIG, RESULT, *LOGS)
        runs[own] = {name: path for name, path in runs[own].items() if self.resumes and name not in dropped}
        if claim.snapshot.content is None:  # its files lie under names that later commits will reuse
            for which, files in runs.items():
                loose = [name for name in files if name in RunFolder.COPIED]
                runs[which] = files | _written(
                    claim, {name: (self.location / files[name]).read() for name in loose}
                )
        config = yaml.safe_dump(model_spec.config.model_dump(mode="json"), sort_keys=False)
        runs[own] = runs[own] | _written(claim, {MODEL_JSON: model_spec.encoded(), CONFIG: config.encode()})
        return claim.listing.model_copy(update=runs)

    @contextmanager
    def claimed(self, model_spec: ModelSpec) -> Iterator["OpenRun"]:
        """The first change to the folder. Any other `train` that writes to it then stops."""
        with RunFolder(self.location).claimed(partial(self._begin, model_spec)) as claim:
            if self.replaces:
                log.info("The run in %s stays as it is until this one has finished.", self.location)
            yield OpenRun(claim, self.replaces)


@dataclass(frozen=True)
class OpenRun:
    """The run that is being trained. The driver sends this to the workers."""

    claim: Claim
    replaces: bool

    @property
    def _is_successor(self) -> bool:
        """Until its last commit. The workers may start again even after that."""
        return self.replaces and bool(self.claim.listing.successor)

    @property
    def files(self) -> RunFiles:
        listing = self.claim.listing
        return RunFiles(
            self.claim.folder.location, listing.successor if self._is_successor else listing.files
        )

    @property
    def logs_folder(self) -> Location:
        return self.files.run / SUCCESSOR if self._is_successor else self.files.run

    def commit(self, contents: Mapping[str, bytes], dropped: Collection[str] = ()) -> None:
        """A successor takes the earlier run's place in the commit that adds its result."""
        files = {name: path for name, path in self.files.paths.items() if name not in dropped}
        files |= _written(self.claim, contents)
        if not self._is_successor:
            change = {"files": files}
        else:
            change = {"files": files, "successor": {}} if RESULT in files else {"successor": files}
        self.claim.commit(self.claim.listing.model_copy(update=change))
