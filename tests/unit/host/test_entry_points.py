"""The helper refuses anything but ids and addresses, before it touches the host."""

import pytest

from ovn_metadata.errors import HostError
from ovn_metadata.host import checks

NETWORK = "0b0c7c5e-6f0a-4c47-9d1b-1f2a3b4c5d6e"


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        (checks.uuid, NETWORK, ["", "../x", f"{NETWORK}\n", NETWORK.upper(), None]),
        (checks.mac, "fa:16:3e:00:00:01", ["fa:16:3e:00:00", "fa:16:3e:00:00:01,drop"]),
        (checks.ip, "fe80::1", ["10.0.0.1 or dst 0/0", "fe80::1%] or [", "10.0.0.1/8", 1]),
        (checks.cidr, "10.0.0.2/24", ["10.0.0.2", "10.0.0.2/33"]),
        (checks.namespace, f"ovnmeta-{NETWORK}", ["other", "ovnmeta-", "ovn-metadata-../x"]),
        (checks.bridge, "br-int", ["--log-file=x", "tcp:host:6653", "a/b", "..", ""]),
        (checks.digest, "0123456789abcdef", ["-f", "0123456789abcdef\n"]),
    ],
)
def test_text_stays_text(check, good, bad):
    assert check(good) == good
    for value in bad:
        with pytest.raises(HostError):
            check(value)


@pytest.mark.parametrize("value", [0, 11, "5", 5.0, True])
def test_a_number_is_a_whole_one_within_its_range(value):
    assert checks.number(10, 1, 10) == 10
    with pytest.raises(HostError):
        checks.number(value, 1, 10)
