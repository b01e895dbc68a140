"""Any optimizer and any scheduler gives what it gives in a plain loop, and resumes exactly."""

import inspect
import json

import madgrad
import prodigyopt
import pytest
import schedulefree
import torch
import users
from harness import hvdtrain, toy, train
from safetensors.torch import load_file
from torch.optim import lr_scheduler
from toys import ConvNet

from hvdtrain import Muon
from hvdtrain.config.targets import locate
from hvdtrain.training.optim.muon import muon_groups

STEPS = 8
IN_ORDER = toy(
    "rows", "batch.shuffle=false", "batch.size=4", "batch.per_step=3", "log.every_steps=1"
)
IN_ORDER += [
    f"train.max_steps={STEPS}",
    "train.exact=true",
    "log.tensorboard=false",
    "~optim.momentum",
]
CONSTANT = [*IN_ORDER, "optim.scaling=none", "schedule.shape=constant", "schedule.warmup=0"]
REFUSED = {"torch.optim.LBFGS": "several times", "torch.optim.SparseAdam": "sparse gradients"}
OPTIMIZERS = [
    f"{package.__name__}.{name}"
    for package in (torch.optim, prodigyopt, schedulefree, madgrad)
    for name, kind in sorted(vars(package).items())
    if inspect.isclass(kind) and hasattr(kind, "step") and kind is not torch.optim.Optimizer
]
QUICK = ("torch.optim.NAdam", "prodigyopt.Prodigy", "schedulefree.AdamWScheduleFree")


def resumed_elsewhere(folder, *settings):
    """Return the unbroken run on one rank, once one that moves from 3 to 2 has ended as it did."""
    unbroken = train(folder / "unbroken", *settings)
    train(folder / "moved", *settings, "train.stop_after=3", ranks=3)
    moved = train(folder / "moved", *settings, ranks=2)
    assert (moved.sha, moved.summary["val"]) == (unbroken.sha, unbroken.summary["val"])
    assert [line["lr"] for line in moved.steps] == [line["lr"] for line in unbroken.steps]
    return unbroken


def assert_close(weights, model, tolerance=1e-5):
    torch.testing.assert_close(weights, dict(model.state_dict()), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in (*QUICK, "users.Growing")))
        for name in (*OPTIMIZERS, "users.Growing")
        if name not in REFUSED
    ],
)
def test_optimizer_matches_a_plain_loop_and_resumes_on_other_ranks(tmp_path, name):
    arguments = {"lr": 1.0 if "Prodigy" in name else 0.01}
    arguments |= {"d0": 1e-3} if "Prodigy" in name else {}
    if "Wrapper" in name:  # it takes another optimizer, so a function must name both
        name, arguments["kind"] = "users.wrapped", name.rpartition(".")[2]
    model = users.Net(bias=name != "torch.optim.Muon")
    settings = [
        *CONSTANT,
        f"optim._target_={name}",
        *(f"optim.{k}={v}" for k, v in arguments.items()),
    ]
    settings += [f"model.bias={name != 'torch.optim.Muon'}", users.VAL, "eval.every_steps=2"]
    run = resumed_elsewhere(tmp_path, *settings)  # with ranks=3 and 2

    optimizer = locate(name, "optim")(model.parameters(), **arguments)
    getattr(optimizer, "train", lambda: None)()
    for closure in users.plain_steps(model, STEPS):
        if "Closure" in name:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    # Muon's matrix products are in bf16, where the sums' last bits can tip a rounding.
    tolerance = 1e-3 if name == "torch.optim.Muon" else 1e-5
    assert_close(run.weights, model, tolerance)
    assert not torch.allclose(model.head.weight, users.Net().head.weight, atol=1e-5, rtol=0)
    getattr(optimizer, "eval", lambda: None)()
    val = users.Rows(20)
    loss = model.loss((val.x, val.y))[0].item() / 20
    assert run.summary["val"]["loss"] == pytest.approx(loss, abs=tolerance)
    if hasattr(optimizer, "eval"):
        assert hvdtrain("export", run.path, tmp_path / "export").status == 0
        assert_close(load_file(tmp_path / "export/model.safetensors"), model)


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        *[([f"optim._target_={name}"], phrase) for name, phrase in REFUSED.items()],
        (["optim._target_=torch.optim.Muon"], "Use optim=muon, which trains"),
        (["optim._target_=schedulefree.SGDScheduleFree", "train.ema_decay=0.9"], "Unset train.ema"),
        (["schedule._target_=torch.optim.lr_scheduler.OneCycleLR"], "set schedule.max_lr"),
        (["schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau"], "no data.val"),
        (["schedule.shape=plateau"], "no data.val"),
        (
            ["schedule={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:1,total_steps:5}"],
            "ends after 5 steps, but the run has 8",
        ),
        (
            [
                "schedule={_target_:torch.optim.lr_scheduler.StepLR,step_size:2}",
                "schedule.shape=wsd",
            ],
            "schedule.shape is not an argument",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, overrides, phrase):
    hvdtrain(*IN_ORDER, *overrides, f"run.dir={tmp_path}/run").refused(phrase)
    assert not (tmp_path / "run").exists()


def sequential(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
        lr_scheduler.MultiStepLR(optimizer, [2, 4]),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


TORCH = "_target_:torch.optim.lr_scheduler"
SCHEDULERS = {
    "OneCycleLR": (
        f"schedule={{{TORCH}.OneCycleLR,max_lr:0.2}}",
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.2, STEPS),
    ),
    "SequentialLR": (
        f"schedule={{{TORCH}.SequentialLR,milestones:[2],schedulers:[{{{TORCH}.LinearLR,"
        f"start_factor:0.1,total_iters:2}},{{{TORCH}.MultiStepLR,milestones:[2,4]}}]}}",
        sequential,
    ),
    "ReduceLROnPlateau": (f"schedule={{{TORCH}.ReduceLROnPlateau,factor:0.5,patience:0}}", plateau),
    "plateau": ("schedule={shape:plateau,factor:0.5,patience:0,warmup:0}", plateau),
    "StepLR by epoch": (
        f"schedule={{{TORCH}.StepLR,step_size:1,interval:epoch}}",
        lambda optimizer: lr_scheduler.StepLR(optimizer, 4),
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_works_on_the_scaled_rate_and_resumes_on_other_ranks(tmp_path, name):
    override, make = SCHEDULERS[name]
    settings = [
        *IN_ORDER,
        "optim.momentum=0.9",
        "optim.lr=0.4",
        "optim.reference_batch=6",
        override,
    ]
    run = resumed_elsewhere(tmp_path, *settings, users.VAL, "eval.every_steps=1")  # ranks=3 and 2

    model, val, rates = users.Net(), users.Rows(20), []
    optimizer = torch.optim.SGD(model.parameters(), 0.4, momentum=0.9)
    scheduler, (group,) = make(optimizer), optimizer.param_groups
    for closure in users.plain_steps(model, STEPS):
        group["lr"] *= 2
        rates.append(group["lr"])
        optimizer.step(closure)
        group["lr"] /= 2
        scheduler.step(*[model.loss((val.x, val.y))[0].item()] * (make is plateau))
    assert [line["lr"] for line in run.steps] == pytest.approx(rates) and len(set(rates)) > 1
    assert_close(run.weights, model)


def test_a_scheduler_follows_a_longer_run_and_an_allowed_new_rate(tmp_path):
    settings = [*IN_ORDER, "optim.scaling=none", f"schedule={{{TORCH}.CosineAnnealingLR}}"]
    train(tmp_path, *settings, "optim.lr=0.1", "train.stop_after=1")
    longer = ["train.max_steps=12", "optim.lr=0.2", "run.allow_changes=[optim.lr]"]
    assert train(tmp_path, *settings, *longer).steps[6]["lr"] == pytest.approx(0.1)


def test_groups_with_their_own_rates_are_logged_truly(tmp_path):
    line = train(tmp_path, *CONSTANT, "model._target_=users.TwoRates").steps[-1]
    assert (line["lr"], line["lr/0"], line["lr/head"]) == (0.001, 0.001, 0.5)


def test_a_hook_that_sets_the_rate_is_refused_and_other_settings_survive_a_resume(tmp_path):
    result = hvdtrain(*CONSTANT, "hooks.own._target_=users.OwnScheduler", f"run.dir={tmp_path}/no")
    result.refused("hooks.own.on_step has changed", "schedule._target_")
    settings = [*CONSTANT, "optim.momentum=0.9", "hooks.less._target_=users.LessMomentum"]
    run = resumed_elsewhere(tmp_path, *settings)  # ranks=3 and 2
    assert run.sha != train(tmp_path / "plain", *settings[:-1]).sha


@pytest.mark.slow
def test_muon_trains_the_hidden_matrix_and_adamw_the_rest_as_in_a_plain_loop(tmp_path):
    settings = [word for word in CONSTANT if word != "~optim.momentum"]
    run = resumed_elsewhere(tmp_path, *settings, "optim=muon", "optim.lr=0.01")
    model = users.Net()
    rest = [p for p in model.parameters() if p is not model.hidden.weight]
    adamw = torch.optim.AdamW(rest, 0.01, betas=(0.9, 0.95))
    muon = torch.optim.Muon([model.hidden.weight], 0.01, 0.01, adjust_lr_fn="match_rms_adamw")
    for closure in users.plain_steps(model, STEPS):
        adamw.step(closure)
        muon.step()
    assert_close(run.weights, model, 1e-3)  # its products are in bf16


def test_muon_takes_a_kernel_as_a_matrix_in_either_layout():
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Conv2d(2, 2, 1), *ConvNet().layers[:1], torch.nn.Linear(4, 4)
        )
        model(torch.randn(3, 2, 6, 6)).square().sum().backward()
        model.to(memory_format=layout)
        before = model[1].weight.detach().clone()
        groups = muon_groups(model, [{"params": list(model.parameters())}])
        assert [p is model[1].weight for p in groups[1]["params"]] == [True]
        Muon(groups, lr=1, weight_decay=0).step()
        results.append((model[1].weight.detach() - before).flatten(1))
    torch.testing.assert_close(*results)
    sizes = torch.linalg.svdvals(results[0])
    assert sizes.max() / sizes.min() < 2


@pytest.mark.parametrize(
    "choice",
    [
        ["optim=muon", f"schedule={{{TORCH}.OneCycleLR,max_lr:0.01}}"],
        ["optim._target_=schedulefree.AdamWScheduleFree"],
        ["optim._target_=madgrad.MADGRAD", "schedule.shape=plateau"],
    ],
    ids=lambda choice: choice[0],
)
def test_optimizers_and_schedulers_resume_on_a_gpu(tmp_path, standin_gpus, choice):
    settings = [word for word in IN_ORDER if word != "~optim.momentum"]
    settings += [*choice, users.VAL, "eval.every_steps=2", "loader.workers=0"]
    runs = train(tmp_path, "-m", *settings, "train.stop_after=null,3").path
    unbroken = json.loads((runs / "0/summary.json").read_text())
    assert train(runs / "1", *settings, ranks=2).sha == unbroken["weights_sha256"]


def test_a_setting_that_a_hook_has_put_back_stays_so_on_a_resume(tmp_path):
    hook = "hooks.momentum._target_=habits.MomentumAndBack"
    resumed_elsewhere(tmp_path, *CONSTANT, "optim.momentum=0.9", hook)  # ranks=3 and 2


def test_a_scheduler_whose_length_or_part_has_changed_gives_the_new_ones_rates(tmp_path):
    def last_rates(folder, *settings):
        return [line["lr"] for line in train(tmp_path / folder, *IN_ORDER, *settings).steps[4:]]

    cosine = f"schedule={{{TORCH}.CosineAnnealingLR}}"
    last_rates("longer", cosine, "train.max_steps=4")
    assert last_rates("longer", cosine) == pytest.approx(last_rates("long", cosine))
    before = SCHEDULERS["SequentialLR"][0]
    after = before.replace("[2,4]", "[2,4],gamma:0.5")
    last_rates("changed", before, "train.stop_after=3")
    assert last_rates("changed", after, "run.allow_changes=[schedule]") == last_rates("new", after)


def test_a_scheduler_keeps_its_length_on_a_resume_where_epochs_differ(tmp_path):
    settings = toy("sentences", "batch.max_tokens=55", "train.epochs=4", "data.train.count=100")
    settings += [f"schedule={{{TORCH}.CosineAnnealingLR}}", "log.every_steps=1", "data.val=null"]
    unbroken = train(tmp_path / "unbroken", *settings)
    epochs = [line["epoch"] for line in unbroken.steps]
    assert len(epochs) != 4 * epochs.count(0)
    train(tmp_path / "run", *settings, f"train.stop_after={len(epochs) - 9}")
    assert train(tmp_path / "run", *settings).sha == unbroken.sha


def test_muon_takes_a_normalized_weight_and_not_its_gain():
    layers = [torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4)) for _ in range(3)]
    model = torch.nn.Sequential(*layers)
    (hidden,) = muon_groups(model, [{"params": list(model.parameters())}])[1]["params"]
    assert hidden is layers[1].parametrizations.weight.original1
