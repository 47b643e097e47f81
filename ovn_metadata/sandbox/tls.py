"""A throwaway certificate authority."""

from __future__ import annotations

import ipaddress
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.sandbox.machine import Machine

_NEW_CERTIFICATE = "openssl req -x509 -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


class Identity(NamedTuple):
    """The files of a certificate and its key."""

    certificate: Path
    key: Path


class Authority:
    """Issues certificates into the machine's directory, where every user can read them."""

    def __init__(self, machine: Machine, name: str = "ca") -> None:
        self._machine, self._directory = machine, machine.directory / name
        self._directory.mkdir()
        self._own = self._create(name, "-addext", "keyUsage=critical,keyCertSign")
        self.certificate = self._own.certificate

    def issue(self, name: str) -> Identity:
        """Return an identity for a server or a client. `name` is a host, an IP or a chassis."""
        try:
            alternative = f"IP:{ipaddress.ip_address(name)}"
        except ValueError:
            alternative = f"DNS:{name}"
        signer = ["-CA", str(self.certificate), "-CAkey", str(self._own.key)]
        extensions = ["basicConstraints=critical,CA:FALSE", f"subjectAltName={alternative}"]
        return self._create(name, *signer, "-addext", extensions[0], "-addext", extensions[1])

    def _create(self, name: str, *arguments: str) -> Identity:
        made = Identity(self._directory / f"{name}.crt", self._directory / f"{name}.key")
        files = ["-out", str(made.certificate), "-keyout", str(made.key)]
        self._machine.run([*_NEW_CERTIFICATE.split(), "-subj", f"/CN={name}", *files, *arguments])
        for path in made:
            path.chmod(0o644)
        return made
