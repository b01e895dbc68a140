"""The recipes on made-up data, as overrides."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.launch.command import literal

SMALL = ("images", "gnmt_small", "las_small", "mmi_small", "transformers")
FULL_SIZE = (
    *("imagenet_resnet34", "imagenet_resnet50", "gnmt"),
    *("librispeech_grapheme", "librispeech_wpm", "librispeech_mmi"),
)
STEPS = 4

_NEEDS = {
    "gnmt": ("sacrebleu", "sacremoses"),
    "las": ("rapidfuzz",),
    "grapheme": ("rapidfuzz",),
    "wpm": ("rapidfuzz",),
    "mmi": ("rapidfuzz", "kaldifst", "kaldi_decoder"),
    "transformers": ("transformers",),
}
_SPEECH = "units:${model.units},seconds:"


@dataclass(frozen=True)
class Workload:
    """`shape` describes one microbatch."""

    overrides: list[str]
    shape: str


def missing_packages(name: str) -> list[str]:
    needed = (package for word in name.split("_") for package in _NEEDS.get(word, ()))
    return [package for package in needed if not importlib.util.find_spec(package)]


def small(name: str, per_step: int, scratch: Path) -> list[str]:
    """Return `STEPS` steps and an evaluation, with no dropout, since each device draws its own."""
    count, experiment = 4 * per_step * STEPS, f"experiment={name}"
    if name == "images":
        words = ["optim.lr=0.1", "batch.size=16"]
    elif name == "gnmt_small":
        words = [experiment, *_data("Pairs", "words:40,length:8", count, 4), "model.dropout=0"]
    elif name == "transformers":
        words = ["model=huggingface", "optim=adamw", literal("model.name", f"{scratch}/gpt2")]
        words += _data("Tokens", "path:${model.name}", count, 4)
    else:
        words = [experiment, *_data("Utterances", f"{_SPEECH}1", count, 4)]
        words += ["model.dropout=0"] * (name == "mmi_small")
    if name != "images":
        words += ["optim.lr=0.001", "batch.size=4"]
    words += [f"batch.per_step={per_step}", f"train.max_steps={STEPS}", "optim.scaling=none"]
    words += ["schedule.shape=constant", "schedule.warmup_from=1", "loader.workers=0"]
    return [*words, f"eval.every_steps={STEPS}", f"checkpoint.every_steps={STEPS}"]


def full_size(name: str, ranks: int, on_gpu: bool, steps: int) -> Workload:
    """On a CPU the microbatch is tiny, or a step would take minutes."""
    count, tiny = 128 * ranks * steps, [] if on_gpu else ["batch.size=2"]
    if name.startswith("imagenet"):
        data, shape = _data("Images", "", count), f"{32 if on_gpu else 2} images"
    elif name == "gnmt":
        length = 50 if on_gpu else 10
        data = _data("Pairs", f"words:32313,length:{length}", count)
        shape = f"{128 if on_gpu else 2} x {length} tokens"
    else:
        size, seconds = (2, 1) if not on_gpu else (28, 14) if "mmi" in name else (48, 17)
        data = [*_data("Utterances", f"{_SPEECH}{seconds}", count), f"batch.size={size}"]
        shape = f"{size} x {seconds} s"
    # Noise has large gradients, and a skipped step would leave out the optimizer's time.
    words = [f"experiment={name}", *data, *tiny, "optim.skip_norm=null", "eval.target=null"]
    return Workload([*words, f"train.max_steps={steps}", f"checkpoint.every_steps={steps}"], shape)


def _data(kind: str, arguments: str, count: int, val_count: int = 0) -> list[str]:
    def node(count: int) -> str:
        fields = [f"_target_:hvdtrain.recipes.made_up.{kind}", f"count:{count}", arguments]
        return f"{{{','.join(filter(None, fields))}}}"

    val = [f"+data.val={node(val_count)}"] if val_count else []
    return ["~data.train", "~data.val", f"+data.train={node(count)}", *val]
