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

seal        the private namespaces
machine     commands and daemons in a set of namespaces; `wait`
processes   what /proc says of a process
database    an ovsdb-server, and its rows
host        a hypervisor, with or without Open vSwitch
cloud       OVN: the central daemons, chassis, networks and ports
ports       networks and ports as values, and their northbound rows
guest       a namespace with a NIC and an HTTP client
nova        a stand-in for Nova's metadata API
recorder    what passes between the agent and a database
tls         a throwaway certificate authority
agent       ovn-metadata-agent as a process, and `ovn-metadata` beside it
demo        the story of `ovn-metadata demo`, and a topology for each datapath
"""
