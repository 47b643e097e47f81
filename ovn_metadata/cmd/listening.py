"""What the commands that are HTTP servers share: their addresses, TLS files, log and signals."""

from __future__ import annotations

import argparse
import logging
import signal
import ssl

from ovn_metadata.config import reading
from ovn_metadata.errors import InputError
from ovn_metadata.http import tcp_socket
from ovn_metadata.http.server import Application, Server
from ovn_metadata.store.directory.reading import stamp
from ovn_metadata.system import confinement, threads, watcher

LOG = logging.getLogger(__name__)

DRAIN_S = 5
CHECK_TLS_EVERY_S = 2
_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]


def tls(args: argparse.Namespace, clients: ssl.VerifyMode) -> ssl.SSLContext | None:
    """Return the context that the --tls flags ask for, if any.

    `clients` says whether, with --tls-client-ca, a client must have a certificate.
    """
    if args.tls_cert is None:
        if args.tls_key or args.tls_client_ca:
            raise InputError("--tls-key and --tls-client-ca need --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = clients if args.tls_client_ca else ssl.CERT_NONE
    what = f"--tls-cert {args.tls_cert}" + (f" --tls-key {args.tls_key}" if args.tls_key else "")
    try:
        context.load_cert_chain(args.tls_cert, args.tls_key, password="")  # never prompt
        if args.tls_client_ca:
            what = f"--tls-client-ca {args.tls_client_ca}"
            context.load_verify_locations(args.tls_client_ca)
    except ssl.SSLError as error:
        raise InputError(
            f"{what}: not PEM, or the key is missing, encrypted or another "
            f"certificate's ({error.reason or 'unreadable'})"
        ) from None
    except OSError as error:
        raise InputError(f"{what}: {error.strerror}") from None
    return context


def _stamps(args: argparse.Namespace) -> list[tuple[int, ...]]:
    return [stamp(path) for path in (args.tls_cert, args.tls_key, args.tls_client_ca) if path]


class Service:
    """An HTTP server that listens from its creation on. Requests wait in the queue until `run`."""

    def __init__(self, args: argparse.Namespace, backlog: int, tls: ssl.SSLContext | None) -> None:
        self._args, self._tls, self._stamps = args, tls, _stamps(args)
        places = [reading.host_and_port(text, "--listen") for text in args.listen]
        try:
            is_alone = len(places) == 1
            self.listeners = [tcp_socket.listen(*at, backlog, dual_stack=is_alone) for at in places]
        except InputError as error:
            raise InputError(f"--listen: {error}") from None
        confinement.raise_descriptor_limit()
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        threads.end_process_on_failure()
        # Before any thread: a signal that one of those took would not wake this one to handle it.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def _follow_signals(self, server: Server) -> float | None:
        """Stop at a signal; read the TLS files at SIGHUP, and whenever they have changed."""
        taken = signal.sigtimedwait(_SIGNALS, CHECK_TLS_EVERY_S)
        if taken and taken.si_signo != signal.SIGHUP:
            server.stop()
            return None
        before, self._stamps = self._stamps, _stamps(self._args)
        if server.tls and (taken or before != self._stamps):
            try:  # a context never forgets a CA, so it takes a new one
                server.tls = tls(self._args, server.tls.verify_mode)
                LOG.info("read the TLS files again")
            except InputError as error:
                LOG.error("keeping the old certificate: %s", error)
        return 0

    def run(self, application: Application, what: str) -> None:
        """Serve until a signal says to stop."""
        server = Server(application, self.listeners, self._tls)
        watcher.Task(lambda: self._follow_signals(server)).wake()
        for host, port, *_ in (listener.getsockname() for listener in self.listeners):
            place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            LOG.info("serving %s at %s://%s", what, "https" if self._tls else "http", place)
        server.run()
        for listener in self.listeners:
            listener.close()
        server.drain(DRAIN_S)
