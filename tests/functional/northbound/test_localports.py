import ipaddress
import uuid

import pytest

from tests.functional.northbound.operator import MD


def test_a_switch_with_guests_gets_the_localport_that_the_agent_looks_for(nb):
    nb.switch("sw", "10.0.0.0/24", "10.0.0.2")
    nb.dhcp("10.0.0.0/24", "sw-vm", mtu="1400")
    nb.ctl("ls-add empty")
    nb.attach("empty", "10.9.0.1/24")
    assert nb.sync() == []
    (port,) = nb.localports()
    assert nb.ips("sw") == ["10.0.0.254"]
    assert port["external_ids"] == {
        "ovn-metadata:managed": "1",
        "ovn-metadata:chosen": "",
        "neutron:cidrs": "10.0.0.254/24",
        "neutron:mtu": "1400",
        "neutron:device_id": f"ovnmeta-{nb.ctl('get Logical_Switch sw _uuid')}",
    }


def test_it_has_an_address_in_every_subnet_however_that_is_known(nb):
    nb.switch("sw", "10.0.0.0/24")
    nb.ctl("set Logical_Switch sw 'other_config:ipv6_prefix=\"fd00:1::\"'")
    nb.dhcp("10.1.0.0/24", "sw-vm")
    nb.attach("sw", "10.2.0.254/24", "10.0.0.1/24", "fd00:2::1/120", "10.3.0.1/32", "fe80::1/64")
    assert nb.sync() == []
    cidrs = nb.localport("sw")["external_ids"]["neutron:cidrs"].split()
    assert {str(ipaddress.ip_interface(cidr).network) for cidr in cidrs} == {
        "10.0.0.0/24",
        "10.1.0.0/24",
        "10.2.0.0/24",
        "fd00:1::/64",
        "fd00:2::/120",
    }
    assert "10.2.0.253" in nb.ips("sw")


def test_with_no_known_subnet_it_has_only_a_mac(nb):
    nb.switch("sw", "not-a-subnet", "10.0.0.2")
    assert nb.sync() == []
    assert nb.ips("sw") == []


def test_it_moves_away_from_every_address_that_somebody_claims(nb):
    nb.switch("sw", "10.0.0.0/24")
    nb.attach("sw", "10.0.0.1/24")
    dhcp = nb.dhcp("10.0.0.0/24", "sw-vm")
    claims = [
        "set Logical_Switch_Port sw-vm 'addresses=\"02:00:00:00:00:09 {}\"'",
        "set Logical_Switch_Port sw-vm 'dynamic_addresses=\"02:00:00:00:00:09 {}\"'",
        "lsp-set-port-security sw-vm '02:00:00:00:00:09 {}/24'",
        "set Logical_Switch sw 'other_config:exclude_ips=\"10.0.0.3 {}..10.0.0.255\"'",
        "add Logical_Router_Port r-sw networks {}/24",
        "lsp-add sw vip\nlsp-set-type vip virtual\nlsp-set-options vip virtual-ip={}",
        "lr-nat-add r dnat_and_snat {} 192.168.0.5",
        "lr-route-add r 0.0.0.0/0 {}",
        "lb-add lb {}:80 10.0.0.5:80\nls-lb-add sw lb",
        "set Load_Balancer lb 'ip_port_mappings:10.0.0.5=\"not-yet:{}\"'",
        "create Load_Balancer name=apart 'ip_port_mappings:10.0.0.6=\"sw-vm:{}:zone\"'",
        f"set DHCP_Options {dhcp} options:router={{}}",
        f"set DHCP_Options {dhcp} 'options:classless_static_route=\"{{{{10.5.0.0/16,{{}}}}}}\"'",
    ]
    nb.sync()
    for count, claim in enumerate(claims):
        assert nb.ips("sw") == [f"10.0.0.{254 - count}"], claim
        nb.ctl(claim.format(*nb.ips("sw")))
        assert nb.sync() == []
    (last,) = nb.ips("sw")
    assert last == "10.0.0.241"
    assert nb.option(dhcp).startswith(f"{{{MD}/32,{last},")
    assert nb.policies()[f'inport == "r-sw" && ip4.dst == {MD}'] == last
    assert (f"{MD}/32", last, "") in nb.routes()


def test_it_stays_when_the_operator_routes_the_metadata_address_to_it(nb):
    nb.switch("sw")
    nb.attach("sw", "10.0.0.1/24")
    nb.sync()
    nb.ctl(f"lr-policy-add r 10 'ip4.dst == {MD}' reroute 10.0.0.254")
    nb.sync()
    assert nb.ips("sw") == ["10.0.0.254"]


def test_it_keeps_a_free_address_that_the_operator_gave_it_and_mends_the_rest(nb):
    nb.switch("sw", "10.0.0.0/24")
    nb.sync()
    name = nb.localport("sw")["name"]
    nb.ctl(f"""lsp-set-addresses {name} '02:00:00:00:00:77 10.0.0.7 10.9.9.9'
               lsp-set-port-security {name} 02:00:00:00:00:77
               lsp-set-type {name} ''
               set Logical_Switch_Port {name} external_ids:note=mine""")
    nb.sync()
    port = nb.localport("sw")
    assert (port["addresses"], port["port_security"]) == ("02:00:00:00:00:77 10.0.0.7", [])
    assert port["external_ids"]["note"] == "mine"
    nb.ctl("lsp-set-addresses sw-vm 02:00:00:00:00:77")
    nb.sync()
    assert not nb.localport("sw")["addresses"].startswith("02:00:00:00:00:77")


def test_a_full_subnet_is_reported_and_harms_no_other_switch(nb):
    nb.switch("full", "10.0.0.0/30", "10.0.0.2")
    nb.attach("full", "10.0.0.1/30")
    dhcp = nb.dhcp("10.0.0.0/30", "full-vm")
    nb.switch("roomy")
    nb.attach("roomy", "10.1.0.1/24")
    (problem,) = nb.sync()
    assert problem.startswith("error: switch full: subnet 10.0.0.0/30 is full")
    assert (nb.ips("full"), nb.ips("roomy")) == ([], ["10.1.0.254"])
    assert nb.option(dhcp) == f"{{{MD}/32,0.0.0.0}}"
    assert sorted(nb.policies().values()) == ["10.1.0.254", "drop"]


@pytest.mark.parametrize(
    "command", ["set Logical_Switch sw external_ids:ovn-metadata=off", "lsp-del sw-vm", "ls-del sw"]
)
def test_everything_goes_with_the_switch_its_guests_or_its_consent(nb, command):
    nb.switch("sw")
    nb.attach("sw", "10.0.0.1/24")
    dhcp = nb.dhcp("10.0.0.0/24", "sw-vm", router="10.0.0.1")
    nb.sync()
    assert nb.localports() and nb.option(dhcp) and nb.routes() and nb.policies()
    nb.ctl(command)
    assert nb.sync() == []
    assert "ovn-metadata:" not in nb.dump()
    assert MD not in nb.dump()


def test_what_neutron_manages_is_left_alone(nb):
    nb.switch("keyed", "10.0.0.0/24")
    nb.ctl("set Logical_Switch keyed 'external_ids:\"neutron:network_name\"=net'")
    nb.attach("keyed", "10.0.0.1/24")
    nb.dhcp("10.0.0.0/24", "keyed-vm")
    name = f"neutron-{uuid.uuid4()}"
    nb.switch(name, "10.1.0.0/24")
    nb.ctl(f"set Logical_Switch_Port {name}-vm 'external_ids:\"neutron:device_id\"=vm'")
    before = nb.dump()
    assert nb.sync() == nb.remove() == []
    assert nb.dump() == before


def test_a_switch_with_somebody_elses_metadata_port_is_left_alone(nb):
    nb.switch("sw", "10.0.0.0/24")
    nb.port("sw", "theirs", MD)
    nb.ctl("lsp-set-type theirs localport")
    before = nb.dump()
    assert nb.sync() == [
        "warning: switch sw: left alone: its metadata port theirs is somebody else's"
    ]
    assert nb.dump() == before


def test_the_network_id_follows_a_rename_and_is_never_shared(nb):
    nb.switch("one", "10.0.0.0/24")
    nb.switch("two", "10.0.0.0/24")
    nb.sync()
    first, network = nb.localport("one"), uuid.uuid4()
    nb.ctl(f"set Logical_Switch one name=neutron-{network}")
    nb.sync()
    renamed = nb.localport(f"neutron-{network}")
    assert renamed["external_ids"]["neutron:device_id"] == f"ovnmeta-{network}"
    assert (renamed["_uuid"], renamed["addresses"]) == (first["_uuid"], first["addresses"])
    nb.ctl(f"set Logical_Switch two name=neutron-{network}")
    assert ["network id of another switch" in problem for problem in nb.sync()] == [True, True]
    assert nb.localports() == []


def test_switches_may_share_a_name_or_have_none(nb):
    for number, name in enumerate(["twin", "twin", ""]):
        nb.ctl(
            f"--id=@p create Logical_Switch_Port name=vm{number}\n"
            f"create Logical_Switch 'name=\"{name}\"' ports=@p"
        )
    assert nb.sync() == []
    assert len({port["external_ids"]["neutron:device_id"] for port in nb.localports()}) == 3


def test_a_port_in_the_way_of_our_name_stops_only_that_switch(nb):
    nb.switch("blocked")
    nb.switch("other")
    nb.port("other", f"ovn-metadata-{nb.ctl('get Logical_Switch blocked _uuid')}")
    (problem,) = nb.sync()
    assert problem.startswith("error: switch blocked: a port that is not ours is named")
    assert nb.localport("other")


def test_a_dynamic_address_is_copied_for_as_long_as_the_port_has_it(nb):
    def copied():
        port = nb.database.row("Logical_Switch_Port", name="sw-vm")
        return port["external_ids"].get("ovn-metadata:addresses")

    nb.switch("sw", "10.0.0.0/24")
    nb.ctl("lsp-set-addresses sw-vm '02:00:00:00:00:09 dynamic'")
    nb.sync()
    assert copied() is None
    for assigned in ["02:00:00:00:00:09 10.0.0.2", "02:00:00:00:00:09 10.0.0.3"]:
        nb.ctl(f"set Logical_Switch_Port sw-vm 'dynamic_addresses=\"{assigned}\"'")
        nb.sync()
        assert copied() == assigned
    nb.ctl("lsp-set-addresses sw-vm '02:00:00:00:00:09 10.0.0.9'")
    nb.sync()
    assert copied() is None


def join_physical_network(nb, kind="localnet"):
    nb.ctl(f"lsp-add sw uplink\nlsp-set-type uplink {kind}")


def choose(nb, ip):
    port = nb.localport("sw")
    nb.ctl(f"lsp-set-addresses {port['name']} '{port['addresses'].split()[0]} {ip}'")


@pytest.mark.parametrize("kind", ["localnet", "l2gateway", "vtep"])
def test_on_a_physical_network_it_has_only_an_address_that_was_chosen(nb, kind):
    nb.switch("sw", "10.0.0.0/24", "10.0.0.2")
    dhcp = nb.dhcp("10.0.0.0/24", "sw-vm")
    nb.sync()
    join_physical_network(nb, kind)
    [advice] = nb.sync()
    assert advice.startswith("warning") and "lsp-set-addresses" in advice
    assert nb.ips("sw") == [] and nb.option(dhcp) == f"{{{MD}/32,0.0.0.0}}"

    choose(nb, "10.0.0.254")
    assert nb.sync() == nb.sync() == []
    assert nb.ips("sw") == ["10.0.0.254"]

    nb.port("sw", "rival", "10.0.0.254")
    assert nb.sync() == [advice] and nb.ips("sw") == []


@pytest.mark.parametrize(
    "address, excluded, is_kept",
    [("10.0.0.254", "", False), ("10.0.0.9", "", True), ("10.0.0.253", "10.0.0.254", True)],
)
def test_a_localport_of_version_1_keeps_an_address_that_was_chosen(nb, address, excluded, is_kept):
    nb.switch("sw", "10.0.0.0/24", "10.0.0.2")
    if excluded:
        nb.ctl(f"set Logical_Switch sw other_config:exclude_ips={excluded}")
    nb.sync()
    choose(nb, address)
    nb.sync()
    name = nb.localport("sw")["name"]
    nb.ctl(f"""remove Logical_Switch_Port {name} external_ids '"ovn-metadata:chosen"' """)
    join_physical_network(nb)
    nb.sync()
    assert nb.ips("sw") == [address] * is_kept
