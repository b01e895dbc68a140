"""A seeded campaign of faults on the test cluster. It needs root, and SeaweedFS.

    python tests/chaos.py [--faults 300] [--seed 0] [--only NAME ...] [--shard LEVEL]

The job has three hosts with private disks, loader workers, a copy and an S3 mirror. After each
fault it must end by itself or go on, name the cause, leave no process, and lose no checkpoint.
Each checkpoint in any place must be the unbroken run's, and so must each run's last weights.
"""

import argparse
import collections
import contextlib
import json
import random
import re
import tempfile
import time
from pathlib import Path

import psutil
import torch
from chaos_faults import FAULTS, HANG_TIMEOUT, Missed
from cluster_jobs import on_hosts, start
from harness import Run, toy, train
from s3 import S3Server
from testbed import Cluster

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.backup.place import FolderPlace
from hvdtrain.checkpoint.lineage import all_forks, current, recency
from hvdtrain.checkpoint.manifest import digest
from hvdtrain.checkpoint.run_folder import METRICS, RunFolder
from hvdtrain.checkpoint.store import Store
from hvdtrain.config.schema.train import SHARD_LEVELS

START_TIMEOUT, MIRROR = 40, "the mirror"
SETTINGS = toy(
    "pictures",
    *("model._target_=mishaps.Ordered", "data.train._target_=mishaps.OrderedData", "optim=adam"),
    *("hooks.nan._target_=mishaps.OrderedNan", "batch.size=4", "batch.per_step=6"),
    *("optim.reference_batch=4", "train.exact=true"),
    *("log.every_steps=1", "checkpoint.every_steps=1", "eval.every_steps=20", "data.val.count=48"),
    *(f"cluster.hang_timeout={HANG_TIMEOUT}", f"cluster.start_timeout={START_TIMEOUT}"),
)


class Campaign:
    def __init__(self, cluster, server, seed, steps, shard):
        self.steps, self.settings = steps, [*SETTINGS, f"train.max_steps={steps}"]
        if shard != "none":  # the unbroken run has one rank, and so is not sharded
            self.settings += [f"train.shard={shard}", "train.shard_units=[Conv2d,Linear]"]
        self.cluster, self.server, self.random = cluster, server, random.Random(seed)
        self.orders, self.disk = cluster.folder / "orders", cluster.private / "disk"
        self.orders.mkdir()
        for host in cluster.servers:
            cluster.path(host, self.disk).mkdir()
            cluster.mount(host, self.disk, size="16m")
        self.reference = train(
            cluster.folder / "reference", *self.settings, "checkpoint.keep_every=1"
        )
        self.runs, self.jobs, self.job = 0, 0, None
        self.seconds = collections.defaultdict(list)
        self._new_run()

    def _new_run(self):
        self.folder, self.url = self.disk / str(self.runs), self.server.new_url()
        self.mirror, self._checked = self.server.mirror(self.url), set()
        # The next job's hosts and overrides, and the least step that it may resume from.
        self.hosts, self.extra, self.floor = list(self.cluster.servers), [], 0
        # When a disk is destroyed: the steps that the job has reported as safe elsewhere.
        self.backed_up, self.best_may_be_lost = 0, False

    def run_on(self, host):
        return Run(self.cluster.path(host, self.folder))

    def go(self, count, names=tuple(FAULTS)):
        """Each fault is dealt once before any is dealt again."""
        deck, done = [], 0
        try:
            while done < count:
                deck = deck or self.random.sample(names, len(names))
                if self.strike(deck[-1]):
                    done += 1
                    print(f"{done}: {deck[-1]} ({self.seconds[deck.pop()][-1]:.1f} s)", flush=True)
            if self.job or self.floor:
                self.start_job()
                self.end_job(self.job.wait(600))
        finally:
            self.mirror.close()
            if self.job:
                print(self.job.output)
                self.job.__exit__()

    def start_job(self):
        if not self.job:
            own = ["loader.workers=1", "checkpoint.copies=2", f"checkpoint.mirror={self.url}"]
            own += [f"run.dir={self.folder}", *self.extra]
            words = on_hosts(*self.settings, *own, hosts=self.hosts)
            words.insert(1, "--network-interfaces=eth0")
            env = {"TOY_ORDERS": str(self.orders), **self.server.environment()}
            self.job, self.jobs = start(self.cluster, words, env=env), self.jobs + 1
            self.job_hosts, self.hosts = self.hosts, list(self.cluster.servers)

    def strike(self, name):
        """Returns whether the fault struck, and not the run's end first."""
        with contextlib.ExitStack() as self.repairs:
            try:
                outcome = FAULTS[name](self)
            except (Missed, psutil.NoSuchProcess, KeyError, IndexError):
                self.repairs.close()
                result = self.job.wait(600)
                assert result.status == 0, result.output
                self.end_job(result)
                return False
            began = time.monotonic()
            if outcome.ends:
                result = self.job.wait(outcome.ends)
                self.seconds[name].append(self.job.started + result.seconds - began)
        if not outcome.ends:
            self.seconds[name].append(outcome.seconds)
            return True
        if "Finished at step" in result.output and not re.search(outcome.report, result.output):
            self.seconds[name].pop()
            self.end_job(result)
            return False
        assert re.search(outcome.report, result.output), (name, outcome.report)
        assert result.status != 2 and bool(result.status) == outcome.fails, (name, result.status)
        reports = len(re.findall(r"Error: (Rank|Every rank|After step|The run)", result.output))
        assert reports <= 1, name
        self.end_job(result, outcome.lost)
        if found := re.search(r"run\.resume_from=\d+", result.output.partition("diverged")[2]):
            self.extra, self.floor = [found[0]], min(self.floor, int(found[0].partition("=")[2]))
            assert self.floor >= outcome.step - 2
        return True

    def end_job(self, result, lost=()):
        if found := re.search(r"\((?:new|resumes after step ([\d,]+))\)", result.output):
            step, self.extra = int((found[1] or "0").replace(",", "")), []
            assert step >= self.floor, f"The job began at step {step}, and not {self.floor}."
        places = self.holdings()
        forks = all_forks(places.values())
        held = {place: current(found.manifests, forks) for place, found in places.items()}
        self._check_checkpoints(held)
        self._check_metrics(held)
        told = max(self._saves_told(), default=0)
        usable = [m for place in (*self.hosts, MIRROR) for m in held[place].values()]
        newest = max(usable, key=recency, default={"step": 0})["step"]
        assert lost or newest >= max(told, self.floor), (newest, told, self.floor)
        assert newest >= self.backed_up, (newest, self.backed_up)
        self.floor, self.backed_up = newest, 0
        if lost and (best := self.reference.summary["best"]["step"]) <= newest:
            # It was on its way, and only the lost disk had it.
            self.best_may_be_lost |= best not in {manifest["step"] for manifest in usable}
        if self.run_on(self.job_hosts[0]).path.joinpath("summary.json").exists():
            self._check_records(self.run_on(self.job_hosts[0]), result)
        self.job.__exit__()
        self.job = None

    def holdings(self):
        folders = {host: RunFolder(self.run_on(host).path) for host in self.cluster.servers}
        return {h: FolderPlace(f).look() for h, f in folders.items()} | {MIRROR: self.mirror.look()}

    def _saves_told(self):
        """Return the steps that this job's rank 0 has recorded as saved."""
        events = self.run_on(self.job_hosts[0]).path / "events.jsonl"
        text = events.read_text() if events.exists() and "Run folder" in self.job.output else ""
        latest = re.split(r'"event": "(?:started|resumed)"', text)[-1]
        return map(int, re.findall(r'"event": "checkpoint", "step": (\d+)', latest))

    def _check_checkpoints(self, held):
        for place, manifests in held.items():
            for step, manifest in manifests.items():
                if (place, digest(manifest)) in self._checked:
                    continue
                self._checked.add((place, digest(manifest)))
                with tempfile.TemporaryDirectory() as scratch:
                    if place == MIRROR:
                        found = layout.read_files(
                            manifest, self.mirror.fetch(manifest, Path(scratch))
                        )
                    else:
                        found = layout.read(Store(self.run_on(place).path).path(step))
                self._assert_true(step, *found.unpack())

    def _check_metrics(self, held):
        """Any place may be the only one left, so each needs a line for every step that it holds."""
        for place, manifests in held.items():
            if not manifests:
                continue
            with tempfile.TemporaryDirectory() as scratch:
                if place == MIRROR:
                    path = self.mirror.fetch_records(Path(scratch))[METRICS]
                else:
                    path = self.run_on(place).path / METRICS
                lines = map(json.loads, path.read_text().split("\n")[:-1])
            newest = max(manifests.values(), key=recency)["step"]
            steps = [x["step"] for x in lines if "val" not in x and x["step"] <= newest]
            expected = list(range(1, newest + 1))
            assert steps == expected, (place, newest, len(steps), set(expected) - set(steps))

    def _assert_true(self, step, weights, state):
        true_weights, truth = layout.read(Store(self.reference.path).path(step)).unpack()
        torch.testing.assert_close(weights, true_weights, atol=0, rtol=0)
        moments = (side["optimizer"]["parameters"] for side in (state, truth))
        torch.testing.assert_close(*moments, atol=0, rtol=0)
        progress, expected = state["progress"], truth["progress"]
        if progress["evaluation_due"]:
            expected["scores"].pop(step)
            expected |= {"val": progress["val"], "evaluation_due": True}
        assert progress == expected

    def _check_records(self, run, result):
        if result.status or run.summary["status"] != "finished":
            return
        assert run.sha == self.reference.sha
        assert [line["step"] for line in run.steps] == list(range(1, self.steps + 1))
        assert [x["val"] for x in run.lines if "val" in x] == [
            x["val"] for x in self.reference.lines if "val" in x
        ]
        assert run.summary["best"] == self.reference.summary["best"]
        if not self.best_may_be_lost:
            assert Store(run.path).best() == run.summary["best"]["step"]
        assert max(m["step"] for m in self.mirror.look().manifests) == self.steps
        for host in self.cluster.servers:
            self.cluster.sh(host, f"rm -rf {self.folder}")
        self.mirror.close()
        self.runs += 1
        self._new_run()


@contextlib.contextmanager
def campaign(cluster, seed, steps=600, shard="none"):
    with S3Server(cluster) as server:
        yield Campaign(cluster, server, seed, steps, shard)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--shard", choices=SHARD_LEVELS, default="none")
    args = parser.parse_args()
    with Cluster() as cluster, campaign(cluster, args.seed, shard=args.shard) as done:
        done.go(args.faults, args.only)
    print(f"{args.faults} faults in {done.jobs} jobs; {done.runs} runs ended as if unbroken.")
    for fault, seconds in sorted(done.seconds.items()):
        print(f"  {fault}: {len(seconds)} times, ended or told within {max(seconds):.1f} s")


if __name__ == "__main__":
    main()
