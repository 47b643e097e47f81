"""A guest logs in to a real Vault with the manual's own commands, and holds no secret before."""

import json
import shlex

import pytest

from ovn_metadata.sandbox.issuer import identity
from tests import manual
from tests.system.identity import server
from tests.system.identity.conftest import add_pinned_guest

PAGE = manual.ROOT / "docs/identity.md"


@pytest.fixture
def vault(host, issuer):
    """Return the start of a script that is to use Vault, which has its one secret."""
    if not server.PROGRAM.exists():
        pytest.skip("Vault is not installed; 'tools/test -e identity' fetches it")
    socket, config = host.directory / "vault.sock", host.directory / "vault.hcl"
    config.write_text(f'listener "unix" {{\n  address = "{socket}"\n}}\n')  # guests have no route
    prelude = f"export PATH={server.PROGRAM.parent}:$PATH VAULT_ADDR=unix://{socket}\n"
    host.spawn(
        "vault",
        f"{prelude}exec vault server -dev -dev-root-token-id=root -dev-no-store-token "
        f"-config={config}",
    ).wait_for_log("Development mode should NOT")
    host.run(f"{prelude}VAULT_TOKEN=root vault kv put secret/shop/database password=hunter2")
    return prelude


def test_a_guest_reads_its_project_s_secret_and_its_neighbour_cannot(
    cloud, host, agent, issuer, vault, need
):
    need("curl")
    network = cloud.add_network()
    guest = add_pinned_guest(cloud, host, network, 10, project="shop")
    neighbour = add_pinned_guest(cloud, host, network, 11)
    agent.start(issuer.admit(host))
    for each in (guest, neighbour):
        each.wait_served()
    set_up, log_in = (block for block in manual.blocks(PAGE, "sh") if "vault write" in block)
    set_up = set_up.replace("https://issuer.example", issuer.url)
    set_up = set_up.replace("@ca.pem", f"@{issuer.authority.certificate}")
    operator = f"{vault}export VAULT_TOKEN=root\n"
    host.run(operator + set_up)

    assert guest.run(vault + log_in) == "hunter2"
    refused = neighbour.attempt(vault + log_in)
    assert refused.returncode and "hunter2" not in refused.stdout
    assert '"project_id" does not match' in refused.stderr

    def logs_in(token):
        command = f"vault write -format=json auth/jwt/login role=shop jwt={shlex.quote(token)}"
        done = host.attempt(vault + command)
        return not done.returncode and "shop" in json.loads(done.stdout)["auth"]["policies"]

    assert not logs_in(identity(guest, "another service").body.decode())
    in_flight = identity(guest).body.decode()
    host.run([*issuer.tool, "rotate", "--sign-after=0"])
    signed_anew = identity(guest).body.decode()
    assert in_flight.partition(".")[0] != signed_anew.partition(".")[0]
    assert logs_in(signed_anew) and logs_in(in_flight)
