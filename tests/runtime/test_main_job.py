import os
import shutil
import subprocess
import sys

import pytest

from tests.support.manual import ROOT
from tests.support.processes import HUNG_SECONDS


@pytest.mark.ray
@pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed")
def test_the_readmes_job_runs_on_s3_and_two_machines_and_says_why_it_restarted():
    environment = os.environ.get("DIST_GNN_PLAIN_INSTALL", sys.prefix)
    words = [sys.executable, ROOT / "benchmarks/main_job.py", "run", environment, "--small"]
    subprocess.run(words, check=True, timeout=HUNG_SECONDS)
