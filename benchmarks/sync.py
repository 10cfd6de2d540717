"""`update --sync` beside `partition`: ten copies of journey, with a thousandth of the rows changed."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from workload import WORK, calling, datasets, heading, measured, row

COPIES, SHARE = 10, 0.001


def changed(rows, column, random):
    """Of a `SHARE` of the rows, a third each are deleted, changed in `column` and repeated."""
    gone, edited, new = np.array_split(random.choice(len(rows), int(SHARE * len(rows)), replace=False), 3)
    rows = rows.copy()
    rows.loc[edited, column] += 1
    return pd.concat([rows.drop(index=gone), rows.loc[new]])


def write_tables(folder, random=None):
    source = datasets() / "journey"
    schema = yaml.safe_load((source / "graph.yaml").read_text())
    for name, entry in schema["nodes"].items():
        rows = pd.read_parquet(source / entry["table"])
        entry["table"] = name
        (folder / name).mkdir(parents=True)
        for copy in range(1 if name == "product" else COPIES):
            own = rows if name == "product" else rows.assign(household_id=rows.household_id + 10_000 * copy)
            if random and name == "purchase":
                own = changed(own, "sales_value", random)
            if random and name == "product":
                own.loc[own.sample(frac=SHARE, random_state=random).index, "department"] = own.department[0]
            own.to_parquet(folder / name / f"{copy}.parquet")
    (folder / "graph.yaml").write_text(yaml.safe_dump(schema))
    return folder / "graph.yaml"


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        before, after = (
            write_tables(folder / "before"),
            write_tables(folder / "after", np.random.default_rng(0)),
        )
        graph, variables = folder / "graph", os.environ | {"DIST_GNN_SCRATCH": str(folder / "scratch")}
        jobs = {
            "partition": calling("partition", schema=before, out=graph, add_unknown=True),
            "sync": calling("update", graph, schema=after, sync=True),
            "sync again": calling("update", graph, schema=after, sync=True),
        }
        heading("job", "seconds, with start-up", "peak private GB", "rows added, changed, removed")
        for job, words in jobs.items():
            seconds, peak, result = measured(*words, env=variables)
            counts = [
                sum(json.loads(result).get(how, {}).values()) for how in ("added", "changed", "removed")
            ]
            row(job, f"{seconds:.1f}", f"{peak / 1e9:.2f}", counts)


if __name__ == "__main__":
    main()
