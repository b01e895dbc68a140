"""`make check` catches one-line bugs in the engine."""

import sys

import pytest
from harness import execute, planted

pytestmark = [pytest.mark.accept, pytest.mark.timeout(900)]

BUGS = {
    "dropout is seeded by the rank": (
        "training/objective.py",
        "loaded.microbatch.place(piece)",
        "loaded.microbatch.epoch, self._world.rank",
    ),
    "the gradient is divided by the microbatches": (
        "training/parallel/replicated.py",
        'sum(totals["count"])',
        'len(totals["count"])',
    ),
    "an idle rank sends the last step's gradient": (
        "training/parallel/wire/plain.py",
        "return bucket.gradients()",
        "return bucket.flat",
    ),
    "the outer momentum is not loaded": (
        "training/parallel/local_sgd.py",
        'dict(state.get("momenta", {}))',
        "{}",
    ),
    "an overflow on the wire is not summed again": (
        "training/parallel/wire/fp16.py",
        "if was_half and not math.isfinite(largest):",
        "if False:",
    ),
    "a skipped step keeps its buffers": (
        "training/step.py",
        "if decision.skipped:\n            self.buffers.restore()",
        "if decision.skipped:\n            pass",
    ),
    "bf16 computes in fp16": (
        "training/precision.py",
        "else torch.bfloat16",
        "else torch.float16",
    ),
    "the schedule is a step ahead": (
        "training/optim/optimizer.py",
        "factor(progress.step, ",
        "factor(progress.step + 1, ",
    ),
    "a resume repeats a step's examples": (
        "data/plan/epochs.py",
        "position.epoch, index + 1, position.earlier",
        "position.epoch, index, position.earlier",
    ),
    "the EMA is left out of a checkpoint": (
        "cli/assembly.py",
        '"average": train_step.average',
        '"average": None',
    ),
}


def quick_tests(folder, edit):
    words = [sys.executable, "-m", "pytest", "-qx", "-m", "quick"]
    # In place of the checkout, which the project's settings would put first.
    words += ["-o", f"pythonpath=tests tests/recipes {folder}", "-p", "no:cacheprovider"]
    words += [f"--ignore={folder}" for folder in ("gpu", "install", "recipes")]
    return execute(words, 800, env={**planted(folder, *edit), "QUICK_START": "1"})


def test_a_harmless_edit_fails_none(tmp_path):
    result = quick_tests(tmp_path, ("training/loop.py", "The training loop.", "The loop."))
    assert result.status == 0, result.output


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_a_quick_test(tmp_path, bug):
    result = quick_tests(tmp_path, BUGS[bug])
    print(*(line for line in result.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))))
    assert result.status == 1 and " failed" in result.stdout, result.output
