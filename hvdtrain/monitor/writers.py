"""Where metrics go: metrics.jsonl and TensorBoard. After a resume each holds a step once."""

import json
import os
import struct
import time
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint.run_folder import METRICS
from hvdtrain.config.schema import flatten
from hvdtrain.data.formats.tfrecord import masked_crc
from hvdtrain.files import to_json


def scalars(line: dict[str, Any]) -> dict[str, float]:
    """Return a line's numbers under names such as train/loss, speed/padding and val/accuracy."""
    group = "" if "val" in line else "train."
    return {
        key.replace("train.speed.", "speed.").replace(".", "/", 1): value
        for key, value in flatten(line, group).items()
        if isinstance(value, int | float)
        and key.removeprefix(group) not in ("step", "epoch", "time")
    }


class _Appender:
    """Appends whole records or nothing, so that a full disk leaves no half of one."""

    def __init__(self, path: Path) -> None:
        self.name = f"{type(self).__name__} metrics"
        self._file = path.open("ab", buffering=0)

    def append(self, record: bytes) -> None:
        size = os.fstat(self._file.fileno()).st_size
        if self._file.write(record) != len(record):
            self._file.truncate(size)
            raise OSError("No space left on device")

    def close(self) -> None:
        self._file.close()


class JsonLines(_Appender):
    def __init__(self, folder: Path, step: int) -> None:
        path = folder / METRICS
        if path.exists():
            os.truncate(path, _lines_up_to(path, step))
        super().__init__(path)

    def write(self, line: dict[str, Any]) -> None:
        self.append(to_json(line).encode())


def _lines_up_to(path: Path, step: int) -> int:
    """Return the length of the lines up to `step`, reading back from the end."""
    with path.open("rb") as file:
        end, reach = file.seek(0, os.SEEK_END), 2**16
        while end:
            start = file.seek(max(0, end - reach))
            lines = file.read(end - start).splitlines(keepends=True)
            for line in reversed(lines[1:] if start else lines):
                try:
                    if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                        return end
                except (ValueError, KeyError, TypeError):
                    pass
                end -= len(line)
            reach *= 2
    return 0


class TensorBoard(_Appender):
    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._event = Event
        folder = folder / "tensorboard"
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob("events.out.tfevents.*.hvdtrain"):
            os.truncate(earlier, self._events_up_to(earlier, step))
        # A new file for each start: a running TensorBoard never reads back.
        super().__init__(folder / f"events.out.tfevents.{time.time_ns()}.hvdtrain")
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, line: dict[str, Any]) -> None:
        event = self._event(wall_time=time.time(), step=line["step"])
        for tag, value in scalars(line).items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._add(event)

    def _add(self, event: Any) -> None:
        payload = event.SerializeToString()
        parts = (struct.pack("<Q", len(payload)), payload)
        self.append(b"".join(part + masked_crc(part) for part in parts))

    def _events_up_to(self, path: Path, step: int) -> int:
        from google.protobuf.message import DecodeError

        data, offset = path.read_bytes(), 0
        while offset + 16 <= len(data):
            end = offset + 16 + struct.unpack_from("<Q", data, offset)[0]
            try:
                if (
                    end > len(data)
                    or self._event.FromString(data[offset + 12 : end - 4]).step > step
                ):
                    break
            except DecodeError:
                break
            offset = end
        return offset
