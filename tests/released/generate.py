"""Write tests/released/COMMIT: samples made by that commit's code, and its answers about them.

    python tests/released/generate.py 4443638

It needs Horovod and the speech and translation extras.
"""

import contextlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from released import commit, samples, surface
from released.record import output

# Spellings that the release took, and between them every choice of every key.
ODD = [
    "train.max_steps=1e3 train.epochs=2.0 eval.every_steps=1_000 seed=-1 optim.lr=1 "
    "run.dir=2024 cluster.slurm.partition=7 cluster.interface=0 train.init_from=1e3 "
    "train.init_new=[0,fc] batch.bucket_bounds=[1,2.5] batch.bucket_sizes=[8.0,4]",
    "+train.exact=True ++log.every_steps=5 ~optim.momentum ~batch.deal optim.nesterov=false "
    "schedule.milestones.0=0.25 checkpoint.every_minutes=null hooks.off=null data.val=null "
    "train.stop_after=${train.epochs} run.dir='\\${kept}' experiment=null --resolve",
    "cluster.hosts='a:2,b:2' cluster.gpus={a:[0,1]} cluster.env.DEBUG=1 cluster.env.GONE=null "
    "schedule.shape=constant optim.scaling=linear optim.reference_unit=examples eval.mode=min "
    "train.precision=bf16 cluster.device=cuda batch.deal=speed batch.total=64.0",
    "cluster.hosts={a:2,b:2} cluster.gpus=[1] batch.max_tokens=4e3 optim.reference_unit=tokens "
    "schedule.shape=step optim.scaling=sqrt eval.mode=max train.precision=fp16 "
    "cluster.device=cpu sync.method=local optim={lr:0,betas:[0.9,0.98]}",
    "cluster.hosts=[a:2] batch.max_seconds=5 optim.reference_unit=seconds optim.scaling=none "
    "schedule.shape=exponential schedule.warmup_curve=exponential schedule.warmup=1 "
    "train.ema_decay=1 checkpoint.keep_best=0 eval.metric=5 eval.mode=max +data.extra=1",
    "data=librispeech data.root=corpus data.val.path=other batch.per_rank=2",
]


def hvdtrain(*arguments, ranks=None):
    """As the harness's function, but with the commit's code."""
    from hvdtrain.cli import main

    if ranks:
        words = commit.command(os.environ["RELEASE"], arguments, ranks)
        done = subprocess.run(words, capture_output=True, text=True, timeout=600)
        return SimpleNamespace(status=done.returncode, stdout=done.stdout, stderr=done.stderr)
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(arguments))
        except SystemExit as end:
            status = end.code
    stdout, stderr = (stream.buffer.getvalue().decode() for stream in (out, err))
    return SimpleNamespace(status=status, stdout=stdout, stderr=stderr)


def fresh():
    return Path(tempfile.mkdtemp(dir=os.environ["SCRATCH"]))


def write_sample(name, place):
    # Relative paths, since configs and checkpoints keep them.
    os.chdir(fresh())
    Path("alphabet.txt").write_text("cadb")
    samples.pause(hvdtrain, Path(), name)
    Path("alphabet.txt").unlink()
    if samples.SAMPLES[name].exported:
        output(hvdtrain, "export", "run", "export")
        shutil.copytree("export", place / "export")
    run = shutil.copytree("run", place / "run", ignore=shutil.ignore_patterns(".lock", "*.log"))
    facts = json.loads((run / "environment.json").read_text())
    facts |= {"command": ["hvdtrain"], "directory": ".", "pid": 1}
    facts["versions"]["horovod"] = facts["versions"]["horovod"].partition("+")[0]  # the build's key
    (run / "environment.json").write_text(json.dumps(facts, indent=2) + "\n")
    for file in (run / "environment.json", run / "summary.json"):
        file.write_text(re.sub(_host(), "host1", file.read_text()))
    os.chdir(fresh())


def _host():
    return rf"\b{re.escape(socket.gethostname())}\b"


def check_for_traces(folder):
    places = [os.environ["SCRATCH"], sys.prefix, commit.TESTS.parent, Path.home()]
    paths = "|".join(re.escape(f"{place}/") for place in places)
    for file in filter(Path.is_file, folder.rglob("*")):
        # A short host name turns up among weights by chance.
        binary = file.suffix in (".safetensors", ".model")
        found = re.search(paths if binary else f"{paths}|{_host()}", file.read_text("latin-1"))
        assert not found, f"{file} holds {found[0]}"


def configs(code):
    """Return the values that all cases share, and those of each case."""
    options = []
    for file in sorted(code.glob("conf/*/*.yaml")):
        arguments = [f"{file.parent.name}={file.stem}"]
        arguments += ["model=huggingface"] * (arguments == ["data=text"])
        unset = re.findall(r"(\S+) has no value", hvdtrain(*arguments, "--cfg", "job").stderr)
        options.append(" ".join([*arguments, *(f"{key}=given" for key in unset)]))
    cases = {case: surface.config(hvdtrain, case.split()) for case in ["", *options, *ODD]}
    shared = {k: v for k, v in cases[""].items() if all(k in other for other in cases.values())}
    own = {
        case: {k: v for k, v in values.items() if k not in shared or repr(v) != repr(shared[k])}
        for case, values in cases.items()
    }
    groups = {"default": [""], "options": options, "odd": ODD}
    return {
        "shared": shared,
        **{name: {c: own[c] for c in group} for name, group in groups.items()},
    }


def documented(code):
    pages = [code / "README.md", *code.glob("docs/*.md"), *code.glob("conf/**/*.yaml")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    names = sorted(set(re.findall(r"\bhvdtrain(?:\.\w+){2,}", text)))
    return {name: surface.signature(surface.locate(name)) for name in names}


def dumped(value, indent=""):
    """Return JSON in which all that fits a line takes one."""
    text, inner = json.dumps(value), indent + " "
    if len(text) <= 140 or not isinstance(value, dict | list):
        return text
    if isinstance(value, list):
        items = [inner + dumped(item, inner) for item in value]
    else:
        items = [f"{inner}{json.dumps(key)}: {dumped(item, inner)}" for key, item in value.items()]
    return "\n".join([text[0], ",\n".join(items), indent + text[-1]])


def record(code, out):
    import hvdtrain as package

    assert Path(package.__file__).is_relative_to(code), package.__file__
    for name in samples.SAMPLES:
        write_sample(name, out / name)

    def ask(question, *arguments):
        return question(hvdtrain, fresh(), *arguments)

    exported = [name for name, sample in samples.SAMPLES.items() if sample.exported]
    commands = re.findall(r"(?m)^  (\w+) ", output(hvdtrain, "--help").split("\ncommands")[1])
    commands = commands[: commands.index("seed")]
    seen = ("seen_by_hooks", "seen_by_writers", "json_of_a_run", "json_of_a_failure")
    answers = {
        "curves": {name: ask(samples.curve, name) for name in samples.CURVES},
        "samples": {
            "next_steps": {name: ask(samples.next_steps, out, name) for name in samples.SAMPLES},
            "results": {name: ask(samples.results, out, name) for name in exported},
            "choices": ask(samples.choices, out),
            "first_losses": ask(samples.first_losses, out),
            "status": ask(surface.status_of_a_sample, out),
        },
        "configs": configs(code),
        "surface": {
            "api": surface.api(),
            "documented": documented(code),
            "flags": {name: surface.flags(hvdtrain, name) for name in ["", *commands]},
            **{name: ask(getattr(surface, name)) for name in (*seen, "json_of_doctor")},
        },
    }
    for name, content in answers.items():
        (out / f"{name}.json").write_text(dumped(content) + "\n")
    check_for_traces(out)


def main(name):
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch).resolve()
        code, out = commit.unpack(name, scratch / "code"), scratch / "out"
        env = commit.environment(code, scratch / "cache")
        env |= {"RELEASE": str(code), "SCRATCH": str(scratch)}
        words = [sys.executable, Path(__file__).resolve(), "--record", code, out]
        subprocess.run(words, env=env, cwd=scratch, check=True)
        short = subprocess.check_output(["git", "rev-parse", name], cwd=commit.TESTS, text=True)[:7]
        place = commit.TESTS / "released" / short
        shutil.rmtree(place, ignore_errors=True)
        print(f"Wrote {shutil.copytree(out, place)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--record"]:
        record(*map(Path, sys.argv[2:]))
    elif len(sys.argv) == 2 and not sys.argv[1].startswith("-"):
        main(sys.argv[1])
    else:
        sys.exit(__doc__)
