"""`hvdtrain report RUN...`: one HTML page that needs no network."""

import os
from pathlib import Path

from hvdtrain.cli.arguments import Parser
from hvdtrain.errors import UsageError
from hvdtrain.files import replace_file
from hvdtrain.launch.remote import local_path
from hvdtrain.monitor.report.history import read_history
from hvdtrain.monitor.report.page import MOST_RUNS, render


def main(argv: list[str]) -> int:
    parser = Parser(
        "report", "Write one HTML file with curves, logged images and text, timings and the config."
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help=f"up to {MOST_RUNS} run folders")
    parser.add_argument(
        "--output",
        "-o",
        metavar="FILE",
        help="the file to write (default: RUN/report.html, or ./report.html for several runs)",
    )
    args = parser.read(argv)
    given = map(local_path, args.runs)
    paths = list(dict.fromkeys(os.path.abspath(os.path.expanduser(run)) for run in given))
    if len(paths) > MOST_RUNS:
        raise UsageError(f"A report holds up to {MOST_RUNS} runs, not {len(paths)}. Name fewer.")
    above = os.path.commonpath([os.path.dirname(path) for path in paths])
    page = render([read_history(path, os.path.relpath(path, above)) for path in paths])
    output = Path(args.output or Path(paths[0] if len(paths) == 1 else ".", "report.html"))
    try:
        replace_file(output.expanduser(), page.encode(errors="replace"))
    except OSError as error:
        raise UsageError(f"{output} cannot be written: {error.strerror}. Use --output.") from error
    print(f"Wrote {output}")
    return 0
