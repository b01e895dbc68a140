import subprocess
import sys

import hydra
import pytest
import yaml
from harness import TESTS, Run, hvdtrain, toy, train
from hydra.core.global_hydra import GlobalHydra
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from hvdtrain import UsageError
from hvdtrain.cli.arguments import load_config
from hvdtrain.config.checks import to_config
from hvdtrain.config.overrides import expand_sweep
from hvdtrain.config.schema import EvalConfig
from hvdtrain.config.sources import Sources
from hvdtrain.config.trees import to_yaml


def load(*overrides, folder=TESTS / "conf"):
    return load_config(Sources([str(folder)]), list(overrides))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epocs=3", "Did you mean train.epochs?"),
        ("trian.epochs=3", "Did you mean train.epochs?"),
        ("lr=3", "Did you mean optim.lr?"),
        ("optim.momentun=3", "Did you mean optim.momentum?"),
        ("optim.clip_nrm=3", "Did you mean optim.clip_norm?"),
        ("model.dept=20", "Did you mean model.depth?"),
        ("data.train.splt=val", "Did you mean data.train.split?"),
        ("data.trian.split=val", "Did you mean train?"),
        ("experiment=cifar", "Did you mean cifar10?"),
        ("experimnt=cifar10", "Did you mean experiment?"),
        ("experiment=cifar10", "data.root has no value"),
        ("train.epochs=1.5", "must be a whole number"),
        ("train.epochs=true", "must be a whole number"),
        ("optim.lr=nan", "must be a number"),
        ("optim.lr=true", "must be a number"),
        ("train.exact=1", "must be true or false"),
        ("run.dir=true", "must be text"),
        ("batch.size=0", "at least 1"),
        ("schedule.milestones=[0.5,2]", "at most 1"),
        ("train.precision=half", "one of fp32, tf32, bf16, fp16"),
        ("train=3", "is a section"),
        ("batch.total=100", "Use batch.total=128"),
        ("optim.lr=1,2", "--multirun"),
        ("run.dir=a=b(", "Quote the value"),
        ("run.dir=${nowhere}", "run.dir cannot be resolved"),
        ("model._target_=nowhere.Net", "No module named 'nowhere'"),
        ("eval.metric=score", "eval.mode=max"),
        ("cluster.gpus=[0,0]", "different GPU numbers"),
        ("~model._target_", "model needs a _target_"),
    ],
)
def test_mistake_is_named_with_its_remedy(override, message):
    with pytest.raises(UsageError) as error:
        load(override)
    assert message in str(error.value)
    assert "problems" not in str(error.value)


@pytest.mark.parametrize("launcher", ["mpi", "gloo"])
@pytest.mark.launches
def test_all_problems_come_together_once_under_horovodrun(tmp_path, launcher):
    mistakes = ["train.epocs=3", "batch.size=big", "model.dept=3", "optim=adamx"]
    result = hvdtrain(*mistakes, ranks=3, launcher=launcher, cwd=tmp_path)
    result.refused("4 problems", "train.epochs?", "batch.size is 'big'", "model.depth?", "adamx")
    assert not list(tmp_path.iterdir())


def test_global_batch_on_the_command_line_replaces_the_files(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "\ufeff# @package _global_\r\nbatch:\r\n  total: 256\r\n"
    (tmp_path / "experiment/big.yaml").write_bytes(text.encode())
    assert load("experiment=big", folder=tmp_path).batch.total == 256
    batch = load("experiment=big", "batch.per_rank=2", folder=tmp_path).batch
    assert (batch.total, batch.per_rank) == (None, 2)
    with pytest.raises(UsageError, match="Keep one"):
        load("batch.per_rank=2", "batch.per_step=4")


def test_users_file_wins_over_a_shipped_one_of_that_name(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/resnet20.yaml").write_text("_target_: toys.ConvNet\n")
    assert load("model=resnet20", folder=tmp_path).model == {"_target_": "toys.ConvNet"}


def test_numbers_take_their_keys_type():
    config = to_config({"seed": 1e9, "optim": {"lr": 1}, "run": {"dir": 7, "allow_changes": [0.5]}})
    values = [config.seed, config.optim.lr, config.run.dir, config.run.allow_changes]
    assert repr(values) == "[1000000000, 1.0, '7', ['0.5']]"


def test_bad_values_and_conflicts_within_and_between_sections_come_together():
    batch = {"size": 0, "per_rank": 1, "per_step": 1}
    with pytest.raises(UsageError, match=r"(?s)3 problems.*at least 1.*Keep one.*no data.val"):
        to_config({"batch": batch, "eval": {"patience": 1}})


@pytest.mark.parametrize(
    ("metric", "mode", "direction"),
    [("dev/wer", None, "min"), ("loss_acc", None, "max"), ("wer", "max", "max"), ("x", None, None)],
)
def test_direction_is_the_mode_or_follows_from_the_metrics_name(metric, mode, direction):
    assert EvalConfig(metric=metric, mode=mode).direction == direction


def test_data_variable_needs_no_value_once_nothing_refers_to_it():
    config = load("data=image_folder", "data.train.path=a", "data.val.path=b")
    assert config.data["root"] is None


@pytest.mark.slow
def test_commands_that_read_no_config_do_not_import_pydantic():
    code = "import sys, hvdtrain.cli.arguments; sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_sweep_is_the_product_of_its_values():
    jobs = expand_sweep(["a=0", "+b='x,y'", "c=range(1,3)", "a=[1],2"])
    assert jobs == [[a, "+b='x,y'", c] for a in ("a=[1]", "a=2") for c in ("c=1", "c=2")]
    with pytest.raises(UsageError, match="Write a=A,B"):
        expand_sweep(["a=interval(0,1)"])


def test_target_that_cannot_be_imported_is_not_logged_too(caplog):
    with pytest.raises(UsageError):
        load("model._target_=nowhere.Net")
    assert not caplog.records


def test_search_path_in_the_users_primary_config_is_followed(tmp_path):
    (tmp_path / "far/model").mkdir(parents=True)
    (tmp_path / "far/model/mine.yaml").write_text("_target_: a.B\n")
    text = f"defaults: [model: mine, _self_]\nhydra: {{searchpath: ['file://{tmp_path}/far']}}\n"
    (tmp_path / "config.yaml").write_text(text)
    config = load_config(Sources(path=str(tmp_path)), [], import_targets=False)
    assert config.model == {"_target_": "a.B"}


def test_users_own_hydra_is_left_as_it_was(tmp_path):
    (tmp_path / "config.yaml").write_text("theirs: 1\n")
    alone = load()
    assert not GlobalHydra.instance().is_initialized()
    with hydra.initialize_config_dir(str(tmp_path), job_name="theirs", version_base="1.2"):
        before = hydra.compose("config", return_hydra_config=True)
        assert load() == alone
        with pytest.raises(UsageError):
            load_config(Sources(name="absent"), [])
        after = hydra.compose("config", return_hydra_config=True)
        assert OmegaConf.to_yaml(after) == OmegaConf.to_yaml(before)
        assert (before.theirs, before.hydra.job.name) == (1, "theirs")


def test_broken_yaml_is_named_with_its_line(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("_target_: a.B\n  width: [3\n")
    with pytest.raises(UsageError, match=r"mine.yaml\", line 2"):
        load("model=mine", folder=tmp_path)


@given(st.text("ab$\\{}'\" ?:#", max_size=12).filter(lambda text: text != "???"))
def test_saved_config_reads_back_as_the_same_text(text):
    assert OmegaConf.create(to_yaml({"key": [text]})).key[0] == text


def test_help_and_cfg_need_no_job():
    shown = hvdtrain("--help").stdout
    assert "experiment=cifar10" in shown and "checkpoint.keep_last" in shown
    config = yaml.safe_load(hvdtrain("--cfg", "job", "experiment=cifar10", "data.root=/d").stdout)
    assert (config["data"]["train"]["path"], config["model"]["depth"]) == ("/d/train", 20)


def test_any_optimizer_by_target_and_saved_config_runs_again(tmp_path):
    settings = toy("pictures", "optim._target_=torch.optim.Adagrad", "train.epochs=2")
    first = train(tmp_path / "first", *settings)
    assert train(tmp_path / "again", "--config-path", first.path).sha == first.sha


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["sync=ring", "sync=local"])
def test_a_sweep_frees_each_model_before_the_next(tmp_path, sync):
    settings = toy("rows", "model._target_=users.Solitary", "train.max_steps=2", sync, "seed=1,2")
    train(tmp_path, "-m", *settings)
    assert (tmp_path / "1/summary.json").exists()


@pytest.mark.slow
def test_multirun_under_horovodrun_gives_each_job_a_folder(tmp_path):
    train(tmp_path, "-m", *toy("pictures", "train.epochs=1", "batch.size=4,8", "seed=1,2"), ranks=2)
    runs = [Run(tmp_path / str(number)) for number in range(4)]
    assert [run.summary["step"] for run in runs] == [12, 12, 6, 6]
    assert len({run.sha for run in runs}) == 4


def test_an_argument_inherited_from_the_demo_is_named_as_such():
    targets = [f"{key}._target_=builtins.len" for key in ("model", "data.train", "data.val")]
    with pytest.raises(UsageError) as error:
        load(*targets)
    assert str(error.value).count("comes from the default") == 3
    load(*targets, "~model.depth", "~data.train.split", "~data.val.split")
