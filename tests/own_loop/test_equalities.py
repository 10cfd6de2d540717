"""The loader against PyG and DGL on the whole graph, DDP against one process, and runs against their loop."""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import GraphSAGE

import dist_gnn
from tests.own_loop import ddp
from tests.own_loop.worlds import CLASSES, KINDS, listed, new_model, on_batch, on_whole_graph, seeds_of
from tests.support.manual import ROOT
from tests.support.processes import HUNG_SECONDS
from tests.support.runs import matrix, predicted
from tests.support.servers import free_ports

kinds = pytest.mark.parametrize("kind", KINDS)
formats = pytest.mark.parametrize("format", ["pyg", "dgl"])


def held_out(world):
    return [] if world.is_timed else list(world.labels.id[world.labels.split != "train"])


def answers(graph, model, batches):
    """A row for each seed: its id, time, label and outputs."""
    rows = []
    for batch in batches:
        nodes, labels, times = seeds_of(batch)
        times = [np.inf] * len(nodes) if times is None else times.tolist()
        names = [None if label < 0 else graph.classes[label] for label in labels]
        rows += zip(graph.ids(nodes), times, names, on_batch(model, batch).detach().numpy(), strict=True)
    return pd.DataFrame(rows, columns=["id", "time", "label", "outputs"])


@kinds
@formats
def test_a_model_over_the_loader_is_the_model_on_the_whole_graph(worlds, kind, format):
    world = worlds[kind]
    model = new_model(world.is_typed, format)
    with world.open({"train.inductive": True}) as graph:
        assert graph.classes == CLASSES
        for split, hidden in [("train", held_out(world)), ("test", [])]:
            rows = answers(graph, model, graph.loader(split, [-1, -1], 13, format=format))
            labels = world.labels[world.labels.split == split]
            columns = [name for name in ("id", "time", "label") if name in labels]
            assert sorted(rows[columns].values.tolist()) == sorted(labels[columns].values.tolist())
            for time, at_once in rows.groupby("time"):
                expected = on_whole_graph(model, world.whole(time, hidden))[world.places(at_once.id)]
                assert_close(torch.tensor(np.stack(at_once.outputs)), expected, atol=1e-5, rtol=1e-4)


def test_pygs_own_model_may_trim_each_layer(worlds):
    world = worlds["plain"]
    model, whole = GraphSAGE(4, 5, 3), world.whole().to_homogeneous()
    with world.open() as graph:
        (batch,) = graph.loader([7, 3, 20], [-1, -1, -1], format="pyg")
    hops = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes}
    outputs = model(batch.x, batch.edge_index, num_sampled_edges_per_hop=batch.num_sampled_edges, **hops)
    assert_close(outputs[:3], model(whole.x, whole.edge_index)[world.places([7, 3, 20])])


def scrambled(world):
    """The world with other values in all that training must not see: held-out users, or rows after day 6."""
    hidden, tables = held_out(world), {}
    for name, rows in world.tables.items():
        if world.is_timed:
            is_unseen = rows.get("day", pd.Series(0, rows.index)) > 6
        elif name in ("user", "product"):
            is_unseen = rows.id.isin(hidden if name == "user" else [])
        else:
            is_unseen = rows.a.isin(hidden) | rows.b.isin(hidden if name == "follows" else [])
        features = [row * -7 if unseen else row for row, unseen in zip(rows.features, is_unseen, strict=True)]
        is_dropped = is_unseen & (rows.index % 2 == 0) & ("a" in rows)
        tables[name] = rows.assign(features=features)[~is_dropped]
    others = world.labels.label.map(dict(zip(CLASSES, np.roll(CLASSES, 1), strict=True)))
    labels = world.labels.assign(label=world.labels.label.where(world.labels.split == "train", others))
    return replace(world, tables=tables, labels=labels)


@kinds
def test_scrambling_held_out_nodes_or_the_future_moves_nothing_in_a_training_batch(worlds, kind, tmp_path):
    def content(world, split):
        """Each node's and each edge's values, by id, as the two graphs number their nodes differently."""
        inputs = {"model.windows": ["3"]} if world.is_timed else {"train.inductive": True}
        with world.open(inputs | {"model.degree_inputs": True}) as graph:
            (batch,) = graph.loader(split, [-1, -1], 100, format="pyg")
            data = (
                batch if world.is_typed else batch.to_heterogeneous(None, None, ["user"], graph.metadata[1])
            )
            ids = {name: np.array(graph.ids(data[name].n_id, name)) for name in data.node_types}
        tables = [np.column_stack([ids[name], data[name].x]) for name in ids]
        tables.append(np.column_stack([ids["user"], data["user"].y]))
        for (src, _, dst), edges in data.edge_items():
            ends = [ids[src][edges.edge_index[0]], ids[dst][edges.edge_index[1]]]
            tables.append(np.column_stack([*ends, edges.edge_weight, edges.edge_attr]))
        return [sorted(table.round(4).tolist()) for table in tables]

    other = scrambled(worlds[kind]).store(tmp_path)
    assert content(other, "train") == content(worlds[kind], "train")
    assert content(other, "test") != content(worlds[kind], "test")


@kinds
@formats
def test_a_saved_run_is_the_model_over_the_loader(worlds, kind, format, tmp_path):
    world, run = worlds[kind], tmp_path / "run"
    with world.open() as graph:
        model, _ = ddp.fit(graph, new_model(world.is_typed, format), format)
        graph.save(model, run)
        everyone = answers(graph, model, graph.loader("all", [-1, -1], format=format))
    scores = torch.tensor(np.stack(everyone.outputs)).softmax(1).numpy()
    assert len(everyone) == 48
    assert_close(matrix(predicted(run, tmp_path / "out.parquet"), everyone.id), scores, check_dtype=False)
    with dist_gnn.open_graph(run) as graph:
        test = answers(graph, model, graph.loader("test"))
    accuracy = np.mean(np.take(CLASSES, np.stack(test.outputs).argmax(1)) == test.label)
    assert dist_gnn.evaluate(run)["accuracy"] == pytest.approx(accuracy)


def test_a_ddp_loop_on_two_machines_is_that_loop_in_one_process(worlds, tmp_path):
    (tmp_path / "worlds").write_bytes(pickle.dumps(worlds))
    (port,) = free_ports(1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", ddp.__name__, tmp_path / "worlds"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        torchrun, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=HUNG_SECONDS
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    first, second = (pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2))
    alone = ddp.fit_all(worlds)

    def check_steps(steps, *shares):
        assert [sorted(a + b) for a, b in zip(*shares, strict=True)] == list(map(sorted, steps))
        assert {len(ids) for share in shares for ids in share} == {4}

    for case, (weights, steps) in alone.items():
        assert_close(first["fitted"][case][0], weights, atol=1e-4, rtol=1e-4)
        check_steps(steps, first["fitted"][case][1], second["fitted"][case][1])
    for case in ("early", "one machine"):
        check_steps(alone["plain", "pyg"][1], first[case], second[case])
    assert "different values of seed" in first["own seeds"] == second["own seeds"]
    assert all(any((tmp_path / f"machine-{rank}").iterdir()) for rank in range(2))
    assert (first["ids"], second["ids"]) == ([[0, 1], [4, 5, 6]], [[2, 3], [7, 8]])
    with worlds["plain"].open() as graph:
        assert first["alone"] == listed(graph, graph.loader("all", [1], 1))
    saved = json.loads((tmp_path / "run/model.json").read_text())["config"]
    assert saved["model"]["name"] == "tests.own_loop.ddp:InScript"
    assert list(dist_gnn.load(tmp_path / "run").predict(ids=[3]).id) == [3]
