"""Two hypervisors, each with an agent, on a southbound of three RAFT members."""

from pathlib import Path

import pytest

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.migration import MovableGuest
from ovn_metadata.sandbox.ports import Port
from tests.sandbox.agent import Agent
from tests.sandbox.cloud import Cloud, next_hop


def cluster_status(member):
    return member.appctl("cluster/status", member.database)


class ClusteredCloud(Cloud):
    """OVN whose southbound is a RAFT cluster of three `members`. `sb` is the first of them."""

    def __init__(self, host, election_s):
        self._timer = f"--election-timer={election_s * 1000}"
        super().__init__(host)

    def _start_southbound(self):
        self.members = [self.sb, self._southbound(2), self._southbound(3)]
        seed = f"{self.sb.address}.raft"
        for member in self.members:
            own = f"{member.address}.raft"
            self.host.run(
                f"ovsdb-tool {self._timer} create-cluster {member.file} {member.schema} {own}"
                if member is self.sb
                else f"ovsdb-tool join-cluster {member.file} {member.database} {own} {seed}"
            )
            member.start()
        wait(
            lambda: all("Status: cluster member" in cluster_status(each) for each in self.members),
            "the cluster to form",
        )
        return ",".join(member.address for member in self.members)


class Fleet:
    """The agents are configured, and not started."""

    def __init__(self, cloud, first_agent):
        self.cloud = cloud
        self.agents = [first_agent, Agent(cloud.add_chassis())]
        self.hosts = cloud.hosts

    def start(self, settings=None):
        for agent in self.agents:
            agent.start(settings)

    def boot(self, host, network=None, number=10):
        network = network or self.cloud.add_network()
        self.cloud.add_ports(port := Port([network.cidr(number)], network))
        return MovableGuest(port, host, next_hop=next_hop(port))

    def leader(self):
        running = [member for member in self.cloud.members if member.is_running()]
        [found] = wait(
            lambda: [each for each in running if "Role: leader" in cluster_status(each)],
            "a leader",
        )
        return found

    def start_on(self, agent, first, *others):
        """Start an agent with all these servers in its list, and see that it takes the first."""
        links = {Path(f"/run/ovn/link-{each.name}"): each.path for each in (first, *others)}
        for link in links:
            link.unlink(missing_ok=True)
        link, *later = links
        link.symlink_to(first.path)
        connected = agent.log().count("connected to OVN_Southbound")
        agent.start({"ovn.ovn_sb_connection": ",".join(f"unix:{each}" for each in links)})
        wait(lambda: agent.log().count("connected to OVN_Southbound") > connected, "a connection")
        for link in later:
            link.symlink_to(links[link])


@pytest.fixture
def election_s():
    """Large clouds set 16 s or more. A member that is cut off notices after one or two."""
    return 2


@pytest.fixture
def cloud(host, need, election_s):
    need("ovn-northd", "ovn-controller", "ovs-vswitchd", "ethtool")
    return ClusteredCloud(host, election_s)


@pytest.fixture
def fleet(cloud, agent):
    return Fleet(cloud, agent)
