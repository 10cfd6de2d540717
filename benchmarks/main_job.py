"""The README's main job, from a plain install of the wheel: S3, two machines, a failure, and new nodes.

    python benchmarks/main_job.py install /tmp/plain   # needs a package index
    python benchmarks/main_job.py run /tmp/plain       # needs only loopback, and SeaweedFS's `weed`

`run --small` takes a generated graph for wordnet. It exits with 1 if anything is not as the manual says.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import pandas as pd
import raise_once
import wordnet

ROOT = Path(__file__).absolute().parents[1]
sys.path.append(str(ROOT))

from tests.support.manual import snippets  # noqa: E402
from tests.support.servers import S3_KEYS, s3_server, two_nodes  # noqa: E402


def install(environment):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")  # a copy, since a build in the checkout would reuse its `build/`
        for name in ("dist_gnn", "configs"):
            shutil.copytree(ROOT / name, source / name, symlinks=True)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, source)
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        pip = [environment / "bin/pip", "--quiet", "--disable-pip-version-check"]
        own = {"check": True, "env": os.environ | {"PYTHONPATH": ""}}
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], **own)
        (wheel,) = Path(folder).glob("*.whl")
        subprocess.run([*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", wheel], **own)


def gnn(*words):
    return subprocess.check_output(["dist-gnn", *words], text=True)


def small_tables():
    gnn("generate", "--nodes=3000", "--features=16", "--classes=4", "--new-nodes=100", "--out=data")
    return [], ["train.epochs=10"], 90


def wordnet_tables():
    Path("data").mkdir()
    for prefix, (nodes, edges) in zip(("", "new_"), wordnet.tables(), strict=True):
        nodes.to_parquet(f"data/{prefix}nodes.parquet", index=False)
        edges.to_parquet(f"data/{prefix}edges.parquet", index=False)
    return ["--text=words,gloss"], [], 76.5


def submit(graph, run, settings):
    """Trains by the README's own command, and returns the job's log."""
    (line,) = [block for block in snippets("README.md", "sh") if block.startswith("ray job submit")]
    gnn("examples")
    Path("cluster").mkdir()
    shutil.copy(ROOT / "cluster/runtime-env.yaml", "cluster")
    shutil.copy(raise_once.__file__, "sitecustomize.py")
    words = ["bash", "-c", " ".join([line.strip(), *settings])]
    ended = subprocess.run(
        words, env=os.environ | {"GRAPH": graph, "RUN": run}, stdout=subprocess.PIPE, text=True
    )
    print(ended.stdout)
    ended.check_returncode()
    return ended.stdout


def accuracy_on_new_nodes(run):
    nodes = pd.read_parquet("data/new_nodes.parquet")
    nodes.drop(columns=["label", "split"], errors="ignore").to_parquet("data/asked.parquet")
    gnn(
        "predict",
        run,
        "--nodes=data/asked.parquet",
        "--edges=data/new_edges.parquet",
        "--out=data/out.parquet",
    )
    predicted = pd.read_parquet("data/out.parquet").set_index("id").label[nodes.id]
    return 100 * (predicted.to_numpy() == nodes.label.to_numpy()).mean()


def main_job(environment, make_tables, folder):
    os.environ.pop("PYTHONPATH", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # `install` compiles nothing, so the first import must
    os.environ["PATH"] = f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.environ["DIST_GNN_SCRATCH"] = str(folder / "scratch")
    os.environ |= S3_KEYS | {raise_once.MARKER: str(folder / "unraised")}
    for name in ("project", "s3"):
        (folder / name).mkdir()
    (folder / "unraised").touch()
    with chdir(folder / "project"), s3_server(folder / "s3") as s3:
        flags, settings, target = make_tables()
        graph, run = s3("graph"), s3("run")
        gnn("partition", "--nodes=data/nodes.parquet", "--edges=data/edges.parquet", f"--out={graph}", *flags)
        with two_nodes(environment / "bin/python") as cluster:
            os.environ |= cluster.environment()
            log = submit(graph, run, settings)
        del os.environ["RAY_ADDRESS"]
        print(described := gnn("inspect", run))
        result = json.loads(gnn("inspect", run, "--json"))
        accuracy = accuracy_on_new_nodes(run)
    cause = f"FloatingPointError: {raise_once.MESSAGE}"
    before_the_restart = log.rpartition("Training with")[0]
    return {
        "it trained on two machines": (result["workers"], result["machines"]) == (2, 2),
        "it restarted once": result["restarts"] == 1,
        "the job's log has the traceback": cause in before_the_restart.partition(", in unreliable\n")[2],
        "inspect gives the cause": cause in described and cause in result["restart_causes"][0]["cause"],
        f"new nodes have an accuracy of {accuracy:.1f}, and need {target}": accuracy >= target,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["install", "run"])
    parser.add_argument("environment", type=lambda path: Path(path).absolute())
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    if given.action == "install":
        install(given.environment)
        sys.exit()
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        checks = main_job(given.environment, small_tables if given.small else wordnet_tables, Path(name))
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    print(f"{(time.perf_counter() - started) / 60:.1f} minutes")
    sys.exit(not all(checks.values()))
