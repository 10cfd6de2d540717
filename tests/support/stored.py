"""A stored graph, read as any user's pandas would."""

import pandas as pd


def file(graph, name):
    (path,) = graph.glob(f"data-*/{name}")
    return path


def table(graph, name):
    return pd.concat(map(pd.read_parquet, sorted(graph.glob(f"*/part-*/{name}.parquet"))), ignore_index=True)


def nodes(graph):
    return table(graph, "nodes").set_index("id")


def edges(graph, value="weight"):
    """{(source id, destination id): value}"""
    ids, rows = table(graph, "nodes").id.tolist(), table(graph, "edges")
    return {(ids[row.src], ids[row.dst]): getattr(row, value, 1) for row in rows.itertuples()}
