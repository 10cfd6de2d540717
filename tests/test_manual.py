"""The manual's commands and snippets, run in its order. Ray's and MLflow's have tests of their own."""

import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pandas as pd
import pytest
from typer.main import get_command

import dist_gnn
import dist_gnn.runtime
from dist_gnn.cli.main import app
from dist_gnn.tasks import TASKS
from docs import write_reference
from examples import shop
from tests.support import graphs
from tests.support.manual import PAGES, ROOT, anchors, blocks, links, snippets
from tests.support.service import serving

# A guide uses the graphs and runs of the guides before it.
GUIDES = [f"docs/{page}" for page in re.findall(r"guides/[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())]
PAGES_WITH_EXAMPLES = [
    "README.md",
    *(page for page in GUIDES if page in PAGES),
    *(page for page in PAGES if page.startswith("docs/reference/")),
]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A folder with the shop's tables and the example configs, where workers are this process."""
    folder = tmp_path_factory.mktemp("desk")
    shop.write(folder, user_count=100)
    real = dist_gnn.runtime.runner
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "dist_gnn.runtime.runner", lambda cluster: real(cluster.model_copy(update={"workers": 0}))
        )
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        dist_gnn.examples()
        yield folder


def commands(block):
    return [shlex.split(line, comments=True) for line in re.split(r"\n(?=\w)", block.replace("\\\n", ""))]


def run(words):
    get_command(app).main(words[1:], standalone_mode=False)


def run_example(script, arguments):
    """Runs a script of examples/ in this process, as Python would run it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *arguments])
        patch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / script), run_name="__main__")


def shortened(words):
    """A command that trains for only a moment."""
    if words[:2] == ["dist-gnn", "train"]:
        return [*words, "train.epochs=2"]
    if words[:2] == ["dist-gnn", "tune"]:
        return [*words, "train.epochs=2", "--minutes=0.05"]
    return words


def run_block(block, done):
    """Runs the block's commands that are not yet in `done`, since the README and the guides share some."""
    with ExitStack() as stack:
        for words in commands(block):
            if words[0] in ("make", "ray") or words in done:
                continue
            done.append(words)
            if words[1] == "serve":
                flags = [word for word in words[3:] if word not in ("--port", "8000", "&")]
                port = stack.enter_context(serving(words[2], *flags)).base_url.port
            elif words[0] == "curl":
                answer = subprocess.check_output([word.replace("8000", str(port)) for word in words])
                assert b'"predictions":[{"id":' in answer
            elif words[0] == "python" and words[1].startswith("examples/"):
                run_example(words[1], words[2:])
            elif words[0] == "dist-gnn":
                run(shortened(words))
            else:
                subprocess.check_call(words)


def needs_datasets(block):
    return "cora/" in block or "twitch-engb/" in block


@pytest.mark.slow
def test_every_command_and_snippet_runs(desk):
    done = []
    for page in PAGES_WITH_EXAMPLES:
        for language, block in blocks(page):
            if block.startswith("# ") and block.split()[1].endswith((".yaml", ".py")):
                (desk / block.split()[1]).write_text(block)
            elif language == "python" and not re.search(r"^(import mlflow|from ray )", block, re.MULTILINE):
                exec(block, {})
            elif language == "sh" and not needs_datasets(block):
                run_block(block, done)
    assert len(done) >= 40
    assert [len(pd.read_csv(desk / f"{name}.csv")) for name in ("labels", "tomorrow")] == [10, 90]
    assert {"user-5", "user-8"} < set(pd.read_csv(desk / "changed.csv").id)


@pytest.mark.slow
def test_the_published_files_load_as_shown(desk, datasets):
    for name in ("cora", "twitch-engb"):
        (desk / name).symlink_to(datasets / "raw" / name)
    for block in filter(needs_datasets, snippets("docs/guides/other-graphs.md", "sh")):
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


def test_the_changed_lines_that_the_guide_shows_are_in_the_examples():
    scripts = "".join(script.read_text() for script in (ROOT / "examples").glob("*.py"))
    lines = "".join(snippets("docs/guides/from-pyg-or-dgl.md", "diff")).splitlines()
    added = [line[1:].strip() for line in lines if line.startswith("+")]
    assert added and [line for line in added if line not in scripts] == []


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in write_reference.pages().items() if path.read_text() != text]
    assert stale == [], "Run `python docs/write_reference.py`."


@pytest.mark.parametrize("name", get_command(app).commands)
def test_each_commands_help_has_an_example_that_parses(name):
    command = get_command(app).commands[name]
    program, given, *words = shlex.split(command.help.partition("Example: ")[2])
    assert (program, given, command.make_context(name, words).args) == ("dist-gnn", name, [])


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for target, anchor in links(page):
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, target.name, anchor))
    assert broken == []


def test_the_index_links_to_every_page():
    linked = {target for target, _ in links("docs/index.md")}
    assert [page for page in PAGES if ROOT / page not in linked] == ["docs/index.md"]


@pytest.mark.slow
def test_the_site_builds_with_a_search_index_and_loads_nothing_from_the_network(tmp_path):
    subprocess.check_call([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT)
    assert "model.feature_bits" in (tmp_path / "search/search_index.json").read_text()
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'<(script|link|img)[^>]*(src|href)="(https?:)?//', page.read_text()), page


def test_the_shell_completes_commands():
    asked = {"_DIST_GNN_COMPLETE": "complete_bash", "COMP_WORDS": "dist-gnn par", "COMP_CWORD": "1"}
    assert subprocess.check_output([sys.executable, "-m", "dist_gnn"], env=asked, cwd=ROOT).split() == [
        b"partition"
    ]
