"""Sign identity tokens for the guests of hypervisors that are known by their TLS certificates.

The keys are in issuer/ below [DEFAULT] state_path. An instance is on a host if its file in
[metadata] instance_dir says so in 'hosts', or if the southbound, [ovn] ovn_sb_connection, does.
The southbound is asked unless [metadata] datapaths has neither namespace nor flow.
"""

from __future__ import annotations

import argparse
import datetime
import importlib.util
import ssl
import time

from ovn_metadata.cmd import arguments, listening, output
from ovn_metadata.config import reading
from ovn_metadata.errors import InputError

DAY_S, MOST_DAYS = 86400, 3650


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = arguments.actions(parser)
    add = action("serve", _serve, "sign tokens, and publish and rotate the keys", reports=False)
    add("--listen HOST:PORT...", "where to listen, such as 0.0.0.0:443 or [::]:443", required=True)
    add("--url URL", "where verifiers reach the issuer; it is 'iss' in every token", required=True)
    add("--tls-cert FILE", "the issuer's certificate chain, in PEM", required=True)
    add("--tls-key FILE", "its private key, unencrypted", required=True)
    add("--tls-client-ca FILE", "the authority of the hypervisors' certificates", required=True)
    add = action("rotate", _keys, "publish a new key, and later sign with it")
    what = "how long verifiers have to learn of the key (default: an hour)"
    add("--sign-after SECONDS", what, type=arguments.seconds)
    what = "from now on, have a running issuer rotate that often; 0: never (default: as before)"
    add("--every DAYS", what, type=_days)
    action("keys", _keys, "list the signing keys, and which one signs")


def _days(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) <= MOST_DAYS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {MOST_DAYS}")
    return int(text)


def check_libraries() -> None:
    """Raise InputError unless the extra `identity` is installed."""
    if not all(map(importlib.util.find_spec, ["jwt", "cryptography"])):
        raise InputError(
            "the issuer needs PyJWT and cryptography: pip install 'ovn-metadata-agent[identity]', "
            "or apt install python3-jwt python3-cryptography"
        )


def run(args: argparse.Namespace) -> int:
    check_libraries()
    args.action(args)
    return 0


def _serve(args: argparse.Namespace) -> None:
    from ovn_metadata.agent import preflight
    from ovn_metadata.identity import issuer, keys, placement
    from ovn_metadata.store.directory.instances import InstanceDirectory
    from ovn_metadata.system import watcher

    config, url = reading.load(args.config_flags), reading.https_url(args.url, "--url")
    preflight.check_database_files(config)
    tls = listening.tls(args, ssl.CERT_OPTIONAL)  # a verifier has no certificate
    directory = keys.KeyDirectory(config.state_path)
    directory.ensure_first()
    directory.read()
    service = listening.Service(args, config.backlog, tls)
    places = placement.Placement(
        InstanceDirectory(config.instance_dir).watch(),
        placement.Southbound(config.southbound) if config.uses("southbound") else None,
    )
    application = issuer.Issuer(url, directory, places)
    watcher.Task(application.follow_schedule).wake()
    service.run(application, f"tokens of {url} with the keys in {directory.path}")
    application.audit.summarize()


def _keys(args: argparse.Namespace) -> None:
    """List the keys, after a rotation if that is the action."""
    from ovn_metadata.identity import keys

    directory, now = keys.KeyDirectory(reading.load(args.config_flags).state_path), time.time()
    if "sign_after" in args:
        delay_s = keys.SIGN_AFTER_S if args.sign_after is None else args.sign_after
        directory.rotate(now, delay_s, args.every and args.every * DAY_S)
    newest = (found := directory.require())[-1]
    current, published = found.index(keys.signer(found, now)), keys.published(found, now)
    states = ["retiring" if key in published else "retired" for key in found[:current]]
    states += ["signing", *("next" for _ in found[current + 1 :])]
    rows = [
        {"id": key.id, "state": state, "signs_from": _date(key.signs_from), "file": str(key.path)}
        for key, state in zip(found, states, strict=True)
    ]
    due = _date(newest.signs_from + newest.lifetime_s) if newest.lifetime_s else None
    table = output.table(["id", "state", "signs from", "file"], [[*row.values()] for row in rows])
    plan = (
        f"A further key is due at {due}."
        if due
        else "No rotation is scheduled; see rotate --every."
    )
    output.report(args, {"keys": rows, "next_rotation": due}, f"{table}\n{plan}")


def _date(seconds: int) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat()
