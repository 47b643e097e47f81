"""The manual's commands, run as a reader would run them."""

import re
import shlex

import pytest

from tests import manual
from tests.functional.reports import wait_fine

# Their blocks need a cloud and an agent: the northbound and identity tests run them.
OWN_TEST = ("ovn-without-neutron.md", "identity.md")
# They install packages, which the sandbox cannot; test_tools.py and CI itself run them.
FROM_A_CHECKOUT = re.compile(r"^(sudo )?tools/(demo|test)\b.*", re.MULTILINE)
HARMLESS = re.compile(r"ovn-metadata (status|explain|check-config|config-drive)\b")


def script(page):
    text = FROM_A_CHECKOUT.sub("", "".join(manual.blocks(page, "sh")))
    return re.sub(r"^sudo ", "", text, flags=re.MULTILINE).strip()


@pytest.mark.parametrize(
    "page",
    [page for page in manual.DOCS if script(page) and page.name not in OWN_TEST],
    ids=lambda page: page.name,
)
def test_a_pages_scripts_work_in_order(host, need, page):
    need("ovn-northd", "ovn-controller", "haproxy", "nft")
    # The sandbox shares /etc with the machine.
    for line in re.findall(r".*ovn-metadata\b.* install\b.*", script(page)):
        assert re.search(r"--dry-run|--root \w", line), "this would install on the machine"
    host.run(["bash", "-euo", "pipefail", "-c", f"cd $(mktemp -d)\n{script(page)}"], timeout_s=240)


def test_commands_shown_on_a_serving_hypervisor_work_there(cloud, agent):
    guest = cloud.add_guest(cloud.add_network("10.0.0.0/24"))
    agent.write_instance({"id": guest.instance, "name": "web1", "project": guest.project})
    agent.start({"metadata.backend": "local"})
    wait_fine(agent)
    shown = {
        line
        for page in manual.DOCS
        for line in [*manual.commands(page), *manual.quoted(page)]
        if HARMLESS.match(line)
    }
    assert len(shown) >= 4
    for line in sorted(shown):
        _, *arguments = shlex.split(line.replace("PORT", guest.port.name), comments=True)
        agent.host.run(["env", "--chdir", agent.host.directory, *agent.tool_argv(*arguments)])
