"""A job's copies and mirror: choose them, say what they hold, and keep them up to date."""

import functools
import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.checkpoint.backup import hosts
from hvdtrain.checkpoint.backup.link import RemotePlace
from hvdtrain.checkpoint.backup.mirror_process import MirrorProcess
from hvdtrain.checkpoint.backup.place import FolderPlace, PlaceError
from hvdtrain.checkpoint.backup.uploader import Uploader
from hvdtrain.checkpoint.lineage import Holdings, Identity, all_forks, current, recency
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.config.schema import CheckpointConfig
from hvdtrain.config.urls import is_url
from hvdtrain.distributed.world import World
from hvdtrain.errors import MAY_PASS, JobError, UsageError
from hvdtrain.text import plural

log = logging.getLogger(__name__)


@dataclass
class Backup:
    """`holdings` is None if the place did not answer at the start, and `problem` says why."""

    key: str
    title: str
    place: RemotePlace
    holdings: Holdings | None = None
    problem: PlaceError | None = None
    is_written: bool = True

    def refusal(self, what: str, error: PlaceError) -> JobError:
        message = f"{self.title} {what}: {error}."
        if error.lasting:
            return UsageError(f"{message} Fix that, or change {self.key}.")
        return JobError(f"{message} {MAY_PASS}")


class Backups:
    """`open` and `close` are for every rank. On the others, the rest does nothing."""

    def __init__(self, world: World, folder: RunFolder, rules: CheckpointConfig) -> None:
        self._world, self._folder, self._rules = world, folder, rules
        self.places: list[Backup] = []
        self.keeps_copy = False
        self._uploaders: list[Uploader] = []
        self._keeper: hosts.Keeper | None = None
        self._notes: list[str] = []

    def open(self) -> None:
        """Find what the other hosts and the mirror hold. Rank 0 must have claimed the folder."""
        world, rules = self._world, self._rules
        disks = hosts.other_disks(world, self._folder)
        to_read: list[hosts.Disk] = []
        to_write: list[int] = []
        with world.fail_together():
            if world.rank == 0:
                own = FolderPlace(self._folder).look()
                run_id = self._open_mirror(own.identity.id) or _the_run_on(disks)
                to_read, to_write = self._choose(disks, own, run_id)
        if not disks:
            return
        ranks, keepers = world.broadcast_object(([d.rank for d in to_read], to_write))
        if ranks and (rules.copies > 1 or rules.mirror):
            places, self._keeper = hosts.connect(world, self._folder, ranks)
            self.keeps_copy = world.rank in keepers
            copies = [(places[disk.rank], disk) for disk in to_read]
            self.places[:0] = [  # before the mirror, since they are nearer
                Backup(
                    "checkpoint.copies",
                    f"The copy in {place.name}",
                    place,
                    disk.holdings,
                    is_written=disk.rank in keepers,
                )
                for place, disk in copies
            ]

    def begin(
        self, identity: Identity, is_new: bool, on_held: Callable[[str, int | None], None]
    ) -> None:
        """Claim the places. A new run is refused if one cannot be written."""
        for backup in self.places:
            if not backup.is_written:
                backup.place.close()
                continue
            noted = functools.partial(on_held, backup.place.name)
            uploader = Uploader(
                backup.title, backup.place, self._folder, identity, self._rules, noted
            )
            self._uploaders.append(uploader)
            try:
                if not backup.problem:
                    uploader.take_place()
            except PlaceError as error:
                if is_new:
                    raise backup.refusal("cannot be written", error) from error

    def start(self, good_until: int) -> None:
        """Begin to upload, once the folder has this job's records."""
        for note in self._notes:
            log.warning(note)
        if names := [backup.place.name for backup in self.places if backup.is_written]:
            log.info(f"Also kept in: {', '.join(names)}")
        for uploader in self._uploaders:
            uploader.start(good_until)

    def wake(self, good_until: int, saved: int | None = None) -> None:
        for uploader in self._uploaders:
            uploader.wake(good_until, saved)

    def steps(self) -> set[int]:
        return {step for uploader in self._uploaders for step in uploader.steps}

    def flush(self, newest_only: bool, seconds: float = math.inf) -> None:
        for uploader in self._uploaders:
            uploader.flush(newest_only, seconds / len(self._uploaders))

    def close(self) -> None:
        for uploader in self._uploaders:
            uploader.close()
        for backup in self.places:
            backup.place.close()
        if self._keeper:
            self._keeper.close()

    def _open_mirror(self, run_id: str | None) -> str | None:
        """Returns the run's id, as far as the folder or the mirror knows it."""
        if not (url := self._rules.mirror):
            return run_id
        if not is_url(path := url.removeprefix("file://")):
            url = os.path.abspath(os.path.expanduser(path))
        place = MirrorProcess(url)
        self.places.append(backup := Backup("checkpoint.mirror", f"The mirror {url}", place))
        try:
            backup.holdings = place.look()
        except PlaceError as error:
            backup.problem = error
            return run_id
        if not is_url(url):
            self._check_disk(Path(url))  # only now, since a stalled mount would hang this
        if run_id and backup.holdings.identity.id not in (None, run_id):
            raise UsageError(
                f"{backup.title} holds another run than {self._folder} does. Give each run a "
                "checkpoint.mirror of its own. To resume the mirror's run, use an empty run.dir."
            )
        return run_id or backup.holdings.identity.id

    def _check_disk(self, mirror: Path) -> None:
        folder = self._folder.path
        if mirror.resolve().is_relative_to(folder.resolve()):
            raise UsageError(
                f"checkpoint.mirror={mirror} is within the run folder, and would be lost with it. "
                "Name a folder on another disk, or a URL."
            )
        nearest = next(path for path in (mirror, *mirror.parents) if os.path.exists(path))
        if nearest.stat().st_dev == folder.stat().st_dev:
            self._notes.append(
                f"The mirror {mirror} is on the run folder's own disk, and would be lost with it. "
                "Is the other disk mounted?"
            )

    def _choose(
        self, disks: list[hosts.Disk], own: Holdings, run_id: str | None
    ) -> tuple[list[hosts.Disk], list[int]]:
        """Return the disks to connect to, and the ranks among them that keep a copy."""
        rules, first = self._rules, self._world.hosts[0]
        holders = [disk for disk in disks if run_id and disk.holdings.identity.id == run_id]
        if rules.copies == 1 and not rules.mirror:
            _require_run_on_first(holders, own, self._folder, first)
            if len(disks) == len(set(self._world.hosts)) - 1 > 0:
                self._notes.append(
                    f"The checkpoints are only on {first}'s disk, and would be lost with it. "
                    f"Set checkpoint.copies=2 to keep a copy on {disks[0].host}."
                )
            return [], []
        keepers: list[int] = []
        for disk in disks:
            if len(keepers) == rules.copies - 1:
                break
            if disk.problem or disk.holdings.identity.id not in (None, run_id):
                reason = disk.problem or f"{self._folder.path} holds another run there."
                self._notes.append(f"{disk.host} cannot keep a copy: {reason}")
            else:
                keepers.append(disk.rank)
        if len(keepers) < rules.copies - 1:
            self._notes.append(
                f"checkpoint.copies={rules.copies}, but this job's hosts have only "
                f"{plural(len(keepers) + 1, 'disk')} for the run folder. "
                "To keep a copy elsewhere, set checkpoint.mirror."
            )
        return [disk for disk in disks if disk in holders or disk.rank in keepers], keepers


def _the_run_on(disks: list[hosts.Disk]) -> str | None:
    """Return the run that other hosts have at the folder's path, where rank 0 has none."""
    holders = [disk for disk in disks if disk.holdings.manifests] or disks
    runs = {disk.holdings.identity.id: disk.host for disk in holders if disk.holdings.identity.id}
    if len(runs) > 1 and holders is not disks:
        raise UsageError(
            f"{' and '.join(runs.values())} hold different runs at run.dir. List the one that you "
            "mean first among the hosts, or choose another run.dir."
        )
    return next(iter(runs), None)


def _require_run_on_first(
    holders: list[hosts.Disk], own: Holdings, folder: RunFolder, first: str
) -> None:
    """Refuse to start afresh, or from further back, when another host has the run."""
    forks = all_forks([own, *(disk.holdings for disk in holders)])

    def latest(holdings: Holdings) -> tuple[int, int, bool]:
        return max(map(recency, current(holdings.manifests, forks).values()), default=(0, 0, False))

    ahead = max(holders, key=lambda disk: latest(disk.holdings), default=None)
    if ahead and latest(ahead.holdings) > latest(own):
        host, step = ahead.host, latest(own)[1]
        has = f"has an older state of it, at step {step}" if step else "does not have it"
        raise UsageError(
            f"The run is in {host}:{folder.path}, at step {latest(ahead.holdings)[1]}, but rank 0 "
            f"is on {first}, which {has}. List {host} first among the hosts, or add "
            "checkpoint.copies=2, which fetches it."
        )
