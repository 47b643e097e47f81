"""What the operator's tools say, as values."""

import json
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from ovn_metadata.sandbox.machine import wait
from tests.sandbox.nova import SECRET


def report(agent, *arguments):
    """Return a command's exit status and its JSON."""
    done = agent.tool(*arguments, "--format", "json")
    assert not done.stderr
    assert SECRET not in done.stdout
    return done.returncode, json.loads(done.stdout)


def scrape(address="127.0.0.1:9469"):
    """Return the metrics, by their short names and their labels' values."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        (sample.name.removeprefix("ovn_metadata_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def explain(agent, query):
    """Return the explanation of the one port that `query` means."""
    status, found = report(agent, "explain", query)
    (port,) = found["ports"]
    assert status == (0 if port["ok"] else 1)
    return port


def hop(port, name):
    return next(each for each in port["hops"] if each["name"] == name)


def assert_broken(agent, query, name, *words):
    """Wait until `explain` blames that hop, in those words. Return the explanation."""

    def blames():
        port = explain(agent, query)
        print(broken := port["first_broken"])
        if broken and broken["name"] == name and broken["next_step"]:
            return all(word in broken["detail"] + broken["next_step"] for word in words) and port
        return None

    return wait(blames, f"explain to blame the {name}, with {words}")


def wait_fine(agent):
    """Return the status, once all is served."""

    def fine():
        found = report(agent, "status")[1]
        print(found["problems"])
        return found["ok"] and found

    return wait(fine, "a fine status")
