"""Whatever reads a guest's bytes has nothing that the guest could gain."""


def test_neither_haproxy_nor_the_proxy_is_root_or_holds_a_capability(rig):
    rig.serve(10)
    haproxies, proxies = rig.agent.haproxies(), rig.agent.proxies()
    assert haproxies and proxies
    callers = rig.host.run(f"ss -Htnp state established dport = :{rig.nova.port}")
    assert callers and all(f"pid={proxies[0].pid}," in line for line in callers.splitlines())
    for process in [*haproxies, *proxies]:
        groups = f"{process.status['Gid']} {process.status['Groups']}".split()
        assert 0 not in process.uids and "0" not in groups, process
        assert process.capabilities == 0, process
        assert process.status["NoNewPrivs"] == "1", process
        assert process.status["Seccomp"] == "2", process
