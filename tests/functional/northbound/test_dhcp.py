import re

import pytest

from tests.functional.northbound.operator import MD

OURS, DEFAULT, THEIRS = f"{MD}/32,10.0.0.254", "0.0.0.0/0,10.0.0.1", "10.5.0.0/16,10.0.0.5"


def braced(*routes):
    return "{" + ", ".join(routes) + "}"


@pytest.fixture
def dhcp(nb):
    nb.switch("sw", guest="10.0.0.2")
    return nb.dhcp("10.0.0.0/24", "sw-vm", router="10.0.0.1")


@pytest.mark.parametrize(
    ("options", "merged"),
    [
        ({}, [OURS, DEFAULT]),
        ({"router": "{10.0.0.1, 10.0.0.3}"}, [OURS, DEFAULT]),
        (
            {"classless_static_route": "{ 10.5.0.0/255.255.0.0 , 10.0.0.5 }"},
            [OURS, THEIRS, DEFAULT],
        ),
        ({"classless_static_route": "{0.0.0.0/0,10.0.0.9}"}, [OURS, "0.0.0.0/0,10.0.0.9"]),
        ({"ms_classless_static_route": braced(THEIRS)}, [OURS, THEIRS, DEFAULT]),
    ],
)
def test_the_route_is_merged_and_the_old_text_comes_back(nb, dhcp, options, merged):
    if options:
        nb.set_options(dhcp, **options)
    before = nb.dump()
    assert nb.sync() == []
    assert nb.option(dhcp) == braced(*merged)
    nb.remove()
    assert nb.dump() == before


def test_the_default_route_follows_the_router_option(nb, dhcp):
    nb.sync()
    nb.set_options(dhcp, router="10.0.0.3")
    nb.sync()
    assert nb.option(dhcp) == braced(OURS, "0.0.0.0/0,10.0.0.3")
    nb.ctl(f"remove DHCP_Options {dhcp} options router")
    nb.sync()
    assert nb.option(dhcp) == braced(OURS)


@pytest.mark.parametrize(
    ("edit", "merged", "left"),
    [
        ([OURS, DEFAULT, THEIRS], [OURS, DEFAULT, THEIRS], [DEFAULT, THEIRS]),
        ([THEIRS], [OURS, THEIRS, DEFAULT], [THEIRS]),
        ([THEIRS, DEFAULT], [OURS, THEIRS, DEFAULT], [THEIRS, DEFAULT]),
    ],
)
@pytest.mark.parametrize("synced_again", [True, False])
def test_a_later_edit_is_the_operators(nb, dhcp, edit, merged, left, synced_again):
    nb.sync()
    nb.set_options(dhcp, classless_static_route=braced(*edit))
    if synced_again:
        nb.sync()
        assert nb.option(dhcp) == braced(*merged)
    nb.remove()
    assert nb.option(dhcp) == braced(*left)
    assert "ovn-metadata" not in nb.dump()


def test_the_route_returns_after_the_options_are_set_afresh(nb, dhcp):
    nb.set_options(dhcp, classless_static_route=braced(THEIRS))
    nb.sync()
    nb.ctl(f"dhcp-options-set-options {dhcp} router=10.0.0.1")
    nb.sync()
    assert nb.option(dhcp) == braced(OURS, DEFAULT)
    nb.remove()
    assert nb.option(dhcp) is None


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("{10.5.0.0/16}", "error: .* is malformed"),
        (braced(f"{MD}/32,10.0.0.9"), "warning: .* own route to 169.254.169.254/32, via 10.0.0.9"),
        (braced(*(f"10.7.0.{n}/32,10.0.0.5" for n in range(27))), "error: .* exceed 255 bytes"),
    ],
    ids=["malformed", "their-own", "too-long"],
)
def test_a_value_that_cannot_take_the_route_stays_as_it_is(nb, dhcp, value, said):
    nb.set_options(dhcp, classless_static_route=value)
    (problem,) = nb.sync()
    assert re.match(said, problem)
    assert nb.remove() == []
    assert nb.option(dhcp) == value


def test_a_record_from_a_later_version_is_not_guessed_at(nb, dhcp):
    nb.ctl(
        f"set DHCP_Options {dhcp} "
        r"""'external_ids:"ovn-metadata:classless-static-route"="{\"version\": 2}"'"""
    )
    (problem,) = nb.sync()
    assert "not written by this version" in problem
    assert nb.option(dhcp) is None


def test_options_shared_by_switches_name_no_address_that_one_of_them_lacks(nb, dhcp):
    nb.switch("twin", guest="10.0.0.2")
    nb.ctl(f"lsp-set-dhcpv4-options twin-vm {dhcp}")
    nb.sync()
    assert nb.option(dhcp) == braced(OURS, DEFAULT)
    nb.port("twin", "top", "10.0.0.254")
    nb.sync()
    assert nb.option(dhcp) == braced(f"{MD}/32,0.0.0.0", DEFAULT)
    nb.ctl("set Logical_Switch twin external_ids:ovn-metadata=false")
    nb.sync()
    assert nb.option(dhcp) == braced(f"{MD}/32,0.0.0.0", DEFAULT)
    nb.ctl("ls-del twin")
    nb.sync()
    assert nb.option(dhcp) == braced(OURS, DEFAULT)
