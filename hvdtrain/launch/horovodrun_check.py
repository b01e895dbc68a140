"""`horovodrun-check`: the program that our horovodrun runs before it starts ranks on other hosts.

install/patches/launcher/6-check-program.patch states what the two expect of each other.
"""

import os
import sys

from hvdtrain.launch import host_checks


def main() -> None:
    if len(sys.argv) < 3 or not (sys.argv[2] or "0").isdecimal():
        sys.exit("horovodrun runs this program itself. To check hosts, run: hvdtrain doctor")
    hosts, port = sys.argv[1:3]
    before = dict(os.environ)
    host_checks.require(hosts.split(","), int(port) if port else None)
    for name, value in os.environ.items() - before.items():
        print(f"{name}={value}")
