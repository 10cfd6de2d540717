import subprocess

import pytest

import dist_gnn
from tests.support.launcher import SHARING_A_HOST, host, stand_ins
from tests.support.manual import ROOT
from tests.support.processes import HUNG_SECONDS

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SLURM = {
    "scontrol": "printf 'node2\\nnode3\\n'",
    # As on Debian and Ubuntu, a machine finds its own name at 127.0.1.1.
    "getent": '[ "$2" = "${NODE:-node2}" ] && echo 127.0.1.1 || echo "127.0.0.${2#node} STREAM"',
    "srun": f"""
        while [[ $1 = --* ]]; do [[ $1 = --nodelist=* ]] && export NODE=${{1#*=}}; shift; done
        [ "$1" = ray ] || exec "$@"
        echo "$@" >> "$HOME/started"
        export DIST_GNN_SCRATCH=$HOME/$NODE
        exec "${{@:1:2}}" --node-ip-address="127.0.0.${{NODE#node}}" "${{@:3}}" {SHARING_A_HOST}""",
}


def test_the_slurm_script_trains_on_every_node(generated, tmp_path):
    job = {"SLURM_JOB_NODELIST": "node[2-3]", "SLURM_JOB_ID": "4711", "SLURM_CPUS_PER_TASK": "1", "USER": "u"}
    words = ["bash", "cluster/slurm.sbatch", "configs/gcn.yaml", "train.epochs=3"]
    words += [f"graph={generated / 'graph'}", f"output={tmp_path}"]
    with host() as (home, environment):
        environment |= job | {"PATH": stand_ins(home, **SLURM)}
        subprocess.run(words, cwd=ROOT, env=environment, check=True, timeout=HUNG_SECONDS)
        assert "--address=127.0.0.2:" in (home / "started").read_text()
    result = dist_gnn.inspect(tmp_path)
    assert (result["machines"], result["test"] > 0.9) == (2, True)
