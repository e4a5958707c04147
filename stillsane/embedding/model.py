"""A fastembed model: its download, its loading, and one text's vector."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stillsane.core.cache import get_cache_path
from stillsane.core.errors import StillsaneError
from stillsane.core.names import find_closest_name
from stillsane.core.process import release_free_memory

if TYPE_CHECKING:
    from fastembed import TextEmbedding

DEFAULT_MODEL = "minilm"
MODEL_DIR_VARIABLE = "STILLSANE_MODEL_DIR"

# The default model is pinned by revision and hash, so that its files cannot change under a release.
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
# The quantised file gives one text different vectors in different batches.
MODEL_FILE = "onnx/model.onnx"
SHA256 = {
    "config.json": "7135149f7cffa1a573466c6e4d8423ed73b62fd2332c575bf738a0d033f70df7",
    "special_tokens_map.json": "b6d346be366a7d1d48332dbc9fdf3bf8960b5d879522b7799ddba59e76237ee3",
    "tokenizer_config.json": "9261e7d79b44c8195c1cada2b453e55b00aeb81e907a6664974b4d7776172ab3",
    "tokenizer.json": "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
    MODEL_FILE: "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
}

# A token is at least a byte, so a chunk fits a window of 512 tokens in any script.
CHUNK_BYTES = 500
MAX_CHUNKS = 12
# The maximum distance that a chunk boundary moves to reach a space.
_MAX_SHIFT_BYTES = 20


def get_model_dir() -> Path:
    return Path(os.environ.get(MODEL_DIR_VARIABLE) or get_cache_path("models"))


class Model:
    """Safe to call from several threads, each of which uses one core."""

    def __init__(self, name: str) -> None:
        self._model = _load_model(name)
        release_free_memory()

    def compute_vector(self, chunks: Sequence[str]) -> NDArray[np.float32]:
        """`chunks` are the result of `split_chunks` for one text."""
        # A batch size of 1 needs no padding, so no vector depends on another text.
        vectors = [next(iter(self._model.embed([chunk]))) for chunk in chunks]
        total = np.sum(vectors, axis=0, dtype=np.float32)
        return np.asarray(total / np.linalg.norm(total), np.float32)


def split_chunks(text: str) -> list[str]:
    """Split `text` into equal chunks, because the model silently truncates input past its window.

    Of more than `MAX_CHUNKS`, return the first, the last, and evenly spaced ones between them.
    """
    data = " ".join(text.split()).encode("utf-8", "replace")
    count = 1 if len(data) <= CHUNK_BYTES else ceil(len(data) / (CHUNK_BYTES - _MAX_SHIFT_BYTES))
    boundaries = [
        0,
        *(_find_chunk_boundary(data, len(data) * index // count) for index in range(1, count)),
        len(data),
    ]
    chunks = [data[start:end] for start, end in pairwise(boundaries)]
    if count > MAX_CHUNKS:
        chunks = [chunks[index * (count - 1) // (MAX_CHUNKS - 1)] for index in range(MAX_CHUNKS)]
    return [chunk.decode() for chunk in chunks]


def _find_chunk_boundary(data: bytes, position: int) -> int:
    space = data.rfind(b" ", position - _MAX_SHIFT_BYTES, position)
    if space >= 0:
        return space + 1
    while data[position] & 0b1100_0000 == 0b1000_0000:  # A UTF-8 continuation byte.
        position -= 1
    return position


def _load_model(name: str) -> TextEmbedding:
    model_class = _import_fastembed()
    model_names = [model["model"] for model in model_class.list_supported_models()]
    repository = REPOSITORY if name == DEFAULT_MODEL else name
    if repository.lower() not in map(str.lower, model_names):
        suggestion = find_closest_name(name, [DEFAULT_MODEL, "hashing", *model_names])
        raise StillsaneError(
            f"There is no embedder called `{name}`.",
            f"Did you mean `{suggestion}`?"
            if suggestion
            else "Use minilm, hashing or a fastembed model name.",
        )
    try:
        # For any other model, fastembed looks in the directory first, and downloads what is not there.
        pinned_path = (
            str(fetch_default_model(get_model_dir())) if repository.lower() == REPOSITORY.lower() else None
        )
        return model_class(
            repository, cache_dir=str(get_model_dir()), specific_model_path=pinned_path, threads=1, cuda=False
        )
    except Exception as error:  # The hub, the tokenizer and the runtime share no base class.
        raise StillsaneError(
            f"The embedding model {name} could not be downloaded to {get_model_dir()} or loaded: "
            + _format_cause(error),
            f"Allow access to Hugging Face, point {MODEL_DIR_VARIABLE} at a directory filled by "
            "`python -m stillsane.embedding`, or use the `hashing` embedder, which needs no model.",
        ) from error


def _format_cause(error: BaseException) -> str:
    """Return the server's error, which huggingface_hub wraps in generic advice."""
    return " ".join(str(error.__cause__ or error).split())[:300].rstrip(".") + "."


@cache
def _import_fastembed() -> type[TextEmbedding]:
    """Imported late, because it takes a second."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from loguru import logger

    # It logs every attempt at a download, before the error that has the fix.
    logger.disable("fastembed")
    TextEmbedding.add_custom_model(
        REPOSITORY,
        pooling=PoolingType.MEAN,
        normalization=True,
        sources=ModelSource(hf=REPOSITORY),
        dim=384,
        model_file=MODEL_FILE,
    )
    return TextEmbedding


def fetch_default_model(model_dir: Path) -> Path:
    """Return the directory of its files. Only a missing or corrupt file is downloaded."""
    directory = model_dir / f"models--{REPOSITORY.replace('/', '--')}" / "snapshots" / REVISION
    # Hashing 90 MB on every run would cost more than loading it.
    marker_path = directory / "verified"
    with suppress(OSError):
        if marker_path.read_text(encoding="utf-8") == _format_file_sizes(directory):
            return directory
    for name in SHA256:
        if not _is_intact(directory, name):
            _download_file(name, model_dir, force=(directory / name).exists())
            if not _is_intact(directory, name):
                raise ValueError(f"{name} does not have the pinned SHA-256")
    with suppress(OSError):
        marker_path.write_text(_format_file_sizes(directory), encoding="utf-8")
    return directory


def _format_file_sizes(directory: Path) -> str:
    return " ".join(str((directory / name).stat().st_size) for name in SHA256)


def _is_intact(directory: Path, name: str) -> bool:
    if not (directory / name).is_file():
        return False
    with (directory / name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == SHA256[name]


def _download_file(name: str, model_dir: Path, *, force: bool) -> None:
    from huggingface_hub import hf_hub_download

    hf_hub_download(REPOSITORY, name, revision=REVISION, cache_dir=model_dir, force_download=force)
