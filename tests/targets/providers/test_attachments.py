"""Images and PDFs, in each model API's own form."""

from base64 import b64encode

import pytest

from stillsane.core.json_values import read_path
from tests.targets.providers.test_model_apis import KEY

FILES = {"a.png": b"\x89PNG\r\n\x1a\n\xff\xfe", "b.pdf": b"%PDF-1.7\n\xff"}
PNG, PDF = (b64encode(data).decode() for data in FILES.values())
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG}", f"data:application/pdf;base64,{PDF}"
PARTS = {
    "openai_compatible": [
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "file", "file": {"filename": "b.pdf", "file_data": PDF_URL}},
        {"type": "text", "text": "Hi"},
    ],
    "openai_responses": [
        {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
        {"type": "input_file", "filename": "b.pdf", "file_data": PDF_URL},
        {"type": "input_text", "text": "Hi"},
    ],
    "anthropic": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
        {"type": "text", "text": "Hi"},
    ],
    "gemini": [
        {"inlineData": {"mimeType": "image/png", "data": PNG}},
        {"inlineData": {"mimeType": "application/pdf", "data": PDF}},
        {"text": "Hi"},
    ],
    "bedrock": [
        {"image": {"format": "png", "source": {"bytes": PNG}}},
        {"document": {"name": "document c6bb0700", "format": "pdf", "source": {"bytes": PDF}}},
        {"text": "Hi"},
    ],
}


@pytest.mark.parametrize("api", PARTS)
def test_attachments_with_earlier_turns_are_sent_with_prompt_only(read, provider, workspace, api):
    for name, data in FILES.items():
        (workspace.path / name).write_bytes(data)
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes?"}]
    read("OK", {"attachments": list(FILES), "turns": turns}, type=api, **KEY)

    (request,) = provider.requests
    assert read_path(request.body, "*.2.content") + read_path(request.body, "*.2.parts") == [PARTS[api]]
    assert request.content.count(PNG.encode()) == 1
