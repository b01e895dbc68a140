"""Questions about the public surface. A change here needs generate.py again."""

import importlib
import inspect
import json
import re
import shutil

import yaml

from released.record import json_lines, output
from released.samples import ON_CPU, QUIET, toy

WITNESS = "hooks.witness._target_=released.program.Witness"
_KINDS = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "map"}


def fields(*documents):
    """Return the kinds of value at each path of some JSON documents. A null promises no kind."""
    found = {}

    def visit(value, path):
        kinds = found.setdefault(path, {})
        if value is not None:
            kinds[_KINDS[type(value)]] = True
        if isinstance(value, dict):
            for key, item in value.items():
                visit(item, f"{path}.{key}")
        elif isinstance(value, list):
            # Lists of plain values, such as the slow ranks, are empty or not by chance.
            for item in (item for item in value if isinstance(item, dict)):
                visit(item, f"{path}[]")

    for document in documents:
        visit(document, "")
    return {path.lstrip("."): kinds for path, kinds in found.items() if path}


def leaves(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        nested = isinstance(value, dict) and value
        flat |= leaves(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def config(hvdtrain, arguments):
    return leaves(yaml.safe_load(output(hvdtrain, *arguments, "--cfg", "job")))


def locate(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def signature(function):
    """Return the places and defaults of the arguments, and which must be given."""
    arguments, required = {}, []
    for place, item in enumerate(inspect.signature(function).parameters.values()):
        facts = arguments[item.name] = {"by_name": item.kind is not item.POSITIONAL_ONLY}
        if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD):
            facts["place"] = place
        if item.default is not item.empty:
            facts["default"] = json.loads(json.dumps(item.default, default=repr))
        elif item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            required.append(item.name)
    return {"arguments": arguments, "required": required}


def api():
    """Return `hvdtrain.__all__`, with what each class offers and derives from."""
    package, found = importlib.import_module("hvdtrain"), {}
    for name in package.__all__:
        value = getattr(package, name)
        if not inspect.isclass(value):
            found[name] = signature(value)
            continue
        ours = [base for base in value.__mro__ if base.__module__.startswith("hvdtrain")]
        members = {key: getattr(value, key) for base in ours for key in vars(base) if key[0] != "_"}
        found[name] = {
            "bases": {base.__name__: True for base in value.__mro__ if base not in ours},
            **{key: signature(item) if callable(item) else item for key, item in members.items()},
        }
    return found


def flags(hvdtrain, command):
    """Return the flags in a command's help, and whether each takes a value."""
    found = {}
    for line in re.findall(r"(?m)^  (-\S+(?: \S+)*)", output(hvdtrain, *command.split(), "--help")):
        forms = [form.split() for form in line.split(", ")]
        found |= {form[0]: len(forms[-1]) > 1 for form in forms if form[0].startswith("-")}
    return found


def _pause_and_resume(hvdtrain, folder, extra):
    """Two epochs of three steps, paused in the second."""
    settings = [*toy("train.epochs=2"), *QUIET, *extra, f"run.dir={folder}/run"]
    output(hvdtrain, *settings, "train.stop_after=4")
    output(hvdtrain, *settings)
    return folder / "run"


def seen_by_hooks(hvdtrain, folder):
    run = _pause_and_resume(hvdtrain, folder, [WITNESS, "hooks.witness.stop_at=5"])
    seen = json_lines((run / "seen.jsonl").read_text())
    configs = [entry["run"].pop("config") for entry in seen if "run" in entry]
    for entry in seen:
        if entry["event"] == "on_end":
            entry["given"]["weights_sha256"] = len(entry["given"]["weights_sha256"])
    return {"events": seen, "config": fields(*configs)}


def seen_by_writers(hvdtrain, folder):
    run = _pause_and_resume(hvdtrain, folder, ["log.writers.own._target_=released.writer.Witness"])
    seen = json_lines((run / "written.jsonl").read_text())
    return {
        "events": [[entry["event"], entry.get("step", entry.get("status"))] for entry in seen],
        "run_ids": len({entry["run_id"] for entry in seen if "run_id" in entry}),
        "config": fields(*(entry["config"] for entry in seen if "config" in entry)),
        "values": fields(*(entry["values"] for entry in seen if "values" in entry)),
    }


def _files(run):
    """Return the fields of a run's JSON files, by name."""
    read = {
        file.name: json.loads(file.read_text())
        for file in [*sorted(run.glob("*.json")), *sorted(run.glob("checkpoints/*/manifest.json"))]
    }
    hosts = read["environment.json"]["hosts"]
    read["environment.json"]["hosts"] = {"HOST": next(iter(hosts.values()))}
    events = json_lines((run / "events.jsonl").read_text())
    return {
        **{name: fields(content) for name, content in read.items()},
        "metrics.jsonl": fields(*json_lines((run / "metrics.jsonl").read_text())),
        "events.jsonl": fields(*({event["event"]: event} for event in events)),
    }


def json_of_a_run(hvdtrain, folder):
    """Return the fields that a run and the commands write, when it is paused and at its end."""
    # Long enough for a noise scale. Lines are few, since only one a second gets those figures.
    run, export, found = folder / "run", folder / "export", {}
    settings = [
        *toy("batch.size=4 batch.per_step=2 train.max_steps=72 log.every_steps=70"),
        *ON_CPU,
    ]
    settings += ["eval.every_steps=70", "checkpoint.every_steps=70", "log.weight_norm=true"]
    for state, stop in (("paused", 70), ("finished", "null")):
        output(hvdtrain, *settings, f"run.dir={run}", f"train.stop_after={stop}")
        found[state] = _files(run)
        found[state]["status"] = fields(json.loads(output(hvdtrain, "status", run, "--json")))
        if state == "paused":
            measured = ["--measured", run, "--link", "1Gbit", "--ranks-per-host", 2, "--json"]
            found["plan"] = fields(json.loads(output(hvdtrain, "plan", *settings, *measured)))
    output(hvdtrain, "export", run, export)
    found["export.json"] = fields(json.loads((export / "export.json").read_text()))
    for place in (run, export):
        # Of each file, the name up to any time or number in it.
        paths = (str(path.relative_to(place)) for path in sorted(place.rglob("*")))
        names = (re.sub(r"\.\d+.*", "", path) for path in paths if not path.startswith("."))
        found[f"files of the {place.name}"] = dict.fromkeys(names, True)
    return found


def json_of_a_failure(hvdtrain, folder):
    run, settings = folder / "run", [*toy("hooks.witness.fail_at=2"), WITNESS, *QUIET]
    status = hvdtrain(*settings, f"run.dir={run}").status
    shown = json.loads(output(hvdtrain, "status", run, "--json"))
    return {"exit": status, "state": shown["status"], "status": fields(shown), **_files(run)}


def json_of_doctor(hvdtrain, folder):
    # Its exit status depends on the machine's health.
    return fields(json.loads(hvdtrain("doctor", "--json", "cluster.device=cpu").stdout))


def status_of_a_sample(hvdtrain, folder, release):
    run = shutil.copytree(release / "average/run", folder / "run")
    shown = json.loads(output(hvdtrain, "status", run, "--json"))
    del shown["seconds_since_news"]
    return shown
