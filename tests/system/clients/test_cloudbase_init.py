"""Real cloudbase-init, on Linux, reads the store and posts its password."""

import json
import sys
from pathlib import Path

from tests.unit.store.samples import KEY, OTHER_KEY


def boot(guest, hash_seed=0):
    script = Path(__file__).with_name("real_cloudbase_init.py")
    done = guest.in_root("env", f"PYTHONHASHSEED={hash_seed}", sys.executable, script)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_guest_with_an_rsa_key_among_others_always_posts_its_password(guest):
    private = guest.directory / "id_rsa"
    guest.run(["ssh-keygen", "-qt", "rsa", "-b", "2048", "-N", "", "-C", "", "-f", private])
    rsa = private.with_suffix(".pub").read_text().strip()
    guest.serve(f"report_boot: true\npublic_keys: [{KEY}, {OTHER_KEY}]", public_keys=rsa)
    for hash_seed in range(4):  # it takes its key out of a set
        assert guest.agent.tool("instance", "reset", guest.name).returncode == 0
        assert boot(guest, hash_seed)["hostname"] == guest.name
        done = guest.agent.tool("instance", "password", guest.name, "--key", private)
        assert done.stdout == "pässword 1\n", done.stderr
    installed = (guest.root / "home/.ssh/authorized_keys").read_text().splitlines()
    assert installed == [rsa, KEY, OTHER_KEY]


def test_the_operator_is_not_left_waiting_for_its_report(guest):
    guest.serve("report_boot: true")
    boot(guest)
    done = guest.agent.tool("instance", "wait", guest.name, "--timeout", "20")
    assert "it runs cloudbase-init, which sends no boot report" in done.stderr


def test_windows_gets_its_address_and_gateway_beside_what_it_cannot_set_up(guest):
    nic = {
        "mac": guest.mac,
        "addresses": ["10.0.0.10/32", "10.1.0.10/24"],
        "gateway": "10.0.0.1",
        "dns": "10.0.0.53",
        "vlans": {"id": 7, "addresses": "10.7.0.10/24"},
    }
    guest.serve(nics=nic, user_data="#ps1\ndir")
    assert boot(guest)["static"] == [["10.0.0.10", "32", "10.0.0.1", ["10.0.0.53"]]]
