"""Predictions as a folder of Parquet files, which all workers write at once.

Workers that start again first clear the folder, and each file appears whole. Its name and rows follow from
its worker's place in the job, so a late write by a lost worker only replaces a file by its equal.
"""

import json
import re
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.claims import claiming
from dist_gnn.tables.output import TableWriter

SUCCESS = "_SUCCESS"
FILE_BYTES = 256 << 20
_STARTED = "_STARTED-"
_PART = re.compile(r"predictions-\d{5,}-\d{5,}\.parquet")


@dataclass(frozen=True)
class OutputFolder:
    location: Location
    metadata: dict[str, str]
    claim: str = field(default_factory=lambda: _STARTED + uuid.uuid4().hex)  # a file that workers look for

    def earlier_files(self) -> list[str]:
        """An earlier prediction's, with `_SUCCESS` first. A folder that holds anything else is refused."""
        if self.location.exists() and not self.location.is_folder():
            raise UserError(f"{self.location} is a file. Leave out the last /, or name a new folder.")
        names = [name for name in self.location.files() if not name.startswith(".") and name != self.claim]
        ours = [
            name for name in names if name == SUCCESS or name.startswith(_STARTED) or _PART.fullmatch(name)
        ]
        if foreign := sorted(set(names) - set(ours)):
            raise UserError(
                f"{self.location} holds other files ({listed(foreign)}). Give --out a new folder."
            )
        return sorted(ours, key=lambda name: name != SUCCESS)

    def claimed(self) -> AbstractContextManager[None]:
        return claiming(self.location, self.claim)

    def check_claim(self) -> None:
        if not (self.location / self.claim).exists():
            raise UserError(
                f"Not every machine can reach {self.location}, or another `predict` has taken it over. "
                "Give a folder of its own on a shared file system, or a URI such as s3://bucket/predictions/."
            )

    def clear(self) -> None:
        """On one worker, once the outputs are computed. Until then, an earlier prediction stays whole."""
        self.location.remove_files(self.earlier_files())

    def write(self, position: int, tables: Iterable[pa.Table], scratch: Path) -> dict[str, int]:
        """One worker's files. Returns their numbers of rows, by name."""
        tables = iter(tables)
        files = {}
        for number in count():
            if (first := next(tables, None)) is None:
                break
            name = f"predictions-{position:05d}-{number:05d}.parquet"
            writer = TableWriter(self.location / name, self.metadata)
            with writer.writing(scratch):
                size = 0
                for table in chain([first], tables):
                    writer.write(table)
                    if (size := size + table.nbytes) >= FILE_BYTES:
                        break
                self.check_claim()
            files[name] = writer.rows
        return files

    def finish(self, files: dict[str, int]) -> None:
        self.check_claim()
        if missing := sorted(files.keys() - self.location.files().keys()):
            raise UserError(f"{self.location} has lost {listed(missing)}. Predict again.")
        (self.location / SUCCESS).write(json.dumps({"rows": sum(files.values()), "files": files}).encode())
