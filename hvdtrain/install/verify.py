"""Verifies an installed Horovod by a two-rank allreduce under its own launcher."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hvdtrain.errors import JobError
from hvdtrain.install.programs import started, tail

TIMEOUT_SECONDS = 180

_WORKER = """
import json, pathlib, torch, horovod.torch as hvd
if hvd.mpi_built():
    from mpi4py import MPI
hvd.init()
total = hvd.allreduce(torch.tensor([hvd.rank() + 1.0]), op=hvd.Sum, name="proof").item()
built = {"MPI": hvd.mpi_built(), "Gloo": hvd.gloo_built(), "NCCL": hvd.nccl_built()}
result = {"total": total, "backends": [name for name in built if built[name]]}
pathlib.Path(f"{hvd.rank()}.json").write_text(json.dumps(result))
"""


def verify_horovod() -> list[str]:
    """The backends that Horovod was built with. Raises JobError unless 1 + 2 makes 3 twice."""
    command = [sys.executable, "-m", "horovod.runner.launch", "-np", "2"]
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    env = {**os.environ, "PATH": path}
    with (
        tempfile.TemporaryDirectory() as folder,
        started([*command, sys.executable, "-c", _WORKER], env, Path(folder)) as process,
    ):
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise JobError(f"A two-rank allreduce hung for {TIMEOUT_SECONDS} s.") from None
        results = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    if process.returncode != 0:
        raise JobError(f"A two-rank allreduce failed:\n{tail(output, 25)}")
    if (totals := [result["total"] for result in results]) != [3, 3]:
        raise JobError(f"A two-rank allreduce of 1 and 2 gave {totals}, not 3 on both ranks.")
    return list(results[0]["backends"])
