import pytest

from ovn_metadata import model

MAC = "fa:16:3e:00:0a:01"


@pytest.mark.parametrize(
    "text", [MAC.upper(), "fa:16:3e:0:a:1", "FA-16-3E-00-0A-01", "fa16.3e00.0a01", "fa163e000a01"]
)
def test_every_spelling_of_a_mac_gives_the_canonical_one(text):
    assert model.parse_mac(text) == MAC
    assert model.is_mac(MAC) and not model.is_mac(text)


@pytest.mark.parametrize("text", ["", "fa:16:3e::0a:01", f"{MAC}\n", f"{MAC}:00", f"{MAC},drop"])
def test_other_text_is_no_mac(text):
    assert model.parse_mac(text) == ""
    assert not model.is_mac(text)
