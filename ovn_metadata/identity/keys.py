"""The issuer's signing keys: a directory of numbered files, none of which ever changes.

A file says from when its key signs. That and the clock decide which key signs and which are
published, so issuers that have the same files agree without talking to each other. The newest
file also says when its successor is due, so they agree on that too.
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
SIGN_AFTER_S = 3600  # far more than we ask verifiers to keep our keys, and time to copy the file
FIRST_LIFETIME_S = 30 * 86400

_FILE = re.compile(r"key-([1-9][0-9]{0,8})\.json")


class Key(NamedTuple):
    """One file's content."""

    path: Path
    signs_from: int  # in seconds since the epoch
    lifetime_s: int  # after which a successor is to sign; 0: none is made by itself
    private: rsa.RSAPrivateKey
    jwk: dict[str, str]  # the public half

    @property
    def id(self) -> str:
        return self.jwk["kid"]


def signer(keys: Sequence[Key], now: float) -> Key:
    """Return the newest key that is due; if the older ones were deleted, the first."""
    return next((key for key in reversed(keys) if key.signs_from <= now), keys[0])


def published(keys: Sequence[Key], now: float) -> Sequence[Key]:
    """Return those that have signed a token that may still be good, and those that will sign."""
    return keys[keys.index(signer(keys, now - OVERLAP_S)) :] if keys else []


class KeyDirectory:
    """The keys below `state_path`. Safe in any number of threads and processes."""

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
            self._add(1, int(time.time()), FIRST_LIFETIME_S)

    def require(self) -> list[Key]:
        """Like `read`, but it is an error if there is none."""
        if keys := self.read():
            return keys
        raise InputError(
            f"there is no key in {self.path}; give the issuer's config file, or run "
            "'ovn-metadata issuer serve', which makes the first"
        )

    def rotate(self, now: float, delay_s: float, lifetime_s: int | None = None) -> list[Key]:
        """Add a key that signs after `delay_s`. Its lifetime is by default that of the last."""
        if not self._add_successor(self.require(), now, delay_s, lifetime_s):
            raise Error(f"another rotation has just added a key to {self.path}")
        return self.read()

    def rotate_if_due(self, now: float) -> bool:
        """Return whether it added a key. Of several issuers on one directory, one does."""
        newest = (keys := self.require())[-1]
        is_due = newest.lifetime_s and now >= newest.signs_from + newest.lifetime_s - SIGN_AFTER_S
        return bool(is_due) and self._add_successor(keys, now, SIGN_AFTER_S, None)

    def _add_successor(
        self, keys: list[Key], now: float, delay_s: float, lifetime_s: int | None
    ) -> bool:
        """Add the key after `keys`, unless there is one, and delete those no longer published."""
        number = int(keys[-1].path.stem.removeprefix("key-")) + 1
        lifetime_s = keys[-1].lifetime_s if lifetime_s is None else lifetime_s
        if is_added := self._add(number, int(now + delay_s), lifetime_s):
            for key in keys[: -len(published(keys, now))]:
                key.path.unlink(missing_ok=True)
        return is_added

    def _files(self) -> list[tuple[int, Path]]:
        try:
            found = filter(None, map(_FILE.fullmatch, os.listdir(self.path)))
        except FileNotFoundError:
            return []
        return sorted((int(name[1]), self.path / name[0]) for name in found)

    def _add(self, number: int, signs_from: int, lifetime_s: int) -> bool:
        """Write a key's file, whole and never over another. Return whether the number was free."""
        pem = rsa.generate_private_key(65537, KEY_BITS).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        times = {"signs_from": signs_from, "lifetime": lifetime_s}
        fields = {"format": FORMAT, **times, "private_key": pem.decode()}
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
                times = int(fields["signs_from"]), int(fields.get("lifetime", 0))
                return Key(path, *times, private, _jwk(private))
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
