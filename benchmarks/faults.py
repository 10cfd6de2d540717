"""Each kind of fault strikes a run on two machines at five random moments."""

import json
import random
import shutil
import subprocess
import sys
import time

from network import isolate, machines
from workload import SETTINGS, WORK, calling, heading, row, stored, tables

STRIKES = 5


class Run:
    def __init__(self, network, name, workers=2):
        self.network, self.output = network, WORK / f"fault-{name}"
        self.config = SETTINGS | {"graph": stored(tables(100_000, train_fraction=0.2)), "output": self.output}
        self.config |= {
            "cluster.workers": workers,
            "cluster.checkpoint_seconds": 1,
            "cluster.max_failures": 9,
        }
        self.config |= {"train.epochs": 4}
        shutil.rmtree(self.output, ignore_errors=True)
        self.started = time.perf_counter()
        self.launch()

    def launch(self):
        words = calling("train", self.config)
        self.driver = subprocess.Popen(words, env=self.network.environment, stdout=subprocess.DEVNULL)

    def _state(self):
        status = self.output / "status.json"
        restarts = json.loads(status.read_text()).get("restarts") if status.exists() else None
        return restarts, max(self.output.glob("checkpoints/epoch-*"), default=None)

    def wait_for_steps(self, restarts):
        """Until the run has been restarted so often, and has saved a checkpoint since."""
        before = None
        while before is None or self._state()[1] == before[1]:
            if self.driver.poll() is not None:
                sys.exit("The run ended too early.")
            before = before or (self._state() if (self._state()[0] or 0) >= restarts else None)
            time.sleep(0.1)

    def finish(self):
        if self.driver.wait(900):
            sys.exit("The run failed.")
        result = json.loads((self.output / "result.json").read_text())
        return time.perf_counter() - self.started, (self.output / "model.safetensors").read_bytes(), result


def worker(run):
    random.choice(run.network.titled("RayTrainWorker")).kill()


def shard_server(run):
    random.choice(run.network.titled("ShardActor")).kill()


def machine(run):
    run.network.cluster.kill_node(1)
    run.network.start(1)


def driver(run):
    run.driver.kill()
    run.driver.wait()
    run.launch()


def main():
    random.seed(0)
    with machines(2) as network:
        calm_seconds, calm_weights, _ = Run(network, "none").finish()
        heading("fault", "restarts", "seconds lost each", "weights equal the undisturbed run's")
        for strike in (worker, shard_server, machine, driver):
            if sys.argv[1:] and strike.__name__ not in sys.argv:
                continue
            run = Run(network, strike.__name__)
            for strikes in range(STRIKES):
                run.wait_for_steps(strikes)
                time.sleep(random.uniform(0, 3))
                strike(run)
            seconds, weights, result = run.finish()
            row(
                strike.__name__,
                result["restarts"],
                f"{(seconds - calm_seconds) / STRIKES:.0f}",
                weights == calm_weights,
            )
        run = Run(network, "silence", workers=[1, 2])
        run.wait_for_steps(0)
        network.shell(1, "ip link set wire down")  # no socket is closed
        cut = time.perf_counter()
        run.wait_for_steps(1)
        lost, result = time.perf_counter() - cut, run.finish()[2]
        row(
            "a pulled cable, elastic",
            result["restarts"],
            f"{lost:.0f}",
            f"ends on {result['machines']} machine",
        )


if __name__ == "__main__":
    isolate()
    main()
