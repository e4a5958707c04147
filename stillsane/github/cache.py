"""Persists history and data derived from baselines in the Actions cache. A cache error never fails a run.

The runner exposes the cache service to container actions.
"""

import gzip
import hashlib
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.parse import urljoin, urlsplit

import httpx

from stillsane.core.cache import TABLE_CACHE, VECTOR_CACHE, get_cache_path
from stillsane.core.errors import CallError
from stillsane.github.context import ActionContext
from stillsane.http.client import find_proxy, select_ssl_context
from stillsane.http.request import get_origin
from stillsane.http.retry import RetryableError, call_with_retries
from stillsane.store.layout import HISTORY_FILE

# A table cache of this size saves about 0.3 s of parsing. A smaller one is not uploaded.
MIN_TABLE_CACHE_BYTES = 256 * 1024
SERVICE_PATH = "/twirp/github.actions.results.api.v1.CacheService"
# The service separates entries by version. These entries are not the toolkit's tar files.
VERSION = hashlib.sha256(b"stillsane|gzip|1").hexdigest()
MAX_UPLOAD_BYTES = 128 * 2**20
CHUNK_BYTES = 8 * 2**20
TIMEOUT_S = 30
RETRYABLE_STATUSES = {500, 502, 503, 504}
RETRYABLE_ERRORS = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout, httpx.ProxyError)
RETRY_DELAYS_S = (1.0, 3.0)


class CacheError(Exception):
    """Its message never holds a URL, because signed URLs are credentials."""


class Cache:
    def __init__(self, environ: Mapping[str, str]) -> None:
        host = urlsplit(environ.get("GITHUB_SERVER_URL") or "https://github.com").hostname or ""
        is_hosted = host == "github.com" or host.endswith(".ghe.com")
        url = environ.get("ACTIONS_RESULTS_URL" if is_hosted else "ACTIONS_CACHE_URL", "")
        self._service = (_ServiceV2 if is_hosted else _ServiceV1)(
            url, environ.get("ACTIONS_RUNTIME_TOKEN", "")
        )
        self._mode = environ.get("ACTIONS_CACHE_MODE", "")
        self._run_id = f"{environ.get('GITHUB_RUN_ID', '0')}-{environ.get('GITHUB_RUN_ATTEMPT', '1')}"

    def restore(self, prefix: str, output: IO[bytes]) -> bool:
        """Write the newest entry under `prefix`. On a miss or a corrupt entry, return False."""
        self._require_access(forbidden_modes=("write-only", "none"))
        if not (url := self._service.find_download_url(prefix)):
            return False
        # Entries go through files, since one may be a quarter of a run's memory.
        with TemporaryFile() as compressed:
            _send_request("GET", str(url), response_file=compressed)
            compressed.seek(0)
            try:
                shutil.copyfileobj(gzip.GzipFile(fileobj=compressed, mode="rb"), output)
            except gzip.BadGzipFile, EOFError, zlib.error:
                return False
        return True

    def save(self, prefix: str, content: IO[bytes]) -> None:
        self._require_access(forbidden_modes=("read", "none"))
        with TemporaryFile() as compressed:
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=compressed) as writer:
                shutil.copyfileobj(content, writer)
            if (size := compressed.tell()) > MAX_UPLOAD_BYTES:
                raise CacheError(f"its {size:,} bytes exceed the limit of {MAX_UPLOAD_BYTES // 2**20} MiB")
            compressed.seek(0)
            # An entry cannot be replaced, and even an abandoned upload locks its key for a day.
            self._service.upload_entry(f"{prefix}{self._run_id}-{uuid.uuid4().hex[:8]}", compressed, size)

    def _require_access(self, forbidden_modes: tuple[str, ...]) -> None:
        if not (self._service.url and self._service.token):
            raise CacheError("the runner did not set the cache service's URL or ACTIONS_RUNTIME_TOKEN")
        if self._mode in forbidden_modes:
            raise CacheError(f"this run's cache mode is `{self._mode}`")


class _Service:
    def __init__(self, url: str, token: str) -> None:
        self.url, self.token = url, token

    def call_api(
        self, method: str, url: str, headers: Mapping[str, str] = {}, **options: Any
    ) -> dict[str, Any]:
        """Only these calls carry the token. A signed URL must not receive it."""
        response = _send_request(
            method, url, headers={"Authorization": f"Bearer {self.token}", **headers}, **options
        )
        if (document := _parse_json_object(response) if response.content else {}) is None:
            raise CacheError("the service's response was not JSON")
        return document


class _ServiceV2(_Service):
    def find_download_url(self, prefix: str) -> object:
        entry = self._call_twirp("GetCacheEntryDownloadURL", key=prefix, restore_keys=[prefix])
        return entry.get("ok") and entry.get("signed_download_url")

    def upload_entry(self, key: str, content: IO[bytes], size: int) -> None:
        url = str(self._call_twirp_or_raise("CreateCacheEntry", key=key).get("signed_upload_url"))
        _send_request("PUT", url, request_file=content, headers={"x-ms-blob-type": "BlockBlob"})
        self._call_twirp_or_raise("FinalizeCacheEntryUpload", key=key, size_bytes=str(size))

    def _call_twirp_or_raise(self, method: str, **fields: object) -> dict[str, Any]:
        result = self._call_twirp(method, **fields)
        if not result.get("ok"):
            raise CacheError(result.get("message") or f"the service refused {method}")
        return result

    def _call_twirp(self, method: str, **fields: object) -> dict[str, Any]:
        url = urljoin(self.url, f"{SERVICE_PATH}/{method}")
        return self.call_api("POST", url, json={**fields, "version": VERSION})


class _ServiceV1(_Service):
    def find_download_url(self, prefix: str) -> object:
        entry = self._call_rest("GET", "cache", params={"keys": f"{prefix},{prefix}", "version": VERSION})
        return entry.get("archiveLocation")

    def upload_entry(self, key: str, content: IO[bytes], size: int) -> None:
        entry = self._call_rest("POST", "caches", json={"key": key, "version": VERSION, "cacheSize": size})
        path = f"caches/{entry.get('cacheId')}"
        for start in range(0, size, CHUNK_BYTES):
            chunk = content.read(CHUNK_BYTES)
            content_range = f"bytes {start}-{start + len(chunk) - 1}/*"
            headers = {"Content-Type": "application/octet-stream", "Content-Range": content_range}
            self._call_rest("PATCH", path, headers, content=chunk)
        self._call_rest("POST", path, json={"size": size})

    def _call_rest(
        self, method: str, path: str, headers: Mapping[str, str] = {}, **options: Any
    ) -> dict[str, Any]:
        headers = {"Accept": "application/json;api-version=6.0-preview.1", **headers}
        return self.call_api(method, f"{self.url.rstrip('/')}/_apis/artifactcache/{path}", headers, **options)


def _send_request(method: str, url: str, **options: Any) -> httpx.Response:
    return call_with_retries(partial(_send_once, method, url, **options), RETRY_DELAYS_S)


def _send_once(
    method: str,
    url: str,
    request_file: IO[bytes] | None = None,
    response_file: IO[bytes] | None = None,
    **options: Any,
) -> httpx.Response:
    """With `response_file`, a successful response's body is written to it."""
    origin = get_origin(url)
    if request_file:
        request_file.seek(0)
        options["content"] = request_file
    try:
        options |= {"proxy": find_proxy(origin), "verify": select_ssl_context(origin), "trust_env": False}
        with httpx.stream(method, url, timeout=TIMEOUT_S, follow_redirects=True, **options) as response:
            if response_file and response.is_success:
                response_file.truncate(response_file.seek(0))
                response_file.writelines(response.iter_bytes())
            else:
                response.read()
    except CallError as cause:
        raise CacheError(cause.problem.rstrip(".")) from None
    except (httpx.HTTPError, httpx.InvalidURL) as cause:
        error = CacheError(f"the request failed ({type(cause).__name__})")
        raise RetryableError(error) if isinstance(cause, RETRYABLE_ERRORS) else error from None
    if response.is_success:
        return response
    document = _parse_json_object(response) or {}
    reason = document.get("msg") or document.get("message") or response.reason_phrase
    error = CacheError(f"the service returned HTTP {response.status_code} ({reason})")
    raise RetryableError(error) if response.status_code in RETRYABLE_STATUSES else error


def _parse_json_object(response: httpx.Response) -> dict[str, Any] | None:
    try:
        document = response.json()
    except ValueError:
        return None
    return document if isinstance(document, dict) else None


class CachedFile:
    def __init__(self, action: ActionContext, name: str, path: Path) -> None:
        self._cache, self._path = Cache(action.environ), path
        self._prefix = f"stillsane-{name}-{action.series.id}-"
        self._restored_digest: bytes | None = None

    def restore(self) -> bool:
        """Return False on a cache miss or a corrupt entry."""
        with TemporaryFile() as content:
            if not self._cache.restore(self._prefix, content):
                return False
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # The checkout may contain a symlink at this path.
            self._path.unlink(missing_ok=True)
            content.seek(0)
            with self._path.open("wb") as file:
                shutil.copyfileobj(content, file)
        self._restored_digest = self._compute_digest()
        return True

    def save(self, min_bytes: int = 0) -> None:
        """Save the file if it has changed."""
        if not self._path.is_file() or self._path.stat().st_size < min_bytes:
            return
        if self._compute_digest() != self._restored_digest:
            with self._path.open("rb") as file:
                self._cache.save(self._prefix, file)

    def _compute_digest(self) -> bytes:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def use_cached_history(action: ActionContext, history_dir: Path, *, should_save: bool) -> Iterator[None]:
    """Restore history on entry. Save it on exit if it changed, even after an exception."""
    history, warn = CachedFile(action, "history", history_dir / HISTORY_FILE), action.runner.warn
    # The workflow may have restored the file itself.
    has_local_history = (history_dir / HISTORY_FILE).exists()
    try:
        if not history.restore() and not has_local_history:
            warn("The cache holds no usable history, which is normal on a first run. It starts afresh.")
    except (CacheError, OSError) as error:
        # Saving would create a newer entry with one run, which would shadow the full history.
        should_save = False
        if not has_local_history:
            warn(f"History was not restored from the cache, and this run is not added to it: {error}.")
    try:
        yield
    finally:
        try:
            if should_save and _can_save(action):
                history.save()
        except (CacheError, OSError) as error:
            warn(f"History was not saved to the cache: {error}.")


def use_cached_vectors(action: ActionContext, embedder: str) -> AbstractContextManager[None]:
    """Cache the baselines' embeddings, which take most of a run's CPU."""
    return nullcontext() if embedder == "hashing" else _use_cached_file(action, "vectors", VECTOR_CACHE)


def use_cached_tables(action: ActionContext) -> AbstractContextManager[None]:
    """Cache the parsed baselines, unless parsing them takes less time than a transfer."""
    return _use_cached_file(action, "tables", TABLE_CACHE, MIN_TABLE_CACHE_BYTES)


@contextmanager
def _use_cached_file(action: ActionContext, name: str, file_name: str, min_bytes: int = 0) -> Iterator[None]:
    """Cache errors are ignored."""
    file = CachedFile(action, name, get_cache_path(file_name))
    with suppress(CacheError, OSError):
        file.restore()
    yield
    with suppress(CacheError, OSError):
        if _can_save(action):
            file.save(min_bytes)


def _can_save(action: ActionContext) -> bool:
    # An entry in a pull request's scope would shadow the default branch's newer entries.
    return not action.event.is_pull_request
