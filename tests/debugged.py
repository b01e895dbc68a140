"""Tasks and datasets with breakpoints in them."""

import ctypes
import pdb
import subprocess
import sys
import time
from pdb import set_trace

import toys

import hvdtrain
from hvdtrain.activity import activity
from hvdtrain.cli import main


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


class Stopping(toys.ConvNet):
    """Stops once, in step 2. Set `self.hangs` there, and it then hangs."""

    has_stopped = hangs = False

    def loss(self, batch):
        if activity.step == 2 and not self.has_stopped:
            self.has_stopped = True
            print("rank", toys.RANK, "is here")
            breakpoint()
            answer = 41 + 1
            time.sleep(answer * 10 * self.hangs)
        return super().loss(batch)


class Forgotten(toys.ConvNet):
    def loss(self, batch):
        set_trace()
        return super().loss(batch)


class OnRankOne(toys.ConvNet):
    def loss(self, batch):
        if toys.RANK == 1:
            breakpoint()
        return super().loss(batch)


class StoppingPictures(toys.Pictures):
    def __getitem__(self, index):
        set_trace()
        return super().__getitem__(index)


class StoppingHook(hvdtrain.Hook):
    def on_start(self, run):
        breakpoint()


class PostMortem(hvdtrain.Hook):
    def __init__(self, rank):
        self.rank = rank

    def on_start(self, run):
        if self.rank == toys.RANK:
            print("read:", [sys.stdin.read(), subprocess.check_output("cat", text=True)])
            try:
                raise ValueError
            except ValueError:
                pdb.post_mortem()


if __name__ == "__main__":
    folder, forgotten = sys.argv[1], "model._target_=debugged.Forgotten"
    toy = ["model=pictures", "data=pictures", "train.max_steps=2"]
    hooks = {"stop": {"_target_": StoppingHook}}
    summary = hvdtrain.train({"hooks": hooks, "run.dir": folder}, toy, "conf")
    statuses = main(["eval", folder, forgotten]), main(["check", "-cd", "conf", *toy, forgotten])
    print("ended:", summary["status"], *statuses)
