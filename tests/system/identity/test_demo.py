import pytest


@pytest.mark.parametrize("datapath", ["namespace", "macvtap"])
def test_the_demo_shows_identity_and_the_guards(host, need, datapath):
    need("ovn-northd", "haproxy", "nft", "openssl")
    done = host.attempt(["ovn-metadata", "demo", "--identity", "--datapath", datapath])
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert '"sub": "project:default:instance:11111111-' in done.stdout
    assert "checks passed" in done.stdout
