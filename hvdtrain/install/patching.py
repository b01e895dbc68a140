"""Applies the files in patches/ to Horovod's source. Each opens with its reason."""

from pathlib import Path

import patch_ng

from hvdtrain.errors import JobError

PATCHES = Path(__file__).with_name("patches")


def patch_files() -> list[Path]:
    """In the order of applying: a patch's line numbers count on those before it in its folder."""
    return sorted(PATCHES.glob("*/[!.]*.patch"))


def diff_of(patch: Path) -> str:
    """The patch without the description above it."""
    text = "\n" + patch.read_text(encoding="utf-8")
    return text[text.find("\n--- ") + 1 :]


def apply_patches(source: Path) -> None:
    """Patch the unpacked source in place. Every hunk must match, at its own line number."""
    for patch in patch_files():
        parsed = patch_ng.fromstring(diff_of(patch).encode())
        if not (parsed and parsed.apply(strip=1, root=str(source))):
            raise JobError(
                f"{patch} does not apply to Horovod's source. Reinstall hvdtrain or, if you have "
                "changed a patch, make this one again with `diff -u` on top of those before it."
            )
