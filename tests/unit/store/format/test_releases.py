"""A file of each earlier release opens whole: all that it served is still served."""

import json
from pathlib import Path

import pytest

from ovn_metadata.model import Guard
from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Macvtap
from ovn_metadata.store.views import trees

RELEASES = Path(__file__).with_name("releases")


def assert_contains(now, then):
    """Keys and routes may have been added, and a null may have been left out."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_contains(now.get(key), value)
    elif isinstance(then, list):
        for pair in zip(now[: len(then)], then, strict=True):
            assert_contains(*pair)
    else:
        assert now == then


@pytest.mark.parametrize("release", ["first", "second"])
def test_the_guest_is_told_what_it_was(release):
    instance = instance_file.read(str(RELEASES / f"{release}.yaml"))
    files = trees.openstack_files(instance, "latest")
    served = {"user_data": files.pop("user_data").decode()}
    served |= {name: json.loads(content) for name, content in files.items()}
    served["ec2"] = trees.ec2_tree(instance, "latest")["meta-data"]
    assert_contains(served, json.loads((RELEASES / f"{release}.json").read_text()))


def test_the_keys_that_no_guest_sees_are_read_too():
    first, second = (instance_file.read(str(RELEASES / f"{n}.yaml")) for n in ["first", "second"])
    assert (first.nics[0].port, first.nics[1].macvtap) == (
        "web1-eth0",
        Macvtap("eth0", "bridge", 2, True),
    )
    assert (second.domain, second.profiles, second.nics[0].tap) == ("web2", ("shop",), "web2-tap")
    assert (second.guard, second.hosts) == (Guard(1, True), ("hv1.example.org",))
