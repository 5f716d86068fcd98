"""The cache directory, and content digests to use as keys."""

import hashlib
import os
from collections.abc import Buffer
from pathlib import Path

from platformdirs import user_cache_path

from tailwise.common.errors import CacheError, ConfigError

DEFAULT_GIGABYTES = 5.0


def get_cache_directory() -> Path:
    """Return TAILWISE_CACHE, or else the platform's cache directory for this user."""
    return Path(os.environ.get("TAILWISE_CACHE") or user_cache_path("tailwise"))


def create_cache_directory() -> Path:
    """Create the cache directory if necessary, and return it."""
    try:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CacheError(error) from None
    return get_cache_directory()


def compute_digest(*parts: Buffer | str) -> str:
    """Return a hexadecimal SHA-256 digest that depends on ``parts`` and their boundaries."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()


def get_cache_byte_limit() -> float:
    """Return the cap on cached features, from TAILWISE_CACHE_GB."""
    gigabytes = os.environ.get("TAILWISE_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise ConfigError(f"TAILWISE_CACHE_GB must be a number, not {gigabytes!r}.") from None
