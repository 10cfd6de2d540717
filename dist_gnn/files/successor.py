"""Replacing a folder's files by their successors, so that a kill leaves the old set or the new one.

The successors are written in a hidden folder. Once all are there, a list of the moves is saved. Whoever
finds that list finishes the moves.
"""

import json
from collections.abc import Iterable

from dist_gnn.errors import Damaged
from dist_gnn.files.location import Location
from dist_gnn.files.locks import locked

SUCCESSOR = ".dist-gnn-next"
_MOVES = ".moves.json"


def promote(folder: Location, head: str, old: Iterable[str]) -> None:
    """Replace the `old` files. `head` is the file that marks a set as whole: first to go, last to come."""
    new = [name for name in (folder / SUCCESSOR).files() if name != head and not _is_hidden(name)]
    moves = {"new": [*new, head], "stale": sorted(set(old) - {*new, head})}
    (folder / SUCCESSOR / _MOVES).write(json.dumps(moves).encode())
    finish_promotion(folder)


def _is_hidden(name: str) -> bool:
    return any(step.startswith(".") or not step for step in name.split("/"))


def finish_promotion(folder: Location) -> None:
    """Does nothing unless a promotion has begun. Each step can be repeated."""
    successor = folder / SUCCESSOR
    if not (successor / _MOVES).exists():
        return
    with locked(folder):
        if not (successor / _MOVES).exists():
            return
        moves = json.loads((successor / _MOVES).read())
        if any(map(_is_hidden, moves["new"] + moves["stale"])):
            raise Damaged(f"{successor / _MOVES} is damaged. Remove {successor}.")
        head = moves["new"][-1]
        waiting = successor.files()
        if head in waiting:
            folder.remove_files([head, *moves["stale"]])
            for name in filter(waiting.__contains__, moves["new"]):
                (successor / name).move_to(folder / name)
        successor.remove()
