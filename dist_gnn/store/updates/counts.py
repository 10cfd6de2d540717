"""How many rows of each table an update adds, changes and removes."""

import numpy as np

from dist_gnn.store.manifest import Manifest
from dist_gnn.store.sorted_arrays import LOW_HALF, union
from dist_gnn.store.updates.delta import Delta

Counts = dict[str, dict[str, int]]
"""`added`, `changed` and `removed`, each by the name of a table."""

KINDS = ("added", "changed", "removed")


def _table_name(manifest: Manifest, relation: int) -> str:
    """What the counts call a table of edges. That is its own name, unless a node type has that name too."""
    name = manifest.relations[relation].name
    return f"edges.{name}" if name in manifest.type_names else name


def table_sizes(manifest: Manifest) -> dict[str, int]:
    """The number of stored rows of each table. Links are no tables."""
    sizes = dict(zip(manifest.type_names, manifest.nodes_by_type, strict=True))
    for number, relation in enumerate(manifest.relations):
        if not relation.is_link:
            entries = manifest.edges_by_type[manifest.metagraph.edge_types_of(number)[0]]
            sizes[_table_name(manifest, number)] = entries // (2 if relation.direction == "undirected" else 1)
    return sizes


def no_counts(manifest: Manifest) -> Counts:
    return {kind: dict.fromkeys(table_sizes(manifest), 0) for kind in KINDS}


def _changed_nodes(delta: Delta, node_type: int) -> np.ndarray:
    """The stored nodes that stay, and that get a value, a revision or another link."""
    nodes = [delta.columns[node_type].nodes]
    if node_type in delta.revisions:
        nodes.append(delta.revisions[node_type]["node"].to_numpy())
    for link in delta.stored.manifest.links(node_type):
        change = delta.changes[link]
        nodes += [change.before & LOW_HALF, change.ends & LOW_HALF]
    changed = union(*nodes)
    return np.setdiff1d(changed[changed < delta.ids.first_new], delta.ids.removed[node_type])


def counts_of(delta: Delta) -> Counts:
    """The counts of a resolved delta."""
    manifest = delta.stored.manifest
    by_table = {
        name: (
            len(delta.ids.new[node_type]),
            len(_changed_nodes(delta, node_type)),
            len(delta.ids.removed[node_type]),
        )
        for node_type, name in enumerate(manifest.type_names)
    }
    for number, relation in enumerate(manifest.relations):
        if not relation.is_link:
            by_table[_table_name(manifest, number)] = delta.relation(number).counts
    return {
        kind: {name: counts[place] for name, counts in by_table.items()} for place, kind in enumerate(KINDS)
    }
