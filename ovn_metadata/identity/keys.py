"""The issuer's signing keys: a directory of numbered files, none of which ever changes.

A file says from when its key signs. That and the clock decide which key signs and which are
published, so issuers that have the same files agree without talking to each other.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from ovn_metadata.errors import Error, InputError

FORMAT = 1
ALGORITHM = "RS256"  # the one that every OpenID verifier must accept
KEY_BITS = 2048
# How long a key stays published after it last signed: a token's life, and room for wrong clocks.
OVERLAP_S = 3600

_FILE = re.compile(r"key-([1-9][0-9]{0,8})\.json")


class Key(NamedTuple):
    path: Path
    signs_from: int  # in seconds since the epoch
    private: rsa.RSAPrivateKey
    jwk: dict[str, str]  # the public half

    @property
    def id(self) -> str:
        return self.jwk["kid"]


def signer(keys: Sequence[Key], now: float) -> Key:
    """Return the newest key that is due; if the older ones were deleted, the first."""
    return next((key for key in reversed(keys) if key.signs_from <= now), keys[0])


def published(keys: Sequence[Key], now: float) -> Sequence[Key]:
    return keys[keys.index(signer(keys, now - OVERLAP_S)) :] if keys else []


class KeyDirectory:
    """Safe in any number of threads and processes."""

    def __init__(self, state_path: Path) -> None:
        self.path = state_path / "issuer"
        self._lock = threading.Lock()
        self._parsed: dict[tuple[Path, bytes], Key] = {}  # parsing checks the primes, slowly

    def read(self, on_damage: Callable[[str], object] | None = None) -> list[Key]:
        """Return the keys that are there now, oldest first. `on_damage` lets a file be skipped."""
        parsed = {}
        with self._lock:
            for _, path in self._files():
                try:
                    file = path, path.read_bytes()
                    parsed[file] = self._parsed.get(file) or _parse(*file)
                except FileNotFoundError:
                    pass  # a rotation has just removed it
                except (OSError, ValueError) as error:
                    problem = f"cannot use {path}: {getattr(error, 'strerror', error)}"
                    if not on_damage:
                        raise InputError(problem) from None
                    on_damage(problem)
            self._parsed = parsed
        return list(parsed.values())

    def ensure_first(self) -> None:
        """Make a key if there is none. Of several issuers that start at once, one does."""
        if not self._files():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            self._add(1, int(time.time()))

    def rotate(self, now: float, delay_s: float) -> list[Key]:
        """Add a key that signs after `delay_s`, and delete those that are no longer published."""
        if not (keys := self.read()):
            raise InputError(
                f"there is no key in {self.path}; give the issuer's config file, or run "
                "'ovn-metadata issuer serve', which makes the first"
            )
        if not self._add(self._files()[-1][0] + 1, int(now + delay_s)):
            raise Error(f"another rotation has just added a key to {self.path}")
        for key in keys[: -len(published(keys, now))]:
            key.path.unlink(missing_ok=True)
        return self.read()

    def _files(self) -> list[tuple[int, Path]]:
        try:
            found = filter(None, map(_FILE.fullmatch, os.listdir(self.path)))
        except FileNotFoundError:
            return []
        return sorted((int(name[1]), self.path / name[0]) for name in found)

    def _add(self, number: int, signs_from: int) -> bool:
        """Write a key's file, whole and never over another. Return whether the number was free."""
        pem = rsa.generate_private_key(65537, KEY_BITS).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        fields = {"format": FORMAT, "signs_from": signs_from, "private_key": pem.decode()}
        with tempfile.NamedTemporaryFile("w", dir=self.path, prefix=".") as draft:
            if os.geteuid() == 0:  # the issuer, whose directory it is, may be another user
                os.fchown(draft.fileno(), self.path.stat().st_uid, self.path.stat().st_gid)
            print(json.dumps(fields, indent=2), file=draft, flush=True)
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, self.path / f"key-{number}.json")
            except FileExistsError:
                return False
        return True


def _parse(path: Path, content: bytes) -> Key:
    try:
        fields = json.loads(content)
        version = fields["format"]
        if version == FORMAT:
            private = serialization.load_pem_private_key(fields["private_key"].encode(), None)
            if isinstance(private, rsa.RSAPrivateKey):
                return Key(path, int(fields["signs_from"]), private, _jwk(private))
    except (ValueError, TypeError, KeyError, AttributeError):
        version = FORMAT
    if version == FORMAT:
        raise ValueError("it is damaged; restore it from another issuer or a backup")
    raise ValueError(f"it has format {version!r}, and this release reads format {FORMAT}")


def _jwk(private: rsa.RSAPrivateKey) -> dict[str, str]:
    numbers = json.loads(RSAAlgorithm.to_jwk(private.public_key()))
    return {
        "kid": hashlib.sha256(numbers["n"].encode()).hexdigest()[:16],
        "use": "sig",
        "alg": ALGORITHM,
        **{name: numbers[name] for name in ("kty", "n", "e")},
    }
