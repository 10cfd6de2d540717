"""Finding the files of a table, from a path to a file or a folder, or from a glob."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import chain

from dist_gnn.errors import Missing, UserError
from dist_gnn.files import Location

_TABLE_LOGS = {
    "Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "Hudi": re.compile(r"(^|/)\.hoodie/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$"),
}


def _glob_matches(name: str, pattern: list[str]) -> bool:
    """Whether the pattern matches the file, or a folder above it."""
    if not pattern or not name:
        return not pattern
    head, _, rest = name.partition("/")
    if pattern[0] == "**":
        return _glob_matches(name, pattern[1:]) or _glob_matches(rest, pattern)
    return fnmatchcase(head, pattern[0]) and _glob_matches(rest, pattern[1:])


def _refuse_lake_files(source: str, folder: Location, names: Iterable[str]) -> None:
    """Refuses the files inside a Delta Lake, Hudi or Iceberg table, which also keep removed rows.

    `folder` may be one partition of such a table, so the folders above it are checked too.
    """
    folders = [folder]
    while "=" in folders[-1].name or folders[-1].name == "data":
        folders.append(folders[-1].parent)
    log_files = (
        f"{log}/{name}"
        for log in ("_delta_log", ".hoodie", "metadata")
        for root in folders[-2:]
        if (root / log).is_folder()
        for name in (root / log).files()
    )
    for name in chain(names, log_files):
        for kind, pattern in _TABLE_LOGS.items():
            if pattern.search(name):
                remedy = (
                    "Export its current rows as plain Parquet"
                    if kind == "Hudi"
                    else "Give the table's own folder"
                )
                raise UserError(
                    f"{source} is in a {kind} table ({name}), whose files also keep removed rows. {remedy}."
                )


def _split_glob(source: str) -> tuple[Location, list[str]]:
    """The folder above a glob's first wildcard, and the steps of the pattern below that folder."""
    glob = Location(source)
    path, mark, query = (glob.uri, "", "") if glob.is_local else glob.uri.partition("?")
    steps = path.split("/")
    for place, step in enumerate(steps):
        if re.search(r"[*?\[]", step):
            return Location("/".join(steps[:place]) + "/" + mark + query), steps[place:]
    raise Missing(f"{source} does not exist. Check the path.")


def files_at(source: str) -> dict[str, Location]:
    """The data files at a path or glob, by relative name. Names that begin with _ or a dot are skipped."""
    root = Location(source)
    pattern: list[str] = []
    if not root.exists():
        root, pattern = _split_glob(source)
    elif not root.is_folder():
        if root.name.endswith(".parquet"):
            _refuse_lake_files(source, root.parent, ())
        return {"": root}
    present = root.files()
    files = {
        name: root / name
        for name, info in present.items()
        if info.size and _glob_matches(name, pattern) and not re.search(r"(^|/)[_.]", name)
    }
    top_folders = {name.partition("/")[0] for name in files}
    _refuse_lake_files(source, root, (name for name in present if name.partition("/")[0] in top_folders))
    if not files:
        raise Missing(f"There are no data files at {source}. Check the path.")
    return files
