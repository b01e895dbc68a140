"""LF-MMI's loss beside the full-size network, and the speech recipes' launches on a GPU."""

import random
import time
from dataclasses import replace
from typing import Any

import torch

from benchmarks.measure import Bench, spread
from hvdtrain.recipes.speech import TdnnLstm
from tests import launches, standin

UTTERANCES, FRAMES, WORDS = 27, 1480, 40


def loss_beside_network(bench: Bench) -> Any:
    """A third of the words have two pronunciations, of 4 phones out of 86."""
    chance, device = random.Random(0), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    entries = [f"w{n % 300} {' '.join(map(str, chance.sample(range(84), 4)))}" for n in range(400)]
    saved = {"kind": "lexicon", "entries": "\n".join(entries).encode(), "stride": 3, "upper": False}
    task = TdnnLstm({}, saved).to(device)
    texts = [[f"w{chance.randrange(300)}" for _ in range(WORDS)] for _ in range(UTTERANCES)]
    graphs = task.vocabulary.targets(texts)
    graphs = type(graphs)(*(part.to(device) for part in graphs))
    batch = {
        "features": torch.randn(UTTERANCES, FRAMES, 80, device=device),
        "frames": [FRAMES] * UTTERANCES,
    }

    def now() -> float:
        torch.zeros(1, device=device).item()
        return time.perf_counter()

    torch.set_num_threads(1)
    losses, networks = [], []
    for _ in range(bench.repeats + 1):
        start, (scores, lengths), encoded = now(), task.encode(batch), now()
        apart = scores.detach().requires_grad_()
        task.objective((apart, lengths), graphs)[0].backward()
        scored = now()
        scores.backward(apart.grad)
        losses.append(scored - encoded)
        networks.append(now() - scored + encoded - start)
    ratios = [a / b for a, b in zip(losses[1:], networks[1:], strict=True)]
    print(f"The loss takes {spread(losses[1:])} s, {spread(ratios)} of the network's time")
    return {"loss_seconds": losses[1:], "ratios": ratios}


def launches_a_step(bench: Bench) -> Any:
    """Count on the stand-in GPU, with full-size microbatches and narrow layers."""
    if reason := standin.why_unavailable():
        print(f"Launches have not been counted: {reason}.")
        return None
    bench = replace(bench, env=standin.environment(), on_gpus=True, cluster=None)
    counts = {}
    for name in launches.NARROW:
        run = bench.train(*launches.settings(name), ranks=None)
        counts[name] = launches.in_step(run.folder)["launches"]
        print(f"{name} launches {counts[name]:,} operations a step")
    return counts
