"""Models of repeated blocks for train.compile, and a hook that watches what is compiled."""

import json

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformer import Transformer

import hvdtrain
from hvdtrain.training.parallel.gradients import Gradients

COMPILED = ["train.compile=true", "hooks.watcher._target_=blockwise.Watcher"]


class Watcher(hvdtrain.Hook):
    """Compiles without inductor. Writes the graphs' number, and the order of events in step 2."""

    def on_start(self, run):
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.aot_autograd import make_boxed_func

        def noting(event):
            def compiler(graph, _):
                self.graphs += event == "forward"
                return make_boxed_func(lambda *given: self.events.append(event) or graph(*given))

            return compiler

        def send(gradients, bucket):
            self.events.append("send")
            self._send(gradients, bucket)

        self.graphs, self.events, self.found, self._send = 0, [], {}, Gradients._send
        Gradients._send = send
        backend = aot_autograd(fw_compiler=noting("forward"), bw_compiler=noting("backward"))
        torch._dynamo.reset_code_caches()
        torch.compiler.set_stance(force_backend=backend)

    def on_step(self, run, metrics):
        self.found[f"step {run.step}"], self.events = self.events, []

    def on_end(self, run, summary):
        Gradients._send = self._send
        torch.compiler.set_stance()
        if run.folder:
            found = {**self.found, "graphs": self.graphs, "afterwards": self.events}
            (run.folder / "compiled.json").write_text(json.dumps(found))


def seen(run):
    return json.loads((run.path / "compiled.json").read_text())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 16), nn.Linear(16, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def stack():
    return nn.Sequential(Residual(), Residual(), Residual())


class Hooked(Transformer):
    """A layer of one block alone has a hook."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.blocks[1].up.register_forward_hook(lambda layer, given, output: 3 * output)


class Shrinking(hvdtrain.Task):
    """Its blocks meet new sizes between a forward pass and its repetition in backward."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.blocks, self.reentrant = stack(), reentrant

    def loss(self, batch):
        x = batch["real"].clone().requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)[1:]
        return x.square().sum(), len(x)


class Gan(hvdtrain.Task):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = stack(), stack()

    def critic_loss(self, batch):
        gap = self.critic(self.generator(batch["noise"])).tanh() - self.critic(batch["real"]).tanh()
        return gap.sum() + self.penalty(batch["real"]), len(gap)

    def generator_loss(self, batch):
        return -self.critic(self.generator(batch["noise"])).tanh().sum(), len(batch["real"])

    def penalty(self, real):
        return 0


class Twins(hvdtrain.Task):
    def __init__(self):
        super().__init__()
        self.blocks = stack()

    def embed(self, batch):
        return self.blocks(batch["real"]), self.blocks(batch["real"] + batch["noise"])

    def joint_loss(self, rows):
        labels = torch.arange(len(rows[0]))
        return functional.cross_entropy(rows[0] @ rows[1].T, labels, reduction="sum"), len(labels)
