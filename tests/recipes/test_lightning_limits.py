"""What a module or its loaders ask for is honoured, listed before step 1, or refused."""

import os

import lightning
import pytest
import torch
import torchmetrics
from harness import hvdtrain, train
from lightning.pytorch.callbacks import EarlyStopping
from lightning_modules import Annealer, Plain, Points, points
from torch.optim import SGD, lr_scheduler
from torch.utils import data

from hvdtrain.training.requests import RequestPoller

WORDS = ["model=lightning", f"model.module._target_={__name__}.Module", "data=lightning"]
WORDS += [f"data.module._target_={__name__}.Data", "batch.size=16", "batch.shuffle=false"]
WORDS += ["train.epochs=2", "log.every_steps=1", "log.tensorboard=false"]


@pytest.fixture
def given(monkeypatch, cache):
    """Give the module, and its data, other methods."""

    def give(of_data=None, **methods):
        for name, base, own in (("Module", Plain, methods), ("Data", Points, of_data or {})):
            monkeypatch.setitem(globals(), name, type(name, (base,), dict(own)))

    return give


def after_step(work):
    def training_step(self, batch, batch_idx):
        work(self, batch)
        return Plain.training_step(self, batch, batch_idx)

    return training_step


def with_scheduler(make):
    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), 0.1)
        return make(optimizer)

    return {"configure_optimizers": configure_optimizers}


def loader(*arguments, **options):
    return {"train_dataloader": lambda self: data.DataLoader(*arguments, **options)}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(points(4))


def set_rate(self, batch):
    self.optimizers().param_groups[0]["lr"] /= 2


def set_decay(self, batch):
    self.optimizers().param_groups[0]["weight_decay"] += 0.1


REFUSED = {
    "manual": ({"automatic_optimization": False}, "optimizes manually", "docs/phases.md"),
    "two optimizers": (
        {"configure_optimizers": lambda self: [SGD([p], 0.1) for p in self.parameters()]},
        *("2 optimizers", "docs/phases.md"),
    ),
    "all_gather": (
        {"training_step": after_step(lambda self, batch: self.all_gather(batch[0]))},
        *("self.all_gather", "joint loss"),
    ),
    "rate in a step": ({"training_step": after_step(set_rate)}, "changes the learning rate"),
    "decay in a step": ({"training_step": after_step(set_decay)}, "on_train_batch_end"),
    "freezing in a step": (
        {"training_step": after_step(lambda self, batch: self.net.bias.requires_grad_(False))},
        *("freezes or unfreezes", "on_train_epoch_start"),
    ),
    "strategy": (
        {"on_fit_start": lambda self: self.trainer.strategy.root_device},
        "no self.trainer.strategy.root_device",
    ),
    "no loss": ({"training_step": lambda self, batch: {"cost": 1}}, "under 'loss'"),
    "iterator": ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter"),
    "early end": ({"on_train_batch_start": lambda self, batch, n: -1}, "returns -1"),
    "no monitor": (
        with_scheduler(lambda o: ([o], [lr_scheduler.ReduceLROnPlateau(o)])),
        "'monitor'",
    ),
    "short cycle": (
        with_scheduler(
            lambda o: ([o], [{"scheduler": lr_scheduler.OneCycleLR(o, 1, 3), "interval": "step"}])
        ),
        *("OneCycleLR has 3 steps, but the run has 4", "estimated_stepping_batches"),
    ),
    "length in setup": (
        {"setup": lambda self, stage: self.trainer.max_epochs},
        "from configure_optimizers on",
    ),
    "stream": ({"of_data": loader(Stream())}, "Data.train_dataloader", "__getitem__"),
    "whole batches": ({"of_data": loader(points(4), batch_size=None)}, "batch_size=None"),
    "two loaders": (
        {"of_data": {"train_dataloader": lambda self: [self.val_dataloader()] * 2}},
        "returns 2 loaders",
    ),
    "no validation": ({"of_data": {"val_dataloader": lambda self: None}}, "data.val=null"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_work_is_refused_before_step_one(tmp_path, given, case):
    methods, *phrases = REFUSED[case]
    given(**methods)
    hvdtrain(*WORDS, f"run.dir={tmp_path}/run").refused(*phrases)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_other_classes_are_refused(tmp_path, given):
    given()
    words = [*WORDS, f"run.dir={tmp_path}/run"]
    hvdtrain(*words, "model.module._target_=torch.nn.ReLU").refused("model=supervised")
    hvdtrain(*words, "data.module._target_=torch.nn.ReLU").refused("not a LightningDataModule")
    hvdtrain(*words[:3], words[-1]).refused("Module.train_dataloader", "data.module._target_")


def test_what_is_not_honoured_is_listed_before_step_one(tmp_path, given):
    def setup(self, stage):
        self.right, self.mean = 0, torchmetrics.MeanMetric()
        self.pearson = torchmetrics.PearsonCorrCoef()

    def in_training(self, batch):
        self.pearson.update(batch[0][:, 0], batch[0][:, 1])
        self.mean.update(batch[0])
        self.log("so_far", self.mean.compute())

    def validation_step(self, batch, batch_idx):
        self.right += (self(batch[0]).argmax(1) == batch[1]).sum()
        Plain.validation_step(self, batch, batch_idx)

    def on_train_epoch_end(self):
        self.logger.experiment.add_text("note", "text")
        os.path.join(self.logger.save_dir, self.logger.name, self.logger.experiment.dir)
        if self.current_epoch > 5:
            self.trainer.save_checkpoint("late.ckpt")

    given(
        loader(points(50), 8, shuffle=True, drop_last=True, worker_init_fn=print),
        setup=setup,
        training_step=after_step(in_training),
        validation_step=validation_step,
        on_train_epoch_end=on_train_epoch_end,
        optimizer_step=lambda self, *_: None,
        on_after_backward=lambda self: None,
        configure_callbacks=lambda self: EarlyStopping("val_loss"),
    )
    phrases = ["Module.optimizer_step", "Module.on_after_backward", "eval.patience", "self.logger"]
    phrases += ["self.trainer.save_checkpoint", "changes self.right", "self.mean.compute()"]
    phrases += ["self.pearson", "batch.size=8", "batch.shuffle=true", "drop_last", "worker_init_fn"]
    before = train(tmp_path, *WORDS).result.stderr
    # A warning that came later would be no finding.
    checked = hvdtrain("check", *WORDS)
    assert checked.status == 2
    assert not [p for p in phrases if p not in before or p not in checked.stdout], before


def test_hooks_come_in_lightnings_order(tmp_path, given):
    calls = []

    def noting(name):
        def hook(self, *arguments, **named):
            if not self.trainer.sanity_checking:
                calls.append((name, self.current_epoch, self.global_step))

        return hook

    names = ["on_fit_start", "on_train_start", "on_train_end", "on_fit_end", "on_train_batch_end"]
    names += [f"on_{s}_epoch_{e}" for s in ("train", "validation") for e in ("start", "end")]
    names += ["on_validation_start", "on_validation_end", "teardown"]
    given(**{name: noting(name) for name in names})
    train(tmp_path, *WORDS, "train.max_steps=4")
    ours, calls = calls, []
    options = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "logger"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **options)
    trainer.fit(globals()["Module"](), globals()["Data"]())
    assert ours == calls


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (lambda o: [o], [0.1] * 4),
        (lambda o: ({"optimizer": o},), [0.1] * 4),
        (lambda o: ([o], lr_scheduler.StepLR(o, 1, 0.5)), [0.1, 0.1, 0.05, 0.05]),
        (
            lambda o: {
                "optimizer": o,
                "lr_scheduler": {
                    "scheduler": lr_scheduler.ReduceLROnPlateau(o, "max", 0.5, 0, threshold=9),
                    "monitor": "val_loss",
                    "interval": "step",
                    "strict": False,
                },
            },
            [0.1, 0.1, 0.1, 0.05],
        ),
    ],
)
def test_each_form_of_configure_optimizers(tmp_path, given, make, rates):
    given(**with_scheduler(make))
    assert [line["lr"] for line in train(tmp_path, *WORDS).steps] == rates


def test_own_scheduler_step_and_checkpoint_entries_survive_a_resume(tmp_path, given):
    loaded = []
    given(
        **with_scheduler(lambda o: ([o], [lr_scheduler.StepLR(o, 1, 0.5)])),
        lr_scheduler_step=lambda self, scheduler, metric: [scheduler.step() for _ in range(2)],
        on_save_checkpoint=lambda self, checkpoint: checkpoint.update(mine=checkpoint["epoch"]),
        on_load_checkpoint=lambda self, checkpoint: loaded.append(checkpoint["mine"]),
        on_train_start=lambda self: torch.nn.init.zeros_(self.net.weight),
    )
    whole = train(tmp_path / "whole", *WORDS, "train.epochs=3")
    train(tmp_path / "longer", *WORDS)
    longer = train(tmp_path / "longer", *WORDS, "train.epochs=3")
    assert [line["lr"] for line in longer.steps[::2]] == [0.1, 0.025, 0.00625]
    assert (longer.sha, loaded) == (whole.sha, [2])


def test_empty_group_and_a_rate_of_none_survive_a_resume(tmp_path, given):
    class OwnRate(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[1]["params"]:
                parameter.data -= 0.1 * parameter.grad

    def configure_optimizers(self):
        return OwnRate([{"params": []}, {"params": self.parameters()}], {"lr": None})

    given(configure_optimizers=configure_optimizers)
    train(tmp_path / "a", *WORDS, "train.stop_after=1")
    assert train(tmp_path / "a", *WORDS).sha == train(tmp_path / "b", *WORDS).sha


def test_what_hooks_set_survives_a_resume_and_its_rehearsal(tmp_path, given):
    trials = []

    def setup(self, stage):
        self.hparams.weight, self.net.scale, self.net.shift = 1.0, 1.0, 0.0
        self.annealer, self.net.bias.requires_grad = Annealer(), False

    def forward(self, x):
        weight = self.hparams.weight * self.annealer.weight * self.net.scale
        return self.net(x + self.net.shift) * weight

    def on_train_batch_end(self):
        self.hparams.weight *= 1.1
        self.annealer.weight *= 1.2
        self.net.scale *= 1.3

    def on_validation_epoch_end(self):
        trials.append(self.trainer.sanity_checking)
        self.net.shift += 0.1
        self.net.bias.requires_grad_(self.current_epoch > 0)
        self.optimizers().param_groups[0]["lr"] /= 2
        self.log("drawn", torch.rand(()))

    hooks = setup, forward, on_train_batch_end, on_validation_epoch_end
    given(**{hook.__name__: hook for hook in hooks})
    whole = train(tmp_path / "whole", *WORDS)
    train(tmp_path / "paused", *WORDS, "train.stop_after=3")
    assert train(tmp_path / "paused", *WORDS).sha == whole.sha
    assert trials == [True, False, False, True, False, True, False]
    # Unseeded, it would follow the rank's last microbatch.
    other = train(tmp_path / "other", *WORDS, "batch.size=5", "train.max_steps=1")
    assert other.summary["val"]["drawn"] == whole.summary["val"]["drawn"]


def test_a_changed_data_set_and_a_forward_of_keywords_get_messages(tmp_path, given):
    def on_train_epoch_end(self):
        self.trainer.train_dataloader.dataset.dataset.noise = self.current_epoch

    given(
        on_train_epoch_end=on_train_epoch_end,
        forward=lambda self, *, x: self.net(x),
        training_step=lambda self, batch: self(x=batch[0]).square().mean(),
        validation_step=lambda self, batch: self.training_step(batch),
    )
    assert "changes TensorDataset.noise" in train(tmp_path, *WORDS).result.stderr
    hvdtrain("predict", tmp_path).refused("Module.forward", "predict_step")


def test_an_optimizer_may_start_without_a_learning_rate(tmp_path, given):
    class Rateless(SGD):
        def step(self, closure=None):
            self.param_groups[0]["lr"] = 0.1

    given(configure_optimizers=lambda self: Rateless([{"params": self.parameters(), "lr": None}]))
    assert train(tmp_path, *WORDS).summary["step"] == 4


def test_a_hook_may_not_add_to_the_optimizer(tmp_path, given):
    def on_train_epoch_start(self):
        self.optimizers().add_param_group({"params": [self.net.bias]})

    given(
        configure_optimizers=lambda self: SGD([self.net.weight], 0.1),
        on_train_epoch_start=on_train_epoch_start,
    )
    hvdtrain(*WORDS, f"run.dir={tmp_path}").refused("on_train_epoch_start adds to the optimizer")


def test_validation_ends_even_if_a_stop_cuts_it_short(tmp_path, given, monkeypatch):
    def swap(self):
        self.net.weight.neg_()

    given(on_validation_start=swap, on_validation_end=swap)
    whole = train(tmp_path / "whole", *WORDS)
    with monkeypatch.context() as patch:
        patch.setattr(RequestPoller, "is_stopping", lambda self: True)
        cut = train(tmp_path / "cut", *WORDS, "train.stop_after=2")
    assert "cut short" in cut.result.output
    assert cut.sha == train(tmp_path / "paused", *WORDS, "train.stop_after=2").sha
    assert train(tmp_path / "cut", *WORDS).sha == whole.sha


def test_a_batch_may_be_left_out_and_the_module_may_stop_the_run(tmp_path, given):
    def training_step(self, batch, batch_idx):
        return Plain.training_step(self, batch, batch_idx) if batch_idx == 0 else None

    def on_validation_epoch_end(self):
        self.trainer.should_stop = True

    given(training_step=training_step, on_validation_epoch_end=on_validation_epoch_end)
    run = train(tmp_path / "both", *WORDS, "batch.per_step=2")
    assert run.summary["step"] == 1
    assert train(tmp_path / "first", *WORDS, "train.max_steps=1").sha == run.sha


def test_batch_idx_counts_up_in_a_shuffled_epoch(tmp_path, given):
    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx), reduce_fx="max")
        return Plain.training_step(self, batch, batch_idx)

    given(loader(points(40), 4, shuffle=True), training_step=training_step)
    run = train(tmp_path, *WORDS, "batch.size=4", "batch.shuffle=true", "batch.per_step=2")
    assert [line["index"] for line in run.steps] == [1, 3, 5, 7, 9] * 2


def test_data_is_prepared_once_and_samplers_keep_the_sets_apart(tmp_path, given):
    calls, seen = [], {True: set(), False: set()}

    def of_part(part):
        def dataloader(self):
            order = torch.randperm(30)
            examples = data.TensorDataset(torch.arange(30.0)[:, None].repeat(1, 6), order * 0)
            return data.DataLoader(examples, 16, sampler=data.SubsetRandomSampler(order[part]))

        return dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        seen[self.trainer.training].update(batch[0][:, 0].tolist())
        return batch

    given(
        {
            "prepare_data": lambda self: calls.append("prepare_data"),
            "setup": lambda self, stage: calls.append(stage),
            "train_dataloader": of_part(slice(20)),
            "val_dataloader": of_part(slice(20, 30)),
            "on_after_batch_transfer": on_after_batch_transfer,
        }
    )
    train(tmp_path, *WORDS, "batch.shuffle=true")
    assert calls == ["prepare_data", "fit"]
    assert (len(seen[True]), len(seen[True] | seen[False]), len(seen[False])) == (20, 30, 10)


def test_a_module_may_leave_the_optimizer_and_the_data_to_the_config(tmp_path, monkeypatch):
    methods = {name: vars(Plain)[name] for name in ("forward", "training_step")}

    def setup(self, stage):
        self.net = torch.nn.Linear(6, 3)

    kind = type("Module", (lightning.LightningModule,), {**methods, "setup": setup})
    monkeypatch.setitem(globals(), "Module", kind)
    sets = [
        f"data.{name}={{_target_:lightning_modules.points,count:20}}" for name in ("train", "val")
    ]
    words = [*WORDS[:2], "~data.train.split", "~data.val.split", *sets, "train.epochs=2"]
    run = train(tmp_path, *words, "optim.lr=0.5", "schedule.shape=constant", "optim.scaling=none")
    assert "has no validation_step" in run.result.output
    assert run.steps[0]["lr"] == 0.5 and run.summary["val"]["loss"] < run.steps[0]["loss"]
    assert len(hvdtrain("predict", run.path).stdout.splitlines()) == 20


def test_a_monitor_means_the_first_of_several_named_sets(tmp_path, given):
    monitored = []
    given(
        **with_scheduler(
            lambda o: {
                "optimizer": o,
                "lr_scheduler": lr_scheduler.ReduceLROnPlateau(o),
                "monitor": "val_loss",
            }
        ),
        lr_scheduler_step=lambda self, scheduler, metric: monitored.append(metric.item()),
    )
    sets = [f"data.val.set{n}={{_target_:lightning_modules.points,count:{n}}}" for n in (9, 5)]
    scores = train(tmp_path, *WORDS, "data.val=null", *sets).summary["val"]
    assert monitored[-1] == pytest.approx(scores["set9/val_loss"]) != scores["set5/val_loss"]
