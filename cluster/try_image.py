"""Performs a Dockerfile's steps in a temporary folder, without Docker or root, and runs the main job there.

python cluster/try_image.py cluster/Dockerfile
python cluster/try_image.py cluster/Dockerfile.cuda
python cluster/try_image.py cluster/Dockerfile.torch

The Python packages are really installed: from pip's configured index, and by micromamba with conda-forge's
CPU builds for its CUDA ones. The base image is this machine. System packages are only looked up, and no user
is made.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent

STAND_INS = {
    "apt-get": 'for w; do case $w in -*|update|install) ;; *) apt-cache show "$w" >/dev/null;; esac; done',
    "conda": '[ "$1" = clean ] || exec micromamba --quiet "$@"',
    "useradd": 'for name; do :; done; mkdir -p "$IMAGE/home/$name"',
    "chown": "",
}
MAIN_JOB = """
python -c 'import ray.autoscaler._private.aws.node_provider, ray.autoscaler._private.gcp.node_provider'
dist-gnn check --workers 2
dist-gnn generate --nodes 20000 --new-nodes 500 --out ~/data
dist-gnn partition --nodes ~/data/nodes.parquet --edges ~/data/edges.parquet --out ~/graph
dist-gnn train configs/graphsage.yaml graph=~/graph output=~/run train.epochs=3
dist-gnn predict ~/run --nodes ~/data/new_nodes.parquet --edges ~/data/new_edges.parquet --out ~/labels.csv
"""


def instructions(dockerfile: Path) -> Iterator[tuple[str, str]]:
    """Each instruction's name and argument."""
    lines = [line for line in dockerfile.read_text().splitlines() if line and not line.startswith("#")]
    for line in "\n".join(lines).replace("\\\n", "").splitlines():
        name, _, argument = line.partition(" ")
        yield name, argument


def adapted(argument: str, image: Path) -> str:
    argument = re.sub(r"(?<![\w/.])/(opt|home|var)/", rf"{image}/\1/", argument)
    argument = re.sub(r"--index-url \S+", "", argument)
    return re.sub(r"(pytorch=[\d.]+)=cuda\d+\*", r"\1=cpu*", argument).replace("=cuda120*", "=py*")


def build(dockerfile: Path, image: Path) -> tuple[dict[str, str], Path]:
    """Returns the image's environment and working directory."""
    (image / "bin").mkdir()
    for name, script in STAND_INS.items():
        (image / "bin" / name).write_text(f"#!/bin/sh -e\n{script}\n")
        (image / "bin" / name).chmod(0o755)
    environment = os.environ | {"IMAGE": str(image), "PATH": f"{image}/bin:{os.environ['PATH']}"}
    workdir = image
    for name, written in instructions(dockerfile):
        print(name, written, flush=True)
        argument = adapted(written, image)
        if name == "FROM" and argument.startswith("python:"):
            subprocess.run([sys.executable, "-m", "venv", image / "python"], check=True)
            environment["PATH"] = f"{image}/python/bin:{environment['PATH']}"
        elif name == "RUN":
            subprocess.run(["sh", "-c", argument], env=environment, cwd=workdir, check=True)
        elif name in ("ENV", "ARG"):
            for key, value in (word.split("=", 1) for word in shlex.split(argument)):
                environment[key] = re.sub(r"\$(\w+)", lambda found: environment[found[1]], value)
        elif name == "COPY":
            *sources, target = argument.split()
            for source in (ROOT / source for source in sources):
                if source.is_dir():
                    shutil.copytree(source, target, symlinks=True)
                else:
                    os.makedirs(target, exist_ok=True)
                    shutil.copy(source, target)
        elif name == "WORKDIR":
            workdir = Path(argument)
        elif name not in ("FROM", "USER"):
            sys.exit(f"{name} is an instruction that this script does not know.")
    return environment, workdir


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dockerfile", type=Path)
    parser.add_argument("--under", default="", help="a command to run the job under, such as a sandbox")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="image-") as image:
        environment, workdir = build(given.dockerfile, Path(image))
        job = [*shlex.split(given.under), "bash", "-exc", MAIN_JOB]
        shipped = set(Path(image).rglob("*.nbc"))
        subprocess.run(job, env=environment, cwd=workdir, check=True)
        if compiled := set(Path(image).rglob("*.nbc")) - shipped:
            sys.exit(f"The main job had to compile {sorted(path.name for path in compiled)}.")
    print(
        f"The steps of {given.dockerfile} ran, and the main job ran on its {len(shipped)} compiled kernels."
    )


if __name__ == "__main__":
    main()
