"""Tables as people save them."""

import gzip

import pandas as pd
import pytest

import dist_gnn
from tests.support import stored
from tests.support.runs import mistake

NODES = """id,size,joined,member,kind,label
1,1.5,2024-01-31,true,red,a
2,1200.25,2024-02-01,false,blue,b
3,,2023-12-25,true,red,a
"""
EDGES = "src,dst,weight\n1,2,0.5\n2,3,2\n"


def partition(folder, nodes=NODES, edges=EDGES, **options):
    folder.mkdir(exist_ok=True)
    (folder / "nodes.csv").write_bytes(nodes.encode())
    (folder / "edges.csv").write_bytes(edges.encode())
    return dist_gnn.partition(folder / "nodes.csv", folder / "edges.csv", folder / "graph", **options)[
        "fingerprint"
    ]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return partition(tmp_path_factory.mktemp("clean"))


def in_header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


def with_index(text):
    return "".join(f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(text.splitlines()))


SAVINGS = {
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "decimal comma": lambda text: text.replace(",", ";").replace(".", ","),
    "byte-order mark": lambda text: "\ufeff" + text,
    "windows": lambda text: text.replace("\n", "\r\n"),
    "capitals": in_header(str.upper),
    "padded header": in_header(lambda line: line.replace(",", " , ")),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "empty lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "empty rows": lambda text: text + "," * text.partition("\n")[0].count(",") + "\n",
    "a line of spaces": lambda text: text.replace("\n2", "\n   \n2"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2),
    "title": lambda text: "Export of every id\n\n" + text,
    "saved index": with_index,
    "quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "other dates": lambda text: text.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "01/02/2024"),
    "other booleans": lambda text: text.replace("true", "TRUE").replace("false", "False"),
    "a word for a gap": lambda text: text.replace(",,", ",N/A,"),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_another_way_of_saving_gives_the_clean_files_graph(tmp_path, clean, saving):
    assert partition(tmp_path, SAVINGS[saving](NODES), SAVINGS[saving](EDGES)) == clean


def test_an_ambiguous_spelling_asks_for_its_flag(tmp_path):
    nodes = "id;joined\n1;01/02/2024\n2;03/04/2024\n3;\n"
    with mistake("'joined'", "--dates"):
        partition(tmp_path, nodes)
    with mistake("'size'", "--decimal"):
        partition(tmp_path, "id;size\n1;1,234\n2;5\n3;6\n")
    partition(tmp_path, nodes, dates="mdy")
    assert stored.nodes(tmp_path / "graph").x_joined[1] == pd.Timestamp("2024-01-02")


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        (NODES.replace("3,,", "3,12o,"), ["nodes.csv", "id '3'", "'size'", "'12o'"]),
        (NODES + "4,1,2024-01-01,true,red,a,b,c\n", ["nodes.csv", "line 5", "more cells"]),
        (NODES + "4,1\n", ["line 5", "fewer cells"]),
        (NODES.replace("2,12", '2,"12'), ["nodes.csv"]),
        (NODES + "Total,1201.75,,,,\n", ["'Total'", "last row"]),
        ("", ["nodes.csv", "empty"]),
        (NODES.replace("kind", "Size"), ["more than one column", "size"]),
    ],
)
def test_a_bad_row_is_reported_with_its_place(tmp_path, nodes, words):
    with mistake(*words):
        partition(tmp_path, nodes)


@pytest.mark.parametrize(
    "ids", [["007", "7", "NA"], [9223372036854775807, 9223372036854775806, -1], ["9" * 19, "1e3", "null"]]
)
def test_ids_come_back_as_written(tmp_path, ids):
    partition(tmp_path, "id\n" + "".join(f"{key}\n" for key in ids), f"src,dst\n{ids[0]},{ids[2]}\n")
    assert set(stored.nodes(tmp_path / "graph").index) == set(ids)
    assert set(stored.edges(tmp_path / "graph")) == {(ids[0], ids[2]), (ids[2], ids[0])}


@pytest.mark.parametrize("node_type", [int, str, float])
@pytest.mark.parametrize("edge_type", [int, str, float])
def test_ids_of_different_types_join(tmp_path, node_type, edge_type):
    nodes, edges = pd.DataFrame({"id": [1, 2, 3]}), pd.DataFrame({"src": [1, 2], "dst": [2, 3]})
    assert dist_gnn.partition(nodes.astype(node_type), edges.astype(edge_type), tmp_path)["edges"] == 4


def test_hive_folders_globs_gzip_and_snap_lists_load(tmp_path):
    nodes = pd.DataFrame({"id": [1, 2, 3], "size": [1.0, 2, 3], "split": ["train", "test", "train"]})
    nodes.to_parquet(tmp_path / "nodes", partition_cols="split")
    (tmp_path / "nodes/_SUCCESS").touch()
    (tmp_path / "nodes/.part-0.crc").write_bytes(b"\xff")
    (tmp_path / "edges-1.txt.gz").write_bytes(gzip.compress(b"# A graph\n# FromNodeId\tToNodeId\n1\t2\n"))
    (tmp_path / "edges-2.txt").write_text("2 3\n")
    dist_gnn.partition(tmp_path / "nodes", tmp_path / "edges-*", tmp_path / "graph")
    assert dict(stored.nodes(tmp_path / "graph").split) == {1: "train", 2: "test", 3: "train"}
    assert set(stored.edges(tmp_path / "graph")) == {(1, 2), (2, 1), (2, 3), (3, 2)}


def test_odd_names_and_paths_stay_text(tmp_path):
    folder = tmp_path / "it's [1]*; DROP TABLE keys"
    partition(folder, NODES.replace("id,size", '"a\'); --","x""y"'), id_column="a'); --")
    assert stored.nodes(folder / "graph")['x_x"y'][1] == 1.5


@pytest.mark.parametrize("cell", ['"[""x"", ""y z""]"', "\"['x', 'y z']\"", "['x' 'y z']"])
def test_a_cell_may_list_several_labels(tmp_path, cell):
    partition(tmp_path, f"id,label\n1,{cell}\n2,[]\n3,\n")
    labels = stored.nodes(tmp_path / "graph").label
    assert (list(labels[1]), list(labels[2]), labels[3]) == (["x", "y z"], [], None)
