"""A throwaway certificate authority."""

from __future__ import annotations

import ipaddress
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.sandbox.machine import Machine


class Identity(NamedTuple):
    certificate: Path
    key: Path


class Authority:
    """Its files lie in the machine's directory, where every user can read them."""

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
        return self._create(
            name,
            "-CA",
            self.certificate,
            "-CAkey",
            self._own.key,
            "-addext",
            "basicConstraints=critical,CA:FALSE",
            "-addext",
            f"subjectAltName={alternative}",
        )

    def _create(self, name: str, *arguments: str | Path) -> Identity:
        made = Identity(self._directory / f"{name}.crt", self._directory / f"{name}.key")
        self._machine.run(
            [
                "openssl",
                "req",
                "-x509",
                "-days",
                "2",
                "-subj",
                f"/CN={name}",
                "-newkey",
                "ec",
                "-pkeyopt",
                "ec_paramgen_curve:P-256",
                "-nodes",
                "-out",
                made.certificate,
                "-keyout",
                made.key,
                *arguments,
            ]
        )
        for path in made:
            path.chmod(0o644)
        return made
