"""What a user's loop may count on: order, epochs, resuming, labels, tiers, and clear refusals."""

import gc
import pickle
import threading
import weakref
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import dist_gnn
from dist_gnn.own_loop.steps import Ranks, rows_by_step
from tests.own_loop.worlds import FOLLOWS, RATED, REV_RATED, PlainPyG, listed, on_batch, seeds_of
from tests.support import graphs
from tests.support.processes import until
from tests.support.runs import mistake, train


@pytest.fixture(scope="module")
def graph(worlds):
    with worlds["plain"].open() as opened:
        yield opened


def drawn(batches):
    return [batch.n_id.tolist() for batch in batches]


def loader(graph, **options):
    return graph.loader("train", [2, 2], **{"batch_size": 5, "format": "pyg"} | options)


def test_each_pass_is_the_next_epoch_even_if_the_last_was_left(graph):
    batches = loader(graph)
    epochs = [drawn(batches) for _ in range(3)]
    assert len(batches) == len(epochs[0]) == 5 and epochs[0] != epochs[1] != epochs[2]
    assert drawn(loader(graph, seed=1)) != epochs[0]
    again = loader(graph)
    iter(again)  # Lightning makes iterators that it never starts
    assert drawn(islice(again, 2)) == epochs[0][:2]
    assert drawn(again) == epochs[1]
    again.sampler.set_epoch(0)
    assert drawn(again) == epochs[0]
    gc.collect()
    until(lambda: not any(thread.name.startswith("prefetch") for thread in threading.enumerate()), 60)


def test_the_batches_do_not_depend_on_the_number_of_threads(graph):
    threads, expected = torch.get_num_threads(), drawn(loader(graph, batch_size=2))
    try:
        torch.set_num_threads(4)
        assert drawn(loader(graph, batch_size=2)) == expected
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("taken", [0, 2, 5])
def test_a_loader_resumes_after_the_batches_that_it_handed_out(graph, taken):
    batches = loader(graph)
    expected = drawn(batches) + drawn(batches) + drawn(batches)
    batches.set_epoch(1)
    assert drawn(islice(batches, taken)) == expected[5 : 5 + taken]
    resumed = loader(graph)
    resumed.load_state_dict(batches.state_dict())
    resumed.set_epoch(resumed.state_dict()["epoch"])
    assert (drawn(resumed) + drawn(resumed))[: 10 - taken] == expected[5 + taken :]
    if taken == 2:
        with mistake("batch_size=5", "has 4"):
            loader(graph, batch_size=4).load_state_dict(batches.state_dict())


def test_ids_keep_their_order_and_only_seeds_have_labels(graph, worlds):
    ids = list(worlds["plain"].tables["user"].id[:7])  # the sixth has no label
    known = worlds["plain"].labels.set_index("id").label.map(graph.classes.index)
    for given in (ids, np.array(ids), torch.tensor(ids)):
        assert listed(graph, graph.loader(given, [2], 4)) == [ids[:4], ids[4:]]
    (batch,) = graph.loader(ids, [-1], format="pyg")
    assert batch.y.tolist() == [known.get(key, -1) for key in ids] + [-1] * (batch.num_nodes - 7)
    assert list(graph.loader([], [2])) == []
    val = graph.loader("val", [2], 3)
    assert listed(graph, val) == listed(graph, val)


def test_an_id_may_have_a_time(worlds):
    asked = worlds["timed"].labels[["id", "time", "label"]].iloc[::-5]
    with worlds["timed"].open() as graph:
        (batch,) = graph.loader(asked[["id", "time"]], [2])
        nodes, labels, times = seeds_of(batch)
        rows = zip(graph.ids(nodes), times.tolist(), np.take(graph.classes, labels), strict=True)
        assert list(map(list, rows)) == asked.values.tolist()


def test_a_typed_graph_says_what_its_model_needs(worlds):
    with worlds["typed"].open() as graph:
        (batch,) = graph.loader("val", [-1, -1], format="pyg")
        assert graph.metadata == batch.metadata() == (["product", "user"], [FOLLOWS, RATED, REV_RATED])
        assert (graph.target, graph.num_features) == ("user", {"user": 4, "product": 3})
        assert graph.num_edge_features == {FOLLOWS: 2, RATED: 2, REV_RATED: 2}
        with mistake("has the type 'product'", "graph.ids(nodes, TYPE)"):
            graph.ids(batch["product"].n_id)


def test_numbers_lists_and_weights_come_as_the_table_has_them(worlds, tmp_path):
    labels = worlds["plain"].labels.assign(label=np.arange(40) * 10.5, weight=np.arange(40) + 1.0)
    labels.to_parquet(tmp_path / "numbers.parquet")
    with worlds["plain"].open({"labels": tmp_path / "numbers.parquet", "task": "node_regression"}) as graph:
        (batch,) = graph.loader("train", [2], format="pyg")
        (blocks,) = (blocks for _, _, blocks in graph.loader("train", [2]))
        rows = labels.set_index("id").loc[graph.ids(batch.n_id[:24])]
    assert batch.y[:24].tolist() == blocks[-1].dstdata["label"].tolist() == list(rows.label)
    assert batch.weight[:24].tolist() == blocks[-1].dstdata["weight"].tolist() == list(rows.weight)
    assert len(batch.y) > 24 and batch.y[24:].isnan().all()

    labels.assign(label=[["a"], ["a", "b"]] * 20).to_parquet(tmp_path / "lists.parquet")
    with worlds["plain"].open({"labels": tmp_path / "lists.parquet"}) as graph:
        (batch,) = graph.loader(list(labels.id[:2]), [2], format="pyg")
    assert batch.y[:2].tolist() == [[1, 0], [1, 1]] and batch.y[2:].isnan().all()


def test_a_seeds_own_label_is_never_among_its_inputs(worlds):
    with worlds["plain"].open({"model.label_inputs": True}) as graph:
        batches = graph.loader("train", [-1], format="pyg")
        (first,), (second,) = batches, batches
    assert first.x.shape[1] == graph.num_features == 4 + 3
    assert not first.x[: first.batch_size, 4:].any() and first.x[first.batch_size :, 4:].any()
    assert set(seeds_of(first)[0].tolist()) != set(seeds_of(second)[0].tolist())


def test_a_query_gives_the_examples_of_its_labels(worlds, tmp_path):
    path, query = worlds["typed and timed"].folder / "graph", "PREDICT COUNT(rated.*, 0, 1) FOR EACH user.id"
    dist_gnn.labels(path, query, tmp_path / "labels.parquet")
    expected = pd.read_parquet(tmp_path / "labels.parquet").query("split == 'train'")
    with dist_gnn.open_graph(path, {"query": query}) as graph:
        (batch,) = graph.loader("train", [2])
        nodes, labels, times = seeds_of(batch)
        rows = zip(graph.ids(nodes), times.tolist(), labels.tolist(), strict=True)
        assert sorted(map(list, rows)) == sorted(expected[["id", "time", "label"]].values.tolist())
        assert sorted(*listed(graph, graph.loader("all", [2]))) == list(range(48))


def test_a_graph_without_labels_opens_for_all_and_for_ids(worlds, tmp_path):
    for kind in ("plain", "timed"):
        with dist_gnn.open_graph(worlds[kind].folder / "graph") as graph:
            (batch,) = graph.loader("all", [2], format="pyg")
            assert (batch.batch_size, graph.classes, "y" in batch) == (48, [], False)
            assert listed(graph, graph.loader([5, 1], [2])) == [[5, 1]]
            with mistake("no training labels", "'all'"):
                graph.loader("train", [2])
            with mistake("has none for training"):
                graph.save(PlainPyG(), tmp_path)


@pytest.mark.parametrize(
    ("settings", "device", "tolerance"),
    [
        ({"model.feature_bits": 8}, "cpu", 0.05),
        pytest.param({"cluster.gpu_features": 0.5}, "cuda", 0, marks=pytest.mark.gpu),
    ],
)
def test_narrow_rows_and_rows_on_a_gpu_come_as_float32(worlds, settings, device, tolerance):
    world = worlds["plain"]
    with world.open(settings) as graph:
        for split in ("val", "train", "val"):  # the first comes before the GPU holds any rows
            (batch,) = graph.loader(split, [3, 3], format="pyg", device=device)
            assert {tensor.device.type for tensor in (batch.x, batch.y, batch.edge_index)} == {device}
            exact = world.whole()["user"].x[world.places(graph.ids(batch.n_id))]
            assert_close(batch.x.cpu(), exact, atol=tolerance, rtol=0)
            assert torch.equal(batch.x.cpu(), exact) == (not tolerance)


def test_a_run_gives_its_own_encoding_on_another_graph(tmp_path):
    def stored(name, shift):
        tables = graphs.five()
        nodes = tables.nodes.drop(columns="features").assign(size=np.array([1.0, 3, 50, 2, 70]) + shift)
        return graphs.Tables(nodes, tables.edges).store(tmp_path / name).path

    train(stored("graph", 0), tmp_path / "run", {"train.epochs": 1, "train.inductive": True})
    with dist_gnn.open_graph(tmp_path / "run", {"graph": stored("shifted", 1)}) as graph:
        (batch,) = graph.loader(["a", "b", "d"], format="pyg")
    assert_close(batch.x[:3, 0], torch.tensor([0.0, 2, 1]) / float(np.std([1, 3, 2])))
    with mistake("has its own model.feature_bits"):
        dist_gnn.open_graph(tmp_path / "run", {"model.feature_bits": 8})


@pytest.mark.parametrize(
    ("total", "sizes"), [(24, [8, 8, 8]), (26, [8, 8, 10]), (27, [8, 8, 8, 3]), (3, [3])]
)
def test_ranks_get_even_shares_and_prefer_their_own_machine(total, sizes):
    steps = rows_by_step(total, 8, 3, (0, 0))
    assert list(map(len, steps)) == sizes
    assert sorted(torch.cat(steps).tolist()) == list(range(total))
    assert steps[0].tolist() == rows_by_step(total, 8, 1, (0, 0))[0].tolist()
    machines = [1, 0, 1]
    for rows in steps:
        shares = [Ranks(rank, machines).nearest_share(rows, rows % 2) for rank in range(3)]
        assert sorted(torch.cat(shares).tolist()) == sorted(rows.tolist())
        assert 0 < min(map(len, shares)) >= max(map(len, shares)) - 1
        assert (shares[1] % 2 == 0).sum() == min(len(shares[1]), (rows % 2 == 0).sum())
    with mistake("divided=False"):
        rows_by_step(2, 8, 3, None)
    with mistake("batch_size is 2", "3 ranks"):
        rows_by_step(total, 2, 3, None)


def test_mistakes_are_named(graph, worlds):
    for arguments, words in [
        ({"seeds": "valid"}, "'val'"),
        ({"seeds": None}, "'all'"),
        ({"seeds": [3, 999]}, "999"),
        ({"seeds": [3, 4, 3]}, "3 is listed twice"),
        ({"seeds": torch.ones(48, dtype=torch.bool)}, "not a mask"),
        ({"fanouts": None}, "a number for each hop"),
        ({"fanouts": [2, 0]}, "-1 for all"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"format": "pgy"}, "pyg"),
        ({"device": "meta"}, "CUDA"),
    ]:
        with mistake(words):
            graph.loader(**{"seeds": "train", "fanouts": [2]} | arguments)
    for settings, words in [
        ({"model.embeddings": True}, "torch.nn.Embedding"),
        ({"task": "link_prediction"}, "tasks on nodes"),
        ({"train.refit": True}, "train.inductive=false"),
        ({"inductive": False}, "train.inductive"),
    ]:
        with mistake(words):
            worlds["plain"].open(settings)
    with mistake("from 0 to 47"):
        graph.ids([48])
    with mistake("open_graph in each process"):
        pickle.dumps(graph)


def test_a_graph_stays_open_until_it_is_closed_or_nothing_needs_it(worlds):
    graph = worlds["plain"].open()
    batches, alive = loader(graph), weakref.ref(graph)
    del graph
    gc.collect()
    under_way = iter(batches)
    next(under_way)
    alive().close()
    alive().close()
    with mistake("has been closed"):
        next(under_way)
    del batches, under_way
    until(lambda: gc.collect() >= 0 and alive() is None, 60)  # a batch may still be under way


def test_ray_can_send_a_loop_that_names_both_torch_and_the_classes(graph):
    from ray import cloudpickle

    def loop(graph):
        return torch.ones(len(graph.classes))

    assert len(pickle.loads(cloudpickle.dumps(loop))(graph)) == 3


@pytest.mark.slow
def test_lightning_trains_on_it_and_resumes_within_an_epoch(graph, tmp_path):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = PlainPyG()

        def train_dataloader(self):
            return loader(graph)

        def training_step(self, batch):
            seen.append(batch.n_id.tolist())
            return torch.nn.functional.cross_entropy(on_batch(self.model, batch), seeds_of(batch)[1])

        def val_dataloader(self):
            return graph.loader("val", [2, 2], format="pyg")

        def validation_step(self, batch):
            self.log("seeds", float(batch.batch_size), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1
    )
    lightning.Trainer(max_epochs=3, callbacks=[saving], **quiet).fit(Module())
    batches = loader(graph)
    expected = drawn(batches) + drawn(batches) + drawn(batches)
    assert seen == expected
    seen.clear()
    resumed = lightning.Trainer(max_epochs=3, enable_checkpointing=False, **quiet)
    resumed.fit(Module(), ckpt_path=tmp_path / "step=7.ckpt")
    assert seen == expected[7:] and resumed.callback_metrics["seeds"] == 8
