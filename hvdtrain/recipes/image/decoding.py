"""Open an image of any mode, upright, and put its values on a scale of 255."""

import functools
import io
import logging

import numpy as np
from PIL import ExifTags, Image, ImageOps

log = logging.getLogger(__name__)

_TAGS = ExifTags.Base
_SIGNED_INTEGERS, _WHITE_IS_ZERO = 2, 0


def open_image(data: bytes) -> Image.Image:
    """Open an image by its content, whatever its name says, turned as its EXIF says."""
    try:
        image = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise OSError("not an image of any known format") from None
    # Pillow turns a TIFF itself, and keeps no "exif" for it.
    if "exif" in image.info and image.getexif().get(_TAGS.Orientation, 1) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA") or is_deep(image)


def is_deep(image: Image.Image) -> bool:
    """Has it more than 8 bits? Pillow's `convert` would clip these, not scale them."""
    return image.mode == "F" or image.mode.startswith("I")


def converted(image: Image.Image, channels: int) -> Image.Image:
    """Return the image as L or RGB or, to keep a deep one's precision, as F from 0 to 255."""
    # Pillow reads signed bytes as unsigned, which is right for those from 0 up.
    if image.mode == "L" and _is_signed(image) and np.asarray(image).max() > 127:
        raise _unknown_scale("negative integers")
    if is_deep(image):
        return Image.fromarray(255 * unit_values(image))
    if image.mode == "LAB":  # Pillow has no direct way to grey
        image = image.convert("RGB")
    elif "transparency" in image.info or image.mode in ("LA", "PA", "RGBA"):
        image = _without_alpha(image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)


def eight_bit(image: Image.Image, channels: int) -> Image.Image:
    """Return the image as L or RGB."""
    if (image := converted(image, channels)).mode == "F":
        return converted(Image.fromarray(np.asarray(image).round().astype(np.uint8)), channels)
    return image


def unit_values(image: Image.Image) -> np.ndarray:
    """Return a deep image's values from 0 to 1."""
    tags, values = getattr(image, "tag_v2", {}), np.asarray(image).astype(np.float32)
    low, high = values.min(), values.max()
    # Resampling overshoots a little. NaN fails every comparison.
    if image.mode == "F" and low >= -0.01 and high <= 1.01:
        white = 1
    elif image.mode == "F" and low >= -0.1 * high and 1.01 < high <= 280:
        white = _assumed(255, "floats above 1")
    elif image.mode == "F":
        raise _unknown_scale(f"floats from {low:g} to {high:g}")
    elif image.mode != "I" or image.format in ("PNG", "PPM"):  # these two hold 16 bits
        white = 2 ** tags.get(_TAGS.BitsPerSample, (16,))[0] - 1
    elif low >= 0 and high < 2**16:
        white = _assumed(2**16 - 1, "signed or 32-bit integers")
    else:
        raise _unknown_scale(f"integers from {low:g} to {high:g}")
    values = (values / white).clip(0, 1)
    # Pillow inverts only those of up to 8 bits.
    return 1 - values if tags.get(_TAGS.PhotometricInterpretation) == _WHITE_IS_ZERO else values


@functools.cache  # to warn once
def _assumed(white: int, content: str) -> int:
    log.warning(
        f"In images that hold {content}, {white:,} is taken for white. If that is wrong, or some "
        "look nearly black, save them with unsigned 8 or 16 bits, or as floats from 0 to 1."
    )
    return white


def _is_signed(image: Image.Image) -> bool:
    return _SIGNED_INTEGERS in getattr(image, "tag_v2", {}).get(_TAGS.SampleFormat, ())


def _without_alpha(image: Image.Image) -> Image.Image:
    """Drop alpha, as torchvision does, unless the picture is in it alone, as with a drawn glyph."""
    *colours, alpha = np.array(image.getextrema())
    if alpha[0] == alpha[1] or any(low != high for low, high in colours):
        return image
    paper = "white" if np.mean(colours) < 128 else "black"
    return Image.alpha_composite(Image.new("RGBA", image.size, paper), image)


def _unknown_scale(content: str) -> OSError:
    return OSError(
        f"it holds {content}, so black and white are unknown; save it with unsigned 8 or 16 bits, "
        "or as floats from 0 to 1"
    )
