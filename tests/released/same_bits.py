"""Train the default and each small recipe under train.exact, with COMMIT and with this checkout.

Prints both weights_sha256, and exits with 1 if any differ. It is no test, since bits are equal only
on one machine and until a fix moves them.

Against 4443638, las_small differs, since its speller adds in another order. So may mmi_small, where
the last bits of its float64 sums tip a float32's rounding.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from released import commit, corpora

RECIPES = ("default", "gnmt_small", "las_small", "mmi_small")


def paths(recipe, shared, folder):
    """Return where a recipe's data is from, and its overrides."""
    multi30k, fsdd = shared / "translation/multi30k", shared / "speech/fsdd.tar.gz"
    if recipe == "default":
        return "digits", []
    if recipe == "gnmt_small":
        if not multi30k.exists():
            return "made-up pairs", corpora.pairs(folder)[0]
        return "Multi30k", [f"data.train.path=[{multi30k}/train.en.gz,{multi30k}/train.de.gz]"]
    if not fsdd.exists():
        return "made-up speech", corpora.speech(folder)[0]
    with tarfile.open(fsdd) as archive:
        archive.extractall(folder, filter="data")
    prepare = commit.TESTS.parent / "examples/digits/prepare.py"
    subprocess.run([sys.executable, prepare, folder / "fsdd/recordings", folder], check=True)
    return "FSDD", [f"data.train.path={folder}/train"]


def trained(code, settings, ranks, folder):
    # A cache for each, or the second would train on the first's tokenizer and features.
    env = commit.environment(code, folder / "cache")
    run = folder / f"run-{ranks}"
    words = commit.command(code, [*settings, f"run.dir={run}"], ranks if ranks > 1 else None)
    done = subprocess.run(words, env=env, cwd=folder.parent, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{code} failed:\n{done.stdout}{done.stderr}")
    return json.loads((run / "summary.json").read_text())["weights_sha256"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", metavar="COMMIT")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--ranks", nargs="+", type=int, choices=(1, 2), default=[1])
    parser.add_argument("--steps", type=int, default=36, help="of a small recipe")
    parser.add_argument("--data", type=Path, default=commit.TESTS.parents[1] / "shared/data")
    args, differ = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch).resolve()
        old, new = commit.unpack(args.commit, scratch / "code"), commit.TESTS.parent
        for recipe in args.recipes:
            folder = scratch / recipe
            folder.mkdir()
            source, settings = paths(recipe, args.data.resolve(), folder)
            settings += ["train.exact=true", "cluster.device=cpu"]
            if recipe != "default":
                settings += [f"experiment={recipe}", f"train.max_steps={args.steps}"]
                settings += ["data.val=null"]
            for ranks in args.ranks:
                before = trained(old, settings, ranks, folder / "old")
                now = trained(new, settings, ranks, folder / "new")
                differ |= before != now
                verdict = "same" if before == now else "DIFFERENT"
                print(f"{recipe} on {source}, ranks={ranks}: {verdict}")
                print(f"  {before}  {args.commit}\n  {now}  this checkout", flush=True)
    return int(differ)


if __name__ == "__main__":
    sys.exit(main())
