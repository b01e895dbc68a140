"""The doctor's end of the conversation with one host's agent."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from typing import Any

from hvdtrain.launch import remote

_AGENT = "hvdtrain.launch.doctor.agent"
ANSWER = "hvdtrain-answer "


class NoAnswerError(Exception):
    pass


class Connection:
    def __init__(self, host: str, port: int | None) -> None:
        start = ["sh", "-c", 'cd "$1" && exec "$2" -m "$3" 2>&1', "sh", os.getcwd()]
        self._process = subprocess.Popen(
            remote.command_on(host, [*start, sys.executable, _AGENT], port),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def ask(self, name: str, *arguments: Any, seconds: float = 90) -> Any:
        process, last_line = self._process, f"no answer in {seconds:g} s"
        assert process.stdin and process.stdout
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        try:
            with contextlib.suppress(OSError):
                print(json.dumps([name, arguments]), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(ANSWER):
                    answer = json.loads(line.removeprefix(ANSWER))
                    if "error" in answer:
                        raise NoAnswerError(answer["error"].splitlines()[0])
                    return answer["value"]
                last_line = line.strip() or last_line
            raise NoAnswerError(last_line)
        finally:
            timer.cancel()

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired, OSError):
            self._process.communicate(timeout=5)
        self._process.kill()
        self._process.wait()
