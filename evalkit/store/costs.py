"""What requests cost, by the tokens that their servers counted."""

import msgspec

from evalkit.store.facts import Response
from evalkit.store.race import Backend


class Usage(msgspec.Struct, omit_defaults=True):
    """Running totals of tokens and requests. An error before any output counts as free."""

    prompt: float = 0
    output: float = 0
    cached: float = 0
    answers: int = 0  # that were counted
    uncounted: int = 0  # whole answers without counts
    unfinished: int = 0  # requests that ended before their counts came

    def add(self, response: Response, weight: float = 1) -> None:
        """Count a response, with its tokens multiplied by `weight`."""
        if response.prompt_tokens and response.output_tokens is not None:
            self.prompt += weight * response.prompt_tokens
            self.output += weight * response.output_tokens
            self.cached += weight * (response.cached_tokens or 0)
            self.answers += 1
        elif not response.failure:
            self.uncounted += 1
        elif response.chunks or response.failure in ("timeout", "abandoned"):
            self.unfinished += 1

    def cost(self, backend: Backend, seconds: float) -> float | None:
        """Return the cost of the time plus the tokens, or None without prices or counts."""
        prices = backend.price_per_million
        if not backend.priced or (prices and self.uncounted):
            return None
        by_token = prices.of(self.prompt, self.output, self.cached) if prices else 0
        return by_token + (backend.price_per_hour or 0) * seconds / 3600
