"""Start jobs on the test cluster."""

from harness import TESTS, Job, command


def on_hosts(*arguments, slots=1, hosts=("server2", "server3", "server4")):
    listed = ",".join(f"{host}:{slots}" for host in hosts)
    return ["horovodrun", "-np", slots * len(hosts), "-H", listed, *command(*arguments)]


def start(cluster, words, cwd=TESTS, env=None):
    return Job(cluster.command(words, cwd=cwd), env=env)


def finish(cluster, words, timeout=180, **options):
    with start(cluster, words, **options) as job:
        return job.wait(timeout)
