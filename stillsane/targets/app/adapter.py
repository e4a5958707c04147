"""The adapter of an `http` target. Each instance serves one sample."""

from collections.abc import Callable, Mapping
from typing import Any

from stillsane.config.schema.fields import get_content_type
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import HttpTarget
from stillsane.http.request import Request
from stillsane.targets.app.ag_ui import AgUiPlaceholders, AgUiReader
from stillsane.targets.app.readers import AppReader, VercelReader
from stillsane.targets.base import Adapter, Reader, encode_json, join_url
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.templates import Placeholders

_DEFAULT_BODY = {"prompt": "{{prompt}}"}
_READERS: dict[str | None, type[AppReader]] = {"vercel": VercelReader, "ag-ui": AgUiReader}


class HttpApp(Adapter):
    def __init__(self, target: HttpTarget, probe: Probe, get_variable: Callable[[str], str]) -> None:
        self.target = target
        self.placeholders = (AgUiPlaceholders if target.stream == "ag-ui" else Placeholders)(
            probe, get_variable
        )
        self.base_url = self.placeholders.fill_url(target.base_url or "")
        if target.stream:
            self.framing = "ndjson" if target.stream == "ndjson" else "sse"

    def build_request(self, probe: Probe) -> Request:
        target, placeholders = self.target, self.placeholders
        url = join_url(self.base_url, placeholders.fill_url(target.path))
        if isinstance(placeholders, AgUiPlaceholders) and target.is_run_input:
            body = placeholders.build_run_input() | placeholders.fill(target.body or {})
            return Request(url, encode_json(body), target.method, {"accept": "text/event-stream"})
        is_default = target.body is None and not {"prompt", "attachment", "attachments"} & {
            *target.placeholders
        }
        return self.build_step_request(
            url, target.method, _DEFAULT_BODY if is_default else target.body, target.headers
        )

    def build_step_request(self, url: str, method: str, body: Any, headers: Mapping[str, str]) -> Request:
        return self.placeholders.build_request(
            method, url, body, get_content_type(self.placeholders.fill_headers(headers))
        )

    def create_reader(self, builder: SampleBuilder, stream_format: str | None) -> Reader:
        protocol = "vercel" if stream_format == "data-stream" else self.target.stream
        return _READERS.get(protocol, AppReader)(self.target, builder)
