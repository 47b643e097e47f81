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

SIGN_AFTER_S = 3600  # far more than we ask verifiers to keep our keys, and time to copy the file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(
        title="actions", metavar="ACTION", required=True, parser_class=argparse.ArgumentParser
    )
    serve = actions.add_parser(
        "serve",
        help="sign tokens, and publish the keys",
        description="Sign tokens, and publish the keys. SIGHUP reads the TLS files again.",
    )
    serve.set_defaults(action=_serve)
    listening.add_listen(serve, 8443)
    for flag, name, what in [
        ("--url", "URL", "where verifiers reach the issuer; it is 'iss' in every token"),
        ("--tls-cert", "FILE", "the issuer's certificate chain, in PEM"),
        ("--tls-key", "FILE", "its private key, unencrypted"),
        ("--tls-client-ca", "FILE", "the authority of the hypervisors' certificates"),
    ]:
        serve.add_argument(flag, required=True, metavar=name, help=what)
    rotate = actions.add_parser(
        "rotate",
        help="publish a new key, and later sign with it",
        description="Publish a new key, and later sign with it. A running issuer follows.",
    )
    rotate.set_defaults(action=_rotate)
    rotate.add_argument(
        "--sign-after",
        type=arguments.seconds,
        default=SIGN_AFTER_S,
        metavar="SECONDS",
        help=f"how long verifiers have to learn of the key (default: {SIGN_AFTER_S})",
    )
    output.add_format(rotate)


def check_libraries() -> None:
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
    from ovn_metadata.identity import issuer, keys, placement, southbound
    from ovn_metadata.store.directory.instances import InstanceDirectory

    config, url = reading.load(args.config_flags), reading.https_url(args.url, "--url")
    preflight.check_database_files(config)
    tls = listening.tls(args, ssl.CERT_OPTIONAL)  # a verifier has no certificate
    directory = keys.KeyDirectory(config.state_path)
    directory.ensure_first()
    directory.read()
    service = listening.Service(args, config.backlog, tls)
    places = placement.Placement(
        InstanceDirectory(config.instance_dir).watch(),
        southbound.Southbound(config.southbound).owner if config.uses("southbound") else None,
    )
    service.run(
        issuer.Issuer(url, directory, places.confirm),
        f"tokens of {url} with the keys in {directory.path}",
    )


def _rotate(args: argparse.Namespace) -> None:
    from ovn_metadata.identity import keys

    now = time.time()
    kept = keys.KeyDirectory(reading.load(args.config_flags).state_path).rotate(
        now, args.sign_after
    )
    current = kept.index(keys.signer(kept, now))
    rows = [
        {
            "id": key.id,
            "state": "signing" if place == current else "next" if place > current else "retiring",
            "signs_from": datetime.datetime.fromtimestamp(
                key.signs_from, datetime.timezone.utc
            ).isoformat(),
            "file": str(key.path),
        }
        for place, key in enumerate(kept)
    ]
    table = output.table(["id", "state", "signs from", "file"], [[*row.values()] for row in rows])
    output.report(args, {"keys": rows}, table)
