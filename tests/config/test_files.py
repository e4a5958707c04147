"""How the loader reads a probe's images and PDFs."""

import hashlib

import pytest

from stillsane.config import document
from stillsane.core.errors import StillsaneError
from tests.config.examples import build_config

PNG = b"\x89PNG\r\n\x1a\n" + b"pixels" * 100


def test_load_attachment_type_comes_from_content_and_bytes_are_not_dumped(load):
    project = load(build_config(probe="attachments: [a.jpg, b]"), {"a.jpg": PNG, "b": b"%PDF-1.7"})
    [probe] = project.config.probes

    assert [(file.name, file.media_type) for file in probe.files] == [
        ("a.jpg", "image/png"),
        ("b", "application/pdf"),
    ]
    assert (probe.files[0].data, probe.files[0].sha256) == (PNG, hashlib.sha256(PNG).hexdigest())
    assert "pixels" not in repr(probe) + probe.model_dump_json()


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({}, "no such file"),
        ({"a": b"text"}, "is not a PNG"),
        ({"a": b"version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"a": PNG}, "larger than the limit"),
    ],
)
def test_load_attachment_unusable_file_sets_load_error(load, monkeypatch, files, problem):
    monkeypatch.setattr(document, "MAX_FILE_BYTES", 500)
    [probe] = load(build_config(probe="attachments: a"), files).config.probes
    assert probe.files == () and "line 7" in probe.load_error.problem and problem in probe.load_error.problem


def test_load_attachment_outside_workspace_raises(load, tmp_path):
    with pytest.raises(StillsaneError, match="`attachments` leads outside"):
        load(build_config(probe="attachments: [missing, ../a]"), confine_to=tmp_path)


def test_load_system_file_pdf_is_rejected_with_its_type(load):
    with pytest.raises(StillsaneError, match=r"application/pdf\. Put it under `attachments`"):
        load(build_config(probe="system_file: a"), {"a": b"%PDF-1.7\n\xe2\xe3"})
