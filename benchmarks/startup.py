"""The demo's commands, each as a ratio to the start-up that it cannot avoid."""

import subprocess
import sys
import time
from functools import partial

from step import medians
from workload import WORK, heading, row

DEMO = WORK / "startup"
COMMAND = ["-m", "dist_gnn"]
TRAIN = [
    *COMMAND,
    "train",
    "graph=graph",
    "output=run",
    "model.name=graphsage",
    "train.epochs=5",
    "--overwrite",
]
NEW_ROWS = ["--nodes", "data/new_nodes.parquet", "--edges", "data/new_edges.parquet"]
RAY = """import ray
ray.init(include_dashboard=False)
ray.get(ray.remote(lambda: __import__("torch").pi).remote())"""
FLOORS = {"import torch": ["-c", "import torch"], "Ray and torch": ["-c", RAY]}
MEASURED = {
    "train in one process": ([*TRAIN, "cluster.workers=0"], "import torch"),
    "train on two workers": ([*TRAIN, "cluster.workers=2"], "Ray and torch"),
    "predict new nodes": ([*COMMAND, "predict", "run", *NEW_ROWS, "--out", "new.csv"], "import torch"),
    "inspect": ([*COMMAND, "inspect", "graph"], "import torch"),
}


def seconds(words):
    started = time.perf_counter()
    subprocess.run([sys.executable, *words], cwd=DEMO, check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    DEMO.mkdir(parents=True, exist_ok=True)
    seconds([*COMMAND, "generate", "--nodes", "20000", "--new-nodes", "500", "--out", "data", "--overwrite"])
    tables = ["--nodes", "data/nodes.parquet", "--edges", "data/edges.parquet"]
    seconds([*COMMAND, "partition", *tables, "--out", "graph", "--overwrite"])
    commands = FLOORS | {name: words for name, (words, _) in MEASURED.items()}
    for words in commands.values():  # fills the caches
        seconds(words)
    found = medians({name: partial(seconds, words) for name, words in commands.items()})
    heading("command", "seconds", "floor", "its seconds", "ratio")
    for name, (_, floor) in MEASURED.items():
        row(
            name,
            f"{found[name]:.1f}",
            floor,
            f"{found[floor]:.1f}",
            f"{found[name] / found[floor]:.2f}",
        )
