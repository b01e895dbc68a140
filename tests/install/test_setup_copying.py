"""`hvdtrain setup cluster=...`. tests/cluster/ copies to real hosts."""

import json

from hvdtrain.distributed import software
from hvdtrain.install import copy_environment, verify


def test_the_script_sent_to_hosts_verifies_horovod_and_reports_the_software(monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(verify, "verify_horovod", lambda: calls.append("verified"))
    exec(copy_environment._REPORT, {})
    assert calls and json.loads(capsys.readouterr().out) == software.installation()
