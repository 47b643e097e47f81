"""A real OVN cloud in private namespaces, behind the demo and the functional tests.

Call `seal.enter()` first: from then on, the machine is out of reach. `Host()` is a hypervisor,
`Cloud(host)` is OVN with that chassis, and `Agent(host)` is the agent on it. `cloud.add_chassis()`
is a further hypervisor.
"""
