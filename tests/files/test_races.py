"""Two writers and a reader. One writer is held at each of its requests in turn, and then let go or killed.

Meanwhile the other commits. A seed picks the requests to try and the writer's fate, so that the suite
stays quick. With DIST_GNN_EVERY_REQUEST=1, both fates meet every request.
"""

import multiprocessing
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count

import pandas as pd
import pytest

import dist_gnn
from dist_gnn.errors import Conflict
from dist_gnn.files import Location
from dist_gnn.files.snapshot import Snapshot, read_whole
from dist_gnn.run.folder import RESULT, RunFolder, read_run
from dist_gnn.run.saved import SavedModel
from dist_gnn.store.reader import StoredGraph
from tests.support import graphs
from tests.support.races import stage_on
from tests.support.runs import mistake, train
from tests.support.stores import failing_proxy
from tests.support.writers import add_node, erase_node, retrain

pytestmark = pytest.mark.slow
multiprocessing.set_forkserver_preload(["tests.files.rehearsal"])


@pytest.fixture(
    params=["disk", pytest.param("store", marks=[pytest.mark.server, pytest.mark.xdist_group("servers")])]
)
def stage(request, tmp_path):
    if request.param == "disk":
        uri_of = lambda name: str(tmp_path / name)  # noqa: E731
    else:
        s3 = request.getfixturevalue("s3")
        uri_of = lambda name: s3(f"{tmp_path.name}/{name}")  # noqa: E731
    with stage_on(uri_of) as opened:
        yield opened


def trials(stride):
    """Which request to hold, and whether to kill its sender."""
    chance = random.Random(0)
    for start in count(0, stride):
        if os.environ.get("DIST_GNN_EVERY_REQUEST"):
            yield from ((number, kills) for number in range(start, start + stride) for kills in (False, True))
        else:
            yield start + chance.randrange(stride), chance.random() < 0.5


def copy(folder, target):
    for name in Location(folder).files():
        (Location(target) / name).write((Location(folder) / name).read())


@contextmanager
def reading(read):
    """Gives what a reader saw that never stopped reading."""
    seen, has_ended = [], threading.Event()

    def keep_reading():
        while not has_ended.wait(0.02):
            seen.append(read())

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(keep_reading)
        try:
            yield seen
        finally:
            has_ended.set()
        reader.result()


def races(stage, original, first, second, read, stride):
    """Yields the place, the held writer's outcome, and the states while it was held, later and last."""
    tried = 0
    stride *= 3 if "://" in stage.place("") else 1  # a store takes more requests, and longer
    for number, kills in trials(stride):
        name = f"race-{number}-{kills}"
        copy(original, stage.place(name))
        writer = stage.hold(first, name, number)
        if not writer.is_held:
            break
        with reading(partial(read, stage.place(name))) as seen:
            held = read(stage.place(name))
            if kills:
                writer.kill()
            second(stage.place(name))
            stage.release()
            outcome = writer.outcome()
        assert kills or outcome == "acknowledged" or re.search("Another|erased by --compact", outcome), (
            outcome
        )
        yield stage.place(name), outcome, held, seen, read(stage.place(name))
        tried += 1
    print(f"{tried} races, over {number} requests")
    assert number >= 20


def ids_in(graph):
    def read(_):
        stored = StoredGraph(Location(graph))
        assert sum(len(rows) for rows in stored.scan("edges", [])) == stored.manifest.edges
        return {key for rows in stored.scan("nodes", ["id"]) for key in rows["id"].to_pylist()}

    return read_whole(Location(graph) / "manifest.json", read)


@pytest.mark.parametrize(
    ("first", "second", "stride"),
    [
        (partial(add_node, "f"), partial(erase_node, "c"), 3),
        (partial(erase_node, "c"), partial(add_node, "f"), 12),
    ],
    ids=["an update is held", "a compaction is held"],
)
def test_a_graph_is_always_whole_and_keeps_every_acknowledged_update(stage, tmp_path, first, second, stride):
    original = graphs.five().store(tmp_path / "original", parts=1).path
    old = set("abcde")
    (ours,), (theirs,) = first.args, second.args
    outcomes = set()
    for graph, outcome, held, seen, last in races(stage, original, first, second, ids_in, stride):
        assert all(state ^ old <= {ours, theirs} for state in [held, *seen, last])
        assert theirs in last ^ old
        assert ours in last ^ old or (outcome != "acknowledged" and ours not in held ^ old)
        first(graph)  # the retry
        assert ids_in(graph) == old ^ {ours, theirs}
        assert set(Location(graph).files()) == {"manifest.json", *StoredGraph(Location(graph)).manifest.paths}
        outcomes.add(outcome if outcome in (None, "acknowledged") else "lost")
    assert {None, "lost"} <= outcomes


def model_in(run):
    def read(files):
        saved = SavedModel.from_files(files)
        return saved.model_spec.config.seed, saved.name, files.parsed(RESULT)["epochs"][0]["loss"]

    return read_run(Location(run), read)


def test_a_run_is_always_one_whole_run_and_the_last_acknowledged_one(stage, five, tmp_path):
    for seed in range(3):
        retrain(five.path, seed, tmp_path / f"seed-{seed}")
    old, ours, theirs = (model_in(tmp_path / f"seed-{seed}") for seed in range(3))
    first, second = (partial(retrain, five.path, seed) for seed in (1, 2))
    for run, outcome, held, seen, last in races(stage, tmp_path / "seed-0", first, second, model_in, 20):
        assert {held, *seen} <= {old, ours, theirs}
        assert last == (ours if outcome == "acknowledged" and held == old else theirs)
        if outcome is None:
            retrain(five.path, 2, run, overwrite=False)  # it is finished, so this only tidies up
        folder = RunFolder(Location(run))
        paths = folder.listing().files
        copies = set(folder.COPIED) - {"model_source.py"}  # a built-in model has none
        assert set(folder.location.files()) == {*paths.values(), *copies, folder.POINTER}
        assert all(
            (folder.location / name).read() == (folder.location / paths[name]).read() for name in copies
        )


def test_of_many_writers_at_once_each_acknowledged_commit_counts(tmp_path):
    pointer = Location(tmp_path / "counter")

    def count_up(_):
        snapshot = Snapshot.read(pointer)
        try:
            snapshot.commit(
                b"%d %s" % (int((snapshot.content or b"0").split()[0]) + 1, os.urandom(8).hex().encode())
            )
        except Conflict:
            return 0
        return 1

    with ThreadPoolExecutor(6) as pool:
        acknowledged = sum(pool.map(count_up, range(600)))
    assert 0 < acknowledged == int(pointer.read().split()[0]) < 600


@pytest.mark.server
@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_a_condition_is_refused(s3, five, header):
    with failing_proxy(s3, lambda *_: False, header) as uri:
        with mistake("ignores the condition"):
            five.store(uri(f"careless-{header}/graph"))
        with mistake("ignores the condition"):
            train(five.path, uri(f"careless-{header}/run"))
    assert not Location(s3(f"careless-{header}")).files()


@pytest.mark.server
def test_readers_never_write(s3, five, tmp_path):
    five.store(s3("read/graph"))
    train(s3("read/graph"), s3("read/run"))
    methods = set()
    with failing_proxy(s3, lambda method, _: methods.add(method)) as uri:
        dist_gnn.inspect(uri("read/graph"))
        dist_gnn.inspect(uri("read/run"))
        dist_gnn.predict(uri("read/run"), tmp_path / "out.csv", graph=uri("read/graph"))
    assert (methods, len(pd.read_csv(tmp_path / "out.csv"))) == ({"GET", "HEAD"}, 5)
