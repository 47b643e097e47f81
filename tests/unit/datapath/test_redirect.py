"""What the entry points of the tap and macvtap datapaths accept."""

import pytest

from ovn_metadata.datapath.redirect import fence, nft, wiring
from ovn_metadata.errors import HostError
from ovn_metadata.host import helper

MAC = "52:54:00:00:00:01"


@pytest.mark.parametrize(
    ("datapath", "nic"),
    [
        *(("tap", (index, MAC)) for index in (0, nft.MAX_INDEX + 1, "5", True)),
        ("tap", (5, f"{MAC} accept")),
        ("flow", (5, MAC)),
    ],
)
def test_the_entry_points_take_nothing_but_a_type_an_index_and_a_mac(monkeypatch, datapath, nic):
    monkeypatch.setattr(helper.CONTEXT, "client_mode", False)
    with pytest.raises(HostError, match="is not a"):
        wiring.survey(datapath, [(*nic, None)], False)


@pytest.mark.parametrize(
    "fields", [{"links": ['a" }; flush ruleset']}, {"macs": [f"{MAC} }}"]}, {"leased": ["x"]}]
)
def test_the_fence_takes_nothing_but_names_and_macs(monkeypatch, fields):
    monkeypatch.setattr(helper.CONTEXT, "client_mode", False)
    monkeypatch.setattr(nft, "run", pytest.fail)
    with pytest.raises(HostError, match="is not a"):
        fence.set_fence("tap", fence.Guests(**fields))


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2}', '{"format": 1, "macs": [1]}'])
def test_a_damaged_record_of_the_fence_names_no_guest(tmp_path, content):
    (tmp_path / "tap-fence").write_text(content)
    assert fence.remembered(tmp_path / "tap-fence") == fence.Guests()
