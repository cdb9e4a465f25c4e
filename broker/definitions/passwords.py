"""Password hashes in RabbitMQ's form: four bytes of salt, then H(salt + password)."""

import hashlib
import hmac
import secrets
from typing import Final

from broker.amqp.errors import PreconditionFailed
from broker.definitions.records import User

SALT_SIZE: Final = 4
ALGORITHMS: Final = {f"rabbit_password_hashing_{name}": name for name in ("sha256", "sha512", "md5")}
_NOBODY: Final = User("")


def algorithm_named(name: str) -> str:
    """Takes RabbitMQ's module names, and short ones such as SHA256."""
    for module, digest in ALGORITHMS.items():
        if name.lower() in (module, digest):
            return module
    raise PreconditionFailed(f"'{name}' is not a hashing algorithm: use one of {', '.join(ALGORITHMS)}")


def algorithm_of(hashed: bytes) -> str | None:
    """Exports from before 3.6 name none, but each has a size of its own."""
    sizes = {SALT_SIZE + hashlib.new(digest).digest_size: module for module, digest in ALGORITHMS.items()}
    return sizes.get(len(hashed))


def hash_password(password: bytes, algorithm: str, salt: bytes = b"") -> bytes:
    salt = salt or secrets.token_bytes(SALT_SIZE)
    return salt + hashlib.new(ALGORITHMS[algorithm], salt + password).digest()


def is_password_of(user: User | None, password: bytes) -> bool:
    """Does the same work for an unknown user, so that timing does not reveal names."""
    user = user or _NOBODY
    offered = hash_password(password, user.hashing_algorithm, user.password_hash[:SALT_SIZE])
    return hmac.compare_digest(offered, user.password_hash) and bool(password)
