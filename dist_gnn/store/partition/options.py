"""The arguments of `partition` that apply to all tables."""

import re
from dataclasses import dataclass
from typing import Literal

from dist_gnn.errors import UserError

MAX_PARTS = 4096
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
LEAST_TASK_MEMORY = 100 * 10**6
_LEAST_MEMORY = 2 * LEAST_TASK_MEMORY


@dataclass(frozen=True)
class Options:
    """Every option that affects the resulting graph, apart from the tables and their schema."""

    parts: int | None
    merge: Literal["max", "sum"]
    drop_unknown: bool
    add_unknown: bool
    decimal: str | None
    dates: str | None
    halved: bool
    text_model: str | None

    @property
    def formats(self) -> dict[str, str]:
        """The decimal mark and the order of dates, if the user gave them."""
        return {kind: given for kind, given in {"number": self.decimal, "date": self.dates}.items() if given}


def parse_memory(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b?", text.strip().lower())
    if match is None:
        raise UserError(f"--memory {text} is not a size. Write it as 500MB or 2GB.")
    number, unit, binary = match.groups()
    size = int(float(number) * (1024 ** list(_UNITS).index(unit) if binary else _UNITS[unit]))
    if size < _LEAST_MEMORY:
        raise UserError(f"--memory {text} is too little. Give at least 200MB.")
    return size
