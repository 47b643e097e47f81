"""What the operator's tools say, as values."""

import json

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.nova import SECRET


def report(agent, *arguments):
    """Return a command's exit status and its JSON."""
    done = agent.tool(*arguments, "--format", "json")
    assert not done.stderr
    assert SECRET not in done.stdout
    return done.returncode, json.loads(done.stdout)


def explain(agent, query):
    """Return the explanation of the one port that `query` means."""
    status, found = report(agent, "explain", query)
    (port,) = found["ports"]
    assert status == (0 if port["ok"] else 1)
    return port


def hop(port, name):
    return next(each for each in port["hops"] if each["name"] == name)


def assert_broken(agent, query, name, *words):
    """Wait until `explain` blames that hop, and check its cause."""
    seen = []

    def blames():
        seen[:] = [explain(agent, query)]
        return (seen[0]["first_broken"] or {}).get("name") == name

    try:
        wait(blames, f"explain to blame the {name}")
    finally:
        print(json.dumps(seen, indent=1))
    broken = seen[0]["first_broken"]
    assert broken["next_step"]
    for word in words:
        assert word in f"{broken['detail']} {broken['next_step']}"
    return seen[0]


def wait_fine(agent):
    """Return the status, once all is served."""
    return wait(lambda: (found := report(agent, "status")[1])["ok"] and found, "a fine status")
