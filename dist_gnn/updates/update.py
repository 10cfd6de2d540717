"""From an update's tables to the graph's next version. All is checked before a file is written."""

import logging
from collections import Counter

import numpy as np

from dist_gnn.store.manifest import AppliedUpdate
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.writer import DataFolder, GraphWriter
from dist_gnn.updates.edges import RelationUpdate
from dist_gnn.updates.nodes import TypeUpdate, inherit_times, remove_orphans
from dist_gnn.updates.placement import place_new_nodes
from dist_gnn.updates.request import Request, link_column
from dist_gnn.updates.roster import Roster
from dist_gnn.updates.write import Outcome

log = logging.getLogger("dist_gnn")


def apply_update(stored: StoredGraph, request: Request, applied: AppliedUpdate, drop_unknown: bool) -> None:
    manifest = stored.manifest
    roster = Roster(stored, drop_unknown or manifest.drops_unknown)
    types = [TypeUpdate(stored, of, roster) for of in range(len(manifest.node_types))]
    relations = [RelationUpdate(stored, number, roster) for number in range(len(manifest.relations))]

    for given in request.removed_edges:
        relations[given.of].remove(given)
    removed = [
        roster.named(given.of, given.rows["id"], given.name, may_add=False) for given in request.removed_nodes
    ]
    for given, serials in zip(request.removed_nodes, removed, strict=True):
        roster.remove(given.of, serials)

    added = [types[given.of].add(given) for given in request.nodes]  # before any link, which may name them
    for given, serials in zip(request.nodes, added, strict=True):
        for relation in manifest.links(given.of):
            if link_column(relation) in given.rows.schema.names:
                relations[relation].relink(
                    serials, given.rows["id"], given.rows[link_column(relation)], given.name
                )
    for given in request.edges:
        relations[given.of].add(given)

    changes = [relation.resolve() for relation in relations]
    inherit_times(stored, roster, types, relations, changes)
    remove_orphans(stored, roster, changes)
    for own in types:
        own.fill_gaps()
    pairs = np.concatenate([change.ends for change in changes])
    new_parts = place_new_nodes(roster, pairs, [part.nodes for part in manifest.parts])

    dropped = Counter[str]()
    for own_relation in relations:
        dropped.update(own_relation.dropped)
    outcome = Outcome(stored, roster, types, changes, new_parts)
    writer = GraphWriter(stored.snapshot)
    with writer.writing() as folder, (stored.scratch or Scratch()).temporary() as staging:
        version = outcome.write(DataFolder(folder), staging, dict(dropped))
        writer.commit(manifest.with_versions([*manifest.versions, version], applied))
    counts = len(new_parts), sum(map(len, roster.removed)), manifest.edges, sum(version.edges_by_type)
    log.info(
        "Version %d has %s new nodes, and %s are gone. Stored edges went from %s to %s.",
        version.number,
        *(f"{n:,}" for n in counts),
    )
