"""A rank of a job that stays alive, and runs the commands that `harness.KeptJob` sends it."""

import functools
import gc
import json
import os
import pkgutil
import socket
import sys

import config_cache

from hvdtrain.cli import job
from hvdtrain.distributed import software


def serve(address):
    # As hvdtrain.train does, so that the ranks meet only once. The commands import it after this.
    job.joined = functools.partial(job.joined, stay=True)
    job.import_torch()
    config_cache.install()
    software.installation = functools.cache(software.installation)  # it reads the whole package
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        for request in map(json.loads, connection.makefile()):
            for number, file in enumerate(request["output"], 1):
                os.dup2(descriptor := os.open(file, os.O_WRONLY | os.O_APPEND), number)
                os.close(descriptor)
            os.environ["HVDTRAIN_CACHE"] = request["cache"]
            sys.argv[1:] = request["arguments"]
            status = pkgutil.resolve_name(request["main"])(request["arguments"])
            sys.stdout.flush(), sys.stderr.flush()
            gc.freeze()  # or each run would walk what the earlier ones imported
            connection.sendall(str(status).encode())


if __name__ == "__main__":
    serve(sys.argv[1])
