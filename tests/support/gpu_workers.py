"""Gives a simulated GPU to those of a Ray job's processes that compute."""

import sys


class _BeforeKernels:
    """Waits for the kernels' import, since Ray's other processes need not load torch."""

    def find_spec(self, name, *_):
        if name == "dist_gnn.kernels":
            from tests.support.simulated_gpu import install

            install()


def simulate():
    """As Ray's `worker_process_setup_hook`."""
    sys.meta_path.insert(0, _BeforeKernels())
