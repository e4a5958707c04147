"""A model reference: the requests that verify a model, the approved responses, and their file."""

import re
from heapq import nlargest
from math import ceil
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, FiniteFloat

from stillsane.core.hashing import hash_token
from stillsane.core.sample import SAMPLE_JSON, Sample
from stillsane.store.baselines import read_document
from stillsane.store.layout import BASELINES, lock_state_dir, to_directory_name, to_json, write_lines
from stillsane.targets.base import TOP_LOGPROB_COUNT

# Format 2 added the reasoning fields, `max_tokens`, short answers and `capture_index`, all optional.
FORMAT_VERSION = 2
# Cannot collide with a probe's directory name.
DIRECTORY_NAME = "_model"

# The budget for each target in a check that needs no extra rounds.
DAILY_CALLS = 8
DAILY_TOKENS = 500
DAILY_SHORT_ANSWER_TOKENS = 2000

ANSWER_MAX_TOKENS = 20
STORED_POSITION_COUNT = 8
STORED_WORD_COUNT = 3
# Below this value, APIs round coarsely or send a sentinel such as -9999.
MIN_LOGPROB = -15.0

_VERSION_FILE = re.compile(r"v([1-9][0-9]*)\.json")


class StoredModel(BaseModel):
    """A model whose aliases are the field names in stored files."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class RequestOptions(BaseModel, frozen=True):
    logprobs: bool = False
    # A seeded request keeps the target's sampling settings, so it detects a changed default.
    seed: int | None = None
    greedy: bool = False
    # The request fields that minimise reasoning, from the adapter's `minimal_reasoning`.
    reasoning_fields: dict[str, Any] = {}
    max_tokens: int = ANSWER_MAX_TOKENS
    # Compare the distribution of answers, because the API offers no repeatable output.
    short_answers: bool = False


class ResponseDigest(StoredModel, frozen=True):
    """One response. It is stored in git and the Actions cache, so all model output is hashed."""

    prompt: str
    # Empty for an empty answer.
    text_hash: str = Field(default="", alias="text")
    # The first words in lower case. Set only with `short_answers`.
    word_hashes: tuple[str, ...] = ()
    # For each of the first positions: the sampled token, and the top logprobs by token.
    logprobs: list[tuple[str, dict[str, FiniteFloat]]] = []
    model_id: str | None = None
    fingerprint: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    has_reasoning: bool = Field(default=False, alias="reasons")
    cost_usd: float | None = None
    # 0 for the first capture, and one more for each `baseline --extend`.
    capture_index: int = 0

    @classmethod
    def from_sample(cls, prompt: str, sample: Sample, options: RequestOptions) -> Self:
        positions = (sample.logprobs or ())[:STORED_POSITION_COUNT]
        words = re.findall(r"\w+", sample.text.lower()) if options.short_answers else []
        return cls(
            prompt=prompt,
            text_hash=hash_token(sample.text) if sample.text.strip() else "",
            word_hashes=tuple(map(hash_token, words[:STORED_WORD_COUNT])),
            logprobs=[(hash_token(token), _hash_top_logprobs(top)) for token, top in positions if top],
            has_reasoning=bool(sample.reasoning_tokens),
            **SAMPLE_JSON.dump_python(
                sample, include={"model_id", "fingerprint", "prompt_tokens", "completion_tokens", "cost_usd"}
            ),
        )

    @property
    def total_tokens(self) -> int:
        return (self.prompt_tokens or 0) + (self.completion_tokens or 0)


class Reference(StoredModel, frozen=True):
    captured_at: AwareDatetime
    # The target's settings. When they change, the reference is stale.
    request: dict[str, Any]
    # A hash of the host in the expanded `base_url`, which a variable can change without an edit.
    host: str
    options: RequestOptions = Field(alias="recipe")
    # The model's answer to the date question was today's date, or was empty.
    may_know_date: bool = Field(default=False, alias="knows_the_date")
    digests: list[ResponseDigest] = Field(min_length=1, alias="traces")

    @property
    def prompts(self) -> list[str]:
        return list(dict.fromkeys(digest.prompt for digest in self.digests))

    @property
    def is_date_dependent(self) -> bool:
        """True if the chat template may contain the date. Format 1 set no flag for an empty answer."""
        return self.may_know_date or not any(digest.text_hash for digest in self.digests)

    @property
    def tokens_per_call(self) -> int:
        return ceil(fmean(digest.total_tokens for digest in self.digests))

    @property
    def token_budget(self) -> int:
        return DAILY_SHORT_ANSWER_TOKENS if self.options.short_answers else DAILY_TOKENS

    @property
    def affordable_calls(self) -> int:
        """The calls per round that fit `token_budget`. With `short_answers`, either `DAILY_CALLS` or 0."""
        if self.options.short_answers:
            return DAILY_CALLS if DAILY_CALLS * self.tokens_per_call <= self.token_budget else 0
        longest_call = max(1, *(digest.total_tokens for digest in self.digests))
        return min(DAILY_CALLS, self.token_budget // longest_call)


class ReferenceStore:
    """Writes each version of a target's reference once, to its own file."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir

    def load(self, target: str, version: int) -> Reference:
        path = self._get_path(target, version)
        return read_document(path, Reference, FORMAT_VERSION, "a model's reference")

    def find_latest_version(self, target: str) -> int:
        """Return 0 if `target` has no reference."""
        matches = (_VERSION_FILE.fullmatch(path.name) for path in self._get_path(target, 0).parent.glob("*"))
        return max((int(match[1]) for match in matches if match), default=0)

    def save(self, target: str, reference: Reference) -> Path:
        fields = reference.model_dump(mode="json", exclude_defaults=True)
        # One line for each response, so that the settings stay readable in a pull request.
        digests = ",\n".join(f"    {to_json(digest)}" for digest in fields.pop("traces"))
        settings = {"format_version": FORMAT_VERSION, **fields}
        lines = [f"  {to_json(key)}: {to_json(value)}," for key, value in settings.items()]
        with lock_state_dir(self._state_dir) as temporary_dir:
            path = self._get_path(target, self.find_latest_version(target) + 1)
            write_lines(temporary_dir / DIRECTORY_NAME, ["{", *lines, '  "traces": [', digests, "  ]", "}"])
            path.parent.mkdir(parents=True, exist_ok=True)
            return (temporary_dir / DIRECTORY_NAME).rename(path)

    def _get_path(self, target: str, version: int) -> Path:
        return self._state_dir / BASELINES / to_directory_name(target) / DIRECTORY_NAME / f"v{version}.json"


def _hash_top_logprobs(top_logprobs: dict[str, float]) -> dict[str, float]:
    largest = nlargest(TOP_LOGPROB_COUNT, top_logprobs.items(), key=itemgetter(1))
    return {hash_token(token): round(max(logprob, MIN_LOGPROB), 4) for token, logprob in largest}
