"""Make Kaldi data folders of the Free Spoken Digit Dataset.

    git clone https://github.com/Jakobovski/free-spoken-digit-dataset fsdd
    python examples/digits/prepare.py fsdd/recordings OUT

OUT/train and OUT/test are its official split. OUT/strings_train and OUT/strings_test hold
strings of 2 to 6 digits, each joined from one speaker's recordings in that half.
"""

import random
import sys
from pathlib import Path

import numpy as np
import soundfile

WORDS = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]


def write_folder(folder: Path, utterances: dict[Path, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "wav.scp").write_text("".join(f"{file.stem} {file}\n" for file in utterances))
    (folder / "text").write_text("".join(f"{f.stem} {text}\n" for f, text in utterances.items()))


def write_strings(folder: Path, digits: dict[Path, str], rounds: int) -> None:
    """Use every recording once in each round."""
    folder.mkdir(parents=True, exist_ok=True)
    chance, strings = random.Random(0), {}
    for speaker in sorted({file.stem.split("_")[1] for file in digits}) * rounds:
        files = [file for file in digits if f"_{speaker}_" in file.name]
        chance.shuffle(files)
        while files:
            count = len(files) if len(files) < 7 else min(chance.randint(2, 6), len(files) - 2)
            chosen, files = files[:count], files[count:]
            joined = folder / f"{speaker}_{len(strings):05d}.wav"
            soundfile.write(joined, np.concatenate([soundfile.read(f)[0] for f in chosen]), 8000)
            strings[joined] = " ".join(digits[file] for file in chosen)
    write_folder(folder, strings)


def main(recordings: Path, out: Path) -> None:
    files = sorted(recordings.absolute().glob("[0-9]_*.wav"))
    if not files:
        sys.exit(f"{recordings} has no files such as 7_theo_0.wav. Name FSDD's recordings folder.")
    for name, is_test in (("train", False), ("test", True)):
        half = [file for file in files if (int(file.stem.split("_")[2]) < 5) == is_test]
        digits = {file: WORDS[int(file.name[0])] for file in half}
        write_folder(out / name, digits)
        write_strings(out.absolute() / f"strings_{name}", digits, rounds=2)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
