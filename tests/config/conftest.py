from textwrap import dedent

import pytest

from stillsane.config.loader import load_project


@pytest.fixture
def load(tmp_path):
    """Saves the config, and any files beside it, and loads it."""

    def load(text, files=None, **options):
        for name, content in {"stillsane.yaml": text, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return load_project(tmp_path / "stillsane.yaml", **options)

    return load
