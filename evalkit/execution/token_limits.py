"""Tell when a request does not fit its context or output cap, and raise evalkit's own limits."""

import re
from dataclasses import dataclass, replace

import msgspec

from evalkit.client.endpoint import Endpoint
from evalkit.store.facts import Response
from evalkit.task.request import Request
from evalkit.task.task import tokens_needed, was_cut_to_fit

_CAP_STEP = 4  # the factor by which a cap is raised
_MAX_RAISED_CAP = 4096  # tokens; a model that thinks for longer may never stop
_LENGTH_CODES = {"context_length_exceeded", "exceed_context_size_error", "string_above_max_length"}
_LENGTH_MESSAGE = re.compile(
    r"context|too (long|large)|maximum.{0,30}(length|tokens)", re.IGNORECASE
)


def too_long_cause(request: Request, response: Response, endpoint: Endpoint) -> str | None:
    """Return why a prompt did not fit the context, or None if it did.

    An error about length is not enough: a server whose cache is full says the same of a short
    prompt. A prompt that the server silently truncated also counts as too long.
    """
    context = endpoint.context or request.decoding.context
    context = min(context, endpoint.engine.max_context or context)  # Ollama lowers it silently
    sets_context = endpoint.engine.api == "ollama"
    if response.status == 413 or not _LENGTH_CODES.isdisjoint(response.error_code.split()):
        return response.error
    if response.failure:
        is_refused = response.status in (200, 400, 422) and _LENGTH_MESSAGE.search(response.error)
        needed = tokens_needed(request.rubric, [request.prompt], request.decoding.max_tokens)
        # An error within a stream may be transient, so there the prompt must exceed the context.
        threshold = context if response.status == 200 else context / 2
        if is_refused and needed > threshold:
            return response.error
        return None
    tokens = response.prompt_tokens
    if not tokens or len(request.prompt) + len(request.rubric) < context / 4:
        return None
    if sets_context and context - 1 <= tokens <= context:
        return f"the server counted {tokens:,} tokens in a context of {context:,}, so it was cut"
    if was_cut_to_fit(tokens, request.rubric, request.prompt, context):
        characters = len(request.rubric) + len(request.prompt)
        return f"the server counted {tokens:,} tokens for {characters:,} characters, so it was cut"
    return None


@dataclass
class TokenLimits:
    """The output cap and the context of a task that evalkit wrote, which it raises as needed.

    A raised limit that led to an answer is kept for later requests. That spares each a first try,
    and Ollama a reload at every change of context.
    """

    own_cap: int | None  # the task's cap, or None if the user chose it
    max_context: int  # that a request may ask for; 0 if the user or the server fixes it
    _cap_factor: int = 1
    _context: int = 0

    def applied_to(self, request: Request) -> Request:
        """Return a request with the limits that earlier ones needed."""
        if self._cap_factor == 1 and not self._context:
            return request
        cap = request.decoding.max_tokens
        if self._may_raise_cap(request):
            cap = max(min(cap * self._cap_factor, _MAX_RAISED_CAP), cap)
        return _with_limits(request, cap, max(request.decoding.context, self._context))

    def raised(self, request: Request, response: Response, endpoint: Endpoint) -> Request | None:
        """Return the request with higher limits if it ran into them, or None if none would help."""
        old = request.decoding
        cap = old.max_tokens
        if self._may_raise_cap(request) and _thought_until_cut_off(response, cap):
            room = (endpoint.context or 2**31) - (response.prompt_tokens or 0)
            cap = max(min(_CAP_STEP * cap, _MAX_RAISED_CAP, room), cap)
        elif not too_long_cause(request, response, endpoint):
            return None
        needed = tokens_needed(request.rubric, [request.prompt], cap)
        context = max(min(2 ** needed.bit_length(), self.max_context), old.context)
        if (cap, context) == (old.max_tokens, old.context):
            return None
        return _with_limits(request, cap, context)

    def keep(self, original: Request, raised: Request) -> None:
        """Use for later requests the limits with which this one was answered."""
        factor = raised.decoding.max_tokens // original.decoding.max_tokens
        self._cap_factor = max(self._cap_factor, factor)
        if raised.decoding.context > original.decoding.context:
            self._context = max(self._context, raised.decoding.context)

    def _may_raise_cap(self, request: Request) -> bool:
        """Return whether the cap is evalkit's, and not a shape's that ends an answer on purpose."""
        return self.own_cap is not None and request.decoding.max_tokens >= self.own_cap


def _thought_until_cut_off(response: Response, cap: int) -> bool:
    """Return whether reasoning, shown or hidden, used up the cap, and not a long answer."""
    is_cut_off = response.finish_reason == "length" or response.failure == "size"
    return is_cut_off and (response.thought or len(response.text) < cap)


def _with_limits(request: Request, max_tokens: int, context: int) -> Request:
    decoding = msgspec.structs.replace(request.decoding, max_tokens=max_tokens, context=context)
    return replace(request, decoding=decoding)
