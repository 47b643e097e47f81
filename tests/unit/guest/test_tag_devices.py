"""The guest's tool on sysfs trees, files and servers of the test's own; udev is left alone."""

import ast
import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ovn_metadata.guest import tag_devices
from tests.device_examples import KVM, LXC, MAC, XEN, disk, nic
from tests.sysfs_tree import PCI, Sysfs

ETC = Path(__file__).parents[3] / "etc/guest"
VOLUME = "33333333-3333-4333-8333-333333333333"
SIBLING = "33333333-3333-4333-8333-444444444444"  # the same in its first 20 characters
OTHER_MAC = "fa:16:3e:00:00:02"


@pytest.fixture
def sysfs(tmp_path):
    return Sysfs(tmp_path / "sys")


@pytest.fixture
def tool(sysfs, tmp_path, capsys):
    def run(*arguments):
        status = tag_devices.main(
            ["--sysfs", str(sysfs.root), "--rules-dir", str(tmp_path), *map(str, arguments)]
        )
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def document(tmp_path):
    def write(*devices):
        (tmp_path / "meta_data.json").write_text(json.dumps({"uuid": "x", "devices": devices}))
        return tmp_path / "meta_data.json"

    return write


@pytest.fixture
def find(tool, document):
    """Return, for each tagged entry, its device's name or why it has none."""

    def run(*devices):
        _, output, _ = tool("--file", document(*devices), "--dry-run", "--format", "json")
        return [row["name"] or row["status"] for row in json.loads(output)["devices"]]

    return run


def rules(tmp_path):
    return (tmp_path / tag_devices.RULES_NAME).read_text()


def test_the_kvm_example_is_found_though_its_nics_share_a_mac(sysfs, find):
    sysfs.virtio_nic(2, "eth1", MAC)
    sysfs.virtio_nic(3, "eth0", MAC)
    sysfs.scsi_disk(0, 2, "sda", "disk-vol-2352423")
    sysfs.virtio_disk(7, "vda", "disk-vol-24235252")
    assert find(*KVM) == ["eth1", "eth0", "sda", "vda"]


@pytest.mark.parametrize("emulated", [True, False])
def test_the_xen_example_is_met_with_or_without_its_ide_disks(
    sysfs, find, tool, document, emulated
):
    for index, letter in enumerate("ab"):
        sysfs.nic(f"vif-{index}", f"eth{index}", MAC)
        sysfs.disk(f"vbd-{51712 + 16 * index}", f"xvd{letter}")
    if emulated:
        sysfs.ide_disk(0, 0, "sda", "disk-vol-123456")
        sysfs.ide_disk(0, 1, "sdb", "disk-vol-789321")
    first, second = ("sda", "sdb") if emulated else ("missing", "missing")
    assert find(*XEN) == ["eth0", "eth1", first, "xvda", second, "xvdb"]
    assert tool("--file", document(*XEN))[0] == 0


def test_the_container_example_is_found_by_name(sysfs, find):
    for index, letter in enumerate("ab"):
        sysfs.nic("virtual", f"eth{index}", MAC)
        sysfs.disk(f"platform/{index}", f"nosuch{letter}")
    # Under these names the machine's own /dev has no say.
    renamed = json.loads(json.dumps(LXC).replace("/dev/sd", "/dev/nosuch"))
    assert find(*renamed) == ["eth0", "eth1", "nosucha", "nosuchb"]


@pytest.mark.parametrize(
    "add",
    [
        lambda sysfs: sysfs.virtio_disk(6, "it", VOLUME),
        lambda sysfs: sysfs.scsi_disk(0, 2, "it", VOLUME),
        lambda sysfs: sysfs.ide_disk(0, 1, "it", VOLUME),
        lambda sysfs: sysfs.usb_disk("1", "it", VOLUME),
        lambda sysfs: (
            sysfs.disk(f"{PCI}/0000:00:08.0/nvme/nvme0", "it"),
            sysfs.write(f"{PCI}/0000:00:08.0/nvme/nvme0", {"serial": VOLUME[:20]}),
        ),
    ],
    ids=["virtio", "scsi", "ide", "usb", "nvme"],
)
def test_a_disk_is_found_by_as_much_serial_as_its_bus_shows(sysfs, find, add):
    add(sysfs)
    sysfs.partition("it", 1)
    sysfs.virtio_disk(4, "vda", "another")
    assert find(disk("none", "db", address="none", serial=VOLUME)) == ["it"]


@pytest.mark.parametrize(
    ("bus", "address", "name"),
    [
        ("pci", "0000:00:0A.0", "vda"),
        ("pci", "00:0a.0", "vda"),
        ("pci", "0000:01:00.0", "vdb"),
        ("scsi", "1:0:2:0", "sda"),
        ("scsi", "0:0:1:300", "sdb"),
        ("ide", "0:1", "sdc"),
        ("ide", "1:0", "sdd"),
        ("usb", "0:1", "sde"),
        ("usb", "0:2.1", "sdf"),
        ("xen", "2", "xvdc"),
        ("xen", "51744", "xvdc"),
        ("xen", "000200", "xvdc"),
        ("pci", "0000:00:10.0", "missing"),  # a SCSI controller is not its disk
        ("pci", "0000:00:1c.0", "missing"),  # nor is a bridge
        ("scsi", "0:0:1:0", "missing"),
        ("scsi", "0:0:0:0", "missing"),  # IDE and USB look like SCSI
        ("scsi", "none", "missing"),
        ("ccw", "0.0.0001", "missing"),
    ],
)
def test_a_disk_without_a_serial_is_found_by_address(sysfs, find, bus, address, name):
    sysfs.virtio_disk(10, "vda")
    sysfs.disk(f"{PCI}/0000:00:1c.0/0000:01:00.0/virtio3", "vdb")
    sysfs.scsi_disk(0, 2, "sda")
    sysfs.scsi_disk(0, 1, "sdb", unit=0x4000 + 300)
    sysfs.ide_disk(0, 1, "sdc", "QM00002", first_ata=7)
    sysfs.ide_disk(1, 0, "sdd", "QM00003", first_ata=7)
    sysfs.usb_disk("1", "sde", "1-0000:00:01.2-1")
    sysfs.disk(f"{PCI}/0000:00:01.2/usb1/1-2/1-2.1/1-2.1:1.0/host8/target8:0:0/8:0:0:0", "sdf")
    sysfs.disk("vbd-51744", "xvdc")
    assert find(disk(bus, "db", address=address)) == [name]


def test_a_short_serial_is_not_taken_for_a_truncated_one(sysfs, find):
    sysfs.virtio_disk(6, "vda", "vol-1")
    assert find(disk("pci", "db", serial="vol-12")) == ["missing"]


def test_serials_that_truncate_alike_need_their_addresses(sysfs, find):
    sysfs.virtio_disk(6, "vda", VOLUME)
    one = disk("pci", "one", serial=VOLUME, address="0000:00:06.0")
    two = disk("pci", "two", serial=SIBLING, address="0000:00:07.0")
    assert find(two, one) == ["missing", "vda"]
    sysfs.virtio_disk(7, "vdb", SIBLING)
    assert find(two, one) == ["vdb", "vda"]
    assert find(disk("pci", "one", serial=VOLUME)) == ["ambiguous"]


def test_the_serial_outweighs_the_address_and_the_path(sysfs, find):
    sysfs.virtio_disk(6, "vda", "root")
    entry = disk("pci", "db", serial=VOLUME, address="0000:00:06.0", path="/dev/vda")
    assert find(entry) == ["missing"]
    sysfs.virtio_disk(7, "vdb", VOLUME)
    assert find(entry) == ["vdb"]


def test_a_scsi_host_number_settles_nothing(sysfs, find):
    sysfs.scsi_disk(0, 2, "sda")
    sysfs.scsi_disk(1, 2, "sdb", VOLUME)
    entry = disk("scsi", "db", address="1:0:2:0")
    assert find(entry) == ["ambiguous"]
    assert find(entry, {"type": "disk", "bus": "scsi", "serial": VOLUME}) == ["sda"]


def test_a_nic_is_told_from_the_links_that_borrow_its_mac(sysfs, find):
    sysfs.virtio_nic(5, "eth0", MAC)
    sysfs.virtio_nic(6, "eth1", MAC, **{"bonding_slave/perm_hwaddr": OTHER_MAC})
    sysfs.nic("virtual", "bond0", MAC, lower_eth0="")
    sysfs.nic("virtual", "br0", MAC, **{"bridge/stp_state": 0})
    assert find(nic("none", "a"), nic("none", "b", mac="FA-16-3E-00-00-02")) == ["eth0", "eth1"]


@pytest.mark.parametrize(("assigned", "name"), [(3, "eth0"), (0, "missing")])
def test_another_mac_at_the_address_counts_only_if_the_guest_set_it(sysfs, find, assigned, name):
    sysfs.virtio_nic(5, "eth0", OTHER_MAC, addr_assign_type=assigned)
    assert find(nic("pci", "a", address="0000:00:05.0")) == [name]


def test_other_types_and_untagged_devices_are_skipped(find):
    assert (
        find(
            {"type": "share", "tag": "a"},
            {"type": "gpu", "tags": 1},
            {"type": "nic", "bus": "pci", "mac": MAC},
        )
        == []
    )


def test_a_missing_device_fails_the_run_but_not_the_others(sysfs, tool, document, tmp_path):
    sysfs.virtio_nic(5, "eth0", MAC)
    status, output, errors = tool(
        "--file", document(nic("pci", "front"), disk("pci", "db", serial="gone"))
    )
    assert (status, output) == (1, "nic eth0: front (by mac)\n")
    assert "disk tagged db is not in this guest" in errors
    assert 'TAG+="front"' in rules(tmp_path)


def test_a_dry_run_writes_nothing(sysfs, tool, document, tmp_path):
    sysfs.virtio_nic(5, "eth0", MAC)
    assert tool("--file", document(nic("pci", "front")), "--dry-run")[0] == 0
    assert not (tmp_path / tag_devices.RULES_NAME).exists()


def test_another_trees_rules_are_not_written_for_this_machine(
    sysfs, document, tmp_path, monkeypatch
):
    monkeypatch.setattr(tag_devices, "RULES_DIR", str(tmp_path / "rules.d"))
    with pytest.raises(SystemExit, match="2"):
        tag_devices.main(["--sysfs", str(sysfs.root), "--file", str(document())])
    assert not (tmp_path / "rules.d").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not JSON"),
        (b"\xff\xfe\xfd", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b'{"links": []}', "no list of devices"),
        (b'{"devices": {}}', "no list of devices"),
        (b"[1]", "devices[0] is not an object"),
        (b'[{"type": "nic", "tags": [1]}]', "devices[0].tags"),
        (b'[{"type": "nic", "mac": {}}]', "devices[0].mac"),
        (b"[" + b"{}," * 4096 + b"{}]", "more than 4096"),
        (b" " * (17 << 20), "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_metadata_is_named_and_keeps_the_last_tags(
    sysfs, tool, document, tmp_path, content, cause
):
    sysfs.virtio_nic(5, "eth0", MAC)
    path = document(nic("pci", "front"))
    tool("--file", path)
    path.write_bytes(content)
    status, _, errors = tool("--file", path)
    assert status == 2 and cause in errors
    assert 'TAG+="front"' in rules(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_come_from_another_systems_editor(sysfs, tool, document, encoding):
    sysfs.virtio_nic(5, "eth0", MAC)
    path = document(nic("pci", "front"))
    path.write_text(path.read_text() + "\r\n", encoding=encoding)
    assert tool("--file", path)[:2] == (0, "nic eth0: front (by mac)\n")


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("oracle-db_1", "oracle-db_1"),
        ("db.main", "db_x2emain"),
        ("é", "_xc3_xa9"),
        ("a_x20b", "a_x5fx20b"),
        ("..", "_x2e_x2e"),
        ("db-part1", "db_x2dpart1"),
        ("uaccess", "_x75access"),
        ("systemd", "_x73ystemd"),
        ("seattle", "seattle"),
    ],
)
def test_udev_names_are_a_promise(tag, name):
    assert tag_devices.udev_name(tag) == name


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.text(min_size=1, max_size=10)
    | st.lists(
        st.sampled_from(["_", "x", "20", "5f", " ", "-", "part1"]), min_size=1, max_size=10
    ).map("".join)
)
@example("\ud800")
def test_a_name_is_plain_and_gives_back_its_tag(tag):
    name = tag_devices.udev_name(tag)
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,128}", name)
    if not re.search(r"_h[0-9a-f]{32}$", name):
        raw = re.sub(rb"_x([0-9a-f]{2})", lambda found: bytes([int(found[1], 16)]), name.encode())
        assert raw.decode("utf-8", "surrogatepass") == tag


def test_long_tags_stay_apart():
    one, two = (tag_devices.udev_name("é" * 59 + end) for end in "ab")
    assert one != two and len(one) == len(two) == 128
    assert tag_devices.udev_name(one) != one


@pytest.fixture
def service():
    """A server that gives each of its `replies` in turn, and the last one from then on."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            status, devices = server.replies.pop(0) if server.replies[1:] else server.replies[0]
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps({"devices": devices}).encode())

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_busy_service_is_asked_again_and_never_through_a_proxy(sysfs, tool, service, monkeypatch):
    monkeypatch.setenv("http_proxy", service.url)
    sysfs.virtio_nic(5, "eth0", MAC)
    service.replies = [(503, None), (200, [nic("pci", "front")])]
    assert tool("--url", service.url)[:2] == (0, "nic eth0: front (by mac)\n")
    assert service.paths == ["/openstack/latest/meta_data.json"] * 2


@pytest.mark.parametrize("status", [404, 302])
def test_a_refusal_is_final(tool, service, status):
    service.replies = [(status, None)]
    result, _, errors = tool("--url", service.url)
    assert (result, len(service.paths)) == (1, 1)
    assert f"HTTP status {status}" in errors


@pytest.mark.parametrize("url", ["", "example", "ftp://example", "http://[", "http://example:x"])
def test_a_malformed_url_is_wrong_input(tool, url):
    status, _, errors = tool("--url", url)
    assert status == 2 and "cannot use the URL" in errors


def test_following_catches_up_with_late_metadata(sysfs, tool, service, tmp_path):
    sysfs.virtio_nic(5, "eth0", MAC)
    service.replies = [(404, None), (200, [nic("pci", "late")])]
    assert tool("--url", service.url, "--follow", 0.5)[0] == 0
    assert 'TAG+="late"' in rules(tmp_path)


def test_a_config_drive_stands_in_for_the_service_but_never_undoes_it(
    sysfs, tool, service, tmp_path, monkeypatch
):
    sysfs.virtio_nic(5, "eth0", MAC)
    on_drive = tmp_path / "drive" / tag_devices.DOCUMENT
    on_drive.parent.mkdir(parents=True)
    on_drive.write_text(json.dumps({"devices": [nic("pci", "old")]}))
    monkeypatch.setattr(tag_devices, "DRIVE_LINKS", [str(tmp_path / "drive")])
    monkeypatch.setattr(tag_devices, "service_urls", lambda sysfs: [service.url])
    service.replies = [(404, None), (200, [nic("pci", "new")]), (404, None)]
    for status, tag in [(0, "old"), (0, "new"), (1, "new")]:
        assert tool()[0] == status
        assert f'TAG+="{tag}"' in rules(tmp_path)


@pytest.mark.parametrize(("bits", "kibibytes"), [(12, 2048), (16, 20480), (32, 65536)])
def test_every_kind_of_vfat_is_read(sysfs, tool, document, tmp_path, bits, kibibytes):
    sysfs.virtio_nic(5, "eth0", MAC)
    image, path = tmp_path / "drive.img", document(nic("pci", "front", padding="x" * 20_000))
    for command in [
        ["/sbin/mkfs.vfat", "-F", str(bits), "-C", image, str(kibibytes)],
        ["mmd", "-i", image, "openstack", "openstack/latest"],
        ["mcopy", "-i", image, path, "::openstack/latest/"],
    ]:
        subprocess.run(command, check=True, capture_output=True)
    assert tool("--config-drive", image)[:2] == (0, "nic eth0: front (by mac)\n")


@pytest.mark.parametrize(
    "content",
    [b"", bytes(510) + b"\x55\xaa", bytes(32768) + b"\x02CD001"],
    ids=["empty", "vfat", "iso9660"],
)
def test_a_damaged_drive_is_wrong_input(tool, tmp_path, content):
    (tmp_path / "drive").write_bytes(content)
    status, _, errors = tool("--config-drive", tmp_path / "drive")
    assert status == 2 and "cannot read the config drive" in errors


def test_the_file_stands_alone_in_old_syntax():
    tree = ast.parse(Path(tag_devices.__file__).read_text(), feature_version=(3, 6))
    imported = {
        alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import)
        for alias in node.names
    }
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name.split(".")[0] for name in imported} <= sys.stdlib_module_names - {"__future__"}


def test_the_files_in_etc_are_what_the_tool_would_install():
    text = (ETC / "cloud-config.yaml").read_text()
    assert text == tag_devices.cloud_config(None)
    for file in yaml.safe_load(text)["write_files"]:
        assert (ETC / Path(file["path"]).name).read_text() == file["content"]


def test_the_printed_cloud_config_fits_in_novas_user_data(tool):
    assert len(tool("--print-cloud-config")[1]) * 4 / 3 < 65535 / 2
