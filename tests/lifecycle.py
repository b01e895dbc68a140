"""Whole lives of runs in one job, to save start-up time: python lifecycle.py PLANS."""

import json
import sys

import hvdtrain
from hvdtrain.cli import main

if __name__ == "__main__":
    for folder, settings, inputs, config_dir in json.loads(sys.argv[1]):
        run = f"{folder}/run"
        for stop in ("train.stop_after=1", "train.stop_after=null"):
            hvdtrain.train({"run.dir": run}, [*settings, stop], config_dir)
        assert main(["eval", run]) == 0
        assert main(["predict", run, *inputs, "--output", f"{folder}/predictions"]) == 0
        assert main(["export", run, f"{folder}/export"]) == 0
