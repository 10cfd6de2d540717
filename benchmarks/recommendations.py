"""`recommendation.yaml` on a shop and on films, and a request among a million destinations.

`RELEASE` names another checkout, which then trains on the films too, with its own config.
"""

import json
import os
import statistics
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import yaml
from workload import WORK, calling, datasets, heading, measured, row, run_sections, running

import dist_gnn

CONFIG = Path(__file__).parents[1] / "configs/recommendation.yaml"
QUERY = "PREDICT LIST_DISTINCT(purchase.product_id, 0, 7, days) RANK TOP 10 FOR EACH household"
TODAY = pd.Timestamp("2017-12-04")
SEEDS = range(int(os.environ.get("SEEDS", 3)))


def trained(config, graph, run, *words, **options):
    """Returns the seconds, the peak resident bytes with mapped files, and the result."""
    call = calling(
        "train", config, f"graph={graph}", f"output={run}", "cluster.workers=0", *words, overwrite=True
    )
    seconds, peak, result = measured(*call, memory="VmRSS", **options)
    return seconds, peak, json.loads(result)


def average_precision(top, true):
    hits = np.isin(top[:10], list(true))
    return (hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / min(10, len(true))


def shop():
    """It trains on the rows up to a day, and then an update brings the next week's."""
    folder, graph, run = datasets() / "journey", WORK / "shop", WORK / "shop-run"
    schema = yaml.safe_load((folder / "graph.yaml").read_text())
    for each in schema["nodes"].values():
        each["table"] = folder / each["table"]
    purchases = pd.read_parquet(folder / "transactions.parquet")
    days = (purchases.transaction_timestamp - TODAY) / pd.Timedelta(days=1)
    schema["nodes"]["purchase"]["table"] = purchases[days <= 0]
    dist_gnn.partition(schema=schema, out=graph, add_unknown=True, overwrite=True)
    true = purchases[(days > 0) & (days <= 7)].groupby("household_id").product_id.agg(set)
    heading(
        "seed", "val", "MAP@10", "repeats alone", "new alone", "history", "popularity", "minutes", "peak GB"
    )
    for seed in SEEDS:
        seconds, peak, result = trained(CONFIG, f"{graph}@1", run, f"query={QUERY}", f"seed={seed}")
        dist_gnn.predict(run, WORK / "top.parquet", graph=f"{graph}@1")
        top = pd.read_parquet(WORK / "top.parquet").groupby("src").dst.agg(list)
        score = np.mean([average_precision(top.get(source, []), own) for source, own in true.items()])
        dist_gnn.update(graph, nodes={"purchase": purchases[(days > 0) & (days <= 8)]}, key="next week")
        found = dist_gnn.evaluate(run, at=TODAY, graph=graph)
        scores = [result["val"], score, found["repeats"]["map@10"], found["new"]["map@10"]]
        scores += [found["baselines"][name] for name in ("history", "popularity")]
        row(seed, *(f"{100 * each:.2f}" for each in scores), f"{seconds / 60:.1f}", f"{peak / 1e9:.2f}")
        print(f"`evaluate --at` gives {100 * found['score']:.2f} for {found['sources']} households.")


def films():
    heading("code", "seed", "val", "recall@20", "minutes", "peak GB", "rated films offered")
    ratings = pd.read_parquet(datasets() / "movielens/ratings.parquet")
    sides = [("today", None, seed) for seed in SEEDS]
    sides += [("release", os.environ["RELEASE"], 0)] if "RELEASE" in os.environ else []
    for side, checkout, seed in sides:
        graph, run, options = WORK / f"films-{side}", WORK / f"films-{side}-run", running(checkout)
        measured(
            *calling("partition", schema=datasets() / "movielens/graph.yaml", out=graph, overwrite=True),
            **options,
        )
        config = Path(checkout).absolute() / "configs/recommendation.yaml" if checkout else CONFIG
        seconds, peak, result = trained(config, graph, run, f"seed={seed}", **options)
        measured(*calling("predict", run, WORK / f"{side}.parquet", top=20), **options)
        top = pd.read_parquet(WORK / f"{side}.parquet")
        offered = len(top.merge(ratings, left_on=["src", "dst"], right_on=["userId", "movieId"]))
        scores = (f"{100 * result[split]:.1f}" for split in ("val", "test"))
        row(side, seed, *scores, f"{seconds / 60:.1f}", f"{peak / 1e9:.2f}", offered)


def million(items=1_000_000, users=10_000, edges=200_000, width=64):
    """Each user picks the item of 50 that best fits their taste. Gaussian features have no clusters."""
    graph, run = WORK / "million", WORK / "million-run"
    random = np.random.default_rng(0)
    if not (run / "result.json").exists():
        tastes, traits = (random.standard_normal((count, width), np.float32) for count in (users, items))
        src, choices = random.integers(users, size=edges), random.integers(items, size=(edges, 50))
        fits = np.stack([(tastes[src] * traits[column]).sum(1) for column in choices.T], 1)
        picked = pd.DataFrame(
            {"src": src, "dst": choices[np.arange(edges), fits.argmax(1)]}
        ).drop_duplicates()
        picked["split"] = np.select([picked.index < 50, picked.index < 100], ["val", "test"], "train")
        nodes = {
            name: {
                "table": pa.table(
                    {
                        "id": range(len(rows)),
                        "features": pa.FixedSizeListArray.from_arrays(rows.ravel(), width),
                    }
                )
            }
            for name, rows in (("user", tastes), ("item", traits))
        }
        schema = {"nodes": nodes, "edges": {"picked": {"table": picked, "src": "user", "dst": "item"}}}
        dist_gnn.partition(schema=schema, out=graph, overwrite=True)
        trained(CONFIG, graph, run, "train.epochs=2", "model.embeddings=false")
    model = dist_gnn.load(run)
    heading("ten of a million", "first request, s", "median ms", "share of the exact answer")
    answers = {}
    for name, approximate in {"exact": False, "approximate": True}.items():
        seconds, answers[name] = [], []
        for user in range(101):
            started = time.perf_counter()
            answers[name].append(
                model.predict(ids=pa.table({"id": [user]}), top=10, approximate=approximate)["dst"]
            )
            seconds.append(time.perf_counter() - started)
        shares = [np.isin(*pair).mean() for pair in zip(answers["exact"], answers[name], strict=True)]
        row(
            name,
            f"{seconds[0]:.1f}",
            f"{1000 * statistics.median(seconds[1:]):.1f}",
            f"{np.mean(shares):.3f}",
        )


if __name__ == "__main__":
    run_sections(shop, films, million)
