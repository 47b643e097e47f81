"""First boots by both generations of cloud-init, with every default, while the backend fails.

The boots that wait long all start at once, each with trouble of its own at the backend. Trouble
for the whole host comes meanwhile, and can only make theirs worse.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from ovn_metadata.proxy.stages.identify import SYNCED_FOR_S
from ovn_metadata.sandbox.machine import wait
from tests.sandbox.agent import Agent
from tests.sandbox.cloud import Cloud
from tests.sandbox.host import Host
from tests.sandbox.nova import Answer, Nova
from tests.system.nova import cloud_init

WAIT_TIMEOUT_S = 120  # as the manual states it
BEYOND_RETRIES_S = 15  # cloud-init's own retries last 5 s, and its probe 10 s
USER_DATA = b"#cloud-config\n"


@dataclass(frozen=True)
class Trouble:
    answer: Answer
    lasts_s: float  # from the start of cloud-init
    ending: str = ""  # of the paths that have it


LONG = {
    "500": Trouble(Answer(500), 100),
    "signature refused": Trouble(Answer(403), 100),
    "silence": Trouble(Answer(delay_s=600), 70),
    "user data late": Trouble(Answer(503), 100, "user_data"),
    "network data late": Trouble(Answer(502), 100, "network_data.json"),
    "user data never": Trouble(Answer(500), 999, "user_data"),
    "503 beyond our wait": Trouble(Answer(503), WAIT_TIMEOUT_S + 25),
}
PAIRS = [*LONG, "refused", "frozen", "restart"]


class Rig:
    def __init__(self, directories):
        host, self.nova, self._directories = Host(), Nova(), directories
        self.agent, cloud = Agent(host), Cloud(host)
        network = cloud.add_network("10.0.0.0/24", "fd00::/64")
        self.guests = {
            name: [cloud.add_guest(network, 10 + 2 * n + m, subnets=(0, 1)) for m in (0, 1)]
            for n, name in enumerate(PAIRS)
        }
        self.trouble = {
            guest.instance: trouble for name, trouble in LONG.items() for guest in self.guests[name]
        }
        self._began = {}
        self.nova.decide = self._decide
        self.agent.start()
        for guest, _ in self.guests.values():
            guest.wait_status(404, path="/ready")
        self._pool = ThreadPoolExecutor(2 * len(PAIRS))
        self.boots = {}
        for name in LONG:
            self.boot(name)

    def _decide(self, request):
        instance, path = request["instance"], request["path"]
        if path != "/ready" and (trouble := self.trouble.get(instance)):
            ends_at = self._began[instance] + trouble.lasts_s
            if path.endswith(trouble.ending) and time.monotonic() < ends_at:
                return trouble.answer
        body = {
            "openstack": b"2018-08-27\nlatest",
            "meta_data.json": json.dumps({"uuid": instance, "hostname": "vm"}).encode(),
            "user_data": USER_DATA,
            "network_data.json": b'{"links": [], "networks": []}',
            "": b"instance-id",  # the listing of /latest/meta-data/
            "instance-id": b"i-1",
        }.get(path.rpartition("/")[2])
        return Answer(200, body) if body else Answer(404, b"")

    def boot(self, name):
        self._began |= {guest.instance: time.monotonic() for guest in self.guests[name]}
        self.boots[name] = [
            self._pool.submit(
                cloud_init.read, guest, "OpenStack", self._directories.mktemp("boot"), generation
            )
            for guest, generation in zip(self.guests[name], cloud_init.GENERATIONS, strict=True)
        ]

    def outcomes(self, name):
        """Return the old cloud-init's and the new one's."""
        return [
            found
            and (found["id"], bytes.fromhex(found["user_data"]), bool(found["network"]))
            == (guest.instance, USER_DATA, True)
            and (found["warnings"] or WHOLE)  # any would make its status "degraded"
            for guest, boot in zip(self.guests[name], self.boots[name], strict=True)
            for found in [boot.result()]
        ]


WHOLE, NOTHING = True, None  # False would be half a boot


@pytest.fixture(scope="module")
def rig(sealed, need, tmp_path_factory):
    need("ovn-northd", "ovn-controller", "ovs-vswitchd", "ethtool", "haproxy")
    return Rig(tmp_path_factory)


def test_a_boot_outlasts_a_backend_that_refuses(rig):
    rig.nova.stop()
    rig.boot("refused")
    instances = [guest.instance for guest in rig.guests["refused"]]
    wait(lambda: all(f"instance {each} is kept" in rig.agent.log() for each in instances), "holds")
    time.sleep(BEYOND_RETRIES_S)
    rig.nova.start()
    assert rig.outcomes("refused") == [WHOLE, WHOLE]


def test_a_boot_outlasts_an_agent_that_cannot_say_who_is_asking(rig):
    with rig.agent.freeze():
        time.sleep(SYNCED_FOR_S)  # the table stays fresh for that long
        rig.boot("frozen")
        time.sleep(2 * BEYOND_RETRIES_S)
        assert not any(boot.done() for boot in rig.boots["frozen"])
    assert rig.outcomes("frozen") == [WHOLE, WHOLE]


@pytest.mark.parametrize(
    "name", ["500", "signature refused", "silence", "user data late", "network data late"]
)
def test_a_boot_outlasts(rig, name):
    assert rig.outcomes(name) == [WHOLE, WHOLE]


def test_a_boot_whose_user_data_never_comes_finds_no_data_source(rig):
    assert rig.outcomes("user data never") == [NOTHING, NOTHING]


def test_a_cloud_init_that_waits_on_a_503_outlasts_our_wait(rig):
    assert rig.outcomes("503 beyond our wait") == [NOTHING, WHOLE]


def test_a_boot_that_is_held_outlasts_a_restart_of_the_agent(rig):
    """It comes last, since a restart would renew the others' wait."""
    instances = [guest.instance for guest in rig.guests["restart"]]
    rig.trouble |= dict.fromkeys(instances, Trouble(Answer(500), 999, "user_data"))
    rig.boot("restart")
    wait(lambda: all(f"instance {each} is kept" in rig.agent.log() for each in instances), "holds")
    time.sleep(6)  # for the first interim reply, after which haproxy repeats no request
    rig.agent.restart()
    rig.trouble.clear()
    assert rig.outcomes("restart") == [WHOLE, WHOLE]
