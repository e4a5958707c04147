"""OpenAI's Embeddings API, and compatible servers. The answer is the vector, as a JSON array."""

import json
import math
from array import array
from base64 import b64decode
from contextlib import suppress

from stillsane.config.schema.probe import Probe
from stillsane.core.errors import build_format_error
from stillsane.core.json_values import get_count, get_text, get_value, to_text
from stillsane.http.request import Request
from stillsane.targets.base import Json, ModelApi, omit_empty
from stillsane.targets.providers.openai_common import OPENAI_URL, read_usage
from stillsane.targets.response_builder import SampleBuilder


class OpenAiEmbeddings(ModelApi):
    default_base_url = OPENAI_URL

    def translate_probe(self, probe: Probe) -> Request:
        return self.build_post("/embeddings", omit_empty(model=self.target.model, input=probe.prompt))

    @classmethod
    def read_response(cls, document: Json, builder: SampleBuilder) -> None:
        vector = get_value(document, "data.0.embedding")
        if isinstance(vector, str):
            with suppress(ValueError):
                vector = array("f", b64decode(vector)).tolist()
        if not isinstance(vector, list) or not vector or not all(map(_is_number, vector)):
            raise build_format_error("has no list of finite numbers at `data.0.embedding`", to_text(document))
        builder.add_text(json.dumps(vector, separators=(",", ":")))
        builder.set_finish("stop")
        # Some servers give only the total. Nothing is billed for the vector itself.
        builder.set_fields(prompt_tokens=get_count(document, "usage.total_tokens"))
        read_usage(document.get("usage"), builder)
        builder.set_fields(model_id=get_text(document, "model"), completion_tokens=0)

    @classmethod
    def read_chunk(cls, chunk: Json, builder: SampleBuilder) -> None:
        cls.read_response(chunk, builder)


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
