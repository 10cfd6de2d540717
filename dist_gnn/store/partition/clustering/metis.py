"""Running METIS in a process of its own.

METIS and Ray's threads share the C library's random generator, so in one process the same seed would give
different results. This file is also the new process's script, so it imports little.
"""

import os
import subprocess
import sys
from array import array
from collections.abc import Sequence
from typing import Any


def metis(arrays: Sequence[Any], parts: int, tries: int) -> bytes:
    """Run METIS `tries` times. Returns each vertex's part in each try, as the bytes of int64 values.

    `arrays` are the int64 offsets, neighbours, edge weights and vertex weights.
    """
    words = [sys.executable, "-P", __file__, parts, tries, *map(len, arrays)]
    given = b"".join(values.data for values in arrays)
    return subprocess.run(list(map(str, words)), input=given, stdout=subprocess.PIPE, check=True).stdout


def _main(parts: int, tries: int, *lengths: int) -> None:
    import pymetis

    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # METIS prints warnings to stdout, which would corrupt the results
    offsets, neighbours, edge_weights, sizes = (array("q", sys.stdin.buffer.read(8 * n)) for n in lengths)
    graph = pymetis.CSRAdjacency(offsets, neighbours)
    assignments = array("q")
    for seed in range(tries):
        options = pymetis.Options(seed=seed)
        result = pymetis.part_graph(
            parts, graph, vweights=sizes, eweights=edge_weights, recursive=False, options=options
        )
        assignments.extend(iter(result.vertex_part))
    with results:
        results.write(assignments)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
