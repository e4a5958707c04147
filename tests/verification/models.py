"""A simulated model, with which the fake provider answers the model check."""

import random
from dataclasses import dataclass, field
from datetime import UTC, datetime

from stillsane.verification.capabilities import DATE_QUESTION
from tests.fakes.provider import Reply

WORDS = ("rain", "boat", "fox", "soup", "rust")


@dataclass
class Model:
    # The standard deviation of the change in each logprob: constant for `weights`, and for each call.
    shift: float = 0
    noise: float = 0
    weights: str = "other"
    # A day, and the standard deviation of its change in each logprob.
    daily: tuple = (0, 0)
    temperature: float = 0.7
    gives_logprobs: bool = True
    honours_seed: bool = True
    honours_temperature: bool = True
    rejects: tuple = ()
    knows_date: bool = False
    # Extra fields of each `Reply`.
    reply: dict = field(default_factory=dict)
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def __call__(self, request):
        settings = {**request, **request.get("generationConfig", {})}
        if rejected := [name for name in self.rejects if name in settings]:
            return Reply(f"Unsupported parameter: {rejected[0]}", status=400)
        prompt = request.prompt if isinstance(request.prompt, str) else request.prompt[0]["text"]
        if prompt == DATE_QUESTION:
            return Reply(f"{datetime.now(UTC):%Y-%m-%d}" if self.knows_date else "2023-10-01")
        tokens = self.generate_tokens(prompt, settings.get("seed"), settings.get("temperature"))
        has_logprobs = self.gives_logprobs and (
            settings.get("top_logprobs") or settings.get("responseLogprobs")
        )
        fields = {"prompt_tokens": 35, "completion_tokens": 20, **self.reply}
        return Reply(
            " ".join(token for token, _ in tokens), logprobs=tokens if has_logprobs else None, **fields
        )

    def generate_tokens(self, prompt, seed=None, temperature=None):
        if temperature is None or not self.honours_temperature:
            temperature = self.temperature
        sampling_rng = random.Random(f"{seed} {prompt}") if seed and self.honours_seed else self.rng
        tokens, context = [], prompt
        for _ in range(20):
            original, other = random.Random(context), random.Random(f"{self.weights} {context}")
            today = random.Random(f"day {self.daily[0]} {context}")
            components = ((other, self.shift), (today, self.daily[1]), (self.rng, self.noise))
            top = {
                word: min(0, original.uniform(-4, -1) + sum(rng.gauss(0, size) for rng, size in components))
                for word in WORDS
            }
            weights = [2.718 ** (logprob / temperature) for logprob in top.values()] if temperature else None
            token = sampling_rng.choices(WORDS, weights)[0] if weights else max(top, key=top.get)
            tokens.append((token, top))
            context += token
        return tokens


def build_model_mixture(weighted_models, seed=0):
    """Route each call to a random model. `weighted_models` holds (model, weight) pairs."""
    rng = random.Random(seed)
    return lambda request: rng.choices(*zip(*weighted_models, strict=True))[0](request)
