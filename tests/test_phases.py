"""Several losses and optimizers in a step."""

import json
import math

import phased
import pytest
import torch
from harness import TESTS, Run, hvdtrain, toy, train
from safetensors.torch import load_file

from hvdtrain.cli.arguments import load_config
from hvdtrain.config.phases import phases_of
from hvdtrain.config.sources import Sources

TEN_STEPS = toy("points", "batch.size=4", "batch.per_step=3", "train.max_steps=10", "optim=adam")
TEN_STEPS += ["batch.shuffle=false", "optim.scaling=none", "log.every_steps=1", "optim.lr=0.01"]
TEN_STEPS += ["schedule.shape=constant", "optim.fused=false", "log.tensorboard=false"]
GAN = [*TEN_STEPS, "phases.critic={loss:critic_loss,params:[critic]}"]
GAN += ["phases.generator={loss:generator_loss,params:[generator],every:2}"]
# Each phase differs from the other in all that it can.
UNLIKE = [*GAN, "optim.betas=[0.5,0.9]", "phases.critic.optim={lr:0.02,clip_norm:1.5}"]
UNLIKE += ["phases.critic.schedule.shape=linear"]
UNLIKE += ["phases.generator.optim={_target_:torch.optim.SGD,momentum:0.5,clip_value:0.05}"]
UNLIKE += ["phases.generator.schedule={_target_:torch.optim.lr_scheduler.StepLR,step_size:4}"]
RANDOM = [*UNLIKE, "model.dropout=0.2", "model.norm=true", "batch.shuffle=true", "train.exact=true"]
RANDOM += ["train.ema_decay=0.9", "train.weight_noise=0.01"]
HABITUAL = [*GAN, "model._target_=phased.Habitual"]


def batch_of(step):
    return phased.Points()[12 * step - 12 : 12 * step]


def plain_update(optimizer, loss, batch):
    optimizer.zero_grad()
    total, count = loss(batch)
    (total / count).backward()
    return total.item() / count


def assert_weights(run, model):
    torch.testing.assert_close(run.weights, dict(model.state_dict()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("ranks", "more"),
    [(None, "batch.split=2"), (2, "train.bucket_mb=0.0001"), (3, "train.shard=optimizer")],
)
def test_gan_with_a_gradient_penalty_matches_a_plain_loop(tmp_path, ranks, more):
    run, gan = train(tmp_path, *UNLIKE, more, ranks=ranks), phased.Gan()
    adam = torch.optim.Adam(gan.critic.parameters(), betas=(0.5, 0.9))
    sgd = torch.optim.SGD(gan.generator.parameters(), momentum=0.5)
    for step, line in enumerate(run.steps, 1):
        # The first tenth of the run is a warm-up that has nowhere to rise.
        adam.param_groups[0]["lr"] = 0.02 * min(1, 1 - (step - 2) / 9)
        expected = {"critic/loss": plain_update(adam, gan.critic_loss, batch_of(step))}
        norm = torch.nn.utils.clip_grad_norm_(gan.critic.parameters(), 1.5)
        expected |= {"loss": expected["critic/loss"], "critic/grad_norm": norm.item()}
        adam.step()
        if step % 2 == 0:
            sgd.param_groups[0]["lr"] = expected["generator/lr"] = 0.01 * 0.1 ** ((step - 1) // 4)
            expected["generator/loss"] = plain_update(sgd, gan.generator_loss, batch_of(step))
            torch.nn.utils.clip_grad_value_(gan.generator.parameters(), 0.05)
            sgd.step()
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert ("generator/loss" in line) == (step % 2 == 0) and line["critic/penalty"] > 0
    assert len(run.steps) == 10
    assert_weights(run, gan)
    losses = {
        n: getattr(gan, f"{n}_loss")(phased.Points(21)[:])[0].item() for n in vars(gan)["_modules"]
    }
    val = run.summary["val"]
    assert {name: 21 * val[f"{name}/loss"] for name in losses} == pytest.approx(losses, rel=1e-4)
    assert val["loss"] == val["critic/loss"] and val["critic/penalty"] > 0


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_hash_on_any_ranks_and_across_resumes_and_sharding(tmp_path, precision):
    settings = [*RANDOM, f"train.precision={precision}"]
    runs = [train(tmp_path / str(ranks), *settings, ranks=ranks) for ranks in (None, 2, 3)]
    train(tmp_path / "resumed", *settings, "train.stop_after=3", "train.shard=optimizer", ranks=3)
    train(tmp_path / "resumed", *settings, "train.stop_after=6")
    runs.append(train(tmp_path / "resumed", *settings, "train.shard=optimizer", ranks=2))
    assert len({run.sha for run in runs}) == 1 and not runs[0].summary["skipped_steps"]
    assert all(run.summary["val"] == runs[0].summary["val"] for run in runs)
    scored = hvdtrain("eval", tmp_path / "resumed", ranks=3)
    assert json.loads(scored.stdout) == runs[0].summary["val"], scored.output


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_phases_may_share_parameters_and_a_hook_moves_a_teacher(tmp_path, optimizer):
    settings = [*TEN_STEPS, "model._target_=phased.Distilled", "hooks.t._target_=phased.Teacher"]
    settings += ["phases.probe={loss:probe_loss,params:[probe,student.0.*],every:3}"]
    settings += ["phases.distil.params=[student]"]
    if optimizer == "muon":  # which takes whole tensors
        settings += ["phases.distil.optim._target_=hvdtrain.Muon", "train.exact=true"]
        sharded = [*settings, "train.shard=optimizer"]
        train(tmp_path / "a", *sharded, "train.stop_after=4", ranks=2)
        assert train(tmp_path / "a", *sharded, ranks=3).sha == train(tmp_path, *settings).sha
        return
    run, task = train(tmp_path, *settings, "train.shard=optimizer", ranks=2), phased.Distilled()
    probe = torch.optim.Adam([*task.probe.parameters(), *task.student[0].parameters()], 0.01)
    distil = torch.optim.Adam(task.student.parameters(), 0.01)
    for step, line in enumerate(run.steps, 1):
        if step % 3 == 0:
            plain_update(probe, task.probe_loss, batch_of(step)), probe.step()
        assert line["loss"] == pytest.approx(plain_update(distil, task.loss, batch_of(step)), 1e-4)
        distil.step()
        for slow, fast in zip(task.teacher.parameters(), task.student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.25)
    assert_weights(run, task)


def test_hook_reads_each_phases_optimizer_and_gradient_though_they_are_sharded(tmp_path):
    train(tmp_path, *GAN, "hooks.reader._target_=phased.Reader", "train.shard=optimizer", ranks=2)


def test_bad_phase_skips_those_after_it_and_an_empty_one_does_not(tmp_path):
    faults = "model.faults={2:'critic nan',4:'generator nan',6:'critic empty',7:'critic empty'}"
    run = train(tmp_path, *GAN, faults, "checkpoint.every_steps=1", "checkpoint.keep_last=10")
    keys = ("skipped", "critic/skipped", "generator/skipped")
    skips = {line["step"]: [line.get(key) for key in keys] for line in run.steps}
    assert {step: found for step, found in skips.items() if any(found)} == {
        2: ["loss", "loss", None],
        4: ["loss", None, "loss"],
        6: [None, "empty", None],
        7: ["empty", "empty", None],
    }
    weights = [load_file(each / "model.safetensors") for each in run.checkpoints]

    def moved(name):
        return [n + 1 for n in range(1, 10) if not weights[n][name].equal(weights[n - 1][name])]

    assert moved("critic.0.weight") == [3, 4, 5, 8, 9, 10]
    assert moved("generator.0.weight") == [6, 8, 10]
    assert "Step 4 is skipped for a non-finite loss in the phase generator" in run.result.stderr


def test_phase_that_is_always_bad_ends_the_run_though_the_steps_between_are_good(tmp_path):
    settings = [*GAN, "model.faults={-1:'generator nan'}", "train.max_bad_steps=3"]
    train(tmp_path, *settings, "train.stop_after=3")
    result = hvdtrain(*settings, f"run.dir={tmp_path}")
    assert result.status == 1, result.output
    assert (
        "3 steps in a row had a non-finite loss in the phase generator, up to step 6"
        in result.stderr
    )


def test_each_phase_has_its_own_loss_scale_and_a_resume_keeps_it(tmp_path):
    settings = [*GAN, "train.precision=fp16", "model.faults={2:'generator huge'}"]
    train(tmp_path, *settings, "train.stop_after=2")
    lines = train(tmp_path, *settings).steps
    assert lines[1]["generator/skipped"] == "overflow"
    assert (lines[-1]["critic/loss_scale"], lines[-1]["generator/loss_scale"]) == (128, 64)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("model.faults={-1:'generator flat'}", "generator has had a gradient of zero 3 times"),
        ("phases.generator.every=11", "generator has had no gradient in the whole run"),
    ],
)
def test_phase_that_learns_nothing_gets_a_warning(tmp_path, words, phrase):
    assert phrase in train(tmp_path, *GAN, words, "train.max_bad_steps=3").result.stderr


def test_phase_waits_while_a_hook_keeps_its_parameters_frozen(tmp_path):
    settings = [*GAN, "hooks.switch={_target_:phased.Switch,part:generator,until:5}"]
    train(tmp_path, *settings, "train.stop_after=3", ranks=2)
    lines = train(tmp_path, *settings).steps
    assert [line["step"] for line in lines if "generator/loss" in line] == [6, 8, 10]


def test_unreadable_example_is_left_out_of_every_phase_and_counted_once(tmp_path):
    run = train(tmp_path, *GAN, "data.train.broken=[13]", "loader.max_unreadable=1", ranks=2)
    assert run.steps[1]["examples"] == 11 and math.isfinite(run.steps[1]["generator/loss"])
    assert run.result.stderr.count("is unreadable") == 1


def test_resume_refuses_phases_in_another_order(tmp_path):
    train(tmp_path, *GAN, "train.stop_after=2")
    swapped = hvdtrain(*TEN_STEPS, GAN[-1], GAN[-2], f"run.dir={tmp_path}")
    swapped.refused("phases: ['critic', 'generator'] -> ['generator', 'critic']")
    assert hvdtrain("--config-path", tmp_path, "train.stop_after=4").status == 0


def test_phase_inherits_all_but_another_optimizers_arguments():
    words = ["optim=adamw", "optim.clip_norm=2", "schedule.shape=linear", "phases.gone=null"]
    words += ["phases.a.optim.lr=0.5", "phases.b.optim._target_=torch.optim.SGD"]
    words += ["phases.b.schedule.warmup_steps=5"]
    a, b = (phase.config for phase in phases_of(load_config(Sources(), words)))
    assert (a.optim.lr, a.optim.clip_norm, a.optim.arguments) == (0.5, 2, {"weight_decay": 0.01})
    assert (b.optim.lr, b.optim.clip_norm, b.optim.arguments) == (0.001, 2, {})
    assert (a.schedule.warmup_from, b.schedule.warmup_from) == (None, 0.001)
    assert a.schedule.shape == b.schedule.shape == "linear"


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("phases.critic.loss=critic_los", "no such method. Did you mean critic_loss?"),
        ("phases.critic.loss=null", "or name another in phases.critic.loss"),
        ("phases.critic.params=[critik]", "has no parameter of that name or below it. Did you"),
        ("phases.critic.params=[critic.0]", "No phase trains critic.4.weight. Add them"),
        ("phases.critic.params=critic", "phases.critic.params is 'critic', but must be a list"),
        ("phases.critic.lr=1", "phases.critic.lr is not a key of a phase"),
        ("phases.critic.every=2", "some steps would have no phase"),
        ("phases.generator.every=0", "phases.generator.every is 0, but must be at least 1"),
        ("phases.critic.optim.lr=-1", "In phases.critic: optim.lr is -1"),
        ("phases.critic.optim.beta=1", "In phases.critic: optim.beta is not an argument"),
        ("phases.critic.optim.betas=[2,2]", "In phases.critic: torch.optim.Adam rejects"),
        ("phases.critic.schedule.shape=round", "In phases.critic: schedule.shape is 'round'"),
        ("phases.val.loss=critic_loss", "phases.val needs another name"),
        ("phases.third=3", "phases.third is 3, but must have keys"),
        ("train.shard=weights", "does not work with phases. Set train.shard=optimizer"),
        ("sync=local", "phases do not work with sync=local"),
    ],
)
def test_wrong_phases_are_refused_before_the_first_step(tmp_path, words, phrase):
    hvdtrain(*GAN, words, f"run.dir={tmp_path}/run").refused(phrase)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_reentrant_checkpointing_trains_what_it_hides(tmp_path):
    plain = train(tmp_path / "a", *HABITUAL, "model.habit=none", ranks=2)
    assert train(tmp_path / "b", *HABITUAL, "model.habit=reentrant", ranks=2).sha == plain.sha


@pytest.mark.parametrize(
    ("habit", "phrase"),
    [
        ("toggles", "critic_loss freezes or unfreezes generator.0.bias"),
        ("'late toggles'", "critic_loss freezes or unfreezes generator.0.bias"),
        ("keeps", "generator_loss uses something that critic_loss leaves on the task"),
    ],
)
def test_habits_that_would_follow_the_ranks_are_refused(tmp_path, habit, phrase):
    hvdtrain(*HABITUAL, f"model.habit={habit}", f"run.dir={tmp_path}").refused(phrase)


def test_schedule_free_phase_keeps_its_parameters_to_itself(tmp_path):
    settings = [*GAN, "phases.critic.optim._target_=schedulefree.AdamWScheduleFree"]
    settings += ["optim.fused=null", "train.exact=true"]
    train(tmp_path / "a", *settings, "train.stop_after=3", ranks=2)
    assert train(tmp_path / "a", *settings).sha == train(tmp_path / "b", *settings).sha
    shared = hvdtrain(*settings, "phases.generator.params=[]", f"run.dir={tmp_path}/c")
    shared.refused("so no other phase may train them")


def test_phase_with_nothing_to_train_is_refused(tmp_path):
    settings = [*TEN_STEPS, "model._target_=phased.Distilled", "phases.a.params=[teacher]"]
    hvdtrain(*settings, f"run.dir={tmp_path}").refused("freezes all of phases.a.params")


def test_hook_may_not_thaw_what_no_phase_trains(tmp_path):
    settings = [*TEN_STEPS, "model._target_=phased.Distilled", "phases.a.params=[student,probe]"]
    settings += ["hooks.switch={_target_:phased.Switch,part:teacher,until:2}"]
    hvdtrain(*settings, f"run.dir={tmp_path}").refused("has unfrozen teacher.0.weight", "no phase")


def test_failure_names_its_phase(tmp_path):
    result = hvdtrain(*GAN, "model.faults={4:'generator raises'}", f"run.dir={tmp_path}")
    assert result.status == 1 and "the forward pass of the phase generator" in result.stderr


def test_check_and_plan_go_through_every_phase():
    result = hvdtrain("check", *UNLIKE, "phases.generator.every=5", "model.dropout=0.1")
    assert result.status == 0 and "No findings" in result.stdout, result.output
    # A penalty on the slope does not reach the last bias, which another phase trains.
    lazy = [*HABITUAL, "model.habit=none", "phases.r1={loss:slope_loss,params:[generator],every:4}"]
    assert "No findings" in (result := hvdtrain("check", *lazy)).stdout, result.output
    shared = [
        "model._target_=phased.Distilled",
        "phases.a.params=[student]",
        "phases.b.params=[probe]",
    ]
    result = hvdtrain("check", *TEN_STEPS, *shared)
    assert (
        result.status == 2 and "No parameter gets a gradient from Distilled.loss" in result.stdout
    )
    planned = hvdtrain("plan", *UNLIKE, "--ranks", "3").stdout
    assert "Phase generator: generator_loss trains 76 parameters with SGD, every 2 steps" in planned
    assert "train.shard=optimizer" in planned and "train.shard=weights" not in planned


@pytest.mark.launches
def test_the_gan_example_learns_the_digits(tmp_path):
    example = TESTS.parent / "examples/gan"
    assert len((example / "gan.py").read_text().splitlines()) < 80
    settings = ["--config-dir", "conf", "experiment=gan", "train.epochs=20", "eval.every_steps=20"]
    train(tmp_path, *settings, ranks=2, cwd=example)
    first, *_, last = (line["val"]["frechet"] for line in Run(tmp_path).lines if "val" in line)
    assert last < first / 3
