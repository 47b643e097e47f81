"""Offer the instance files to many hypervisors, behind the signed protocol of Nova's metadata API.

It reads [metadata] instance_dir, and [DEFAULT] metadata_proxy_shared_secret and state_path, below
which it keeps posted passwords. On each hypervisor, set the same secret, and point
nova_metadata_host and nova_metadata_port here. TLS files that are replaced apply by themselves.
"""

from __future__ import annotations

import argparse
import contextlib
import hmac
import ipaddress
import json
import ssl

import webob.dec

from ovn_metadata.cmd import arguments, listening
from ovn_metadata.config import reading
from ovn_metadata.errors import Error, InputError
from ovn_metadata.http import wire
from ovn_metadata.model import Caller, Guard
from ovn_metadata.proxy.backends import signing
from ovn_metadata.proxy.backends.local import backend
from ovn_metadata.proxy.backends.local.backend import LocalBackend
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.records import Records
from ovn_metadata.store.views import trees


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = arguments.adder(parser)
    what = "where to listen, such as 0.0.0.0:8775 or [::]:8775; may be repeated"
    add("--listen HOST:PORT...", what, required=True)
    add("--tls-cert FILE", "speak HTTPS with this certificate chain, in PEM")
    add("--tls-key FILE", "its private key, unencrypted (default: in the certificate's file)")
    add("--tls-client-ca FILE", "admit only clients with a certificate from this authority")
    add("--insecure", "allow clear text on an address other than loopback")


def _answer(request: webob.Request, store: LocalBackend, secret: str) -> webob.Response:
    """Believe a request's headers if they are signed with `secret`."""
    if not request.environ["PATH_INFO"].strip("/"):  # as in Nova; load balancers probe it
        return backend.reply(trees.listing(trees.EC2_VERSIONS))
    values = []
    for header in ["X-Instance-ID", "X-Instance-ID-Signature", "X-Tenant-ID"]:
        values.append(request.headers.get(header, "").strip())
        if not values[-1]:
            return backend.refusal(400, f"{header} header is missing from request.")
    instance, signature, project = values
    if not hmac.compare_digest(signing.signature(secret, instance).encode(), signature.encode()):
        store.warn(
            "wrong signature",
            f"refusing a wrong signature from {request.remote_addr}; it needs "
            "the same metadata_proxy_shared_secret",
        )
        return backend.refusal(403, "Invalid proxy request signature.")
    address = request.headers.get("X-Forwarded-For", "").partition(",")[0].strip()
    caller = Caller(instance, project, address)
    with contextlib.suppress(KeyError, ValueError, TypeError, RecursionError):  # another agent
        plug, is_confirmed, hops, refuses = json.loads(request.headers[wire.CALLER])
        guard = Guard(int(hops), refuses is True)
        caller = caller._replace(plug=str(plug), is_confirmed=is_confirmed is True, guard=guard)
    return store.answer(request, caller)


def run(args: argparse.Namespace) -> int:
    config = reading.load(args.config_flags)
    if not config.shared_secret.strip():
        raise InputError(
            "[DEFAULT] metadata_proxy_shared_secret is empty, so anybody could ask "
            "for any instance's data; set it here and on each hypervisor"
        )
    tls = listening.tls(args, ssl.CERT_REQUIRED)
    try:
        config.state.create()
    except OSError as error:
        raise Error(
            f"cannot keep passwords in {config.state.shared}: {error.strerror}; set "
            "[DEFAULT] state_path to a directory that this user owns"
        ) from None
    service = listening.Service(args, config.backlog, tls)
    for text, listener in zip(args.listen, service.listeners, strict=True):
        if not (
            tls or args.insecure or ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        ):
            raise InputError(
                f"--listen {text}: user data would cross the network in the clear; "
                "give --tls-cert, or else --insecure"
            )
    # After listening, so that a request during a restart waits instead of being turned away.
    directory = InstanceDirectory(config.instance_dir)
    if config.libvirt_uri:
        from ovn_metadata.libvirt.following import Follower

        Follower(config.libvirt_uri, directory, Records(config.state.shared)).start()
    directory.start()
    store = LocalBackend(directory.latest, config.state.shared)
    application = webob.dec.wsgify(lambda request: _answer(request, store, config.shared_secret))
    service.run(application, f"the instances of {directory.path}")
    return 0
