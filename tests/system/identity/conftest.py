import jwt
import pytest

from ovn_metadata.sandbox.issuer import Issuer
from ovn_metadata.sandbox.tls import Authority


@pytest.fixture
def authority(host, need):
    need("openssl")
    return Authority(host)


@pytest.fixture
def issuer(cloud, host, authority):
    """Running, and following the southbound of `cloud`."""
    made = Issuer(host, authority)
    made.start()
    return made


def add_pinned_guest(cloud, host, network=None, *arguments, **options):
    """Return a guest whose port requests its chassis, as Neutron's ports do."""
    guest = cloud.add_guest(network or cloud.add_network(), *arguments, **options)
    cloud.update_port(guest.port, options={"requested-chassis": host.name})
    cloud.settle()
    return guest


def key_set(issuer):
    return jwt.PyJWKSet(issuer.ask("/.well-known/jwks.json").seen["keys"])


def verified(reply, issuer, keys=None):
    """Return the claims of the token in a guest's reply."""
    assert reply.status == 200, reply
    key = (keys or key_set(issuer))[jwt.get_unverified_header(reply.body)["kid"]].key
    return jwt.decode(reply.body, key, ["RS256"], audience="vault", issuer=issuer.url)
