"""Keep one place up with the run folder, from a thread. Nothing here waits for it but `flush`."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable

from hvdtrain.activity import activity
from hvdtrain.checkpoint.backup.link import RemotePlace, as_place_error
from hvdtrain.checkpoint.backup.place import PlaceError, records_in, twin_of
from hvdtrain.checkpoint.directory import CheckpointDirectory
from hvdtrain.checkpoint.lineage import Holdings, Identity, current
from hvdtrain.checkpoint.manifest import DamagedError, Files, Manifest, digest, opened
from hvdtrain.checkpoint.retention import best_of, retained
from hvdtrain.checkpoint.run_folder import MEDIA, SUMMARY, TENSORBOARD, RunFolder
from hvdtrain.config.schema import CheckpointConfig
from hvdtrain.text import duration

log = logging.getLogger(__name__)

# Between looks when nothing is new, which keep its summary fresh; and the longest between retries.
_IDLE_SECONDS = 30
# It is behind once two saves wait, the first for this long. That is said again this often.
_BEHIND_SECONDS, _REMINDER_SECONDS = 5, 600
# At the job's end, how long an upload may show no progress: a sound one, and one that was failing.
_LAST_WAIT_SECONDS, _LAST_RETRY_SECONDS = 90, 10
# Files of logged images travel whole. From this size they wait until they have grown this much.
_BULKY_BYTES, _BULKY_GROWTH = 16 << 20, 1.25


class TakenError(PlaceError):
    """The place is another run's, or a later job's."""


class Uploader:
    """`title` names the place in a sentence. `on_held` gets its newest step when that changes."""

    def __init__(
        self,
        title: str,
        place: RemotePlace,
        folder: RunFolder,
        identity: Identity,
        rules: CheckpointConfig,
        on_held: Callable[[int | None], None],
    ) -> None:
        self.title, self._place, self._folder = title, place, folder
        self._identity, self._rules, self._on_held = identity, rules, on_held
        self._store = CheckpointDirectory(folder.path, identity.id or "")
        self.steps: list[int] = []
        self._good_until, self._newest_only, self._sent_newest = 0, False, False
        # The records as they were sent, and the checkpoints that cannot be.
        self._sent: dict[str, tuple[int, int]] = {}
        self._damaged: set[str] = set()
        # Calls of `wake` so far, and how many of them have been served.
        self._asked, self._served = 1, 0
        self._waiting: dict[int, float] = {}
        self._failures, self._reason, self._warned, self._was_failing = 0, "", -math.inf, False
        self._has_begun, self._is_closed, self._progressed = False, False, time.monotonic()
        self._is_ending = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="uploader", daemon=True)
        place.on_progress = self._note_progress

    def take_place(self) -> Holdings:
        """Look at the place, and claim it unless this job has. Raises a `PlaceError`."""
        held, mine = self._place.look(), self._identity
        if held.identity.id not in (None, mine.id):
            raise TakenError("it holds another run", lasting=True)
        if held.identity.succeeds(mine):
            raise TakenError("a later job of this run has taken it over", lasting=True)
        if not self._has_begun or held.identity.token != mine.token:
            self._sent.clear()
            self._place.begin(mine)
            self._has_begun, held = True, self._place.look()
        self._note_held(sorted(current(held.manifests, mine.forks)))
        return held

    def start(self, good_until: int) -> None:
        self._good_until = good_until
        self._woken.set()
        self._thread.start()

    def wake(self, good_until: int, saved: int | None = None) -> None:
        """The folder has changed. `saved` is the step of a new checkpoint."""
        self._good_until, self._asked, now = good_until, self._asked + 1, time.monotonic()
        if not self._failures:
            self._woken.set()
        if saved is None or not self._thread.is_alive():
            return
        waiting = {s: t for s, t in self._waiting.items() if s > max(self.steps, default=0)}
        self._waiting = {saved: now} | waiting
        if len(self._waiting) > 2 and (lag := now - min(waiting.values())) > _BEHIND_SECONDS:
            cause = "uploads take longer than the time between saves"
            if (silence := min(now - self._progressed, lag)) > lag / 2:
                cause += f", and it has not answered for {duration(silence)}"
            cause = self._reason or cause
            self._warn(
                f"{self.title} is falling behind ({cause}). {self._lag(saved)}, and has lacked "
                f"the next checkpoint for {duration(lag)}. Training goes on, and the newest "
                "checkpoint is uploaded first."
            )

    def flush(self, newest_only: bool, seconds: float = math.inf) -> None:
        """Wait until the place has everything, or has failed again. A time limit makes it quiet."""
        self._newest_only, failures, start = newest_only, self._failures, time.monotonic()
        self._is_ending = True
        self._asked = asked = self._asked + 1
        self._progressed, is_said = start, math.isfinite(seconds)
        self._woken.set()
        while self._thread.is_alive() and self._served < asked and self._failures < failures + 2:
            now, limit = time.monotonic(), _LAST_RETRY_SECONDS if failures else _LAST_WAIT_SECONDS
            if now - self._progressed > limit or now - start > seconds:
                break
            if now - start > 3 and not is_said:
                is_said = True
                log.info(
                    f"{self.title} is still receiving the last checkpoint; the local one is safe."
                )
            if self._failures:
                self._woken.set()
            activity.progress_count += 1
            time.sleep(0.01)
        if self._served < asked and self._thread.is_alive() and math.isinf(seconds):
            lag = self._lag(max(self._store.steps(), default=0))
            log.warning(
                f"{self.title} is not up to date ({self._reason or 'it does not answer'}). {lag}. "
                "Run the same command again to bring it up to date."
            )

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def _run(self) -> None:
        while True:
            backoff = 2 ** min(self._failures, 10) / 2 if self._failures else math.inf
            self._woken.wait(min(backoff, _IDLE_SECONDS))
            self._woken.clear()
            if self._is_closed:
                return
            try:
                while self._round():
                    pass
            except TakenError as error:
                log.warning(f"{self.title} is no longer written to: {error}. Training goes on.")
                return
            except Exception as error:
                self._note_failure(as_place_error(error))

    def _round(self) -> bool:
        """Send one checkpoint, if any is missing. Returns whether there was one."""
        asked, held = self._asked, self.take_place()
        local = self._store.own()
        keep = retained(local, self._rules, self._good_until)
        there = {digest(manifest) for manifest in held.manifests} | self._damaged
        missing = [step for step in sorted(keep, reverse=True) if digest(local[step]) not in there]
        if (step := self._choose(missing, local)) is not None:
            self._send(step, local[step], held)
        else:
            self._send_records(everything=asked > self._served or not self._sent)
        if step is not None or asked > self._served:
            self._place.prune(self._rules, self._good_until, sorted(keep))
        self._failures, self._reason = 0, ""
        if step is None:
            self._served = asked
        return step is not None

    def _choose(self, missing: list[int], local: dict[int, Manifest]) -> int | None:
        """The newest goes first, but takes turns with those that are kept for good."""
        newest, every = max(local, default=0), self._rules.keep_every
        lasting = [s for s in missing if s == best_of(local) or (every and s % every == 0)]
        if self._newest_only:
            missing = lasting = [step for step in missing if step == newest]
        is_their_turn = self._sent_newest or newest not in missing
        step = next(iter(lasting if lasting and is_their_turn else missing), None)
        self._sent_newest = step == newest
        return step

    def _send(self, step: int, listed: Manifest, held: Holdings) -> None:
        try:
            with opened(self._store.path(step)) as (manifest, files):
                # Now, so that they reach as far as it does.
                self._send_records(everything=True, with_bulky=False)
                recent = [m for m in held.manifests if m.get("job") == self._identity.job]
                new = {n: f for n, f in files.items() if not twin_of(manifest, n, recent)}
                with contextlib.suppress(PlaceError, DamagedError):
                    if new != files:
                        return self._place.add(manifest, new)
                self._place.add(manifest, files)
        except DamagedError as error:
            if self._store.own().get(step) == listed:  # otherwise it has been pruned or amended
                self._damaged.add(digest(listed))
                log.warning(f"The checkpoint of step {step} is damaged on this host: {error}.")

    def _send_records(self, everything: bool, with_bulky: bool = True) -> None:
        changed: Files = {}
        stamps = {}
        for name, path in records_in(self._folder.path).items():
            stamps[name] = (status := path.stat()).st_size, status.st_mtime_ns
            if name.partition("/")[0] in (MEDIA, TENSORBOARD) and status.st_size > _BULKY_BYTES:
                has_grown = status.st_size > _BULKY_GROWTH * self._sent.get(name, (0,))[0]
                if not (with_bulky and (has_grown or self._is_ending)):
                    continue
            if stamps[name] != self._sent.get(name) and (everything or name == SUMMARY):
                changed[name] = path
        if changed:
            self._place.add_records(changed)
            self._sent |= {name: stamps[name] for name in changed}

    def _note_progress(self) -> None:
        self._progressed = time.monotonic()

    def _note_held(self, steps: list[int]) -> None:
        before, self.steps = self.steps, steps
        if steps[-1:] == before[-1:]:
            return
        self._on_held(max(steps, default=None))
        if self._was_failing and steps:
            self._was_failing, self._warned = False, -math.inf
            log.info(f"{self.title} works again, and has step {steps[-1]:,}.")

    def _note_failure(self, error: PlaceError) -> None:
        self._failures, self._reason = self._failures + 1, str(error)
        if self._failures > 1 and not self._is_closed:  # one may be a hiccup
            if not self._was_failing:
                self._was_failing, self._warned = True, -math.inf
            with contextlib.suppress(OSError):
                self._warn(
                    f"{self.title} cannot be written: {error}. "
                    f"{self._lag(max(self._store.steps(), default=0))}. "
                    "Training goes on, and the upload is tried again."
                )

    def _lag(self, newest: int) -> str:
        has = f"step {self.steps[-1]:,}" if self.steps else "no checkpoint that this job knows of"
        return f"It has {has}" + f", but the run is saved at step {newest:,}" * bool(newest)

    def _warn(self, message: str) -> None:
        if (now := time.monotonic()) - self._warned > _REMINDER_SECONDS:
            self._warned = now
            log.warning(message)
