"""Short hashes. Their values are stored in baselines, history and issues, so no algorithm may change."""

import hashlib
import json


def compute_digest(value: object) -> str:
    """Return a 12-character hash of a JSON-serialisable `value`, independent of key order."""
    return hash_text(json.dumps(value, sort_keys=True))


def hash_text(text: str) -> str:
    """Return the first 12 hexadecimal characters of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def hash_token(text: str) -> str:
    """Return a 6-character hash, for model references, which store thousands of them."""
    return hashlib.blake2s(text.encode(errors="surrogatepass"), digest_size=3).hexdigest()
