"""`tune` in one process. Most settings are fixed, so that a search ends because nothing is left to try."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from dist_gnn.runtime.tuning.trial import is_hopeless
from tests.support.runs import mistake, train
from tests.support.searches import CONFIG, FIXED, clubs


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    words = [f"graph={clubs(folder / 'graph')}", *FIXED]
    return folder, words, dist_gnn.tune(CONFIG, *words, f"output={folder / 'run'}", minutes=60)


def outcomes(result):
    return [(each["change"], each["val"], each["epochs"]) for each in result["trials"]]


def test_it_finds_the_input_that_helps_and_leaves_an_ordinary_run(searched, tmp_path):
    folder, _, result = searched
    assert result["settings"]["model.label_inputs"]
    assert (
        result["trials"][0]["val"]
        < 0.8
        < 0.9
        < result["val"]
        == max(each["val"] for each in result["trials"])
    )
    assert sum(each["gain"] or 0 for each in result["helped"]) == pytest.approx(
        result["val"] - result["trials"][0]["val"]
    )
    assert not result["settings"].keys() & {word.split("=")[0] for word in FIXED}
    assert dist_gnn.evaluate(folder / "run")["score"] == result["test"]
    again = dist_gnn.train(folder / "run/config.yaml", f"output={tmp_path}")
    assert (again["val"], again["test"]) == (result["val"], result["test"])
    assert len([path for path in (folder / "run/tuning").iterdir() if path.is_dir()]) == 1


def test_test_labels_decide_nothing(searched, tmp_path):
    graph = clubs(tmp_path / "graph", flips_test_labels=True)
    result = dist_gnn.tune(CONFIG, f"graph={graph}", f"output={tmp_path / 'run'}", *FIXED, minutes=60)
    assert outcomes(result) == outcomes(searched[2])
    assert result["test"] == pytest.approx(1 - searched[2]["test"])
    assert not list((tmp_path / "run/tuning").glob("*/result.json"))


@pytest.mark.slow
def test_a_killed_search_goes_on_to_the_same_end(searched, tmp_path):
    (config := tmp_path / "config.yaml").write_text(json.dumps(CONFIG))
    words = [*searched[1], "cluster.checkpoint_seconds=0", f"output={tmp_path / 'run'}"]
    code = f"""if True:
        import glob, os, sys, dist_gnn
        from torch.nn.modules.module import register_module_forward_hook

        def die_in_the_second_trial(*_):
            if glob.glob("{tmp_path}/run/tuning/trial-2/checkpoints/*"):
                os.kill(os.getpid(), 9)

        register_module_forward_hook(die_in_the_second_trial)
        dist_gnn.tune(*sys.argv[1:], minutes=60)"""
    assert subprocess.run([sys.executable, "-c", code, config, *words]).returncode == -9
    assert outcomes(dist_gnn.tune(config, *words, minutes=60)) == outcomes(searched[2])


def test_the_same_command_changes_nothing_and_another_needs_overwrite(searched, tmp_path):
    folder, words, result = searched
    before = (folder / "run/snapshot.json").read_bytes()
    assert dist_gnn.tune(CONFIG, *words, f"output={folder / 'run'}", minutes=60) == result
    with mistake("other settings", "seed", "--overwrite"):
        dist_gnn.tune(CONFIG, *words, f"output={folder / 'run'}", "seed=1", minutes=60)
    assert (folder / "run/snapshot.json").read_bytes() == before
    train(folder / "graph", tmp_path)
    with mistake("holds a run", "--overwrite"):
        dist_gnn.tune(CONFIG, *words, f"output={tmp_path}", minutes=60)
    assert not (tmp_path / "tuning").exists()
    replaced = dist_gnn.tune(
        CONFIG, *words, f"output={tmp_path}", "train.refit=true", minutes=60, overwrite=True
    )
    assert (replaced["test"], replaced["refit"]["epochs"]) == (result["test"], result["best_epoch"])


def test_a_search_without_time_or_validation_says_so(searched, tmp_path):
    with mistake("Not one epoch", "--minutes"):
        dist_gnn.tune(CONFIG, *searched[1], f"output={tmp_path / 'run'}", minutes=1e-6)
    nodes = pd.DataFrame({"id": range(9), "x": np.arange(9.0), "label": np.arange(9) % 2, "split": "train"})
    dist_gnn.partition(nodes, pd.DataFrame({"src": [0], "dst": [1]}), tmp_path / "graph")
    with mistake("validation", "'val'"):
        dist_gnn.tune(CONFIG, f"graph={tmp_path / 'graph'}", f"output={tmp_path / 'other'}", minutes=1)


def test_a_trial_is_dropped_only_if_its_pace_cannot_reach_the_record():
    assert is_hopeless([0.5, 0.7, 0.72, 0.71], 0.8)
    assert not is_hopeless([0.5, 0.5, 0.6, 0.7], 0.8)
    assert not is_hopeless([0.9, 0.7, 0.6, 0.5], 0.8)


def test_a_trial_that_the_clock_cut_short_says_so(searched, tmp_path):
    endless = CONFIG | {"train.epochs": 10**6}
    result = dist_gnn.tune(endless, *searched[1], f"output={tmp_path}", minutes=0.08)
    assert "--minutes ran out" in result["stopped"] == dist_gnn.inspect(tmp_path)["stopped"]
    assert "train.epochs ended it at epoch 12" in searched[2]["stopped"]
