"""Whether a command may write into a folder. It must never overwrite someone else's files."""

from collections.abc import Callable, Collection

from dist_gnn.errors import UserError, listed
from dist_gnn.files.location import Location


def refuse_file(folder: Location, remedy: str = "Give --out a new or empty folder.") -> None:
    """Refuses an output path that names a file instead of a folder."""
    if folder.exists() and not folder.is_folder():
        raise UserError(f"{folder} is a file. {remedy}")


def refuse_foreign_files(folder: Location, ours: Callable[[list[str]], Collection[str]]) -> None:
    """Refuses a folder that holds files which this command did not write. Hidden files do not count.

    `ours` gets the names of the folder's files, and picks those that the command wrote earlier.
    """
    present = [name for name in folder.files() if "/." not in f"/{name}"]
    written = set(ours(present))
    if foreign := [name for name in present if name not in written]:
        raise UserError(f"{folder} holds other files ({listed(foreign)}). Give --out a new folder.")


def unshared_output(folder: Location) -> UserError:
    """The error for an output folder that some machine sees differently from the driver."""
    return UserError(
        f"Not every machine can reach the output {folder}: it is not the folder that the driver sees. "
        "Give a folder on a shared file system, or a URI such as s3://bucket/folder."
    )
