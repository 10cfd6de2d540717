"""Predictions as a folder of Parquet files, which all workers write at once.

A file's name and rows are determined by its worker's position in the job. So after a restart, or a late
write by a lost worker, a file can only be replaced by one with the same rows.
"""

import json
import re
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path

import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.files.output_folder import Claim, Listing, OutputFolder
from dist_gnn.files.ownership import refuse_file, refuse_foreign_files
from dist_gnn.files.snapshot import TAG
from dist_gnn.tables.output import TableWriter

SUCCESS = "_SUCCESS"
FILE_BYTES = 256 << 20


class PredictionFolder(OutputFolder):
    """The folder that `predict` writes. Bookkeeping files begin with . or _, so Parquet readers skip them."""

    COMMAND = "predict"
    POINTER = ".snapshot.json"
    OUR_FILES = re.compile(
        rf"predictions-\d{{5,}}-\d{{5,}}(-{TAG})?\.parquet|\.success-{TAG}|\..*-{TAG}.*\.draft|_STARTED-\w{{32}}"
    )
    COPIED = (SUCCESS,)

    def check_usable(self) -> None:
        """Refuses a folder that holds anything but an earlier prediction's files."""
        refuse_file(self.location, "Leave out the last /, or name a new folder.")
        refuse_foreign_files(self.location, self._predicted_files)

    def _predicted_files(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name == SUCCESS or self.OUR_FILES.fullmatch(name)]

    def listing_without_pointer(self) -> Listing:
        """Lists the files by their names, for a folder from an older release that wrote no pointer."""
        return Listing(files={name: name for name in self._predicted_files(self.location.files())})


def keep_if_whole(claim: Claim) -> Listing:
    """The earlier prediction's listing, or an empty listing if a user has deleted any of its files."""
    is_whole = claim.listing.paths <= claim.folder.location.files().keys()
    return claim.listing if is_whole else Listing()


def clear(claim: Claim) -> None:
    """Drops the earlier prediction. One worker calls this, once the new outputs are computed."""
    claim.rejoin()
    if claim.listing.files:
        with claim.writing():
            claim.commit(claim.listing.model_copy(update={"files": {}}))


def write_share(
    claim: Claim, position: int, tables: Iterable[pa.Table], metadata: dict[str, str], scratch: Path
) -> dict[str, int]:
    """Writes one worker's files. Returns each file's number of rows, by name."""
    claim.rejoin()
    tables = iter(tables)
    files = {}
    for number in count():
        if (first := next(tables, None)) is None:
            break
        name = f"predictions-{position:05d}-{number:05d}-{claim.snapshot.tag(claim.writer)}.parquet"
        writer = TableWriter(claim.folder.location / name, metadata)
        with claim.writing(), writer.writing(scratch):
            size = 0
            for table in chain([first], tables):
                writer.write(table)
                if (size := size + table.nbytes) >= FILE_BYTES:
                    break
            claim.check()
        files[name] = writer.rows
    return files


def finish(claim: Claim, files: dict[str, int]) -> None:
    """Commits `files`, removes all other files of ours, and then writes `_SUCCESS`."""
    claim.rejoin()
    folder = claim.folder
    with claim.writing():
        present = folder.location.files().keys()
        if missing := sorted(files.keys() - present):
            raise UserError(f"{folder.location} has lost {listed(missing)}. Predict again.")
        claim.commit(claim.listing.model_copy(update={"files": {name: name for name in files}}))
        folder.sweep()
        success = f".success-{claim.snapshot.tag()}"
        (folder.location / success).write(json.dumps({"rows": sum(files.values()), "files": files}).encode())
        claim.commit(claim.listing.model_copy(update={"files": claim.listing.files | {SUCCESS: success}}))
