import json

import pytest

from tests.functional.northbound.operator import MD

DROP = {f"ip4.dst == {MD}": "drop"}


def reroute(port, hop):
    return {f"inport == {json.dumps(port)} && ip4.dst == {MD}": hop}


@pytest.fixture
def nb(nb):
    for number, name in enumerate("ab"):
        nb.switch(name)
        nb.attach(name, f"10.{number}.0.1/24")
    return nb


def test_each_switch_is_sent_back_to_its_own_localport(nb):
    assert nb.sync() == []
    assert nb.routes() == [(f"{MD}/32", "10.0.0.254", "")]
    assert nb.policies() == reroute("r-a", "10.0.0.254") | reroute("r-b", "10.1.0.254") | DROP


@pytest.mark.parametrize("command", ["ls-del a", "lrp-del r-a", "lrp-set-enabled r-a disabled"])
def test_the_route_outlives_the_switch_that_it_led_to(nb, command):
    nb.sync()
    nb.ctl(command)
    nb.sync()
    assert nb.routes() == [(f"{MD}/32", "10.1.0.254", "")]
    assert nb.policies() == reroute("r-b", "10.1.0.254") | DROP


def test_requests_that_no_localport_has_an_address_for_do_not_follow_the_default_route(nb):
    nb.ctl("ls-del b\nlsp-add a uplink\nlsp-set-type uplink localnet")
    nb.sync()
    assert (nb.routes(), nb.policies()) == ([], DROP)


def test_a_port_with_its_own_route_table_gets_a_route_there(nb):
    nb.ctl("lrp-set-options r-b route_table=blue")
    nb.sync()
    assert nb.routes() == [(f"{MD}/32", "10.0.0.254", ""), (f"{MD}/32", "10.1.0.254", "blue")]


def test_a_port_name_stays_a_string_in_the_match(nb):
    name = 'x" || 1 || "\\'
    nb.host.run(
        [
            "ovn-nbctl",
            "set",
            "Logical_Router_Port",
            "r-b",
            f"name={json.dumps(name)}",
            "--",
            "lsp-set-options",
            "b-r",
            f"router-port={name}",
        ]
    )
    nb.sync()
    assert nb.policies()[rf'inport == "x\" || 1 || \"\\" && ip4.dst == {MD}'] == "10.1.0.254"


def test_no_policy_names_a_next_hop_that_two_ports_lead_to(nb):
    nb.ctl("set Logical_Router_Port r-a networks=10.0.0.1/8")
    (problem,) = nb.sync()
    assert problem.startswith("error: router r: no metadata route for port r-b")
    assert nb.policies() == reroute("r-a", "10.255.255.254") | DROP


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("set Logical_Router r options:chassis=hv1", "gateway router"),
        ("lrp-set-gateway-chassis r-a hv1", "r-a is a gateway port"),
    ],
)
def test_where_it_serves_one_chassis_only_it_says_so(nb, command, said):
    nb.ctl(command)
    (problem,) = nb.sync()
    assert problem.startswith("warning: router r:") and said in problem
    assert len(nb.policies()) == 3


@pytest.mark.parametrize(
    ("command", "level"),
    [
        (f"--ecmp lr-route-add r {MD} 10.0.0.9", "warning"),
        (f"lr-policy-add r 10 'ip4.dst=={MD}/32 && tcp' drop", "warning"),
        ("lr-policy-add r 32767 'ip4.src == 10.0.0.0/8' allow", "error"),
        ("lr-policy-add r 32766 'ip4.dst == 10.0.0.0/8 || tcp' allow", "error"),
    ],
)
def test_it_gives_way_to_the_operators_own_rule(nb, command, level):
    nb.sync()
    nb.ctl(command)
    (problem,) = nb.sync()
    assert problem.startswith(f"{level}: router r: left alone")
    assert len(nb.routes()) + len(nb.policies()) == 1


def test_other_rules_of_the_operators_are_no_obstacle(nb):
    nb.ctl("""lr-route-add r 169.254.0.0/16 discard
              lr-policy-add r 32000 ip4 allow
              lr-policy-add r 32767 'ip4.dst == {10.0.0.0/8, 192.168.0.1} && tcp' allow""")
    assert nb.sync() == []
    assert (len(nb.routes()), len(nb.policies())) == (2, 5)


def test_edited_doubled_and_deleted_rules_are_repaired(nb):
    nb.sync()
    before = nb.routes(), nb.policies()
    policy = nb.database.row("Logical_Router_Policy", nexthops="10.0.0.254")["_uuid"]
    nb.ctl(f"""set Logical_Router_Policy {policy} nexthops=10.1.0.254
               lr-policy-del r 32766
               --id=@twin create Logical_Router_Static_Route ip_prefix={MD}/32 nexthop=10.0.0.254\
                   'external_ids:"ovn-metadata:managed"=1'
               add Logical_Router r static_routes @twin""")
    nb.sync()
    assert (nb.routes(), nb.policies()) == before
