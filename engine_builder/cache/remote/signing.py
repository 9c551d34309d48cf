"""Sign manifests with Ed25519, and check their signatures. A plan is executable code, so who made it matters.

A signature covers the manifest's checksum, and so its key, its details and the digest of every file.
"""

import base64
import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from engine_builder.cache.store import Manifest, digest_of
from engine_builder.core.errors import InputError
from engine_builder.core.writing import write_atomically

_KEY_PREFIX = "ed25519:"
"""A public key is written as this prefix followed by its bytes in Base64."""
_MAX_KEY_FILE_LENGTH = 100_000
_MAX_SIGNATURES_CHECKED = 64


class _SignedFile(msgspec.Struct):
    """This is the part of a manifest's file that holds its signatures, by public key."""

    signatures: dict[str, bytes] = {}


class Signer:
    """A signer holds a private key that was read from a PEM file. ``public`` is its public key, as text."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            with Path(path).expanduser().open("rb") as file:
                key = serialization.load_pem_private_key(file.read(_MAX_KEY_FILE_LENGTH), password=None)
        except OSError as error:
            raise InputError(
                f"Cannot read the signing key: {error.strerror}. --sign-key takes the path of a file."
            ) from error
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(
                f"{path} is not an unencrypted Ed25519 private key in PEM form. Make one: trt-build keygen FILE"
            )
        self._private_key = key
        self.public = _KEY_PREFIX + base64.b64encode(key.public_key().public_bytes_raw()).decode()

    def sign(self, manifest: Manifest) -> dict[str, bytes]:
        """Return the manifest's signature under this signer's public key, as ``Manifest.encode`` takes it."""
        return {self.public: self._private_key.sign(_signed_message(manifest))}


def generate_key(path: Path) -> str:
    """Write a private key that only its owner can read, and its public key beside it. Return the public key."""
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public_path = path.with_name(f"{path.name}.pub")
    if os.path.lexists(path) or os.path.lexists(public_path):
        raise InputError(f"{path} or {public_path.name} exists already, and a key is never overwritten.")
    write_atomically(path, pem, overwrite=False, mode=0o600)
    public_key = Signer(path).public
    try:
        write_atomically(public_path, f"{public_key}\n".encode(), overwrite=False)
    except BaseException:
        path.unlink()  # Nobody has seen the private key, and it would stand in the way of the next try.
        raise
    return public_key


def trusted_keys(names: Iterable[str]) -> set[str]:
    """Return the public keys that ``--trust`` names. A name is a public key, or a file that has one on each line."""
    keys = set()
    for name in names:
        try:
            keys.update(_read_public_keys(name))
        except (OSError, ValueError) as error:
            raise InputError(
                f"--trust {name} is neither a public key ({_KEY_PREFIX}...) nor a UTF-8 file of them."
            ) from error
    return keys


def _read_public_keys(name: str) -> list[str]:
    """Return the first word of every line, apart from ``#`` comments. Raise ``ValueError`` if one is not a key."""
    if name.strip().startswith(_KEY_PREFIX):
        lines = [name]
    else:
        with Path(name).expanduser().open(encoding="utf-8-sig") as file:
            lines = file.read(_MAX_KEY_FILE_LENGTH).splitlines()
    keys = []
    for line in lines:
        words = line.partition("#")[0].split()
        if words:
            _parse_public_key(words[0])
            keys.append(words[0])
    return keys


def valid_signatures(data: bytes, manifest: Manifest, allowed_keys: Collection[str] | None = None) -> dict[str, bytes]:
    """Return the signatures in a manifest's file, ``data``, that are valid for this manifest.

    With ``allowed_keys``, signatures by any other key are ignored.
    """
    try:
        signatures = msgspec.json.decode(data, type=_SignedFile).signatures
    except msgspec.DecodeError:
        return {}
    message = _signed_message(manifest)
    public_keys = [key for key in signatures if allowed_keys is None or key in allowed_keys]
    valid = {}
    for key in public_keys[:_MAX_SIGNATURES_CHECKED]:
        with contextlib.suppress(InvalidSignature, ValueError):
            _parse_public_key(key).verify(signatures[key], message)
            valid[key] = signatures[key]
    return valid


def _parse_public_key(text: str) -> Ed25519PublicKey:
    if not text.startswith(_KEY_PREFIX):
        raise ValueError(text)
    key_bytes = base64.b64decode(text.removeprefix(_KEY_PREFIX), validate=True)
    return Ed25519PublicKey.from_public_bytes(key_bytes)


def _signed_message(manifest: Manifest) -> bytes:
    return f"trt-build manifest {digest_of(manifest)}".encode()
