"""Meta IPs: their range, who has which, and how that is stored."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.config import Flow
from ovn_metadata.datapath.br_meta import pool
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.pool import QUARANTINE_S, Lease, MetaPool, lease_for
from ovn_metadata.errors import InputError
from ovn_metadata.model import Address, Port

MAC = "fa:16:3e:00:00:01"


def meta_range(cidr="100.100.0.0/16", mac="fa:16:ee:00:00:00"):
    return MetaRange(Flow(cidr, mac, (), ()))


def lease(name):
    return Lease(f"attachment-{name}", "0" * 16, str(name))


class World:
    def __init__(self, size):
        self.now, self.connected = 0.0, set()
        self.pool = MetaPool(range(2, 2 + size), lambda: self.connected, lambda: self.now)

    def take(self, name):
        self.pool.take([lease(name)])
        return self.pool.held(lease(name).attachment).get(lease(name))


@pytest.mark.parametrize(
    "cidr, first, last",
    [
        ("100.100.0.0/16", "100.100.0.2", "100.100.255.254"),
        ("100.64.3.4/30", "100.64.3.6", "100.64.3.6"),
        ("172.31.254.0/23", "172.31.254.2", "172.31.255.254"),
        ("10.0.0.0/8", "10.0.0.2", "10.0.255.254"),
    ],
)
def test_a_range_yields_its_addresses_but_for_the_first_two_and_the_last(cidr, first, last):
    meta = meta_range(cidr)
    assert (meta.ipv4(meta.keys[0]), meta.ipv4(meta.keys[-1])) == (first, last)
    assert (meta.key_of(first), meta.key_of(last)) == (meta.keys[0], meta.keys[-1])
    assert meta.key_of(meta.next_hop_ipv4) is meta.key_of("192.0.2.2") is meta.key_of("x") is None


def test_all_three_addresses_end_in_the_key():
    meta = meta_range()
    assert meta.ips(0x0A0B) == ("100.100.10.11", "fe80:ffff:a9fe:a9fe::a0b")
    assert meta.mac(0x0A0B) == "fa:16:ee:00:0a:0b"


@pytest.mark.parametrize(
    "options, complaint",
    [
        ({"cidr": "100.100.0.0/31"}, "no room"),
        ({"cidr": "127.1.0.0/16"}, "must not overlap 127"),
        ({"cidr": "169.254.0.0/16"}, "must not overlap 169.254.169.254"),
        ({"cidr": "239.0.0.0/24"}, "must not overlap 224"),
        ({"mac": "01:00:5e:00:00:00"}, "not a unicast"),
        ({"mac": "00:00:00:00:00:00"}, "not a unicast"),
    ],
)
def test_a_range_that_cannot_work_is_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        meta_range(**options)


def test_a_lease_outlasts_a_new_address_but_no_new_owner_and_no_replug():
    port = Port("p", "instance", "project", "row", (MAC,))
    before = lease_for("attachment", port, MAC)
    moved = dataclasses.replace(port, addresses=(Address("10.0.0.9", MAC),))
    assert lease_for("attachment", moved, MAC) == before
    for field in ("name", "instance", "project", "plug_id"):
        assert lease_for("attachment", dataclasses.replace(port, **{field: "other"}), MAC) != before


def test_a_freed_key_is_the_last_choice_and_waits_for_its_quarantine_and_its_connections():
    world = World(2)
    assert world.take("a") == world.take("a") == 2
    world.pool.free(lease("a"))
    assert world.take("b") == 3
    world.now = QUARANTINE_S - 0.1
    assert world.take("c") is None
    world.now, world.connected = QUARANTINE_S, {2}
    assert world.take("c") is None
    world.connected = set()
    assert world.take("c") == 2


def test_after_a_restart_a_key_that_was_used_counts_as_just_freed():
    world = World(4)
    world.pool.restore({3: lease("a")}, issued=3)
    assert [world.take(name) for name in "abc"] == [3, 5, None]
    world.now = QUARANTINE_S
    assert [world.take(name) for name in "cde"] == [2, 4, None]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["toggle", "wait", "restart"]), st.integers(0, 5))))
def test_no_key_has_two_holders_within_one_quarantine(steps):
    world, holders, freed_at = World(3), {}, {}
    for step, number in steps:
        if step == "wait":
            world.now += number * QUARANTINE_S / 4
        elif step == "restart":
            issued, now, world = world.pool.issued, world.now, World(3)
            world.now = now
            world.pool.restore({key: lease(name) for name, key in holders.items()}, issued)
        elif number in holders:
            world.pool.free(lease(number))
            freed_at[holders.pop(number)] = world.now
        elif key := world.take(number):
            assert key not in holders.values()
            assert world.now >= freed_at.get(key, -QUARANTINE_S) + QUARANTINE_S
            holders[number] = key
        assert world.pool.keys() == set(holders.values())


def test_the_stored_form_is_stable_and_holds_any_port_name():
    meta, stored = meta_range(), Lease("br0:5", "0123456789abcdef", "a name\nwith = anything")
    label = pool.labels(meta, {stored: 2})
    text = f"1 fa:16:ee:00:00:02 br0:5 0123456789abcdef {stored.port}"
    assert label == {"ovn-metadata:lease:100.100.0.2": text}
    assert pool.read_leases(meta, [label, {"iface-id": "x"}]) == {2: stored}
    assert pool.read_issued(meta, pool.issued_label(meta, 7)) == 7


def test_what_is_stored_twice_garbled_or_for_another_range_is_not_believed():
    meta, other = meta_range(), meta_range("100.100.0.0/24")
    label = pool.labels(meta, {lease("a"): 2})
    [(key, text)] = label.items()
    for links in ([label, label], [{key: "1"}], [{key: f"2{text[1:]}"}], [{f"{key}x": text}]):
        assert pool.read_leases(meta, links) == {}
    assert pool.read_issued(other, pool.issued_label(meta, 7)) is None
    assert pool.read_issued(meta, {}) is None
