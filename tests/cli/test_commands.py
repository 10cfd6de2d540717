import json
import os
import pty
import subprocess
import sys

import pandas as pd
import pytest

from dist_gnn.cli.main import main
from tests.support.runs import command


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["dist-gnn", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_the_commands_take_csv_tables_to_labels_for_new_nodes(cli, tmp_path, generated):
    for name in ("nodes", "edges", "new_nodes", "new_edges"):
        table = pd.read_parquet(generated / f"{name}.parquet")
        if "features" in table:
            table = table.join(pd.DataFrame(table.pop("features").tolist()).add_prefix("f"))
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    graph, run = tmp_path / "graph", tmp_path / "run"
    code, _, err = cli(
        "partition", "--nodes", tmp_path / "nodes.csv", "--edges", tmp_path / "edges.csv", "--out", graph
    )
    assert code == 0
    assert "label: 'label'" in err
    facts = json.loads(cli("inspect", graph, "--json")[1])
    assert (facts["nodes"], facts["features"]) == (3000, 16)
    assert facts["edge_cut"] < 0.2
    settings = [f"graph={graph}", f"output={run}", "cluster.workers=0", "train.epochs=5"]
    code, out, err = cli("train", "configs/gcn.yaml", *settings, "--json")
    assert "epoch 5  loss" in err
    scores = json.loads(cli("evaluate", run, "--json")[1])
    assert scores["score"] == json.loads(out)["test"] > 0.9
    assert "finished" in cli("inspect", run)[1]
    assert "confusion" in cli("evaluate", run)[1]
    new = ["--nodes", tmp_path / "new_nodes.csv", "--edges", tmp_path / "new_edges.csv"]
    assert cli("predict", run, *new, "--out", tmp_path / "labels.csv")[0] == 0
    truth, predictions = pd.read_csv(tmp_path / "new_nodes.csv"), pd.read_csv(tmp_path / "labels.csv")
    assert list(predictions.id) == list(truth.id)
    assert (predictions.label == truth.label).mean() > 0.9


def test_a_mistake_exits_with_2_and_no_traceback(cli):
    code, out, err = cli("train", "configs/gcn.yaml", "train.epoch=3")
    assert (code, out) == (2, "")
    assert err == "error: Unknown setting 'train.epoch'. Did you mean 'train.epochs'?\n"


def test_help_needs_no_heavy_import():
    imports = command("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "typer" in imports
    assert not [name for name in ("torch", "ray", "pyarrow", "numpy", "pydantic") if f" {name}\n" in imports]


def test_partition_needs_no_torch(generated, tmp_path):
    tables = [f"--{name}={generated / name}.parquet" for name in ("nodes", "edges")]
    done = command("partition", *tables, "--out", tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.returncode, " duckdb\n" in done.stderr, " torch\n" in done.stderr) == (0, True, False)


def test_without_dgl_training_says_so_and_learns(generated, tmp_path):
    code = "import sys; sys.modules['dgl'] = None; from dist_gnn.cli.main import main; main()"
    words = ["train", f"graph={generated / 'graph'}", f"output={tmp_path}", "train.epochs=5", "--json"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert "torch's kernels are in use" in done.stderr
    assert json.loads(done.stdout)["test"] > 0.7


def test_training_in_process_imports_no_ray_and_draws_a_bar_on_a_terminal(generated, tmp_path):
    code = "import sys; sys.modules['ray'] = None; from dist_gnn.cli.main import main; main()"
    settings = [f"graph={generated / 'graph'}", f"output={tmp_path}", "cluster.workers=0", "train.epochs=2"]
    screen, terminal = pty.openpty()
    words = [sys.executable, "-c", code, "train", "configs/gcn.yaml", *settings]
    with subprocess.Popen(
        words, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(screen, 4096)
    assert process.returncode == 0
    assert "━" in shown.decode()
