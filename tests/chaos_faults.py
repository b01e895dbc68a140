"""The faults of tests/chaos.py. Each strikes a campaign's job, and returns what must follow."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from functools import partial

from harness import Job, command

HANG_TIMEOUT = 6
QUICKLY, AFTER_A_SILENCE = 20, HANG_TIMEOUT + 25


class Missed(Exception):
    """The run has finished first."""


@dataclass
class Outcome:
    """The job `ends` within that many seconds, with `report`; or it goes on, and took `seconds`."""

    report: str = ""
    ends: float = QUICKLY
    fails: bool = True
    lost: tuple = ()
    step: int = 0
    seconds: float = 0


def wait_for(campaign, condition, timeout=120):
    job = campaign.job
    job.until(lambda: condition() or "Finished at step" in job.output, timeout)
    if "Finished at step" in job.output:
        raise Missed


def training(campaign):
    """Wait for a moment of training. Returns the ranks, one of them, and its name in a report."""
    campaign.start_job()
    wait_for(campaign, lambda: "  loss " in campaign.job.output)
    time.sleep(0.6 * campaign.random.random())
    wait_for(campaign, lambda: True)
    rank = campaign.random.randrange(len(campaign.job_hosts))
    return campaign.job.ranks(), rank, named(campaign, rank)


def named(campaign, rank):
    return rf"Rank {rank} \({campaign.job_hosts[rank]}\)"


def rank_0s_run(campaign):
    return campaign.run_on(campaign.job_hosts[0])


def order(campaign, name):
    (file := campaign.orders / name).touch()
    campaign.repairs.callback(file.unlink, missing_ok=True)
    return file


def survived(campaign, text, start=None):
    """Wait until the job says `text` once more."""
    began, seen = time.monotonic(), start or len(campaign.job.output.split(text))
    wait_for(campaign, lambda: len(campaign.job.output.split(text)) > seen)
    return Outcome(ends=0, seconds=time.monotonic() - began)


def kill_when(campaign, process, sign):
    """Kill a process while `sign()` shows that it is in the middle of something."""
    while campaign.job.process.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            if sign():
                process.suspend()
                if sign():
                    return process.kill()
        process.resume()
    raise Missed


def kill(campaign):
    ranks, rank, name = training(campaign)
    ranks[rank].kill()
    return Outcome(f"{name} died")


def kill_rank_0_amid(pattern, campaign):
    ranks, folder = training(campaign)[0], rank_0s_run(campaign).path / "checkpoints"
    kill_when(campaign, ranks[0], lambda: any(folder.glob(pattern)))
    return Outcome(f"{named(campaign, 0)} died")


def kill_in_an_upload(campaign):
    ranks = training(campaign)[0]
    campaign.server.set_mode("slow")
    campaign.repairs.callback(campaign.server.set_mode, "")
    time.sleep(3 * campaign.random.random())

    def is_sending():  # a checkpoint is held open for that, and for nothing else
        folder = f"/proc/{ranks[0].pid}/fd"
        return any("/step-" in os.readlink(f"{folder}/{n}") for n in os.listdir(folder))

    kill_when(campaign, ranks[0], is_sending)
    return Outcome(f"{named(campaign, 0)} died")


def fresh_job(campaign):
    if campaign.job:
        with contextlib.suppress(Exception):
            campaign.job.ranks()[0].send_signal(signal.SIGUSR1)
        campaign.end_job(campaign.job.wait(120))
    campaign.start_job()
    count = len(campaign.job_hosts)
    return campaign.job.until(lambda: len(found := campaign.job.ranks()) == count and found)


def killed_early(campaign, rank):
    """Until the ranks have met, it is the launcher that tells."""
    host = campaign.job_hosts[rank]
    launcher = rf"rank {rank} with PID \d+ on node {host}\s+exited on\s+signal 9"
    return Outcome(f"{named(campaign, rank)} died|{launcher}", AFTER_A_SILENCE)


def kill_at_start_up(campaign):
    ranks = fresh_job(campaign)
    rank = campaign.random.randrange(len(ranks))
    time.sleep(4 * campaign.random.random())
    ranks[rank].kill()
    return killed_early(campaign, rank)


def kill_in_a_resume(campaign):
    """Between the first line and the first step: finding, fetching, reading and sharing it."""
    ranks = fresh_job(campaign)
    campaign.job.until("hvdtrain 0")
    rank = campaign.random.randrange(len(ranks))
    time.sleep(1.5 * campaign.random.random())
    ranks[rank].kill()
    return killed_early(campaign, rank)


def kill_in_a_restore(campaign):
    """Rank 0's disk is empty, and it dies while it fetches the run."""
    lose_disks([0], campaign, comes_back=True)
    campaign.end_job(campaign.job.wait(AFTER_A_SILENCE), lost=[0])
    campaign.repairs.close()
    ranks = fresh_job(campaign)
    scratch, job = rank_0s_run(campaign).path / ".incoming", campaign.job
    kill_when(campaign, ranks[0], lambda: scratch.exists() or "Run folder" in job.output)
    return killed_early(campaign, 0)


def freeze(campaign):
    ranks, rank, name = training(campaign)
    ranks[rank].suspend()
    return Outcome(f"{name} went silent", AFTER_A_SILENCE)


def ordered(name, report, campaign, fails=True):
    _, rank, who = training(campaign)
    file = order(campaign, f"{name}.{rank}")
    wait_for(campaign, lambda: not file.exists())
    return Outcome(report.replace("RANK", who), QUICKLY if fails else 60, fails)


def kill_a_worker(campaign):
    _, rank, name = training(campaign)
    campaign.job.workers(rank)[-1].kill()
    return Outcome(f"(?s){name} failed.*worker")


def stale_once(campaign):
    training(campaign)
    file, began = order(campaign, "stale once"), time.monotonic()
    wait_for(campaign, lambda: not file.exists())
    survived(campaign, "  val: ")
    return Outcome(ends=0, seconds=time.monotonic() - began)


def stale_for_good(campaign):
    _, rank, name = training(campaign)
    order(campaign, f"stale.{rank}")
    return Outcome(f"(?s){name} failed.*Stale file handle.*may be temporary", 40)


def nan_weights(campaign):
    training(campaign)
    saves = rank_0s_run(campaign).checkpoints
    step = int(saves[-1].name[5:]) + 12 if saves else 12
    order(campaign, f"nan.{step}")
    return Outcome(f"After step {step}, values in layers.0.weight .* diverged", step=step)


def fill_the_disk(place, text, campaign):
    ranks, rank, _ = training(campaign)
    ballast = campaign.cluster.path(campaign.job_hosts[place], campaign.disk / "ballast")
    campaign.repairs.callback(ballast.unlink, missing_ok=True)
    seen = campaign.job.output.count(text)

    def complains():
        with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
            file.write(bytes(2**24))
        return campaign.job.output.count(text) > seen

    wait_for(campaign, complains)
    ranks[rank].kill()
    return Outcome(f"(?s)(?=.*No space left)(?=.*{named(campaign, rank)} died)")


def cut_a_host(campaign):
    _, rank, name = training(campaign)
    campaign.cluster.cut(host := campaign.job_hosts[rank])
    campaign.repairs.callback(campaign.cluster.mend, host)
    return Outcome(f"{name} went silent", AFTER_A_SILENCE)


def lose_disks(places, campaign, comes_back=False):
    """The first of them is destroyed with its host. The next job may have to do without that."""
    training(campaign)
    hosts, run = [campaign.job_hosts[place] for place in places], rank_0s_run(campaign)

    def safe_step():
        backups = run.summary.get("backups", {}).items()
        return max(s or 0 for place, s in [("", 0), *backups] if place.split(":")[0] not in hosts)

    wait_for(campaign, safe_step)
    campaign.backed_up = safe_step()
    campaign.cluster.destroy(hosts[0], campaign.disk)
    campaign.repairs.callback(campaign.cluster.mend, hosts[0])
    if not comes_back and campaign.random.random() < 0.5:
        campaign.hosts.remove(hosts[0])
    for host in hosts[1:]:  # once the job has ended
        campaign.repairs.callback(campaign.cluster.sh, host, f"rm -rf {campaign.folder}")
    return Outcome(f"{named(campaign, places[0])} went silent", AFTER_A_SILENCE, lost=hosts)


def mirror_is(mode, text, campaign):
    """It gets a job of its own, since a job warns of its mirror only every ten minutes."""
    if campaign.job and "Warning: The mirror" in campaign.job.output:
        fresh_job(campaign)
    training(campaign)
    campaign.repairs.callback(campaign.server.set_mode, "")
    seen = len(campaign.job.output.split(text))
    campaign.server.set_mode(mode)
    outcome = survived(campaign, text, seen)
    campaign.server.set_mode("")
    run = rank_0s_run(campaign)
    step = run.summary["checkpoint"]
    wait_for(campaign, lambda: (run.summary["backups"].get(campaign.url) or 0) >= step)
    return outcome


def export(fault, campaign):
    """Of a live run, whose checkpoints come and go; from its folder or from the mirror."""
    training(campaign)
    run, cluster, host = rank_0s_run(campaign), campaign.cluster, campaign.job_hosts[0]
    wait_for(campaign, lambda: run.summary.get("backups", {}).get(campaign.url))
    source, disk = campaign.random.choice([campaign.folder, campaign.url]), cluster.private / "out"
    cluster.path(host, disk).mkdir()
    cluster.mount(host, disk, size="4k" if fault == "full" else "1m")
    campaign.repairs.callback(cluster.sh, host, f"umount {disk}; rmdir {disk}")
    if fault == "kill":
        order(campaign, "kill in an export")
    env = {"TOY_ORDERS": str(campaign.orders), **campaign.server.environment()}
    words = cluster.command(
        command("export", source, disk / "export"), host, os.path.dirname(__file__)
    )
    with Job(words, env=env) as job:
        result = job.wait(120)
    if fault == "full":
        result.refused("No space left on device", "Free some space")
    assert result.status in (2, -9) and not cluster.path(host, disk / "export").exists(), result
    return Outcome(ends=0, seconds=result.seconds)


_TOLD = "(?s)RANK failed at step.*the toy was told to fail"
FAULTS = {
    "kill": kill,
    "kill in a save": partial(kill_rank_0_amid, ".*.tmp/*"),
    "kill in a prune": partial(kill_rank_0_amid, "*/.pruned"),
    "kill in an upload": kill_in_an_upload,
    "kill at start-up": kill_at_start_up,
    "kill in a resume": kill_in_a_resume,
    "kill in a restore": kill_in_a_restore,
    "kill a worker": kill_a_worker,
    "freeze": freeze,
    "cut a host": cut_a_host,
    "exception": partial(ordered, "exception", _TOLD),
    "exception in an evaluation": partial(ordered, "exception in an evaluation", _TOLD),
    "kill in an evaluation": partial(ordered, "kill in an evaluation", "RANK died"),
    "stop in an evaluation": partial(
        ordered, "stop in an evaluation", r"Paused at step \d+ \(a signal\)", fails=False
    ),
    "stale handle, once": stale_once,
    "stale handle, for good": stale_for_good,
    "NaN weights": nan_weights,
    "fill rank 0's disk": partial(fill_the_disk, 0, "could not be written"),
    "fill the copy's disk": partial(fill_the_disk, 1, "cannot be written: No space"),
    "lose rank 0's host and disk": partial(lose_disks, [0]),
    "lose the copy's host and disk": partial(lose_disks, [1]),
    "lose both disks": partial(lose_disks, [0, 1]),
    "slow mirror": partial(mirror_is, "slow", "is falling behind"),
    "mirror down": partial(mirror_is, "down", "Warning: The mirror"),
    "full mirror": partial(mirror_is, "full", "The storage is full"),
    "kill in an export": partial(export, "kill"),
    "export to a full disk": partial(export, "full"),
}
