"""Describing graphs and runs."""

from typing import TYPE_CHECKING, Any

from dist_gnn.api import PathLike
from dist_gnn.errors import UserError

if TYPE_CHECKING:
    from dist_gnn.reports.fourier import GraphSpectrum


def inspect(path: PathLike, *, spectrum: bool = False) -> dict[str, Any]:
    """Describe a stored graph or a training run.

    Example: dist-gnn inspect graphs/mine

    Args:
        path: The folder or URI of a stored graph, or the output folder of `train`.
        spectrum: Add a graph's eigenvalues, components and smoothness.
    """
    from dist_gnn.files import Location
    from dist_gnn.files.snapshot import read_whole
    from dist_gnn.reports.summary import describe_run
    from dist_gnn.reports.survey import survey, with_labelled_target
    from dist_gnn.store.graph_files import split_version
    from dist_gnn.store.manifest import MANIFEST
    from dist_gnn.store.reader import StoredGraph
    from dist_gnn.store.summary import describe_graph

    location = Location(path)
    graph, _ = split_version(location)
    if not spectrum and not (graph.is_folder() and (graph / MANIFEST).exists()):
        return describe_run(location)

    def described(_: object) -> dict[str, Any]:
        stored = with_labelled_target(StoredGraph(location))
        facts = describe_graph(stored)
        if spectrum:
            from dist_gnn.reports.fourier import describe_spectrum

            facts |= describe_spectrum(stored)
        return facts | survey(stored)

    return read_whole(graph / MANIFEST, described)


def spectrum(graph: PathLike) -> "GraphSpectrum":
    """Open an undirected stored graph as a `GraphSpectrum`: its Laplacians and its Fourier transform.

    Args:
        graph: The folder or URI of a stored graph.
    """
    from dist_gnn.files import Location
    from dist_gnn.reports.fourier import GraphSpectrum
    from dist_gnn.store.reader import StoredGraph

    return GraphSpectrum(StoredGraph(Location(graph)))


def report(*runs: PathLike, out: PathLike = "report.html") -> None:
    """Write one HTML page that shows and compares runs.

    Example: dist-gnn report runs/gcn runs/graphsage --out report.html

    Args:
        runs: Output folders of `train`.
        out: The page to write.
    """
    from dist_gnn.files import Location
    from dist_gnn.reports.page import render

    if not runs or not Location(out).name.endswith((".html", ".htm")):
        raise UserError("A report needs at least one run, and an --out that ends in .html.")
    Location(out).write(render([Location(run) for run in runs]).encode())
