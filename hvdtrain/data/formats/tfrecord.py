"""TFRecord files of tf.train.Example, without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import google_crc32c

from hvdtrain.data.formats.index import CorruptError

_HEADER, _FOOTER = 12, 4
LARGEST_RECORD = 2**31


def masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def has_header(start: bytes) -> bool:
    return len(start) >= _HEADER and masked_crc(start[:8]) == start[8:_HEADER]


def records(file: BinaryIO) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yield each record's offset, its length with framing, and its features."""
    for offset, record in framed_records(file):
        yield offset, len(record), features(record, offset)


def framed_records(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while header := file.read(_HEADER):
        if not has_header(header):
            short = len(header) < _HEADER
            raise CorruptError(
                offset, "it is cut short" if short else "a record's length is corrupt"
            )
        if (length := struct.unpack_from("<Q", header)[0]) > LARGEST_RECORD:
            raise CorruptError(offset, f"a record is over the limit of {LARGEST_RECORD:,} bytes")
        record = header + file.read(length + _FOOTER)
        yield offset, record
        offset += len(record)


def checked_payload(record: bytes, offset: int) -> bytes:
    if (
        len(record) < _HEADER
        or len(record) != _HEADER + struct.unpack_from("<Q", record)[0] + _FOOTER
    ):
        raise CorruptError(offset, "it is cut short")
    payload = record[_HEADER:-_FOOTER]
    if masked_crc(payload) != record[-_FOOTER:]:
        raise CorruptError(offset, "a record does not match its checksum")
    return payload


def features(record: bytes, offset: int) -> dict[str, Any]:
    """Check a framed record, and return the list of values of each of its features."""
    from google.protobuf.message import DecodeError

    try:
        entries = example_class().FromString(checked_payload(record, offset)).features.feature
    except DecodeError:
        raise CorruptError(offset, "a record is not a tf.train.Example") from None
    return {
        entry.key: next((kind.value for _, kind in entry.value.ListFields()), [])
        for entry in entries
    }


@functools.cache
def example_class() -> Any:
    """Return the message tf.train.Example, described here so that protobuf can parse it."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    types = descriptor_pb2.FieldDescriptorProto
    lists = {"Bytes": types.TYPE_BYTES, "Floats": types.TYPE_FLOAT, "Ints": types.TYPE_INT64}
    # Fields are numbered from 1, and a name that ends in * repeats.
    messages: dict[str, dict[str, Any]] = {
        **{name: {"value*": kind} for name, kind in lists.items()},
        "Feature": {name.lower(): name for name in lists},
        "Entry": {"key": types.TYPE_STRING, "value": "Feature"},
        "Features": {"feature*": "Entry"},
        "Example": {"features": "Features"},
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            label = types.LABEL_REPEATED if field.endswith("*") else types.LABEL_OPTIONAL
            typed = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field.rstrip("*"), number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
