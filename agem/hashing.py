"""Identities: of file contents, and of the settings and inputs that made an artifact."""

import hashlib
import json


def checksum(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def content_hash(data: bytes) -> str:
    """128 bits: no collision among billions of photos, at half the catalogue space."""
    return checksum(data)[:32]


def fingerprint(*parts: object) -> str:
    """The identity of JSON-like values, whatever the order of their keys."""
    return content_hash(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())
