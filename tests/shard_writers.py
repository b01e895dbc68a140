"""Write shards, byte by byte as the formats' own documents describe them."""

import io
import struct
import tarfile


def _crc(data):
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _field(tag, content):
    return bytes([tag]) + _varint(len(content)) + content


def record(features, packed=True):
    """Return a framed Example. A value is bytes, a list of floats, or whole numbers."""
    entries = b""
    for key, value in features.items():
        if isinstance(value, bytes):
            feature = _field(0x0A, _field(0x0A, value))
        elif isinstance(value, list):
            feature = _field(0x12, _field(0x0A, struct.pack(f"<{len(value)}f", *value)))
        else:
            number = b"".join(map(_varint, value if isinstance(value, tuple) else [value]))
            feature = _field(0x1A, _field(0x0A, number) if packed else b"\x08" + number)
        entries += _field(0x0A, _field(0x0A, key.encode()) + _field(0x12, feature))
    payload = _field(0x0A, entries)
    length = struct.pack("<Q", len(payload))
    return length + _crc(length) + payload + _crc(payload)


def tfrecord(examples, first_label=0, packed=True):
    return b"".join(
        record({"image/encoded": image, "image/class/label": label + first_label}, packed)
        for image, label in examples
    )


def tar(examples):
    return tar_of(
        (f"set/{number}.{suffix}", data)
        for number, (image, label) in enumerate(examples)
        for suffix, data in (("JPG", image), ("cls", f"{label}\r\n".encode()))
    )


def tar_of(members):
    """Each member is a name with its bytes or, for a hard link, another member's name."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.LNKTYPE, data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()
