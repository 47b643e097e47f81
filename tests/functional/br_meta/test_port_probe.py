"""The quick check of Open vSwitch's ports, on a real database."""

import contextlib

import pytest

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovs.port_probe import PortProbe
from ovn_metadata.ovs.vswitch import Vswitch


def test_it_takes_the_slow_way_only_after_a_change_and_never_misses_one(host, need, monkeypatch):
    need("ovs-vswitchd")
    host.start_ovs()
    host.add_bridge("br0")
    database, slow = Vswitch(Remote((host.ovsdb.address,))).database, []
    catch_up = database.catch_up_with_server
    monkeypatch.setattr(database, "catch_up_with_server", lambda: slow.append(catch_up()))
    with contextlib.closing(database):
        database.start()
        database.wait_until_settled(20)
        probe = PortProbe(database)
        probe.catch_up()
        for change in [
            "add-port br0 p -- set Interface p type=internal",
            "set Interface p external_ids:iface-id=x",
            "set Interface p ofport_request=9",
            "del-port p",
        ]:
            host.vsctl(*change.split())
            slow.clear()
            for _ in range(3):
                probe.catch_up()
            assert len(slow) == 1, change
        with host.ovsdb.freeze(), pytest.raises(DatabaseError):
            probe.catch_up()
