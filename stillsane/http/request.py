"""An outgoing request, and URL helpers. Importing this module does not load httpx."""

from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urljoin, urlsplit

from stillsane.config.schema.fields import is_http_url


@dataclass(frozen=True)
class Request:
    url: str = field(repr=False)
    body: bytes | None
    method: str = "POST"
    headers: dict[str, str] = field(default_factory=dict, repr=False)


def is_loopback_url(url: str) -> bool:
    return is_http_url(url) and urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


@lru_cache(maxsize=64)
def get_origin(url: str) -> str:
    """Return the scheme, host and port, which scope credentials and are safe to print."""
    if not is_http_url(url):
        return "an invalid URL"
    parts = urlsplit(url)
    default_port = ":443" if parts.scheme == "https" else ":80"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower().removesuffix(default_port)}"


def resolve_url(base_url: str, reference: str) -> str:
    """Resolve a URL from a response against `base_url`. Return "" if it is malformed."""
    try:
        return urljoin(base_url, reference)
    except ValueError:
        return ""
