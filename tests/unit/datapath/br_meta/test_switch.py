"""The br-meta switch, on a host that exists only in memory and can fail at any step."""

import dataclasses
import itertools
from types import SimpleNamespace

import pytest

from ovn_metadata.config import Flow
from ovn_metadata.datapath.br_meta import flow_mods, flow_tables, plain_bridge, switch
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE
from ovn_metadata.datapath.br_meta.listener import OUTER
from ovn_metadata.errors import HostError
from ovn_metadata.model import Attachment, Port
from ovn_metadata.sandbox.machine import wait

LINK = "meta-to-br0"


class Host:
    """Stands in for Open vSwitch's database, br-meta and the helper."""

    def __init__(self):
        self.ports = {name: SimpleNamespace(external_ids={}) for name in (OUTER, LINK)}
        self.links = lambda: [("br0", self.ports[LINK])]
        self.flows = {BRIDGE: {}, "br0": {}}  # by key
        self.exists = self.is_trusted = False
        self.steps, self.fails_at, self.resyncs = 0, None, []
        self.interface, self.wait_until_loaded = self.ports.get, lambda: None

    def start_agent(self, cidr="100.100.0.0/16"):
        config = SimpleNamespace(flow=Flow(cidr, "fa:16:ee:00:00:00", (), ()))
        self.switch = switch.MetaSwitch(SimpleNamespace(config=config, vswitch=self))
        return self.switch.resync(plain_bridge.is_plain, ())

    def serve(self, port, ofport=5, **changes):
        attachment = Attachment(f"br0:{ofport}", (port,))
        self.switch.enter([attachment.id], self.resyncs.append)
        plan = plain_bridge.plan(attachment, (8, 9), ())._replace(**changes)
        return self.switch.serve([plan], {attachment.id: []})[attachment.id]

    def stored(self):
        return {int(name.rpartition(".")[2]) for name in self.ports[LINK].external_ids}

    def step(self):
        assert self.flows[BRIDGE].keys() - {0} <= self.stored(), "flows without a stored lease"
        self.steps += 1
        if self.steps == self.fails_at:
            raise HostError("failed on purpose")

    def resync(self):
        return self.exists

    def build(self, labels):
        self.exists = self.is_trusted = True
        self.label({OUTER: labels})
        return []

    def steps_to_remove(self):
        return [self.flows[BRIDGE].clear, lambda: setattr(self, "exists", False)]

    def label(self, changes):
        self.step()
        for name, labels in changes.items():
            merged = self.ports[name].external_ids | labels
            self.ports[name].external_ids = {key: text for key, text in merged.items() if text}

    def change_flows(self, bridge, put=(), *, verify=(), drop=(), keep_only=None):
        self.step()
        flows = self.flows[bridge]
        for key in [key for key in flows if key in drop or key not in (keep_only or flows)]:
            del flows[key]
        changed = [*put, *(group for group in verify if flows.get(group[1]) != group)]
        flows.update({group[1]: group for group in changed})
        return [group[1] for group in changed], self.sizes(bridge).items()

    def count_flows(self, queries):
        return [sum(self.sizes(bridge).values()) for bridge, *_ in queries]

    def sizes(self, bridge):
        groups = (flow_mods.unpack(bridge, each, ["br0"]) for each in self.flows[bridge].values())
        return {group.key: len(flow_tables.render(group, self.switch.range)) for group in groups}


@pytest.fixture
def host(monkeypatch):
    host, tasks, make_task = Host(), [], switch.watcher.Task

    def recorded_task(job):
        tasks.append(make_task(job))
        return tasks[-1]

    monkeypatch.setattr(switch, "watcher", SimpleNamespace(Task=recorded_task))
    monkeypatch.setattr(switch, "MetaBridge", lambda *_: host)
    monkeypatch.setattr(switch, "WATCH_INTERVAL_S", 0.01)
    monkeypatch.setattr(flow_mods, "change_flows", host.change_flows)
    monkeypatch.setattr(switch.openflow, "count_flows", host.count_flows)
    host.start_agent()
    yield host
    for task in tasks:
        task.close()


def port(plug_id="first"):
    return Port("eth", "instance", "project", plug_id, ("fa:16:3e:00:00:01",))


def meta_ip(result):
    return min(key.address for key in result.entries)


def test_a_second_pass_and_a_restart_change_nothing(host):
    first = host.serve(port())
    assert (meta_ip(first), first.changes) == ("100.100.0.2", ["flows"])
    assert host.serve(port()) == first._replace(changes=[])
    assert host.start_agent() == {"br0:5"}
    assert host.serve(port()) == first._replace(changes=[])


def test_a_new_plug_gets_a_new_meta_ip_and_the_old_one_loses_its_flows_and_record(host):
    host.serve(port())
    assert meta_ip(host.serve(port("second"))) == "100.100.0.3"
    assert host.stored() == {3} and set(host.flows["br0"]) == set(host.flows[BRIDGE]) == {0, 3}


def test_a_plain_port_keeps_its_meta_ip_when_its_instance_becomes_known(host):
    waiting = dataclasses.replace(port(), instance="", project="", refusal="a typo")
    assert meta_ip(host.serve(waiting)) == meta_ip(host.serve(port()))


def test_a_lease_that_version_1_stored_with_its_owner_is_kept(host):
    before = host.serve(port(), by_owner=True)
    host.start_agent()
    assert host.serve(port()) == before._replace(changes=[])


@pytest.mark.parametrize("restarts", [False, True])
def test_whichever_step_fails_the_next_try_converges_and_reuses_no_meta_ip(host, restarts):
    for count in itertools.count(1):
        earlier = meta_ip(host.serve(port(f"before {count}")))
        host.fails_at = host.steps + count
        try:
            host.serve(port(f"after {count}"))
        except HostError:
            if restarts:
                host.start_agent()
        else:
            break
        assert meta_ip(host.serve(port(f"after {count}"))) != earlier
        [key] = host.stored()
        assert set(host.flows[BRIDGE]) == set(host.flows["br0"]) == {0, key}
    assert count > 5


def test_a_teardown_takes_as_many_steps_for_many_ports_as_for_one(host):
    def steps_to_release(ofports):
        for ofport in ofports:
            host.serve(port(), ofport)
        before = host.steps
        host.switch.release({f"br0:{ofport}": LINK for ofport in ofports}, ["br0"])
        assert not host.stored() and set(host.flows[BRIDGE]) == {0}
        return host.steps - before

    assert steps_to_release([1]) == steps_to_release(range(10, 40))


def test_lost_flows_are_noticed_and_put_back(host):
    host.serve(port())
    host.flows["br0"] = {}
    wait(lambda: None in host.resyncs, "a resync")
    assert host.serve(port()).changes == ["flows"] and set(host.flows["br0"]) == {0, 2}


def test_an_exhausted_range_fails_the_port_that_has_no_address_alone(host):
    host.start_agent("100.100.0.0/30")
    served = host.serve(port(), 1)
    assert "is exhausted" in str(host.serve(port(), 2).failure)
    assert host.serve(port(), 1).entries == served.entries
