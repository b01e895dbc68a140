"""Decode a JPEG only as far down as a crop reaches."""

import io
from typing import Any

from PIL import Image

# The markers of a sequential frame, of a scan and of the file's end (ITU T.81, table B.1).
_SEQUENTIAL, _SCAN, _END = (0xC0, 0xC1), 0xDA, b"\xff\xd9"
# A row's colours are interpolated from the rows of chroma around it.
_CHROMA_ROWS = 2


def upper_part(image: Image.Image, rows: int) -> Image.Image:
    """Return an image with the same first `rows` rows, which may lack those below.

    It is the image itself, unless that is a sound, sequential JPEG that is yet to be decoded.
    """
    jpeg: Any = image
    rows += _CHROMA_ROWS
    if image.format != "JPEG" or rows >= image.height or not jpeg.tile:
        return image
    if not isinstance(jpeg.fp, io.BytesIO):
        return image
    data = bytearray(jpeg.fp.getvalue())
    # A file that is cut short must be refused wherever the crop falls.
    if not data.endswith(_END) or (place := _height_field(data)) is None:
        return image
    # Told that the frame is lower, libjpeg stops there, and skips to the file's end.
    scale = jpeg.decoderconfig[0] if jpeg.decoderconfig else 1  # as `draft` has set it
    data[place : place + 2] = (rows * scale).to_bytes(2, "big")
    decoder, _, _, modes = jpeg.tile[0]
    try:
        return Image.frombytes(
            image.mode, (image.width, rows), data, decoder, *modes, *jpeg.decoderconfig
        )
    except ValueError:  # a full decode says what is wrong
        return image


def _height_field(data: bytearray) -> int | None:
    """Step from one segment to the next, since a thumbnail inside one has a frame too."""
    place = 2
    while place + 7 <= len(data) and data[place] == 0xFF and data[place + 1] not in (0xFF, _SCAN):
        if data[place + 1] in _SEQUENTIAL:
            return place + 5
        place += 2 + int.from_bytes(data[place + 2 : place + 4], "big")
    return None
