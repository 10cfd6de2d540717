"""Updates: their time, their overlay, a step after thirty of them, and a server that follows them."""

import json
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from prediction import serving
from step import epoch_seconds, medians
from workload import (
    SETTINGS,
    WORK,
    calling,
    heading,
    large_graph,
    measured,
    private_bytes,
    row,
    run_sections,
    stored,
    tables,
)

import dist_gnn
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.shard.builder import open_shard
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.tables.cells.values import list_array

SHARE = 0.001


def linked_copy(graph):
    """A graph's files never change, so a copy may share them."""
    copy = WORK / "updated"
    shutil.rmtree(copy, ignore_errors=True)
    return shutil.copytree(graph, copy, copy_function=os.link)


def changes(source, number, share=SHARE):
    """0.1% of the nodes and of the edges. Of the nodes, 60% are new, 30% change and 10% go."""
    nodes, edges = (pq.ParquetFile(source / f"{name}.parquet") for name in ("nodes", "edges"))
    size = nodes.metadata.num_rows
    count = int(share * size)
    random = np.random.default_rng(number)

    def kept(count):  # ids that end in 0 are the ones that go
        return random.integers(size // 10, size=count) * 10 + random.integers(1, 10, count)

    new = size + 10_000 + number * count + np.arange(count * 6 // 10)
    ids = np.append(new, np.unique(kept(count * 3 // 10)))
    width = len(next(nodes.iter_batches(1))["features"][0])
    features = list_array(random.standard_normal((len(ids), width), np.float32))
    rows = int(share * edges.metadata.num_rows)
    old = (
        edges.read_row_group(number % edges.num_row_groups).to_pandas().query("src % 10 > 0 and dst % 10 > 0")
    )
    old = old.sample(rows, random_state=number)
    near = old[: rows * 6 // 10].sort_values("src")
    added = {  # a new node takes the neighbours of a few stored ones, and other edges are random
        "src": np.append(new[np.arange(len(near)) * len(new) // len(near)], kept(rows * 3 // 10)),
        "dst": np.append(near.dst, kept(rows * 3 // 10)),
    }
    found = {
        "nodes": pa.table({"id": ids, "features": features}),
        "edges": pa.table(added),
        "remove_nodes": pa.table({"id": 10 * (number + 100 * np.arange(count // 10))}),
        "remove_edges": pa.Table.from_pandas(old[-rows // 10 :], preserve_index=False),
    }
    for name, table in found.items():
        pq.write_table(table, WORK / f"{name}.parquet")
    return {name: WORK / f"{name}.parquet" for name in found}


def cost():
    """Each command is a fresh process."""
    source = large_graph()
    given = source / "nodes.parquet", source / "edges.parquet", source / "graph"
    whole, peak, _ = measured(*calling("partition", *given, overwrite=True))
    heading("the large graph", "seconds", "partitioning over that", "peak private GB")
    row("partition", f"{whole:.1f}", 1, f"{peak / 1e9:.2f}")
    graph = linked_copy(source / "graph")
    for number in range(3):
        seconds, peak, _ = measured(*calling("update", graph, **changes(source, number)))
        row(f"update {number + 1}", f"{seconds:.1f}", f"{whole / seconds:.0f}", f"{peak / 1e9:.2f}")


def step():
    graph = linked_copy(stored(tables()))
    for number in range(30):
        dist_gnn.update(graph, **changes(tables(), number))
    fresh = WORK / "compacted"
    shutil.rmtree(fresh, ignore_errors=True)
    started = time.perf_counter()
    dist_gnn.update(shutil.copytree(graph, fresh, copy_function=os.link), compact=True)
    print(f"\nCompacting took {time.perf_counter() - started:.0f} s.")
    graphs = {"after 30 updates": graph, "the same, partitioned afresh": fresh}
    seconds = medians({name: partial(epoch_seconds, path, {}) for name, path in graphs.items()})
    heading("the benchmark graph", "seconds an epoch", "ratio")
    for name, found in seconds.items():
        row(name, f"{found:.2f}", f"{found / seconds['the same, partitioned afresh']:.2f}")


def hundredth():
    """Updates of 0.1% and of 0.001%, in this process. Single ones vary, so five in a row are compared too."""
    heading("share", "first, s", "100th, s", "ratio", "2nd to 6th", "96th to 100th", "ratio")
    for share in (SHARE, SHARE / 100):
        for _ in range(2):  # the first round only warms up
            dist_gnn.update(linked_copy(stored(tables())), **changes(tables(), 0, share))
        graph = linked_copy(stored(tables()))
        seconds = []
        for number in range(100):
            given = changes(tables(), number, share)
            started = time.perf_counter()
            dist_gnn.update(graph, **given)
            seconds.append(time.perf_counter() - started)
        pairs = (seconds[0], seconds[-1]), (np.mean(seconds[1:6]), np.mean(seconds[-5:]))
        row(
            f"{share:.3%}",
            *(f"{value:.2f}" for early, late in pairs for value in (early, late, late / early)),
        )


def overlay():
    """What one update adds to the scratch folder, and how soon a server answers from it."""
    graph = linked_copy(stored(tables()))
    scratch = WORK / "overlay-scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    environment = os.environ | {"DIST_GNN_SCRATCH": str(scratch)}
    run = WORK / "overlay-run"
    config = SETTINGS | {
        "graph": graph,
        "output": run,
        "model.layers": 2,
        "sampling.fanouts": 3,
        "train.epochs": 1,
    }

    def size():
        return sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file())

    def version(connection):
        connection.request("GET", "/health")
        return json.loads(connection.getresponse().read())["graph_version"]

    measured(*calling("train", config, overwrite=True), env=environment)
    spec = Predictor.open(run).shard_spec
    builds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            started = time.perf_counter()
            with open_shard(spec, spec.all_nodes, Scratch(folder)):
                builds.append(time.perf_counter() - started)
    delays = []
    sizes = []
    with serving(run, "--follow", env=environment) as (_, connect):
        sizes.append(size())
        for number in range(5):
            made = dist_gnn.update(graph, **changes(tables(), number))["version"]
            with connect() as connection:
                while version(connection) < made:
                    time.sleep(0.01)
            delays.append(time.time() - (graph / "manifest.json").stat().st_mtime)
            if not number:
                sizes.append(size())
                measured(
                    *calling("train", config | {"output": WORK / "overlay-next"}, overwrite=True),
                    env=environment,
                )
                sizes.append(size())
    heading("", "", "ratio")
    row("scratch before the update, MB", f"{sizes[0] / 1e6:.0f}", 1)
    for name, after in zip(("predicting", "predicting and training"), sizes[1:], strict=True):
        row(f"added by {name}, MB", f"{(after - sizes[0]) / 1e6:.1f}", f"{after / sizes[0] - 1:.3f}")
    build = statistics.median(builds)
    row("building the shard, s", f"{build:.2f}", 1)
    for number, delay in enumerate(delays, 1):
        row(f"from update {number}'s commit to the switch, s", f"{delay:.2f}", f"{delay / build:.2f}")


def follow():
    """Sixteen clients ask about stored nodes. `WORKERS` gives the number of replicas."""
    source = tables(100_000, train_fraction=0.2)
    graph = linked_copy(stored(source))
    scratch = WORK / "server-scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    models = [WORK / f"model-{seed}" for seed in range(3)]
    for seed, run in enumerate(models):
        settings = {"model.layers": 2, "sampling.fanouts": 3, "train.epochs": 1, "seed": seed}
        dist_gnn.train(SETTINGS | settings | {"graph": graph, "output": run}, overwrite=True)
    live = WORK / "live"
    live.unlink(missing_ok=True)
    live.symlink_to(models[0])
    ids = list(range(1, 2000, 10))
    has_ended = threading.Event()

    def client(seed):
        answers = []
        with connect() as connection:
            for key in np.random.default_rng(seed).choice(ids, 10**6).tolist():
                connection.request("POST", "/predict", json.dumps({"ids": [key]}))
                answer = connection.getresponse()
                versions = answer.getheader("x-graph-version"), answer.getheader("x-model")
                answers.append((time.monotonic(), answer.status, versions, key, answer.read()))
                if has_ended.is_set():
                    return answers

    def footprint():
        files = sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file())
        return f"{private_bytes(process) / 1e6:.0f}", f"{files / 1e6:.0f}"

    own_scratch = os.environ["DIST_GNN_SCRATCH"]
    os.environ["DIST_GNN_SCRATCH"] = str(scratch)
    with (
        serving(live, "--follow", f"--workers={os.environ.get('WORKERS', 0)}") as (process, connect),
        ThreadPoolExecutor(16) as pool,
    ):
        os.environ["DIST_GNN_SCRATCH"] = own_scratch
        clients = pool.map(client, range(16))
        began = time.monotonic()
        time.sleep(12)
        before = footprint()
        updated = {}
        try:
            for number, event in enumerate("ggmggmg"):
                time.sleep(max(0, began + 12 + 14 * number - time.monotonic()))
                if event == "g":
                    version = dist_gnn.update(graph, **changes(source, number))["version"]
                    updated[str(version)] = time.monotonic()
                else:
                    (WORK / "next").symlink_to(models[number // 2])
                    (WORK / "next").replace(live)
            time.sleep(max(10, began + 120 - time.monotonic()))
            after = footprint()
        finally:
            has_ended.set()
        answers = sorted(answer for own in clients for answer in own)
    names = list(dict.fromkeys(versions[1] for _, _, versions, _, _ in answers))
    expected = {}
    outcomes = Counter()
    for _, status, versions, key, body in answers:
        if status == 200 and versions not in expected:
            predictor = dist_gnn.load(models[names.index(versions[1])], graph=f"{graph}@{versions[0]}")
            expected[versions] = pd.Series(predictor.predict(ids=ids).scores.values, ids)
        is_right = status == 200 and np.allclose(
            json.loads(body)["predictions"][0]["scores"], expected[versions][key], atol=1e-5
        )
        outcomes[f"{status}, {'equal to' if is_right else 'UNLIKE'} its version's"] += 1
    delays = [
        next(at for at, _, own, _, _ in answers if own[0] == version) - made
        for version, made in updated.items()
    ]
    print(f"\n{dict(outcomes)}, from {len(expected)} pairs of a graph and a model.")
    print(
        f"From an update to its first answer: {statistics.median(delays):.1f} s, at most {max(delays):.1f}."
    )
    heading("", "private MB", "scratch MB")
    row("before", *before)
    row("after", *after)


if __name__ == "__main__":
    run_sections(cost, hundredth, overlay, step, follow)
