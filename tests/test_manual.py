"""The manual's commands and snippets, run in its order. Ray's and MLflow's have tests of their own."""

import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import dist_gnn
import dist_gnn.runtime
from dist_gnn.cli.main import app
from dist_gnn.tasks import TASKS
from docs.write_configuration import page
from tests.support import graphs
from tests.support.manual import ROOT, blocks, snippets
from tests.support.service import serving

PAGES = [
    "README.md",
    *(
        f"docs/reference/{name}.md"
        for name in (
            "tables",
            "schemas",
            "training",
            "prediction",
            "models",
            "tuning",
            "sources",
            "time",
            "queries",
            "recommendations",
            "updates",
        )
    ),
]


@pytest.fixture(scope="module")
def desk(tmp_path_factory, generated):
    """A folder with what the manual takes for granted, where workers are this process."""
    folder, random = tmp_path_factory.mktemp("desk"), np.random.default_rng(0)
    users = pd.DataFrame(
        {"user": [f"user-{i}" for i in range(99)], "age": random.integers(18, 80, 99), "country": "PT"}
    )
    users = users.assign(churned=users.age > 50)
    follows = pd.DataFrame({"src": users.user[1:].values, "dst": users.user[np.arange(98) // 2].values})
    orders = pd.DataFrame(
        {"id": range(99), "total": 9.5, "buyer": users.user, "item": np.arange(99) % 20, "coupon": "SALE"}
    )
    files = {
        "users": users[:90],
        "follows": follows[:89],
        "new_users": users[90:],
        "new_follows": follows[89:],
        "products": pd.DataFrame({"id": range(20), "title": [f"tea pot {i}" for i in range(20)]}),
        "recalls": pd.DataFrame({"id": range(20), "label": np.arange(20) % 2}),
        "ratings": pd.DataFrame(
            {"user": users.user[:90], "product": np.arange(90) % 20, "stars": np.arange(90) % 5}
        ),
        "orders": orders[:85],
        "todays_orders": orders[85:90],
        "new_orders": orders[90:],
        "shoppers": users[85:90],
        "purchases": orders[:90].drop(columns="coupon").assign(day=pd.date_range("2024-01-01", periods=90)),
        "lapsed": pd.DataFrame(
            {
                "id": np.resize(users.user[:30], 90),
                "time": pd.date_range("2024-02-01", periods=90),
                "label": np.arange(90) % 2,
            }
        ),
        "changed_users": users[5:9][["user"]].assign(age=20),
        "new_purchases": pd.DataFrame(
            {"id": [900], "total": 1.0, "buyer": "user-1", "item": 1, "day": "2024-04-07"}
        ),
        "left": users[88:90][["user"]],
    }
    for name, table in (files | {"pairs": pd.DataFrame({"src": [1], "dst": [2]})}).items():
        table.to_csv(folder / f"{name}.csv", index=False)
    with closing(sqlite3.connect(folder / "events.sqlite")) as database:
        database.executescript(
            "CREATE TABLE users (user TEXT PRIMARY KEY, age INT, country TEXT, churned BOOLEAN);"
            "CREATE TABLE products (id INT PRIMARY KEY, title TEXT);"
            "CREATE TABLE purchases (id INT PRIMARY KEY, total REAL, buyer TEXT REFERENCES users,"
            " item INT REFERENCES products, day TIMESTAMP);"
        )
        buyers = np.resize(users.user[:20], 90)  # who come back, so that a query's labels differ
        tables = files | {"purchases": files["purchases"].assign(total=np.arange(90.0), buyer=buyers)}
        for name in ("users", "products", "purchases"):
            tables[name].to_sql(name, database, index=False, if_exists="append")
    for link, target in {"data/demo": generated, "graphs/demo": generated / "graph"}.items():
        (folder / link).parent.mkdir()
        (folder / link).symlink_to(target)
    real = dist_gnn.runtime.runner
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "dist_gnn.runtime.runner", lambda cluster: real(cluster.model_copy(update={"workers": 0}))
        )
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        dist_gnn.examples()
        dist_gnn.train("configs/graphsage.yaml", "output=runs/demo", "train.epochs=2")
        yield folder


def commands(block):
    return [shlex.split(line, comments=True) for line in re.split(r"\n(?=\w)", block.replace("\\\n", ""))]


def run(words):
    get_command(app).main(words[1:], standalone_mode=False)


def run_block(block):
    """Returns the number of its commands."""
    chosen = [words for words in commands(block) if words[0] not in ("make", "ray")]
    with ExitStack() as stack:
        for words in chosen:
            if words[1] == "serve":
                port = stack.enter_context(serving(words[2])).base_url.port
            elif words[0] == "curl":
                assert b'"id":"zoe"' in subprocess.check_output(
                    [word.replace("8000", str(port)) for word in words]
                )
            else:
                (run if words[0] == "dist-gnn" else subprocess.check_call)(words)
    return len(chosen)


def needs_datasets(block):
    return "cora/" in block or "twitch-engb/" in block


@pytest.mark.slow
def test_every_command_and_snippet_runs(desk):
    ran = 0
    for language, block in (pair for name in PAGES for pair in blocks(name)):
        if block.startswith("# ") and block.split()[1].endswith((".yaml", ".py")):
            (desk / block.split()[1]).write_text(block)
        elif language == "python" and not ("ray import tune" in block or "mlflow" in block):
            exec(block, {})
        elif language == "sh" and not needs_datasets(block):
            ran += run_block(block)
    assert ran >= 30
    assert [len(pd.read_csv(desk / f"{name}.csv")) for name in ("labels", "tomorrow")] == [9, 90]
    assert {"user-5", "user-8", "user-43"} < set(pd.read_csv(desk / "changed.csv").id)


@pytest.mark.slow
def test_the_published_files_load_as_shown(desk, datasets):
    for name in ("cora", "twitch-engb"):
        (desk / name).symlink_to(datasets / "raw" / name)
    for block in filter(needs_datasets, (block for name in PAGES for block in snippets(name, "sh"))):
        run(*commands(block))
    sizes = [
        [dist_gnn.inspect(f"graphs/{name}")[key] for key in ("nodes", "edges", "features")]
        for name in ("cora", "twitch")
    ]
    assert sizes == [[2708, 2 * 5278, 1433], [7126, 2 * 35324, 3]]


def test_every_example_config_trains_and_every_task_has_one(desk):
    tables, labels = graphs.molecules()
    edges, tasks = tables.edges.assign(label=tables.edges.index % 2), set()
    for name in dist_gnn.examples():
        nodes = tables.nodes.assign(
            label=[[i % 3] if "several" in name else i % 3 for i in range(len(tables.nodes))]
        )
        times = {"time_column": "mass"} if name == "temporal.yaml" else {}
        dist_gnn.partition(nodes, edges, "graphs/any", graphs=labels, overwrite=True, **times)
        assert (
            dist_gnn.train(
                f"configs/{name}", "graph=graphs/any", "output=runs/any", "train.epochs=1", overwrite=True
            )["test"]
            is not None
        )
        tasks.add(dist_gnn.inspect("runs/any")["task"])
    assert tasks == set(TASKS) - {"ranking"}  # which is recommendation.yaml with a query


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/reference/configuration.md").read_text() == page() + "\n"


@pytest.mark.parametrize("name", get_command(app).commands)
def test_each_commands_help_has_an_example_that_parses(name):
    command = get_command(app).commands[name]
    program, given, *words = shlex.split(command.help.partition("Example: ")[2])
    assert (program, given, command.make_context(name, words).args) == ("dist-gnn", name, [])


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), ROOT / "cluster/README.md"]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", path.read_text()):
            assert (path.parent / target).exists(), (path, target)


def test_the_shell_completes_commands():
    asked = {"_DIST_GNN_COMPLETE": "complete_bash", "COMP_WORDS": "dist-gnn par", "COMP_CWORD": "1"}
    assert subprocess.check_output([sys.executable, "-m", "dist_gnn"], env=asked, cwd=ROOT).split() == [
        b"partition"
    ]
