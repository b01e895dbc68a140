"""metrics.jsonl, media.jsonl and TensorBoard's events. After a resume each holds a step once."""

import base64
import contextlib
import itertools
import json
import os
import struct
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint.appender import Appender
from hvdtrain.checkpoint.run_folder import MEDIA, METRICS, TENSORBOARD
from hvdtrain.config.schema import flatten
from hvdtrain.data.formats import tfrecord
from hvdtrain.data.formats.index import CorruptError
from hvdtrain.files import to_json
from hvdtrain.media import Media

# A step, and whether its evaluation is included.
Moment = tuple[int, bool]


def scalars(line: dict[str, Any]) -> dict[str, float]:
    """Return a line's numbers under names such as train/loss, speed/padding and val/accuracy."""
    group = "" if "val" in line else "train."
    return {
        key.replace("train.speed.", "speed.").replace(".", "/", 1): value
        for key, value in flatten(line, group).items()
        if isinstance(value, int | float)
        and key.removeprefix(group) not in ("step", "epoch", "time")
    }


class JsonLines(Appender):
    def __init__(self, folder: Path, step: int, evaluation_due: bool = False) -> None:
        path = folder / METRICS
        if path.exists():
            os.truncate(path, _lines_up_to(path, (step, not evaluation_due)))
        super().__init__(path)
        self._open()

    def write(self, line: dict[str, Any]) -> None:
        self.append(to_json(line).encode())


class MediaLines(Appender):
    """A line has `step`, `name`, and `text` or `png` in base64; `val` once the step is evaluated.

    It is one file, so that a resume cuts it and a backup carries it as they do the metrics.
    """

    def __init__(self, folder: Path, step: int, evaluation_due: bool) -> None:
        super().__init__(path := folder / MEDIA)
        self.size, self._step, self._held = 0, step, set[tuple[str, str]]()
        if path.exists():
            self.size = _lines_up_to(path, (step, not evaluation_due))
            os.truncate(path, self.size)
            self._open()
            lines = (line for _, line in _backwards(path))
            for line in itertools.takewhile(lambda line: line["step"] == step, lines):
                self._held.add(("text" if "text" in line else "image", str(line.get("name"))))

    def is_new(self, step: int, media: Media) -> bool:
        """Is it the first of its name in that step? The next will not be."""
        if step != self._step:
            self._step, self._held = step, set()
        is_new = media[:2] not in self._held
        self._held.add(media[:2])
        return is_new

    def write_media(self, step: int, media: Media, is_evaluated: bool) -> None:
        line = {"step": step, "name": media.name, **({"val": True} if is_evaluated else {})}
        if media.kind == "text":
            line["text"] = media.content
        else:
            line["png"] = base64.b64encode(media.content).decode()
        self.size += len(record := to_json(line).encode())
        self.append(record)


def _lines_up_to(path: Path, last: Moment) -> int:
    """Return the length of the lines up to `last`."""
    return next((end for end, line in _backwards(path) if (line["step"], "val" in line) <= last), 0)


def _backwards(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the whole lines that have a step, last first, each with the offset of its end."""
    with path.open("rb") as file:
        end, reach = file.seek(0, os.SEEK_END), 2**16
        while end:
            start = file.seek(max(0, end - reach))
            lines = file.read(end - start).splitlines(keepends=True)
            for line in reversed(lines[1:] if start else lines):
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    if line.endswith(b"\n") and isinstance(entry["step"], int):
                        yield end, entry
                end -= len(line)
            reach *= 2


class TensorBoard:
    name = "TensorBoard's event file"

    def __init__(self, folder: Path, step: int, evaluation_due: bool = False) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter, register_writer_factory

        self._event = Event
        folder = folder / TENSORBOARD
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob("events.out.tfevents.*.hvdtrain"):
            os.truncate(earlier, self._events_up_to(earlier, (step, not evaluation_due)))
        # A new file for each start: a running TensorBoard never reads back. tensorboardX's own
        # names count whole seconds, so a quick restart would overwrite the last file.
        path = folder / f"events.out.tfevents.{time.time_ns()}.hvdtrain"
        register_writer_factory(_EventFile.SCHEME, _EventFile)
        self._records = RecordWriter(f"{_EventFile.SCHEME}:{path}")
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, line: dict[str, Any]) -> None:
        event = self._event(wall_time=time.time(), step=line["step"])
        for tag, value in scalars(line).items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._add(event)

    def write_media(self, step: int, media: Media) -> None:
        event = self._event(wall_time=time.time(), step=step)
        # A tag has one kind of value, and a number may have the same name.
        value = event.summary.value.add(tag=f"{media.name}/{media.kind}")
        if media.kind == "text":
            value.metadata.plugin_data.plugin_name = "text"
            # TensorBoard renders Markdown, in which an indented block is shown as it is.
            value.tensor.string_val.append(textwrap.indent(media.content, "    ").encode())
            value.tensor.dtype = "DT_STRING"
        else:
            value.image.width, value.image.height = struct.unpack_from(">II", media.content, 16)
            value.image.encoded_image_string = media.content
        self._add(event)

    def sync(self) -> None:
        self._records._writer.sync()

    def move_back(self) -> None:
        self._records._writer.move_back()

    def close(self) -> None:
        self._records.close()

    def _add(self, event: Any) -> None:
        self._records.write(event.SerializeToString())
        self._records.flush()

    def _events_up_to(self, path: Path, last: Moment) -> int:
        """Return the length of the whole records up to `last`."""
        end = 0
        with path.open("rb") as file, contextlib.suppress(CorruptError):
            for start, record in tfrecord.framed_records(file):
                event = self._event.FromString(tfrecord.checked_payload(record, start))
                numbers = (v.tag for v in event.summary.value if v.HasField("simple_value"))
                if (event.step, any(tag.startswith("val/") for tag in numbers)) > last:
                    break
                end = start + len(record)
        return end


class _EventFile(Appender):
    """Storage for tensorboardX. Its own waits for fsync, and a full disk can cut a record in it."""

    SCHEME = "hvdtrain"
    _pending = b""

    @classmethod
    def open(cls, url: str) -> "_EventFile":
        return cls(Path(url.partition(":")[2]))

    def write(self, piece: bytes) -> None:
        self._pending += piece

    def flush(self) -> None:
        record, self._pending = self._pending, b""
        self.append(record)
