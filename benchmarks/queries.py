"""Making labels from a query: journey, and ten copies of its households and purchases."""

import json
import os
import tempfile
import time

import pandas as pd
from workload import WORK, calling, datasets, heading, measured, row, run_sections

import dist_gnn

QUERY = "PREDICT SUM(purchase.sales_value, 0, 14, days) FOR EACH household"
QUERY += " WHERE COUNT(purchase.*, -28, 0, days) > 0"


def graph_of(copies):
    folder = WORK / f"journey-{copies}"
    if not (folder / "graph/manifest.json").exists():
        columns = ["household_id", "sales_value", "transaction_timestamp"]
        rows = pd.read_parquet(datasets() / "journey/transactions.parquet", columns=columns)
        (folder / "purchases").mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            rows.assign(household_id=rows.household_id + 10_000 * copy).to_parquet(
                folder / f"purchases/{copy}.parquet"
            )
        purchase = {
            "table": folder / "purchases",
            "id": "@row",
            "time": columns[2],
            "links": {columns[0]: "household"},
        }
        dist_gnn.partition(schema={"nodes": {"household": {}, "purchase": purchase}}, out=folder / "graph")
    return folder / "graph"


def distinct():
    """One user has all events, and each has a code of its own."""
    query = "PREDICT COUNT_DISTINCT(event.code, 0, 1000) FOR EACH user"
    heading("one entity's events", "seconds")
    for count in (1000, 100_000, 1_000_000):  # the first loads the kernels
        events = pd.DataFrame({"id": range(count), "user": 0})
        events = events.assign(code=events.id * 1.5, time=events.id * 10_000 / count)
        event = {"table": events, "time": "time", "links": {"user": "user"}}
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            os.environ["DIST_GNN_SCRATCH"] = f"{folder}/scratch"  # where no earlier run left the labels
            dist_gnn.partition(schema={"nodes": {"user": {}, "event": event}}, out=f"{folder}/graph")
            started = time.perf_counter()
            dist_gnn.labels(f"{folder}/graph", query, f"{folder}/labels.parquet")
        if count > 1000:
            row(f"{count:,}", f"{time.perf_counter() - started:.2f}")


def spending():
    heading("purchases", "examples", "seconds, with start-up", "peak private GB")
    for copies in (1, 10):
        graph = graph_of(copies)
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            words = calling("labels", graph, QUERY, WORK / "labels.parquet")
            seconds, peak, found = measured(*words, env=os.environ | {"DIST_GNN_SCRATCH": scratch})
        examples = sum(each["examples"] for each in json.loads(found)["examples"])
        row(f"{copies} × journey's", f"{examples:,}", f"{seconds:.1f}", f"{peak / 1e9:.2f}")


if __name__ == "__main__":
    run_sections(spending, distinct)
