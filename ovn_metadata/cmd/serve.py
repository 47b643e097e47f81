"""Offer the instance files to many hypervisors, behind the signed protocol of Nova's metadata API.

It reads [metadata] instance_dir, and [DEFAULT] metadata_proxy_shared_secret and state_path, below
which it keeps posted passwords. On each hypervisor, set the same secret, and point
nova_metadata_host and nova_metadata_port here. SIGHUP reads the TLS files again.
"""

from __future__ import annotations

import argparse
import hmac
import logging
import signal
import socket
import ssl
from collections.abc import Iterable
from typing import Any

import webob

from ovn_metadata.config import reading
from ovn_metadata.errors import Error, InputError
from ovn_metadata.model import Caller
from ovn_metadata.proxy.backends import signing
from ovn_metadata.proxy.backends.local import backend
from ovn_metadata.proxy.backends.local.backend import LocalBackend
from ovn_metadata.proxy.server import Server
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.views import trees
from ovn_metadata.system import tcp_socket

LOG = logging.getLogger(__name__)

DRAIN_S = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        required=True,
        action="append",
        metavar="HOST:PORT",
        help="where to listen, such as 0.0.0.0:8775 or [::]:8775; may be repeated",
    )
    parser.add_argument(
        "--tls-cert", metavar="FILE", help="speak HTTPS with this certificate chain, in PEM"
    )
    parser.add_argument(
        "--tls-key",
        metavar="FILE",
        help="its private key, unencrypted (default: in the certificate's file)",
    )
    parser.add_argument(
        "--tls-client-ca",
        metavar="FILE",
        help="admit only clients with a certificate from this authority",
    )


class SignedStore:
    """The WSGI application: believes a request's headers if they are signed with `secret`."""

    def __init__(self, store: LocalBackend, secret: str) -> None:
        self._store, self._secret = store, secret

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        return self._answer(webob.Request(environ))(environ, start_response)

    def _answer(self, request: webob.Request) -> webob.Response:
        if not request.environ["PATH_INFO"].strip("/"):  # as in Nova; load balancers probe it
            return backend.reply(trees.listing(trees.EC2_VERSIONS))
        values = []
        for header in ["X-Instance-ID", "X-Instance-ID-Signature", "X-Tenant-ID"]:
            values.append(request.headers.get(header, "").strip())
            if not values[-1]:
                return backend.refusal(400, f"{header} header is missing from request.")
        instance, signature, project = values
        if not hmac.compare_digest(
            signing.signature(self._secret, instance).encode(), signature.encode()
        ):
            self._store.warn(
                f"refusing a wrong signature from {request.remote_addr}; it needs "
                "the same metadata_proxy_shared_secret"
            )
            return backend.refusal(403, "Invalid proxy request signature.")
        address = request.headers.get("X-Forwarded-For", "").partition(",")[0].strip()
        return self._store.answer(request, Caller(instance, project, address))


def _load_tls(context: ssl.SSLContext, args: argparse.Namespace) -> None:
    what = f"--tls-cert {args.tls_cert}" + (f" --tls-key {args.tls_key}" if args.tls_key else "")
    try:
        context.load_cert_chain(args.tls_cert, args.tls_key, password="")  # never prompt
        if args.tls_client_ca:
            what = f"--tls-client-ca {args.tls_client_ca}"
            context.load_verify_locations(args.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise InputError(
            f"{what}: not PEM, or the key is missing, encrypted or another "
            f"certificate's ({error.reason or 'unreadable'})"
        ) from None
    except OSError as error:
        raise InputError(f"{what}: {error.strerror}") from None


def _tls(args: argparse.Namespace) -> ssl.SSLContext | None:
    if args.tls_cert is None:
        if args.tls_key or args.tls_client_ca:
            raise InputError("--tls-key and --tls-client-ca need --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    _load_tls(context, args)
    return context


def _reload(context: ssl.SSLContext | None, args: argparse.Namespace) -> None:
    try:
        if context:
            _tls(args)  # a load that fails half-way would spoil the context that is in use
            _load_tls(context, args)
            LOG.info("read the TLS files again")
    except InputError as error:
        LOG.error("keeping the old certificate: %s", error)


def _listen(text: str, backlog: int, *, is_alone: bool) -> socket.socket:
    host, port = reading.host_and_port(text, "--listen")
    try:
        return tcp_socket.listen(host, port, backlog, dual_stack=is_alone)
    except InputError as error:
        raise InputError(f"--listen: {error}") from None


def run(args: argparse.Namespace) -> int:
    config = reading.load(args.config_flags)
    if not config.shared_secret.strip():
        raise InputError(
            "[DEFAULT] metadata_proxy_shared_secret is empty, so anybody could ask "
            "for any instance's data; set it here and on each hypervisor"
        )
    tls = _tls(args)
    try:
        config.state.create()
    except OSError as error:
        raise Error(
            f"cannot keep passwords in {config.state.passwords}: {error.strerror}; set "
            "[DEFAULT] state_path to a directory that this user owns"
        ) from None
    listeners = [
        _listen(text, config.backlog, is_alone=len(args.listen) == 1) for text in args.listen
    ]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # After listening, so that a request during a restart waits instead of being turned away.
    directory = InstanceDirectory(config.instance_dir).watch()
    store = LocalBackend(directory, config.state.passwords)
    server = Server(SignedStore(store, config.shared_secret), listeners, tls)
    for number in [signal.SIGTERM, signal.SIGINT]:
        signal.signal(number, lambda *_: server.stop())
    signal.signal(signal.SIGHUP, lambda *_: _reload(tls, args))
    for host, port, *_ in (listener.getsockname() for listener in listeners):
        LOG.info(
            "serving %d instances from %s at %s://%s:%d",
            len(directory.instances()),
            directory.path,
            "https" if tls else "http",
            f"[{host}]" if ":" in host else host,
            port,
        )
    server.run()
    for listener in listeners:
        listener.close()
    server.drain(DRAIN_S)
    return 0
