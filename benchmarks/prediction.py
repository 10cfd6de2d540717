"""Prediction: the whole graph against DGL, one new node's latency, and five minutes of sixteen clients."""

import http.client
import json
import random
import socket
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import torch
from workload import (
    PEERS,
    SETTINGS,
    WORK,
    arrays,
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
from dist_gnn.loader.hosting import host_shard
from dist_gnn.loader.sampler import Sampler
from dist_gnn.loader.worker import Worker
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.prediction.requests import RawRequest


def trained(source, layers):
    run = source / f"run-{layers}"
    settings = {"model.layers": layers, "sampling.fanouts": 3, "train.epochs": 1}
    dist_gnn.train(SETTINGS | settings | {"graph": stored(source), "output": run}, overwrite=True)
    return run


def whole():
    """Timed once imported. Ours reads the run and writes its file; DGL's starts and ends in memory."""
    code = "import sys, time, dist_gnn.prediction.jobs, dist_gnn.kernels.backend as b; b.import_dgl(); "
    code += "t = time.perf_counter(); dist_gnn.predict(*sys.argv[1:]); print(time.perf_counter() - t)"
    out = WORK / "predictions.parquet"
    commands = {
        f"dist-gnn, {d}M edge rows": (sys.executable, "-c", code, trained(tables(degree=d), 3), out)
        for d in (19, 38)
    }
    commands["DGL, 19M edge rows"] = sys.executable, PEERS, "inference", arrays(stored(tables()))
    rounds = [{name: measured(*words) for name, words in commands.items()} for _ in range(3)]
    heading("", "seconds", "with start-up", "peak private GB")
    for name in commands:
        total, peak, seconds = np.median(np.array([found[name] for found in rounds], float), axis=0)
        row(name, f"{seconds:.1f}", f"{total:.1f}", f"{peak / 1e9:.2f}")


def requests(source, count):
    nodes, edges = (pd.read_parquet(source / f"new_{name}.parquet") for name in ("nodes", "edges"))
    return [
        {
            "nodes": [{"id": node.id, "features": node.features.tolist()}],
            "edges": edges[edges.src == node.id].to_dict("records"),
        }
        for node in nodes[:count].itertuples()
    ]


def as_tables(request):
    return [pa.Table.from_pylist(request[name]) for name in ("nodes", "edges")]


@contextmanager
def serving(run, *words, **options):
    """The process, and a function that opens a connection to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = psutil.Popen(
        [sys.executable, "-m", "dist_gnn", "serve", run, f"--port={port}", *words], **options
    )

    def connect():
        return closing(http.client.HTTPConnection("127.0.0.1", port))

    try:
        while process.poll() is None:
            with suppress(ConnectionError), connect() as connection:
                post(connection, "{}")
                break
            time.sleep(0.2)
        yield process, connect
    finally:
        process.terminate()
        process.wait()


def post(connection, body):
    connection.request("POST", "/predict", body.encode())
    answer = connection.getresponse()
    return answer.status, answer.read()


def nodes_touched(run, fanouts, asked):
    predictor, counts = Predictor.open(run, None, fanouts), []
    with predictor.hosted(Worker(Scratch(), torch.device("cpu"))) as inference:
        for request in (predictor.reader().read(RawRequest(**request)) for request in asked[:50]):
            sampler = Sampler(inference.for_request(request).graph, predictor.fanouts, False)
            counts.append(len(sampler.sample(request.keyed.examples.nodes, 0).features))
    return statistics.mean(counts)


def fill_page_cache(run):
    with host_shard(Predictor.open(run).shard_spec, Worker(Scratch(), torch.device("cpu"))) as hosted:
        for array in (hosted.shard.features.arrays | hosted.shard.edges.arrays).values():
            array.max()


def latency():
    """Over HTTP, with a two-layer GraphSAGE, for 900 different nodes after 100 others."""
    heading("fanouts", "p50 ms", "p99 ms", "distinct nodes")
    run = trained(large_graph(), 2)
    asked = requests(large_graph(), 1000)
    for fanouts in (-1, 10):
        with serving(run, f"--fanouts={fanouts}") as (_, connect), connect() as connection:
            fill_page_cache(run)
            moments = [time.perf_counter()]
            for body in list(map(json.dumps, asked)):
                assert post(connection, body)[0] == 200
                moments.append(time.perf_counter())
        p50, p99 = 1000 * np.percentile(np.diff(moments)[100:], [50, 99])
        row(fanouts, f"{p50:.1f}", f"{p99:.1f}", f"{nodes_touched(run, fanouts, asked):.0f}")


def in_turns(contenders):
    """Prints each one's median time beside the first's. Each is a connection and its bodies."""
    seconds = {name: [] for name in contenders}
    for number in range(600):
        for name in random.sample(list(contenders), len(contenders)):
            connection, bodies = contenders[name]
            body, started = json.dumps(bodies[number]), time.perf_counter()
            assert post(connection, body)[0] == 200
            seconds[name].append(time.perf_counter() - started)
    heading("call", "p50 ms", "ratio")
    medians = [statistics.median(taken[100:]) for taken in seconds.values()]
    for name, median in zip(seconds, medians, strict=True):
        row(name, f"{1000 * median:.2f}", f"{median / medians[0]:.2f}")


def what_if():
    """Over HTTP, on the benchmark graph: a new node, a new edge between stored nodes, and the log's cost."""
    run, new = trained(tables(), 2), requests(tables(), 600)
    pairs = np.random.default_rng(0).integers(1_000_000, size=(600, 2)).tolist()
    calls = {
        "a new node": new,
        "a new edge, and one end": [{"edges": [{"src": a, "dst": b}], "ids": [a]} for a, b in pairs],
        "a new edge, and both ends": [{"edges": [{"src": a, "dst": b}], "ids": [a, b]} for a, b in pairs],
        "a changed row": [
            {"changed": [call["nodes"][0] | {"id": a}], "ids": [a]}
            for call, (a, _) in zip(new, pairs, strict=True)
        ],
    }
    with (
        serving(run) as (_, plain),
        serving(run, f"--log={WORK / 'answers'}") as (_, logging),
        plain() as first,
        logging() as second,
    ):
        fill_page_cache(run)
        in_turns({"without --log": (first, new), "with --log": (second, new)})
        in_turns({name: (first, bodies) for name, bodies in calls.items()})


def top():
    """The 20 best destinations of 1,000 sources."""
    heading("destinations", "seconds", "peak private GB")
    for count in (1_000_000, 10_000_000):
        random = np.random.default_rng(0)
        items = pa.table({"id": np.arange(count), "size": random.standard_normal(count)})
        bought = pa.table({"src": np.arange(20_000) % 1000, "dst": random.integers(count, size=20_000)})
        schema = {"nodes": {"item": {"table": items}, "user": {}}}
        schema["edges"] = {"bought": {"table": bought, "src": "user", "dst": "item"}}
        dist_gnn.partition(schema=schema, out=WORK / "catalogue", overwrite=True)
        settings = {"task": "link_prediction", "model.layers": 1, "model.hidden": 16, "train.epochs": 1}
        settings |= {"graph": WORK / "catalogue", "output": WORK / "top", "cluster.workers": 0}
        dist_gnn.train(settings, overwrite=True)
        seconds, peak, _ = measured(*calling("predict", WORK / "top", WORK / "top.parquet", top=20))
        row(f"{count:,}", f"{seconds:.0f}", f"{peak / 1e9:.2f}")


def soak():
    source, seconds = tables(100_000, train_fraction=0.2), 300
    run, asked = trained(source, 2), requests(source, 200)
    expected = []
    for request in asked:
        dist_gnn.predict(
            run, WORK / "one.parquet", **dict(zip(("nodes", "edges"), as_tables(request), strict=True))
        )
        expected.append(pd.read_parquet(WORK / "one.parquet").scores[0])
    node = asked[0]["nodes"][0]
    bad = [
        {"nodes": [node | {"features": [1]}]},
        {"nodes": [node | {"id": 0}]},
        {"nodes": [node], "edges": [{}]},
        7,
    ]
    bad = ["{", *map(json.dumps, bad)]

    def client(seed):
        chance, seen = random.Random(seed), Counter()
        with connect() as connection:
            while time.monotonic() < end:
                if chance.random() < 0.1:
                    seen[f"bad request, {post(connection, chance.choice(bad))[0]}"] += 1
                    continue
                which = chance.randrange(len(asked))
                status, body = post(connection, json.dumps(asked[which]))
                right = status == 200 and np.allclose(
                    json.loads(body)["predictions"][0]["scores"], expected[which], atol=1e-6
                )
                seen[f"good request, {status}, {'equal to' if right else 'UNLIKE'} predict's"] += 1
        return seen

    with serving(run) as (process, connect), ThreadPoolExecutor(16) as pool:
        end, memory = time.monotonic() + seconds, []
        clients = pool.map(client, range(16))
        for _ in range(5):
            time.sleep(seconds / 5)
            memory.append(f"{private_bytes(process) / 1e6:.0f}")
        heading("answer", "count")
        for outcome, count in sum(clients, Counter()).most_common():
            row(outcome, f"{count:,}")
    print("\nPrivate MB after each minute:", ", ".join(memory))


if __name__ == "__main__":
    run_sections(whole, latency, what_if, top, soak)
