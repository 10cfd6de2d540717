"""The example configs' test scores on public graphs, with the outermost hop sampled and exact."""

import statistics
import sys
from pathlib import Path

import yaml
from workload import WORK, datasets, heading, row, stored

import dist_gnn
from dist_gnn.config import flatten

SEEDS = 5
CLASSIFIED = ["cora", "amazon-photo", "minesweeper"]
SETS = {  # of each config
    "graphsage": CLASSIFIED,
    "gcn": CLASSIFIED,
    "chebnet": CLASSIFIED,
    "rare_classes": ["minesweeper"],
    "node_regression": ["chameleon"],
}


def scores(name, config, settings):
    example = flatten(yaml.safe_load((Path(__file__).parents[1] / f"configs/{config}.yaml").read_text()))
    example |= {
        "graph": stored(datasets() / name),
        "output": WORK / f"example-{config}",
        "cluster.workers": 0,
        "train.epochs": 40,
        "train.patience": None,  # an early stop on a plateau moves a score more than the hop does
    }
    example |= {"train.metric": "roc_auc"} if name == "minesweeper" else {}
    runs = [dist_gnn.train(example | settings | {"seed": seed}, overwrite=True) for seed in range(SEEDS)]
    found = [100 * run["test"] for run in runs]
    return f"{statistics.mean(found):.1f} ± {statistics.stdev(found):.1f}"


if __name__ == "__main__":
    heading("config", "set", "sampled", "exact")
    for config in sys.argv[1:] or SETS:
        fanouts = [10, 5, 5, 3] if config == "chebnet" else [15, 10]
        sampled = {"sampling.fanouts": fanouts, "sampling.exact_outer": False}
        for name in SETS[config]:
            row(config, name, scores(name, config, sampled), scores(name, config, {}))
