"""Taking the trained model away."""

import json
import shutil
import socket
import sys

import pytest
import torch
from harness import execute, hvdtrain, train
from safetensors.torch import load_file
from test_images import encoded, make_folders

from hvdtrain import UsageError
from hvdtrain.checkpoint.export import read_trained
from hvdtrain.cli import main
from hvdtrain.recipes.image import ResNet

WITHOUT_HOROVOD = (
    "import sys; sys.modules.update(horovod=None, mpi4py=None); "
    "from hvdtrain.cli import main; sys.exit(main())"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    settings = ["data=image_folder", f"data.root={make_folders(folder / 'data')}", "batch.size=4"]
    env = {"HVDTRAIN_CACHE": str(folder / "cache")}
    return train(folder / "run", *settings, "train.epochs=12", "eval.metric=accuracy", env=env)


def test_export_labels_files_by_class_name_with_its_run_and_data_gone(run, tmp_path, cache):
    copy = shutil.copytree(run.path, tmp_path / "run")
    assert hvdtrain("export", copy, tmp_path / "out").status == 0
    export = (tmp_path / "out").rename(tmp_path / "moved")
    shutil.rmtree(copy)
    data = run.path.parent / "data"
    shutil.rmtree(data)
    ResNet(2, depth=8).load_state_dict(load_file(export / "model.safetensors"))

    photos, colours = tmp_path / "photos", ["red", "blue", "blue", "red", "blue"]
    photos.mkdir()
    for number, colour in enumerate(colours):
        (photos / f"{number}=x.JPG").write_bytes(encoded(colour, (50, 30), kind="JPEG"))
    files = sorted(map(str, photos.iterdir()))
    alone = execute([sys.executable, "-c", WITHOUT_HOROVOD, "predict", export, *files])
    rows = [line.split("\t") for line in alone.stdout.splitlines()]
    assert [row[:2] for row in rows] == list(map(list, zip(files, colours, strict=True))), (
        alone.output
    )

    many = hvdtrain(
        "predict", export, photos, "batch.size=2", "--json", "-o", tmp_path / "o", ranks=3
    )
    assert many.status == 0, many.output
    answers = map(json.loads, (tmp_path / "o").read_text().splitlines())
    assert [answer["prediction"]["label"] for answer in answers] == colours

    fresh = make_folders(tmp_path / "fresh", count=3)
    shutil.rmtree(fresh / "val/blue")
    scored = execute(
        [sys.executable, "-c", WITHOUT_HOROVOD, "eval", export, f"data.val.path={fresh}/val"]
    )
    assert {"accuracy": 1.0, "examples": 3}.items() <= json.loads(scored.stdout).items()


def test_export_takes_the_best_the_last_or_an_average(run, tmp_path):
    def exported(name, *flags):
        assert main(["export", str(run.path), str(tmp_path / name), *flags]) == 0
        return load_file(tmp_path / name / "model.safetensors")

    saved = [load_file(path / "model.safetensors") for path in run.checkpoints]
    best = run.path / f"checkpoints/step-{run.summary['best']['step']:08d}/model.safetensors"
    assert best.parent != run.checkpoints[-1]
    torch.testing.assert_close(exported("last"), saved[-1], atol=0, rtol=0)
    torch.testing.assert_close(
        exported("best", "--checkpoint=best"), load_file(best), atol=0, rtol=0
    )
    mean = exported("mean", "--average=3")
    torch.testing.assert_close(mean["fc.weight"], sum(each["fc.weight"] for each in saved[-3:]) / 3)
    assert mean["bn1.num_batches_tracked"] == 48


def test_a_run_is_named_as_its_job_printed_it(run, tmp_path):
    assert hvdtrain("export", f"{socket.gethostname()}:{run.path}", tmp_path / "model").status == 0
    for words in (["export", tmp_path / "other"], ["eval"], ["report"]):
        result = hvdtrain(words[0], "192.0.2.1:/runs/a/", *words[1:])
        result.refused("is on another host", "rsync -a 192.0.2.1:/runs/a runs/")


def test_export_overwrites_nothing_and_notices_damage(run, tmp_path, capsys):
    arguments = ["export", str(run.path), str(tmp_path)]
    assert main([*arguments, "--average=30"]) == 2 and "keep_last" in capsys.readouterr().err
    assert main(arguments) == 0
    assert main(arguments) == 2 and "is not empty" in capsys.readouterr().err
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UsageError, match=r"model\.safetensors does not match"):
        read_trained(str(tmp_path))
