"""A stored graph's Laplacians and Fourier transform, on SciPy."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, eigsh

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.reports.survey import node_labels
from dist_gnn.store.reader import StoredGraph

MAX_EDGES = 10_000_000
MAX_DENSE_NODES = 10_000
_LOWEST = 8


def _ids(stored: StoredGraph, numbers: np.ndarray) -> list[Any]:
    """The nodes' keys, in the order of their `numbers`. With several node types, each is (type, key)."""
    manifest = stored.manifest
    ids: list[Any] = [None] * manifest.nodes
    for node_type, name in enumerate(manifest.type_names):
        for rows in stored.scan("nodes", ["id"], type_index=node_type):
            for node, key in zip(numbers[rows["node"]].tolist(), rows["id"].to_pylist(), strict=True):
                ids[node] = (name, key) if len(manifest.node_types) > 1 else key
    return ids


def _adjacency(stored: StoredGraph, numbers: np.ndarray) -> sparse.csr_array:
    """The weighted adjacency matrix of all edge types, with the nodes in the order of their `numbers`."""
    chunks = [(np.empty(0), np.empty(0, int), np.empty(0, int))]
    for edge_type in range(len(stored.manifest.edge_types)):
        is_weighted = "weight" in stored.schema("edges", edge_type).names
        columns = ["src", "weight"] if is_weighted else ["src"]
        for rows in stored.scan("edges", columns, type_index=edge_type):
            weights = rows["weight"].to_numpy() if is_weighted else np.ones(len(rows))
            chunks.append((weights, numbers[rows["dst"]], numbers[rows["src"]]))
    weights, *ends = map(np.concatenate, zip(*chunks, strict=True))
    return sparse.csr_array((weights, ends), (stored.manifest.nodes,) * 2)


class GraphSpectrum:
    """What `dist_gnn.spectrum` returns. Rows follow `ids`. With several node types, an id is (type, key)."""

    def __init__(self, stored: StoredGraph) -> None:
        manifest = stored.manifest
        if manifest.directed or max(manifest.edges, manifest.nodes) > MAX_EDGES:
            directed = ", and is directed" if manifest.directed else ""
            raise UserError(
                f"Spectra are for undirected graphs of at most {MAX_EDGES:,} nodes and edges. "
                f"{stored.location} has {manifest.edges:,} edges{directed}."
            )
        numbers = stored.dense_numbers()
        self.ids = _ids(stored, numbers)
        self._adjacency = _adjacency(stored, numbers)
        self._degrees = self._adjacency.sum(axis=1)

    def laplacian(self, normalized: bool = True) -> sparse.csr_array:
        """I − D^-1/2 A D^-1/2, where a degree of 0 counts as 1. Without `normalized`, D − A."""
        if not normalized:
            return sparse.csr_array(sparse.diags_array(self._degrees) - self._adjacency)
        scale = sparse.diags_array(np.where(self._degrees > 0, self._degrees, 1) ** -0.5)
        return sparse.csr_array(sparse.eye_array(len(self.ids)) - scale @ self._adjacency @ scale)

    @cached_property
    def _decomposition(self) -> tuple[np.ndarray, np.ndarray]:
        if len(self.ids) > MAX_DENSE_NODES:
            raise UserError(
                f"The Fourier transform takes at most {MAX_DENSE_NODES:,} nodes, "
                f"but this graph has {len(self.ids):,} nodes."
            )
        return linalg.eigh(self.laplacian().toarray(), overwrite_a=True)

    @property
    def eigenvalues(self) -> np.ndarray:
        """The normalised Laplacian's eigenvalues, ascending: the frequencies of `fourier`."""
        return self._decomposition[0]

    def fourier(self, signal: np.ndarray) -> np.ndarray:
        """Uᵀ x, for a value or a row per node."""
        return self._decomposition[1].T @ signal

    def inverse_fourier(self, coefficients: np.ndarray) -> np.ndarray:
        """U c: the signal whose `fourier` transform is these coefficients."""
        return self._decomposition[1] @ coefficients


def _extremes(spectrum: GraphSpectrum, components: np.ndarray) -> tuple[list[float], float]:
    """The lowest eigenvalues and the highest."""
    count = len(components)
    laplacian = spectrum.laplacian()
    if count <= 500:
        return np.maximum(spectrum.eigenvalues[:_LOWEST], 0).tolist(), float(spectrum.eigenvalues[-1])
    # Lanczos misses repeats of the eigenvalue 0. Its eigenvectors are known, so shift that eigenvalue to 2.
    volumes = np.bincount(components, spectrum._degrees)
    entries = np.sqrt(spectrum._degrees / np.where(volumes > 0, volumes, 1)[components])
    null = sparse.csr_array((entries, (np.arange(count), components)))
    shifted = LinearOperator(
        laplacian.shape, lambda x: laplacian @ x + 2 * (null @ (null.T @ x)), dtype=float
    )
    lowest = [0.0] * min(_LOWEST, int((volumes > 0).sum()))
    start = np.random.default_rng(0).normal(size=count)
    if len(lowest) < _LOWEST:
        wanted = _LOWEST - len(lowest)
        others = eigsh(shifted, wanted, which="SA", v0=start, tol=1e-5, return_eigenvectors=False)
        lowest += sorted(others.tolist())
    return lowest, float(eigsh(laplacian, 1, which="LA", v0=start, tol=1e-5, return_eigenvectors=False)[0])


def describe_spectrum(stored: StoredGraph) -> dict[str, Any]:
    """What `inspect --spectrum` adds: extreme eigenvalues, components, and the labels' smoothness.

    Smoothness is fᵀ (D − A) f among the labelled nodes, where a class is one-hot.
    """
    spectrum = GraphSpectrum(stored)
    labels, classes = node_labels(TargetedGraph(stored))
    labels = labels[stored.are_alive()]
    count, components = connected_components(spectrum._adjacency, directed=False)
    lowest, highest = _extremes(spectrum, components)
    edges = spectrum._adjacency.tocoo()
    steps = labels[edges.row] - labels[edges.col]
    squares = steps**2 if classes is None else 2 * np.abs(np.sign(steps))
    return {
        "lambda_max": highest,
        "lowest_eigenvalues": lowest,
        "components": int(count),
        "smoothness": float(np.nansum(edges.data * squares) / 2) if np.isfinite(steps).any() else None,
    }
