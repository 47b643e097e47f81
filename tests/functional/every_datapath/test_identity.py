"""A guest gets its own data, and never another's."""

from ovn_metadata.sandbox.machine import wait


def test_each_guest_is_known_by_where_it_is_plugged_in(rig):
    guest, neighbour = rig.serve(10, 11)
    twin = rig.add_guest(10, network="b")
    assert twin.ip == guest.ip
    for asker in (guest, neighbour, twin):
        seen = asker.wait_served().seen
        assert (seen["project"], seen["address"]) == (asker.project, asker.ip)
        asker.wait_served(v6=True)

    forgeries = {
        "X-Forwarded-For": neighbour.ip,
        "X_Forwarded_For": neighbour.ip,
        "X-Instance-ID": neighbour.instance,
        "X-Tenant-ID": neighbour.project,
        "X-Instance-ID-Signature": "0" * 64,
        "X-Metadata-Provider": "a-balancer",
        "X-OVN-Network-ID": twin.port.network.id if twin.port.network else "b",
        "Connection": "X-Forwarded-For, X-OVN-Network-ID",
    }
    honest = guest.get().seen["headers"]
    for name, value in forgeries.items():
        assert guest.get(headers={name: value}).seen.get("headers") == honest, name


def test_a_borrowed_address_does_not_yield_its_owners_data(rig):
    borrower, owner = rig.serve(10, 11)
    borrower.port.cidrs = owner.port.cidrs
    borrower.configure()
    answers = {borrower.get(timeout_s=0.5).instance for _ in range(3)}
    assert answers <= {None, borrower.instance}
    owner.wait_served()


def test_a_reused_address_never_yields_the_previous_owners_data(rig):
    previous, _ = rig.serve(10, 11)
    rig.remove(previous)
    successor = rig.add_guest(10)
    assert wait(lambda: successor.probe().instance, "the first answer") == successor.instance


def test_an_unplugged_guest_is_not_served_until_it_is_back(rig):
    guest, neighbour = rig.serve(10, 11)
    rig.unplug(guest)
    assert neighbour.get().instance == neighbour.instance
    wait(lambda: guest.instance not in rig.agent.listed(), "its revocation")
    rig.plug(guest)
    guest.wait_served()
