import html
import os
import re
import shutil
import subprocess

import pytest

import dist_gnn
from tests.support import graphs
from tests.support.processes import HUNG_SECONDS
from tests.support.runs import train

LABEL = "<img src=x onerror=\"document.title='run'\"></svg><b>&amp;"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("page"), graphs.awkward()
    dist_gnn.partition(tables.nodes.replace({"label": {"ant": LABEL}}), tables.edges, folder / "graph")
    train(folder / "graph", folder / "<i>one", {"train.epochs": 1})
    train(folder / "graph", folder / "links", {"task": "link_prediction", "train.lr": 0.05})
    dist_gnn.report(folder / "<i>one", folder / "links", out=folder / "report.html")
    return folder / "report.html"


def test_the_page_needs_no_other_file_and_shows_what_differs(page):
    text = page.read_text()
    assert not re.search(r"""<(script|link|img)|@import|(href="|url\()(?!#)""", text)
    assert "<th>train.lr</th><td>0.01</td><td>0.05</td>" in text


@pytest.mark.server
def test_a_browser_shows_every_figure_and_users_labels_as_text(page, tmp_path):
    if shutil.which("chromium") is None:
        pytest.skip("Chromium is not installed")
    flags = "headless disable-gpu disable-quic no-first-run disable-sync"
    flags += " disable-background-networking disable-component-update"
    words = [
        f"--{flag}"
        for flag in [*flags.split(), *["no-sandbox"] * (os.geteuid() == 0), f"user-data-dir={tmp_path}"]
    ]
    words.append("--host-resolver-rules=MAP * ~NOTFOUND")  # or it looks up its maker's hosts
    dom = subprocess.run(
        ["chromium", *words, "--dump-dom", page.as_uri()],
        capture_output=True,
        text=True,
        timeout=HUNG_SECONDS,
    ).stdout
    assert "<title>dist-gnn report</title>" in dom
    assert (dom.count("<figure>"), dom.count("fill-opacity: 0.7") == 120, "<img" in dom) == (8, True, False)
    assert f"<th>{html.escape(LABEL, quote=False)}</th>" in dom
