"""A language model with tied weights and dropout, and variants that are hard to shard."""

import copy
import os
import resource

import torch
from torch import nn
from torch.nn import attention, functional
from torch.utils.checkpoint import checkpoint

import hvdtrain
from hvdtrain.activity import activity


class Text:
    def __init__(self, count=60, length=9, words=101):
        generator = torch.Generator().manual_seed(count)
        self.rows = torch.randint(words, (count, length), generator=generator)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Block(nn.Module):
    def __init__(self, width, hidden, heads, dropout):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, memory=None):
        q, k, v = (
            self.qkv(self.norms[0](x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        if memory is not None:
            x = x * memory.sigmoid() + memory.tanh()
        return x + self.dropout(self.down(functional.gelu(self.up(self.norms[1](x)))))


class Transformer(hvdtrain.Task):
    """No dimension of the default size divides evenly among 2, 3 and 4 ranks."""

    def __init__(self, width=22, hidden=53, layers=3, heads=2, words=101, dropout=0.1, recompute=0):
        super().__init__()
        self.embedding, self.recompute = nn.Embedding(words, width), recompute
        self.blocks = nn.ModuleList(Block(width, hidden, heads, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.05)

    def body(self, x, tokens):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return x

    def forward(self, tokens):
        return self.head(self.norm(self.body(self.embedding(tokens), tokens)))

    def loss(self, batch):
        logits, targets = self(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten()
        return functional.cross_entropy(logits, targets, reduction="sum"), len(targets)


class Initialized(Transformer):
    """Built on the meta device. As in GPT-2, the task scales some weights of its blocks."""

    def initialize(self, module):
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.reset_parameters()
        if module is self:
            nn.init.normal_(self.embedding.weight, std=0.05)
            for block in self.blocks:
                nn.init.normal_(block.down.weight, std=0.02 / len(self.blocks))


class Parametrized(Initialized):
    """Computes some weights from others, which `initialize` has to set."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            nn.utils.parametrizations.weight_norm(block.up)

    def initialize(self, module):
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            nn.init.uniform_(module.original0), nn.init.normal_(module.original1)
        super().initialize(module)


class Wayward(Transformer):
    """Each microbatch takes a path of its own, and generates for as long as its tokens say."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.single = nn.Parameter(torch.ones(1))
        self.unused, self.rare = nn.Linear(3, 3), nn.Linear(22, 22)
        self.blocks[0].spare = nn.Linear(2, 2)
        self.blocks[1].up.requires_grad_(False)
        self.blocks.append(Block(22, 53, 2, 0))

    def body(self, x, tokens):
        path, memory = int(tokens[0, 0]), x * self.single
        for number in ([0, 1, 2], [2, 0], [1, 1, 2], [])[path % 4]:
            x = self.blocks[number](x, memory=memory)
        return (self.rare(x) if path % 7 == 0 else x) / self.temperature

    def predict(self, batch):
        for _ in range(int(batch[0, 1]) % 4):
            batch = torch.cat([batch, self(batch)[:, -1:].argmax(2)], 1)
        return batch.tolist()

    def statistics(self, batch):
        return {**super().statistics(batch), "tokens": sum(map(sum, self.predict(batch)))}


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(20, 22), requires_grad=False)

    def forward(self, length):
        return self.rows[:length]


class Routed(Block):
    """Leaves a second loss in an attribute, after its output is made."""

    def forward(self, x):
        output = super().forward(x)
        self.penalty = self.up(output).square().mean() + self.down.weight.square().sum()
        return output


class Sidelined(Transformer):
    """Some calls of its blocks count for their second loss alone, and some not at all."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.blocks = nn.ModuleList(Routed(22, 53, 2, 0.1) for _ in range(3))
        self.blocks[2].requires_grad_(False)

    def body(self, x, tokens):
        self.penalty = 0
        for turn, number in enumerate([0, 1, 0, 2, 1]):
            block, use = self.blocks[number], int(tokens[0, turn]) % 3
            output = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
            self.penalty = self.penalty + block.penalty if use else self.penalty
            x = output if use == 2 else x
        return x

    def loss(self, batch):
        loss, count = super().loss(batch)
        return loss + self.penalty, count


class Quirky(Transformer):
    """Has side outputs and views of weights, and knows its parameters by identity."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(Table() for _ in range(2))
        self.blocks = nn.ModuleList(Routed(22, 53, 2, 0.1) for _ in range(2))
        self.fast = set(self.blocks.parameters())

    def body(self, x, tokens):
        return super().body(x + sum(table(x.shape[1]) for table in self.tables), tokens)

    def loss(self, batch):
        loss, count = super().loss(batch)
        return loss + sum(block.penalty for block in self.blocks), count

    @torch.inference_mode()
    def statistics(self, batch):
        return super().statistics(batch)

    def parameter_groups(self):
        slow = [p for p in self.parameters() if p not in self.fast]
        return [
            {"params": slow},
            {
                "params": [p for p in self.parameters() if p in self.fast],
                "lr": self.norm.weight.norm().item() / 50,
            },
        ]


class Regularized(Transformer):
    """Uses its blocks' weights outside their forward."""

    def loss(self, batch):
        loss, count = super().loss(batch)
        return loss + sum(p.square().sum() for p in self.blocks[1].parameters()), count


class Clamping(Transformer):
    def __init__(self):
        super().__init__()
        self.blocks[1].up.register_forward_pre_hook(self.clamp)

    def clamp(self, layer, inputs):
        layer.weight.data.clamp_(-0.1, 0.1)


class Surging(Transformer):
    def loss(self, batch):
        loss, count = super().loss(batch)
        return loss * (1e6 if activity.step == 3 else 1), count


class Penalized(Transformer):
    """Takes a gradient inside its loss."""

    def body(self, x, tokens):
        x = x if x.requires_grad else x.requires_grad_()
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            (slope,) = torch.autograd.grad(super().body(x, tokens).sum(), x, create_graph=True)
        return x + slope


class TiesLate(Initialized):
    def initialize(self, module):
        super().initialize(module)
        if module is self:
            self.blocks[1].up.weight = self.blocks[0].up.weight


class Forgetful(Transformer):
    def initialize(self, module):
        if isinstance(module, nn.Linear):
            module.reset_parameters()


class InitializesItself(Transformer):
    """Has a method of that name for its own use."""

    def __init__(self):
        super().__init__()
        self.apply(lambda module: self.initialize(module))

    def initialize(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)


class Meddler(hvdtrain.Hook):
    """Does to a model what hooks do: freeze, thaw, prune, measure, copy and generate."""

    def __init__(self):
        self.slow, self.seen = {}, []

    def on_start(self, run):
        run.task.blocks[2].requires_grad_(run.step >= 2)
        run.task.blocks[0].out.weight.register_hook(lambda gradient: gradient.tril())
        self.live, self.task = run.task.norm.weight.data, run.task

    @torch.no_grad()
    def on_step(self, run, metrics):
        task = run.task
        task.blocks[2].requires_grad_(run.step >= 2)
        task.blocks[0].up.requires_grad_(run.step < 5)
        if run.folder:  # rank 0 alone
            figures = [task.blocks[1].up.weight.norm(), task.blocks[1].qkv.weight.grad.norm()]
            figures += [task.embedding.weight.grad.abs().max(), self.live.sum()]
            grouped = run.optimizer.param_groups[0]["params"]
            figures += [grouped[0].norm(), grouped[-1].grad.norm()]
            self.seen.append([each.item() for each in figures])
        kept, task.blocks[1].out.weight.data = task.blocks[1].out.weight.data, torch.zeros(22, 22)
        task.blocks[1].out.weight.data = kept
        self.live.mul_(0.99)
        weight = task.blocks[1].up.weight
        weight.mul_(weight.abs() > weight.abs().median() / 4)
        task.embedding.weight.data[0] = 0
        task.blocks[0].down.weight.data = functional.normalize(task.blocks[0].down.weight.data)
        self.slow = {n: (self.slow.get(n, p) + p) / 2 for n, p in task.blocks[0].named_parameters()}

    @torch.no_grad()
    def on_evaluation(self, run, scores):
        if run.folder:
            tokens = torch.tensor([[5, 7]], device=run.task.norm.weight.device)
            head = copy.deepcopy(run.task.head)
            head.weight.mul_(2)
            self.seen.append(head(run.task.embedding(tokens)).sum().item())
            self.seen.append(run.task(tokens).argmax(2).tolist())
            self.seen.append(run.task.blocks[0](run.task.embedding(tokens)).sum().item())

    def on_end(self, run, summary):
        if run.folder:
            torch.save((self.seen, run.task.state_dict()), run.folder / "seen.pt")

    def state_dict(self):
        weight = self.task.blocks[0].up.weight
        return {"slow": self.slow, "seen": self.seen, "weight": weight, "norm": weight.norm()}

    def load_state_dict(self, state):
        self.slow, self.seen = state["slow"], state["seen"]


class RestingBlock(hvdtrain.Hook):
    def on_step(self, run, metrics):
        run.task.blocks[1].requires_grad_(not 3 <= run.step < 7)


class OneSided(hvdtrain.Hook):
    def on_step(self, run, metrics):
        if run.folder:
            run.task.norm.weight.data.mul_(2)


class Unfollowed(hvdtrain.Hook):
    def __init__(self, how):
        self.how = how

    def on_start(self, run):
        if self.how == "state":
            run.optimizer.state.pop(run.task.norm.weight, None)
        others = {"norm.weight": torch.zeros(22)}
        torch.func.functional_call(run.task, others, torch.tensor([[1, 2]]))


class Lamb(torch.optim.Optimizer):
    """Scales each tensor's step by its norm. With `overall`, by the norm of all gradients too."""

    def __init__(self, params, lr, weight_decay=0, overall=False):
        super().__init__(params, {"lr": lr, "overall": overall})

    @torch.no_grad()
    def step(self):
        used = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        total = sum(p.grad.square().sum() for _, p in used) ** 0.5
        for group, parameter in used:
            mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
            mean.lerp_(parameter.grad / (total if group["overall"] else 1), 0.1)
            parameter -= group["lr"] * mean * (parameter.norm() + 0.1) / (mean.norm() + 1e-9)


class PeakMemory(hvdtrain.Hook):
    def on_end(self, run, summary):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if torch.cuda.is_initialized():
            peak = torch.cuda.max_memory_allocated()
        os.write(1, f"peak of rank {os.environ.get('OMPI_COMM_WORLD_RANK', 0)}: {peak}\n".encode())
