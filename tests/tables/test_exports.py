"""Tables as other programs export them: each is read whole, or refused by name."""

import bz2
import decimal
import gzip
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_gnn
from dist_gnn.tables.source import Table
from tests.support import stored
from tests.support.runs import mistake

NODES = "id,size\na,1\nb,2\nc,3\nd,4\n"
EDGES = "src,dst\na,b\nb,c\nc,d\n"
PATH = {("a", "b"), ("b", "c"), ("c", "d")}
NUMBERED = {"src": [1, 2], "dst": [2, 3]}


def store(folder, nodes=NODES, edges=EDGES, **options):
    """Each table is text, bytes, or whatever `partition` takes."""
    tables = []
    for name, table in {"nodes": nodes, "edges": edges}.items():
        if isinstance(table, str | bytes):
            (folder / name).write_bytes(table.encode() if isinstance(table, str) else table)
            table = folder / name
        tables.append(table)
    dist_gnn.partition(*tables, folder / "graph", directed=True, overwrite=True, **options)
    return stored.nodes(folder / "graph").sort_index(), set(stored.edges(folder / "graph"))


def pairs_in(folder, content):
    """The src and dst of each row of a file with this text or these bytes."""
    (folder / "edges").write_bytes(content.encode() if isinstance(content, str) else content)
    chunks = Table(folder / "edges", "the edges", {"src": "", "dst": ""}).chunks([])
    return {(row["src"], row["dst"]) for chunk in chunks for row in pa.table(chunk.columns).to_pylist()}


@pytest.mark.parametrize(
    "edges",
    [
        'src,dst,note\na,b,"5\\" disk"\nb,c,plain\nc,d,"said \\"no\\", left"\n',
        'src,dst,note\na,b,5" disk\nb,c,plain\nc,d,3" disk\n',
        'src,dst,note\na,b,"two\nlines"\nb,c,\nc,d,\n',
        '# the "first export\n' + EDGES,
        'src,dst,"a note\non two lines"\na,b,1\nb,c,2\nc,d,3\n',
        "# src dst\na b\nb c\nc d\n",
        EDGES + EDGES,
        gzip.compress(EDGES.encode()),
        bz2.compress(EDGES.encode()),
        pa.compress(EDGES.encode(), "zstd", asbytes=True),
    ],
    ids=range(10),
)
def test_every_edge_is_read(tmp_path, edges):
    assert pairs_in(tmp_path, edges) == PATH


@pytest.mark.parametrize(
    ("edges", "options"),
    [
        ("#one\ttwo\na\tb\nb\tc\nc\td\n", {"src_column": "#one", "dst_column": "two"}),
        ("a b \nb c \nc d \n", {"edge_header": "src,dst"}),
        (EDGES, {"edge_header": "src,dst"}),
        (EDGES + "d,\n", {"drop_unknown": True}),
    ],
    ids=range(4),
)
def test_every_edge_is_stored_as_the_flags_describe(tmp_path, edges, options):
    assert store(tmp_path, edges=edges, **options)[1] == PATH


@pytest.mark.parametrize(
    ("edges", "words"),
    [
        ('src,dst,note\na,b,x\nb,c,"open\nc,d,x\n', ["line 3", "quote"]),
        ('src,dst,note\na,b,"open\nb,c,x\nc,d,x\nd,a,shut"\n', ["line 2", "look like rows"]),
        ('{"src": "a", "dst": "b"}\n', ["JSON"]),
        (EDGES.encode("utf-16"), ["UTF-8"]),
        (gzip.compress(EDGES.encode())[:-12], ["Cannot read"]),
    ],
    ids=range(5),
)
def test_a_file_that_would_lose_rows_is_refused(tmp_path, edges, words):
    with mistake(*words):
        pairs_in(tmp_path, edges)


def test_no_row_is_taken_for_a_comment_and_no_size_line_for_a_row(tmp_path):
    tagged = store(tmp_path, "id\n#x\n#y\nz\n", "#x,#y\n#y,z\n", edge_header="src,dst")
    assert tagged[1] == {("#x", "#y"), ("#y", "z")}
    market = "%%MatrixMarket matrix coordinate real general\n3 3 2\n1 2 0.5\n2 3 1.5\n"
    (tmp_path / "matrix").write_text(market)
    facts = dist_gnn.partition(
        pa.table({"id": [1, 2, 3]}), tmp_path / "matrix", tmp_path / "m", edge_header="src,dst,weight"
    )
    assert (facts["edges"], facts["dropped"]["self_loops"]) == (4, 0)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (['"1,250"', '"2,251"', "7", "8"], {"decimal": "."}, [1250, 2251, 7, 8]),
        (["1.1", "1.10", "1.2", "1.1"], {}, ["1.1", "1.10", "1.2", "1.1"]),
        (["007", "7", "08", "7"], {}, ["007", "7", "08", "7"]),
        (["caf\u00e9", "cafe\u0301", "tea", "tea"], {}, ["caf\u00e9", "caf\u00e9", "tea", "tea"]),
        (["x", "\\N", "y", ""], {}, ["x", "-", "y", "-"]),
    ],
)
def test_labels_keep_their_meaning(tmp_path, cells, options, expected):
    text = "id,label\n" + "".join(f"{key},{cell}\n" for key, cell in zip("abcd", cells, strict=True))
    assert list(store(tmp_path, text, **options)[0].label.fillna("-")) == expected


@pytest.mark.parametrize(
    ("column", "warning"),
    [
        ({"label": [-1, 0, 1, 1] * 10}, "label -1 counts as a class"),
        ({"label": ["Yes", "yes", "no", "no"] * 10}, "'Yes', 'yes', which count as different"),
        ({"city": ["Oslo", "Oslo.", "Rome", "Rome"] * 10}, "'Oslo', 'Oslo.', which count as different"),
        ({"size": [1e30, *range(1, 40)]}, "1 extreme value"),
        ({"id": [*map(str, range(39)), "Total"]}, "looks like a total"),
    ],
)
def test_what_is_probably_not_meant_gets_a_warning(tmp_path, caplog, column, warning):
    store(tmp_path, pa.table({"id": range(40)} | column), pa.table(NUMBERED))
    assert warning in caplog.text


def test_inspect_warns_of_extreme_values(tmp_path):
    store(tmp_path, pa.table({"id": range(40), "size": [1e30, *range(1, 40)]}), pa.table(NUMBERED))
    assert "extreme" in str(dist_gnn.inspect(tmp_path / "graph")["warnings"])


@pytest.mark.parametrize("rows", [[[0, 1], [1, 0]], [[0, 1, 0], [1, 0, 0]]])
def test_one_hot_labels_are_refused(tmp_path, rows):
    with mistake("one-hot"):
        store(tmp_path, pa.table({"id": list("abcd"), "label": rows * 2}))


def test_masks_are_the_split_and_no_feature(tmp_path):
    text = "id,label,train_mask,test_mask\na,x,True,False\nb,y,False,True\nc,x,False,False\nd,y,1,0\n"
    nodes, _ = store(tmp_path, text)
    assert list(nodes.split.fillna("-")) == ["train", "test", "-", "train"]
    assert list(nodes.columns) == ["node", "label", "split"]
    with mistake("id 'd'", "another mask"):
        store(tmp_path, text.replace("1,0", "1,1"))


def test_a_folder_whose_files_differ_or_that_keeps_removed_rows_is_refused(tmp_path):
    folder = tmp_path / "export"
    (folder / "_delta_log").mkdir(parents=True)
    pq.write_table(pa.table({"id": ["a", "b"]}), folder / "1.parquet")
    pq.write_table(pa.table({"id": ["c", "d"], "label": [1, 2]}), folder / "2.parquet")
    with mistake("1.parquet lacks 'label'"):
        store(tmp_path, folder)
    (folder / "_delta_log/0.json").write_text("{}")
    with mistake("Cannot read"):
        store(tmp_path, folder)


SPARSE = {"type": 0, "size": 2, "indices": [1], "values": [2.5]}
DENSE = {"type": 1, "size": None, "indices": None, "values": [0, 2.5]}


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["{0,2.5}"] * 4, [0, 2.5]),
        (["0.0;2.5"] * 4, [0, 2.5]),
        (["[0. 2.5]"] * 3 + [None], [0, 2.5]),
        ([SPARSE, DENSE] * 2, [0, 2.5]),
        ([[2**40 + 1, 2**40 + 2]] * 4, [2**40 + 1, 2**40 + 2]),
        (["2024-03-01 12:30:00.25 UTC"] * 4, pd.Timestamp("2024-03-01 12:30:00.25")),
    ],
    ids=["postgres", "neo4j", "numpy", "spark", "large integers", "bigquery"],
)
def test_a_column_keeps_its_kind_and_digits(tmp_path, column, expected):
    nodes, _ = store(tmp_path, pa.table({"id": list("abcd"), "value": column}))
    assert np.all(np.asarray(nodes.x_value["a"]).tolist() == expected)


@pytest.mark.parametrize(
    ("cells", "options", "odd"),
    [
        (["01/12/2024", "02/13/2024", "03/04/2024", ""], {"dates": "dmy"}, "02/13/2024"),
        (["1.250", "2,5", "3", "4"], {"decimal": "."}, "2,5"),
        (["1.5", "2,5", "3.25", "4"], {}, "2,5"),
    ],
)
def test_a_known_format_binds_every_row(tmp_path, cells, options, odd):
    text = "id;value\n" + "".join(f"{key};{cell}\n" for key, cell in zip("abcd", cells, strict=True))
    with mistake("id 'b'", odd):
        store(tmp_path, text, **options)


def test_many_categories_are_kept_in_any_order(tmp_path):
    nodes = pd.DataFrame({"id": range(60_000), "city": [f"city {i // 3}" for i in range(60_000)]})
    for rows in (nodes, nodes.sample(frac=1, random_state=0)):
        assert "x_city" in store(tmp_path, rows, pa.table(NUMBERED))[0]


def test_quoted_ids_keep_their_spaces(tmp_path):
    nodes, edges = store(tmp_path, 'id\n" a"\n"a "\na\n', 'src,dst\n" a","a "\n')
    assert (set(nodes.index), edges) == ({" a", "a ", "a"}, {(" a", "a ")})


def test_ids_join_however_they_were_typed(tmp_path):
    keys = [uuid.UUID(int=number) for number in (1, 2)]
    binary = pa.table({"id": pa.array([key.bytes for key in keys], pa.binary(16))})
    assert store(tmp_path, binary, f"src,dst\n{keys[0]},{keys[1]}\n")[1] == {tuple(map(str, keys))}
    decimals = pa.table({"id": pa.array(map(decimal.Decimal, (1, 100_000)), pa.decimal128(38, 9))})
    assert store(tmp_path, decimals, "src,dst\n1,1e+05\n")[1] == {(1, 100_000)}


@pytest.mark.parametrize(
    ("nodes", "id_column"),
    [
        (pd.DataFrame({"id": range(4), "size": range(4)}).set_index("id").to_parquet(), "id"),
        (pd.DataFrame({"size": range(4)}).iloc[::-1].to_csv(), "@index"),
        ("size\n0\n1\n2\n3\n", "@row"),
    ],
    ids=range(3),
)
def test_an_index_or_the_row_number_can_be_the_id(tmp_path, nodes, id_column):
    stored_nodes, _ = store(tmp_path, nodes, pa.table(NUMBERED), id_column=id_column)
    assert dict(stored_nodes.x_size) == {0: 0, 1: 1, 2: 2, 3: 3}


def test_ids_of_another_kind_of_thing_are_counted_and_not_to_be_dropped(tmp_path):
    edges = pa.table({"src": [*range(100, 130)] * 2, "dst": [1] * 30 + [2] * 30})
    with pytest.raises(dist_gnn.UserError, match=r"'src' has 30 of them(?s:.*)Only 'src'") as caught:
        store(tmp_path, pa.table({"id": [1, 2]}), edges)
    assert "--drop-unknown" not in str(caught.value)
