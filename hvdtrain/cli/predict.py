"""`hvdtrain predict RUN [FILE ...]`: use a trained model, on one rank or many."""

import contextlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvdtrain.activity import phase
from hvdtrain.cli.arguments import Parser
from hvdtrain.cli.trained import LoadedModel, add_model_arguments, loaded_model
from hvdtrain.data.opening import adopt_source
from hvdtrain.data.source import Source
from hvdtrain.errors import UsageError
from hvdtrain.files import replace_file, to_json
from hvdtrain.task import Task

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = Parser(
        "predict",
        "Print a trained model's prediction for each example, one a line, in the input's order.\n"
        "The input is the files that you name after RUN, or standard input ('-'), or data.val.",
    )
    add_model_arguments(parser)
    parser.add_config()
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="write to this file, not to standard output"
    )
    parser.add_argument("--json", action="store_true", help="write a JSON object on each line")
    args = parser.read(argv)
    files = [word for word in args.overrides if _is_file(word)]
    args.overrides = [word for word in args.overrides if not _is_file(word)]
    with loaded_model(args) as model, tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch:
        world = model.job.world
        with world.fail_together():
            if getattr(model.task.predict, "__func__", None) is Task.predict:
                model.task.predict(None)  # which says what to add
        if model.config.eval.max_examples:
            log.warning("eval.max_examples is ignored: predict gives a line for every example.")
            model.config.eval.max_examples = None
        with world.fail_together(), _writing(args.output):
            if args.output and model.job.console:
                Path(args.output).touch()
        names_data = any(word.lstrip("+").startswith("data") for word in args.overrides)
        if files or not (names_data or type(model.task).inputs is Task.inputs):
            sources = {"": _given(model, files or ["-"], Path(scratch, "standard input"))}
        else:
            sources = model.open_val()
        evaluator = model.evaluator(sources)
        text = "".join(
            _line(source, index, result, args.json)
            for name, source in sources.items()
            for index, result in enumerate(evaluator.predict(model.task, name))
        )
        with phase("writing", long_running=True), world.fail_together(), _writing(args.output):
            if model.job.console and args.output:
                replace_file(Path(args.output), text)
            elif model.job.console:
                sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
                sys.stdout.flush()
    return 0


def _is_file(word: str) -> bool:
    return os.path.exists(word) or not ("=" in word or word.startswith("~"))


def _given(model: LoadedModel, files: list[str], spool: Path) -> Source:
    world = model.job.world
    if "-" in files:
        with world.fail_together():
            if model.job.console and sys.stdin.isatty():
                raise UsageError("There is no input. Name files, or pipe it to standard input.")
            piped = sys.stdin.buffer.read() if model.job.console else None
        spool.write_bytes(world.broadcast_object(piped) or b"")
    paths = [str(spool) if file == "-" else file for file in files]
    return adopt_source(world, lambda: model.task.inputs(paths), "The input")


def _line(source: Source, index: int, result: Any, as_json: bool) -> str:
    # Lines of a text file answer by their order; files and utterances need their names.
    named = getattr(source.dataset, "named_results", source.offers("example_name"))
    if as_json:
        return to_json({"example": source.name(index), "prediction": result})
    fields = list(result.values()) if isinstance(result, dict) else [result]
    return "\t".join(map(_field, [source.name(index)] * named + fields)) + "\n"


def _field(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value)


@contextlib.contextmanager
def _writing(file: str | None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the reader has had enough
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}. Change --output.") from error
