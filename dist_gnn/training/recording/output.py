"""The `output` of one call of `train`: claiming it, and committing the run's files to it."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial

import yaml

from dist_gnn.errors import Outage, UserError
from dist_gnn.failures import Failure
from dist_gnn.files import Location
from dist_gnn.files.output_folder import Claim, Files, Listing
from dist_gnn.run.folder import (
    CHECKPOINT,
    CONFIG,
    EVENTS,
    LOGS,
    MODEL_JSON,
    MODEL_SOURCE,
    RESULT,
    STATUS,
    SUCCESSOR,
    RunFiles,
    RunFolder,
)
from dist_gnn.run.spec import ModelSpec

log = logging.getLogger("dist_gnn")


def _write_files(claim: Claim, contents: Mapping[str, bytes]) -> Files:
    """Write files for the claim's next commit. Returns their paths, by name."""
    tag = claim.snapshot.tag()
    paths = {}
    for name, content in contents.items():
        if CHECKPOINT.fullmatch(name):
            paths[name] = name.replace(".", f"-{tag}.")
        else:  # under its own name, TensorBoard would show the events as a second run
            paths[name] = f"files-{tag}/{'events' if name == EVENTS else name}"
        (claim.folder.location / paths[name]).write(content)
    return paths


def _run_identities(location: Location, listing: Listing) -> list[tuple[str | None, bool]]:
    """What identifies the folder's run and its successor. Further training does not change it."""
    return [
        (paths.get(MODEL_JSON), RunFiles(location, paths).has_work)
        for paths in (listing.files, listing.successor)
    ]


@dataclass(frozen=True)
class RunOutput:
    """What `train` means to do with its output, having seen `listing` there."""

    location: Location
    listing: Listing
    replaces: bool  # whether it replaces an earlier run, which stays whole until the new run has finished
    resumes: bool

    def _begin(self, model_spec: ModelSpec, claim: Claim) -> Listing:
        if _run_identities(self.location, claim.listing) != _run_identities(self.location, self.listing):
            raise claim.snapshot.conflict()
        runs = {"files": claim.listing.files, "successor": claim.listing.successor}
        this_run = "successor" if self.replaces else "files"
        dropped = (MODEL_JSON, CONFIG, RESULT, *LOGS)
        runs[this_run] = {
            name: path for name, path in runs[this_run].items() if self.resumes and name not in dropped
        }
        if (
            claim.snapshot.content is None
        ):  # no pointer: copy the files, or later commits would overwrite them
            for which, files in runs.items():
                loose = [name for name in files if name in RunFolder.COPIED]
                runs[which] = files | _write_files(
                    claim, {name: (self.location / files[name]).read() for name in loose}
                )
        config = yaml.safe_dump(model_spec.config.model_dump(mode="json"), sort_keys=False)
        contents = {MODEL_JSON: model_spec.encoded(), CONFIG: config.encode()}
        if model_spec.source:
            contents[MODEL_SOURCE] = model_spec.source
        runs[this_run] = runs[this_run] | _write_files(claim, contents)
        return claim.listing.model_copy(update=runs)

    @contextmanager
    def claimed(self, model_spec: ModelSpec) -> Iterator["OpenRun"]:
        """Claim the output, which stops any other `train` that writes to it. Nothing is written earlier."""
        with RunFolder(self.location).claimed(partial(self._begin, model_spec)) as claim:
            if self.replaces:
                log.info("The run in %s stays as it is until this one has finished.", self.location)
            run = OpenRun(claim, self.replaces)
            try:
                yield run
            except Exception as error:
                with suppress(UserError, Outage):  # the store may be what failed
                    run.record(Failure.from_error(error))
                raise


@dataclass(frozen=True)
class OpenRun:
    """The run that is being trained. The driver sends this to the workers."""

    claim: Claim
    replaces: bool

    @property
    def _is_successor(self) -> bool:
        """Whether this run has yet to replace the earlier run. Workers may restart after it has."""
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

    def record(self, failure: Failure) -> None:
        """Store the failure that ended the command, for `inspect`. The next start lists it as its cause."""
        self.claim.rejoin()
        if RESULT not in self.files:
            status = self.files.parsed(STATUS) | {"failure": asdict(failure)}
            self.commit({STATUS: json.dumps(status, indent=1).encode()})

    def commit(self, contents: Mapping[str, bytes], dropped: Collection[str] = ()) -> None:
        """Commit `contents`. The commit that adds a successor's result also replaces the earlier run."""
        files = {name: path for name, path in self.files.paths.items() if name not in dropped}
        files |= _write_files(self.claim, contents)
        if not self._is_successor:
            change = {"files": files}
        else:
            change = {"files": files, "successor": {}} if RESULT in files else {"successor": files}
        self.claim.commit(self.claim.listing.model_copy(update=change))
