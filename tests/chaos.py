"""A seeded campaign of faults on the test cluster. It needs root.

    python tests/chaos.py [--faults 100] [--seed 0]

After each fault the job must end by itself, leave no process, and leave only checkpoints that are
those of an unbroken run. Every run must finish with the unbroken run's weights.
"""

import argparse
import collections
import contextlib
import random
import re
import time

import psutil
import torch
from cluster_jobs import on_hosts, start
from harness import Run, toy, train
from testbed import Cluster

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.store import Store

HANG_TIMEOUT, START_TIMEOUT = 4, 25
SETTINGS = toy(
    "pictures",
    *("model._target_=toys.Faulty", "batch.size=4", "batch.per_step=6", "optim=adam"),
    *("train.exact=true", "train.epochs=50", "log.every_steps=1", "checkpoint.every_steps=1"),
    *(f"cluster.hang_timeout={HANG_TIMEOUT}", f"cluster.start_timeout={START_TIMEOUT}"),
)
# Each is dealt once before any is dealt again.
FAULTS = (
    *("kill", "kill in a save", "kill in a save", "kill in a prune", "kill at start-up"),
    *("freeze", "exception", "kill a worker", "fill the disk", "cut a host"),
)


class Campaign:
    def __init__(self, cluster, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        self.orders, self.disk = cluster.folder / "orders", cluster.private / "disk"
        self.orders.mkdir()
        cluster.path("server2", self.disk).mkdir()
        cluster.mount("server2", self.disk, size="16m")
        self.reference = train(cluster.folder / "reference", *SETTINGS, "checkpoint.keep_every=1")
        self.reports = collections.Counter()
        self.runs, self.slowest = 0, collections.defaultdict(float)

    @property
    def run(self):
        return Run(self.cluster.path("server2", self.disk / str(self.runs)))

    def go(self, count):
        deck, done = [], 0
        while done < count:
            deck = deck or self.random.sample(FAULTS, len(FAULTS))
            if self.attempt(deck[-1]):
                done += 1
                print(f"{done}: {deck.pop()}", flush=True)
        if self.run.path.exists():
            self.attempt(None)

    def attempt(self, fault):
        """Run the job until it ends. Returns whether the fault struck before that."""
        workers = f"loader.workers={int(fault == 'kill a worker')}"
        words = on_hosts(*SETTINGS, workers, f"run.dir={self.disk}/{self.runs}")
        words.insert(1, "--network-interfaces=eth0")
        env = {"TOY_ORDERS": str(self.orders), "TOY_PACE": "0.005"}
        with start(self.cluster, words, env=env) as job, contextlib.ExitStack() as repairs:
            struck = fault and self.strike(job, fault, repairs)
            began = time.monotonic()
            result = job.wait(HANG_TIMEOUT + 15 if struck and fault != "fill the disk" else 120)
        if struck:
            self.slowest[fault] = max(self.slowest[fault], job.started + result.seconds - began)
        assert result.status == 0 or (struck and result.status != 2), result.output
        if struck and result.status and fault != "kill at start-up":
            reports = len(re.findall(r"Error: (Rank|Every rank|The run)", result.output))
            self.reports[reports] += 1
            if reports != 1:
                print(result.output)
        self.check(result)
        return struck

    def strike(self, job, fault, repairs):
        ranks = job.until(lambda: len(found := job.ranks()) == 3 and found)
        rank, moment = self.random.randrange(3), self.random.random()
        if fault == "kill at start-up":
            time.sleep(3 * moment)
        else:
            job.until(lambda: "  loss " in job.output or "Finished" in job.output)
            time.sleep(0.6 * moment)
        if "Finished" in job.output:
            return False
        try:
            if fault in ("kill in a save", "kill in a prune"):
                return self.kill_at(ranks[0], ".*.tmp/*" if "save" in fault else "*/.pruned", job)
            if fault == "freeze":
                ranks[rank].suspend()
            elif fault == "exception":
                (self.orders / str(rank)).touch()
                repairs.callback((self.orders / str(rank)).unlink, missing_ok=True)
            elif fault == "kill a worker":
                job.workers(rank)[0].kill()
            elif fault == "cut a host":
                self.cluster.cut(self.cluster.servers[rank])
                repairs.callback(self.cluster.mend, self.cluster.servers[rank])
            elif fault == "fill the disk":
                self.fill_disk(job, ranks[0] if rank else None, repairs)
            else:
                ranks[rank].kill()
        except (psutil.NoSuchProcess, IndexError, KeyError):
            return False
        return True

    def kill_at(self, process, sign, job):
        """Kill a process while a file shows that it is in the middle of something."""
        folder = self.run.path / "checkpoints"
        while job.process.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                if any(folder.glob(sign)):
                    process.suspend()
                    if any(folder.glob(sign)):
                        process.kill()
                        return True
            process.resume()
        return False

    def fill_disk(self, job, victim, repairs):
        ballast = self.cluster.path("server2", self.disk / "ballast")
        repairs.callback(ballast.unlink, missing_ok=True)

        def complains():
            with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
                file.write(bytes(2**24))
            return "could not be written" in job.output or "Finished" in job.output

        job.until(complains)
        if victim:
            victim.kill()
        else:
            ballast.unlink()

    def check(self, result):
        store, truth = Store(self.run.path), Store(self.reference.path)
        for step in store.steps():
            mine, true = (layout.read(each.path(step)).unpack() for each in (store, truth))
            torch.testing.assert_close(mine[0], true[0], atol=0, rtol=0)
            states = (side[1]["optimizer"]["parameters"] for side in (mine, true))
            torch.testing.assert_close(*states, atol=0, rtol=0)
            assert mine[1]["progress"] == true[1]["progress"]
        if result.status == 0:
            assert self.run.sha == self.reference.sha, result.output
            steps = [line["step"] for line in self.run.steps]
            assert steps == sorted(set(steps)) and steps[-1] == self.reference.summary["step"]
            self.cluster.sh("server2", f"rm -r {self.disk}/{self.runs}")
            self.runs += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with Cluster() as cluster:
        campaign = Campaign(cluster, args.seed)
        campaign.go(args.faults)
    print(f"{args.faults} faults; {campaign.runs} runs finished with the unbroken run's weights.")
    print(f"Jobs by their number of reports: {dict(campaign.reports)}")
    for fault, seconds in sorted(campaign.slowest.items()):
        print(f"  {fault}: the job ended within {seconds:.1f} s")


if __name__ == "__main__":
    main()
