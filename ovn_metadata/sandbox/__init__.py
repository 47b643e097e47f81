"""A real OVN cloud in private namespaces, behind the demo and the functional tests.

    seal.enter()                          # once: from here on, the machine is out of reach
    with seal.scope():                    # all that is made inside goes at the end
        host = Host()                     # a hypervisor; `host.start_ovs()` for plain bridges
        cloud = Cloud(host)               # OVN, with `host` as its first chassis
        nova = Nova()
        agent = Agent(host)
        agent.start({"metadata.publish_networks": False})
        guest = cloud.add_guest(cloud.add_network("10.0.0.0/24"))
        guest.wait_served()
        assert guest.get("/openstack").seen["instance"] == guest.instance

`cloud.add_chassis()` is a further hypervisor, and `Cloud(host, members=3)` clusters the southbound.
"""
