"""Whose a macvtap or a tap is. The kernel's events are made up."""

import json
import types

import pytest

from ovn_metadata.config import reading
from ovn_metadata.host.kernel.links import NIC_MARK, Link
from ovn_metadata.libvirt.following import Follower, Owner
from ovn_metadata.model import Unservable
from ovn_metadata.source.links import source
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Domain, Nic
from ovn_metadata.system.boot_state import BOOT_ID

MAC, MAC2, TAP_MAC = "52:54:00:00:00:01", "52:54:00:00:00:02", "fe:54:00:00:00:01"
ONE, TWO = (f"{digit * 8}-0000-4000-8000-000000000000" for digit in "12")
REFUSED, PENDING = "refused", "pending"


class Host:
    def __init__(self, tmp_path, datapath, *nics, follows_libvirt=False):
        """The instances ONE and TWO get a NIC each, with MAC unless it says otherwise."""
        (tmp_path / "conf").write_text(
            f"[DEFAULT]\nstate_path = {tmp_path}\n[metadata]\ndatapaths = {datapath}\n"
        )
        config = reading.load([f"--config-file={tmp_path / 'conf'}"])
        self.directory = InstanceDirectory(tmp_path / "instances")
        self.directory.path.mkdir()
        for instance, nic in zip((ONE, TWO), nics, strict=False):
            content = {"id": instance, "nics": [{"mac": MAC, **nic}]}
            (self.directory.path / f"{instance}.json").write_text(json.dumps(content))
        self.libvirt = Follower("", self.directory) if follows_libvirt else None
        self.parts = parts = types.SimpleNamespace(
            config=config,
            instances=self.directory.load(),
            libvirt=self.libvirt,
            wake=lambda: None,
            at_start=[],
        )
        config.state.create()
        self.kind = "tun" if datapath == "tap" else "macvtap"
        self.restart = lambda: self._start(datapath, parts)
        self.restart()

    def _start(self, datapath, parts):
        self.source = source.Links(datapath, parts)
        self.source._read_links = lambda: None
        self.attachments = {}

    def link(self, index, **fields):
        mac, mode = (TAP_MAC, "") if self.kind == "tun" else (MAC, "bridge")
        link = Link(index, f"x{index}", self.kind, mac, 1500, True, True, "", 0, 0, 2, None, mode)
        self.source._put(index, link._replace(**fields))
        return self

    def answered(self):
        """Return, by link, the instance whose data it gets."""
        self.attachments |= self.source.poll().changed
        found = {}
        for attachment in filter(None, self.attachments.values()):
            [port] = attachment.ports
            is_refused = port.refusal or isinstance(attachment, Unservable)
            refusal = PENDING if port.is_pending else REFUSED
            found[int(port.plug_id)] = refusal if is_refused else port.instance
        return found


def test_of_two_macvtaps_with_one_mac_only_the_better_proven_is_answered(tmp_path):
    host = Host(tmp_path, "macvtap", {})
    assert host.link(5).link(6).answered() == {5: REFUSED, 6: REFUSED}
    assert host.link(6, up=False).answered() == {5: ONE, 6: REFUSED}
    assert host.link(6).answered() == {5: ONE, 6: REFUSED}
    assert host.link(6, alias=NIC_MARK + ONE).answered() == {5: REFUSED, 6: ONE}


@pytest.mark.parametrize("fields", [{"alias": NIC_MARK + TWO}, {"mode": "source"}])
def test_a_macvtap_is_refused_if_made_for_another_or_in_source_mode(tmp_path, fields):
    assert Host(tmp_path, "macvtap", {}).link(5, **fields).answered() == {5: REFUSED}


@pytest.mark.parametrize("nic", [{"mac": MAC2}, {"mac": "02:00:00:00:00:09"}])
def test_a_link_is_refused_while_it_has_another_mac(tmp_path, nic):
    host = Host(tmp_path, "macvtap", {}, nic)
    assert host.link(5).answered() == {5: ONE}
    assert host.link(5, mac=MAC2).answered() == {5: REFUSED}
    assert host.link(5).answered() == {5: ONE}


def test_a_link_made_between_the_start_and_the_first_poll_may_yet_get_its_mac(tmp_path):
    host, index = Host(tmp_path, "macvtap", {}), 2**27
    for start in host.parts.at_start:
        start()
    assert index not in host.link(index, mac=MAC2).answered()
    assert host.link(index).answered()[index] == ONE


def test_a_strangers_link_is_left_alone_unless_its_file_may_be_the_broken_one(tmp_path):
    host = Host(tmp_path, "macvtap", {})
    assert host.link(5).link(6, mac=MAC2).answered() == {5: ONE}
    (host.directory.path / f"{ONE}.json").unlink()
    (broken := host.directory.path / "broken.json").write_text("{")
    host.directory.load()
    assert host.answered() == {5: PENDING}
    broken.write_text(f"[\nmac: {MAC2}\n")
    host.directory.load()
    assert host.answered() == {5: PENDING, 6: PENDING}
    broken.unlink()
    host.directory.load()
    assert host.answered() == {5: REFUSED}


def test_a_tap_whose_file_has_gone_is_ours_until_its_guest_closes_it(tmp_path):
    host = Host(tmp_path, "tap", {"mac": "02" + MAC[2:]})
    assert host.link(5).answered() == {5: ONE}
    (host.directory.path / f"{ONE}.json").unlink()
    host.directory.load()
    host.restart()
    assert host.link(5).answered() == {5: REFUSED}
    assert host.attachments["if5"].ports[0].macs == ("02" + MAC[2:],)
    assert host.link(5, has_carrier=False).answered() == {}


@pytest.mark.parametrize(
    ("datapath", "first", "second", "answer"),
    [
        ("macvtap", {"macvtap": {}}, {}, ONE),
        ("macvtap", {}, {"port": "p"}, ONE),
        ("macvtap", {"port": "o"}, {"port": "p"}, None),
        ("macvtap", {}, {"mac": "02" + MAC[2:]}, ONE),
        ("macvtap", {}, {}, PENDING),
        ("macvtap", {"macvtap": {}}, {"macvtap": {}}, PENDING),
        ("tap", {}, {"macvtap": {}}, ONE),
        ("tap", {"port": "p"}, {"tap": "other"}, None),
        ("tap", {}, {"tap": "x5"}, TWO),
        ("tap", {}, {"mac": TAP_MAC}, ONE),  # whose tap libvirt would give fa:
        ("tap", {}, {"mac": "02" + MAC[2:]}, PENDING),
        ("tap", {"tap": "x5"}, {"tap": "x5"}, PENDING),
    ],
)
def test_two_files_for_one_link(tmp_path, datapath, first, second, answer):
    assert Host(tmp_path, datapath, first, second).link(5).answered().get(5) == answer


@pytest.mark.parametrize("datapath", ["macvtap", "tap"])
def test_a_deleted_domains_file_is_not_for_a_new_domain_with_its_mac(tmp_path, datapath):
    host = Host(tmp_path, datapath, {}, follows_libvirt=True).link(5)
    assert not host.source.poll().complete
    host.directory.set_domains({})
    host.libvirt.has_answered = True
    assert host.answered() == {}
    host.libvirt.owners[5] = Owner(TWO, MAC)
    host.directory.set_domains({TWO: Domain(TWO, "new", nics=(Nic(MAC),))})
    assert host.answered() == {5: PENDING}  # until the operator has said whose the file is
    (host.directory.path / f"{ONE}.json").unlink()
    host.directory.load()
    assert host.answered() == {5: TWO}
    # A tap that its guest has closed may pass to another domain while libvirt is not heard.
    assert host.link(5, has_carrier=False).answered() == ({} if datapath == "tap" else {5: TWO})


def test_a_link_in_no_file_cannot_take_a_guests_mac_even_after_a_restart(tmp_path):
    host = Host(tmp_path, "macvtap", {})
    assert host.link(6, mac=MAC2).answered() == {}
    assert host.link(6).answered() == {6: REFUSED}
    host.restart()
    assert host.link(6).link(5).answered() == {5: ONE, 6: REFUSED}
    assert host.link(6, mac="02:00:00:00:00:09").answered() == {5: ONE}


@pytest.mark.parametrize(("datapath", "prefix"), [("macvtap", "52"), ("tap", "fe")])
def test_the_first_macs_that_version_1_stored_still_hold(tmp_path, datapath, prefix):
    host, macs = Host(tmp_path, datapath, {}), {"5": prefix + MAC[2:], "6": prefix + MAC2[2:]}
    stored = {"format": 1, "boot": BOOT_ID.read_text().strip(), "macs": macs}
    (tmp_path / f"ovn-metadata/{datapath}-macs.json").write_text(json.dumps(stored))
    host.restart()
    assert host.link(5, mac="02:00:00:00:00:09").link(6).answered() == {5: REFUSED, 6: REFUSED}
    assert host.link(5).answered() == {5: ONE, 6: REFUSED}


def test_a_vpn_and_a_file_that_cannot_be_read_harm_no_other_link(tmp_path):
    host = Host(tmp_path, "tap", {})
    (host.directory.path / "big.yaml").write_text("user_data: " + "x" * (5 << 20))
    host.directory.load()
    assert host.link(4, mac="").link(5).link(6, mac="ca:00:00:00:00:01").answered() == {5: ONE}


@pytest.mark.parametrize("datapath", ["macvtap", "tap"])
def test_a_guest_waits_until_libvirt_has_said_whose_its_link_is(tmp_path, datapath):
    host = Host(tmp_path, datapath, follows_libvirt=True)
    assert host.link(5).link(6, kind="tun", mac="ca:00:00:00:00:01").answered() == {5: PENDING}
    host.libvirt.owners[5] = Owner(TWO, MAC)
    host.directory.set_domains({TWO: Domain(TWO, "new", nics=(Nic(MAC),))})
    host.libvirt.has_answered = True
    assert host.answered() == {5: TWO}


def test_a_virtio_nic_and_a_vf_with_one_mac_are_one_link_with_one_lease(tmp_path):
    host = Host(tmp_path, "tap")
    nics = [{"mac": MAC, "vf_trusted": True}, {"mac": MAC, "addresses": "10.0.0.5/24"}]
    (host.directory.path / "a.json").write_text(json.dumps({"id": ONE, "nics": nics}))
    host.directory.load()
    assert host.link(5).answered() == {5: ONE}
    assert host.attachments["if5"].lease.address == "10.0.0.5/24"
