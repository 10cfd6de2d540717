"""The public functions, one per command. Each imports what it needs when called, so `--help` is quick."""

import os
from typing import Any

PathLike = str | os.PathLike[str]
TableLike = Any
"""A path, glob or URI; a pandas DataFrame; or an Arrow table."""
