"""A watching copy plans only what a change concerns, and misses nothing."""

import contextlib
import cProfile
import pstats
import random

from bench import northbound_rows
from ovn_metadata.ovn.northbound import plan
from ovn_metadata.ovn.northbound.replica import Replica
from ovn_metadata.sandbox.machine import SandboxError
from tests.functional.northbound.operator import MD

# Of the fields, s and t are switches, r a router, n a subnet, h a host in it, and d a DHCP row.
EDITS = [
    "ls-add {s}\nset Logical_Switch {s} other_config:subnet=10.{n}.0.0/24\nlsp-add {s} {s}-vm",
    "--may-exist lr-add {r}\nlrp-add {r} {r}-{s} 02:00:00:00:00:01 10.{n}.0.1/24",
    "--may-exist lsp-add {s} {s}-up\nlsp-set-type {s}-up router\n"
    "lsp-set-options {s}-up router-port={r}-{s}",
] * 4 + [
    "ls-del {s}",
    "lr-del {r}",
    "lrp-del {r}-{s}",
    "lsp-del {s}-vm",
    "--may-exist lsp-add {s} {s}-vm\nlsp-set-dhcpv4-options {s}-vm {d}",
    "set Logical_Switch_Port {s}-vm 'addresses=\"02:00:00:00:00:09 10.{n}.0.{h}\"'",
    "set Logical_Switch {s} external_ids:ovn-metadata=off",
    "clear Logical_Switch {s} external_ids",
    "set Logical_Router {r} options:chassis=hv",
    "set Logical_Router {r} 'external_ids:\"neutron:router_name\"=x'",
    "clear Logical_Router {r} external_ids options",
    "set Logical_Router_Port {r}-{s} networks=10.{n}.0.1/16",
    "set Logical_Router_Port {r}-{s} networks=10.{n}.0.1/24 options:route_table=blue",
    "lrp-set-enabled {r}-{s} disabled",
    "lr-nat-add {r} dnat_and_snat 10.{n}.0.{h} 192.168.0.{h}",
    "lr-nat-del {r}",
    "lr-route-add {r} 10.9.{h}.0/24 10.{n}.0.{h}",
    f"lr-policy-add {{r}} 5 'ip4.dst == {MD}' drop",
    "lr-policy-del {r}",
    "lr-route-del {r}",
    "--may-exist lb-add lb 10.{n}.0.{h}:80 10.0.0.5:80\n--may-exist lr-lb-add {r} lb",
    "set Load_Balancer lb 'ip_port_mappings:10.0.0.5=\"{t}-vm:10.{n}.0.{h}\"'",
    "lb-del lb",
    "set DHCP_Options {d} options:router=10.{n}.0.{h}",
]


def afresh(connection):
    with connection.database.read() as tables:
        return Replica(tables, plan.SYNC).plan()


def test_after_any_edits_it_plans_what_a_new_copy_would(nb):
    chance, connection, seen = random.Random(7), nb.connect(), set()
    dhcp = [nb.dhcp(f"10.{subnet}.0.0/24") for subnet in range(2)]
    for _ in range(300):
        s, t = (f"sw{chance.randrange(3)}" for _ in "st")
        r, n, h = f"r{chance.randrange(2)}", chance.randrange(3), chance.randrange(253, 255)
        edit = chance.choice(EDITS).format(s=s, t=t, r=r, n=n, h=h, d=chance.choice(dhcp))
        with contextlib.suppress(SandboxError):  # it names a row that is missing, or there
            nb.ctl(edit)
        connection.database.catch_up_with_server()
        found, wanted = connection.preview(), afresh(connection)
        assert (found.changes, found.problems) == (wanted.changes, wanted.problems), edit
        if chance.random() < 0.7:
            seen |= {(each.action, each.item) for each in connection.commit().changes}
            assert afresh(connection).changes == [], edit
    items = ("localport", "route", "policy")
    assert seen >= {(action, item) for action in ("add", "remove") for item in items}


def test_a_change_costs_the_same_on_a_router_with_ten_times_the_switches(nb):
    def calls_for(operations):
        nb.database.transact(*operations)
        connection.database.catch_up_with_server()
        with cProfile.Profile() as profile:
            changes = connection.preview().changes
        connection.converge()
        return len(changes), pstats.Stats(profile).total_calls

    nb.ctl("lr-add r")
    connection, costs = nb.connect(), []
    for numbers in (range(20), range(21, 200)):
        calls_for([each for n in numbers for each in northbound_rows.routed_switch("r", n)])
        last = numbers.stop
        edits = [northbound_rows.routed_switch("r", last), northbound_rows.guest_port(last, 11)]
        costs.append([calls_for(each) for each in [*edits, northbound_rows.floating_ip("r", last)]])
    for (few_changes, few), (changes, many) in zip(*costs, strict=True):
        assert changes == few_changes and many < 1.2 * few
    assert len(nb.policies()) == 202
