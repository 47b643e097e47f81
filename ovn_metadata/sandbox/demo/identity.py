"""What `demo --identity` adds: a guest proves who it is, and a container in it is shut out."""

from __future__ import annotations

import json
import signal

import jwt

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.demo.story import Story
from ovn_metadata.sandbox.guest import META_DATA
from ovn_metadata.sandbox.issuer import Issuer, container_in, session
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.tls import Authority

PATH = "/latest/identity?audience=vault"


def _reload(story: Story, settings: dict[str, object]) -> None:
    story.action("$", f"kill -HUP {story.agent.pid}  # the agent, with these options added")
    story.quote_settings(settings)
    story.agent.configure(settings)
    story.agent.send_signal(signal.SIGHUP)


def tell(story: Story) -> None:
    agent, host = story.agent, story.host
    story.step(
        "An issuer starts, and the agent is told of it",
        "The issuer alone has the signing key. It knows this host by its TLS certificate, and its "
        "copies of the instance files say which host may ask.",
    )
    issuer = Issuer(host, Authority(host))
    for file in agent.instance_dir.glob("*.yaml"):
        (issuer.instance_dir / file.name).write_text(f"{file.read_text()}hosts: [{host.chassis}]\n")
    story.action("$", f"ovn-metadata issuer serve {' '.join(issuer.flags[:2])} --tls-... &")
    issuer.start()
    _reload(story, issuer.admit(host))
    _prove(story, issuer)
    _shut_out(story)


def _prove(story: Story, issuer: Issuer) -> None:
    guest, neighbour = story.guests.values()
    story.step(
        "A guest proves who it is",
        "It gets a session token as on AWS, and with that a JWT. Anyone can check the JWT with "
        "the keys that the issuer publishes.",
    )
    story.action("red>", f"PUT http://{METADATA_IPV4}/latest/api/token")
    story.action("red>", f"GET http://{METADATA_IPV4}{PATH}")
    headers = session(guest)
    token = guest.wait_status(200, path=PATH, headers=headers).body
    key_set = jwt.PyJWKSet(issuer.ask("/.well-known/jwks.json").seen["keys"])
    claims = jwt.decode(token, key_set.keys[0].key, ["RS256"], audience="vault", issuer=issuer.url)
    story.quote(json.dumps(claims, indent=2))
    story.check("instance", claims["instance_id"], guest.instance)
    story.action("blue>", "the same GET, with red's session token")
    story.check("status", neighbour.get(PATH, headers=headers).status, 401)
    story.action("hv2>", "asks the issuer for red's token, with a valid certificate of its own")
    claim = {"instance": guest.instance, "project": claims["project_id"], "port": guest.port.name}
    reply = issuer.ask("/token", claim | {"audience": "vault"}, issuer.authority.issue("hv2"))
    story.check("status", reply.status, 403)


def _shut_out(story: Story) -> None:
    guest = story.guests["red"]
    story.step(
        "Guards keep a container and a forwarded request out",
        "A container behind red's NAT has red's address, so without them it reads red's data.",
    )
    pod, request = container_in(guest), f"GET http://{METADATA_IPV4}{META_DATA}"
    forwarded = {"X-Forwarded-For": "192.0.2.7"}
    story.action("container>", request)
    story.check("name", pod.wait_served().seen["name"], "red")
    _reload(story, {"guard.hop_limit": 1, "guard.refuse_forwarded": True})
    story.action("container>", request)
    # One that has connected just before the limit is set never gets its reply.
    wait(lambda: not pod.probe(timeout_s=1).status, "the container to be shut out")
    story.check("reply", pod.probe(connect_timeout_s=1).status or "none", "none")
    story.action("red>", f"{request}, with and without X-Forwarded-For")
    story.check("status", guest.get(headers=forwarded).status, 403)
    story.check("name", guest.get().seen.get("name"), "red")
