"""What the agent hands the proxy, at its start and at every reload. The proxy reads no config."""

from __future__ import annotations

import base64
import pickle
from dataclasses import dataclass, field
from pathlib import Path

from ovn_metadata.config import Config, Outages, RateLimit
from ovn_metadata.errors import InputError
from ovn_metadata.model import NO_GUARD, Guard


@dataclass(frozen=True)
class Tls:
    """The contents of Nova's TLS files, which the proxy's user may be unable to read."""

    insecure: bool
    ca_pem: str
    client_pem: str = field(repr=False)


@dataclass(frozen=True)
class Settings:
    """All of the configuration that the proxy knows."""

    secret: str = field(default="", repr=False)
    nova_host: str = ""  # empty with the local backend
    nova_port: int = 0
    tls: Tls | None = None
    timeout_s: float = 30
    rate_limit: RateLimit | None = None
    outages: Outages = field(default_factory=Outages)
    has_identity: bool = False
    allow_containers: bool = False
    guard: Guard = NO_GUARD

    @classmethod
    def of(cls, config: Config) -> Settings:
        nova = config.nova
        uses_tls = config.has_remote_backend and nova.protocol == "https"
        # Just inside haproxy's time-out, so that the request ends here and is logged.
        timeout_s = max(config.timeouts.server - 1, config.timeouts.server * 0.8)
        return cls(
            config.shared_secret,
            nova.host if config.has_remote_backend else "",
            nova.port,
            _tls(config) if uses_tls else None,
            timeout_s,
            config.rate_limit,
            config.outages if config.has_remote_backend else Outages(config.outages.wait_timeout_s),
            has_identity=bool(config.identity),
            allow_containers=bool(config.identity and config.identity.allow_containers),
            guard=config.guard,
        )

    def encode(self) -> bytes:
        """Return one line. The proxy trusts the agent, so it may unpickle that."""
        return base64.b64encode(pickle.dumps(self)) + b"\n"

    @staticmethod
    def decode(line: bytes) -> Settings:
        settings: Settings = pickle.loads(base64.b64decode(line))
        return settings


def _tls(config: Config) -> Tls:
    nova = config.nova
    pair = {"nova_client_cert": nova.client_cert, "nova_client_priv_key": nova.client_key}
    return Tls(
        nova.insecure,
        _read("auth_ca_cert", nova.ca_cert) if nova.ca_cert and not nova.insecure else "",
        "\n".join(_read(*each) for each in pair.items()) if all(pair.values()) else "",
    )


def _read(option: str, path: str) -> str:
    try:
        parts = sorted(Path(path).glob("*.0")) if Path(path).is_dir() else [Path(path)]
        text = "\n".join(part.read_text("latin-1") for part in parts)
    except OSError as error:
        raise InputError(f"[DEFAULT] {option}: cannot read {path}: {error.strerror}") from None
    if "-----BEGIN " not in text:
        raise InputError(f"[DEFAULT] {option}: {path} holds nothing in PEM format")
    return text
