"""The Actions cache service, in both versions, and the blob store behind its signed URLs."""

from dataclasses import dataclass

from tests.fakes.github_server import HttpError, LoopbackServer

SERVICE = "/twirp/github.actions.results.api.v1.CacheService"
SERVICE_V1 = "/_apis/artifactcache"


@dataclass
class Entry:
    key: str
    version: str
    ref: str
    content: bytes | None = None
    finalized: bool = False


class FakeCache(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.entries = []
        self.denies_writes = False
        self.add_route("POST", f"{SERVICE}/GetCacheEntryDownloadURL", self._look_up)
        self.add_route("POST", f"{SERVICE}/CreateCacheEntry", self._reserve)
        self.add_route("POST", f"{SERVICE}/FinalizeCacheEntryUpload", self._finalize)
        self.add_route("PUT", r"/account/blobs/(\d+)", self._upload)
        self.add_route("GET", r"/account/blobs/(\d+)", self._download)
        self.add_route("GET", f"{SERVICE_V1}/cache", self._look_up_v1)
        self.add_route("POST", f"{SERVICE_V1}/caches", self._reserve_v1)
        self.add_route("PATCH", rf"{SERVICE_V1}/caches/(\d+)", self._upload_v1)
        self.add_route("POST", rf"{SERVICE_V1}/caches/(\d+)", self._finalize_v1)

    @staticmethod
    def create_token(ref):
        """As on GitHub, the token carries the scope."""
        return f"runtime-token:{ref}"

    def _authenticate(self, request):
        scheme, _, ref = request.headers.get("Authorization", "").partition(":")
        if scheme != "Bearer runtime-token":
            raise HttpError(401, {"code": "unauthenticated", "msg": "bad token"})
        return ref

    def _list_entries(self, request, ref):
        return [
            entry for entry in self.entries if (entry.version, entry.ref) == (request.json["version"], ref)
        ]

    def _sign_url(self, entry):
        return f"{self.url}/account/blobs/{self.entries.index(entry)}?sig=signed-secret"

    def _find_newest(self, request, prefixes, version):
        for ref in (self._authenticate(request), "refs/heads/main"):
            for prefix in prefixes:
                for entry in reversed(self.entries):
                    if (entry.version, entry.ref, entry.finalized) == (
                        version,
                        ref,
                        True,
                    ) and entry.key.startswith(prefix):
                        return entry
        return None

    def _look_up(self, request):
        body = request.json
        if entry := self._find_newest(request, [body["key"], *body.get("restore_keys", ())], body["version"]):
            return 200, {"ok": True, "signed_download_url": self._sign_url(entry), "matched_key": entry.key}
        return 200, {"ok": False}

    def _look_up_v1(self, request):
        if entry := self._find_newest(request, request.query["keys"].split(","), request.query["version"]):
            return 200, {"cacheKey": entry.key, "archiveLocation": self._sign_url(entry)}
        return 204, b""

    def _reserve_v1(self, request):
        if not self._reserve(request)[1]["ok"]:
            raise HttpError(403, {"message": "cache write denied"})
        self.entries[-1].content = b""
        return 201, {"cacheId": len(self.entries)}

    def _upload_v1(self, request, number):
        entry = self.entries[int(number) - 1]
        start = len(entry.content)
        if request.headers["Content-Range"] != f"bytes {start}-{start + len(request.body) - 1}/*":
            raise HttpError(400, {"message": "bad range"})
        entry.content += request.body
        return 204, b""

    def _finalize_v1(self, request, number):
        entry = self.entries[int(number) - 1]
        entry.finalized = request.json["size"] == len(entry.content)
        return 204 if entry.finalized else 400, b""

    def _reserve(self, request):
        key, ref = request.json["key"], self._authenticate(request)
        if self.denies_writes:
            return 200, {"ok": False, "message": "cache write denied: read-only token"}
        if len(key) > 512 or "," in key:
            raise HttpError(400, {"code": "invalid_argument", "msg": "bad key"})
        if any(entry.key == key for entry in self._list_entries(request, ref)):
            raise HttpError(409, {"code": "already_exists", "msg": "cache entry already exists"})
        self.entries.append(entry := Entry(key, request.json["version"], ref))
        return 200, {"ok": True, "signed_upload_url": self._sign_url(entry)}

    def _finalize(self, request):
        [entry] = [
            entry
            for entry in self._list_entries(request, self._authenticate(request))
            if entry.key == request.json["key"]
        ]
        entry.finalized = request.json["size_bytes"] == str(len(entry.content))
        return 200, {"ok": entry.finalized, "entry_id": str(self.entries.index(entry) + 1)}

    def _get_blob(self, request, index):
        if "Authorization" in request.headers or request.query.get("sig") != "signed-secret":
            raise HttpError(403, b"AuthenticationFailed")
        return self.entries[int(index)]

    def _upload(self, request, index):
        if request.headers.get("x-ms-blob-type") != "BlockBlob":
            raise HttpError(400, b"MissingRequiredHeader")
        self._get_blob(request, index).content = request.body
        return 201, b""

    def _download(self, request, index):
        return 200, self._get_blob(request, index).content
