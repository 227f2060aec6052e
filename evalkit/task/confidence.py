"""A label's confidence: its probability among the allowed labels, from the tokens' probabilities.

Each token of the label counts with its probability, renormalised over the alternatives that also
continue an allowed label. The confidence is the product of these.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from evalkit.task.answers import Field
from evalkit.task.schema import unfenced

TOP_LOGPROBS = 20  # asked for at each token: the most that every engine gives
_MAX_SHARE_UNCERTAINTY = 0.25  # how far unlisted alternatives could lower a token's share
# The same for a shorter list, whose last entries are likelier, so that the worst case is near.
_MAX_SHORT_LIST_UNCERTAINTY = 0.02
_MAX_ROUNDING_ERROR = 0.05  # by how much probabilities may add up to more than 1
_LABEL_END = b"\0"  # closes a label that has no closing quote
_NO_TOKENS_PROBLEM = "the label's tokens have no log-probabilities"
_NO_ALTERNATIVES_PROBLEM = "the label's tokens have no alternatives"
_NO_ALTERNATIVES_AT_ALL_PROBLEM = "it lists no alternative to any token"
# Those that come of tokens which a draft model wrote, in some engines.
SPECULATION_PROBLEMS = (_NO_TOKENS_PROBLEM, _NO_ALTERNATIVES_PROBLEM)
_SPLIT_CHARACTER_PROBLEM = (
    "the model writes a character of the label in several tokens, and the server leaves out which "
    "those are; the letter shape avoids that"
)
_REPLACEMENT_CHARACTER = "\ufffd".encode()
# How servers write a token that is part of a character.
_PARTIAL_CHARACTERS = (b"", _REPLACEMENT_CHARACTER)
_SEPARATORS = re.compile(r"[\s{:,]*")
_DECODER = json.JSONDecoder()


class Token(NamedTuple):
    """A token that the model wrote, with the likeliest ones at its position."""

    text: bytes
    probability: float
    alternatives: Sequence[tuple[bytes, float]]


class NoConfidence(Exception):
    """The log-probabilities give no confidence that can be trusted. The message says why."""


class Confidences(NamedTuple):
    """The confidence of each item of a request, and what is wrong with any of them."""

    values: tuple[float | None, ...]
    problem: str = ""


@dataclass(frozen=True)
class ConfidenceReader:
    """Finds each item's label among an answer's tokens, and computes its confidence."""

    choices: tuple[str, ...]  # the allowed labels, as the model writes them
    paths: tuple[tuple[str, ...], ...] | None = None  # of each item's label, in a JSON answer
    prefill: str = ""  # which some servers repeat before a bare label

    @classmethod
    def in_json(cls, values: Sequence[Any], paths: Iterable[Sequence[str]]) -> "ConfidenceReader":
        """Return the reader for a JSON answer that has one of the values at each path."""
        written = (json.dumps(v, ensure_ascii=escape) for v in values for escape in (False, True))
        return cls(tuple(dict.fromkeys(written)), tuple(map(tuple, paths)))

    def read(self, text: str, tokens: Sequence[Token]) -> Confidences:
        """Return the confidence of each label in an answer."""
        values = list[float | None]()
        problem = ""
        if self.paths:
            text = unfenced(text)
        for path in self.paths or [None]:
            try:
                shares = self._token_shares(text, tokens, path)
            except NoConfidence as error:
                values.append(None)
                problem = str(error)
                continue
            values.append(float(f"{math.prod(shares):.8g}"))
        if not problem and all(len(token.alternatives) < 2 for token in tokens):
            problem = _NO_ALTERNATIVES_AT_ALL_PROBLEM
        return Confidences(tuple(values), problem)

    @cached_property
    def _labels(self) -> list[bytes]:
        """The choices as bytes, without a common opening quote, each ending in `"` or a marker."""
        labels = [choice.encode(errors="replace") for choice in self.choices]
        if all(label.startswith(b'"') for label in labels):
            labels = [label[1:] for label in labels]
        return [label if label.endswith(b'"') else label + _LABEL_END for label in labels]

    def _token_shares(
        self, text: str, tokens: Sequence[Token], path: Sequence[str] | None
    ) -> list[float]:
        """Return the renormalised probability of each token that could lead to another label."""
        if not tokens:
            raise NoConfidence("it gives no log-probabilities")
        if not any(token.alternatives for token in tokens):
            raise NoConfidence(_NO_ALTERNATIVES_AT_ALL_PROBLEM)
        value, snippet, times = self._written_label(text, path)
        restored = _with_spaces_restored(tokens, snippet)
        lost_spaces = restored is not tokens
        may_drop_spaces = lost_spaces or not _shows_a_leading_space(tokens)
        tokens = restored
        written = b"".join(token.text for token in tokens)
        label, start = self._locate_label(written, value, snippet, times)
        shares = []
        position = 0
        previous = None
        for token in tokens:
            lead = written[position:start]
            before = written[start:position]
            position += len(token.text)
            candidates = [other for other in self._labels if other.startswith(before)]
            follows_label = before + _LABEL_END == label
            if len(before) >= len(label) or (follows_label and len(candidates) == 1):
                break
            if len(candidates) > 1 and position > start:
                _check_alternatives_are_not_copied(token, previous)
            if follows_label:  # such as the token that ends a bare answer
                token = _as_space(token)
            if position > start and token.text:
                if len(candidates) > 1:
                    _check_probability_is_usable(token, previous)
                may_have_twins = lost_spaces and bool(lead or not label.endswith(b'"'))
                shares.append(
                    _token_share(token, lead, before, candidates, may_drop_spaces, may_have_twins)
                )
            previous = token
        return shares

    def _written_label(self, text: str, path: Sequence[str] | None) -> tuple[str, bytes, int]:
        """Return an answer's label, the same with any key before it, and how often that follows.

        The count includes the label itself, and is 0 for a bare one.
        """
        if path is None:
            snippet = value = text.strip().removeprefix(self.prefill.strip()).strip()
            times = 0
        else:
            key_at, value_at, value_end = _json_span(text, path)
            value = text[value_at:value_end]
            snippet = text[key_at:value_end]
            times = text.count(snippet, key_at)
        if value not in self.choices:
            raise NoConfidence("its answer has no allowed label")
        return value, snippet.encode(errors="replace"), times

    def _locate_label(
        self, written: bytes, value: str, snippet: bytes, times: int
    ) -> tuple[bytes, int]:
        """Return an answer's label as one of `_labels`, and where it starts among the tokens.

        The tokens may hold more than the answer: thinking before it, and an end token after it.
        """
        found = len(written)
        for _ in range(times):
            found = written.rfind(snippet, 0, max(found, 0))
        if not times:
            found = written.find(snippet, written.rfind(b"</think>") + 1)
        if found < 0 and not value.isascii() and _REPLACEMENT_CHARACTER in written:
            raise NoConfidence(_SPLIT_CHARACTER_PROBLEM)
        if found < 0:
            raise NoConfidence(_NO_TOKENS_PROBLEM)
        label = self._labels[self.choices.index(value)]
        return label, found + len(snippet) - len(label.removesuffix(_LABEL_END))


def _shows_a_leading_space(tokens: Sequence[Token]) -> bool:
    """Return whether any alternative is a word with the space before it."""
    texts = (text for token in tokens for text, _ in token.alternatives)
    return any(text.startswith(b" ") and not text.isspace() for text in texts)


def _with_spaces_restored(tokens: Sequence[Token], snippet: bytes) -> Sequence[Token]:
    """Give tokens the leading spaces that they have in a part of the answer, if they lack them.

    A server that decodes each token alone, as SGLang does, loses them with some tokenizers.
    """
    written = b"".join(token.text for token in tokens)
    if snippet in written:
        return tokens
    words = snippet.split(b" ")
    lost = Counter(
        found.start(gap)
        for found in re.finditer(b"( ?+)".join(map(re.escape, words)), written)
        for gap in range(1, len(words))
        if not found[gap]
    )
    restored = []
    position = 0
    for token in tokens:
        restored.append(token._replace(text=b" " * lost.pop(position, 0) + token.text))
        position += len(token.text)
    return restored


def _as_space(token: Token) -> Token:
    """Return a token with a space for its text, among its alternatives too."""
    alternatives = [(b" " if text == token.text else text, p) for text, p in token.alternatives]
    return Token(b" ", token.probability, alternatives)


def _check_alternatives_are_not_copied(token: Token, previous: Token | None) -> None:
    """Raise NoConfidence if a token has the previous one's alternatives, and is not among them."""
    is_a_copy = previous and token.alternatives and token.alternatives == previous.alternatives
    if is_a_copy and (token.text, token.probability) not in token.alternatives:
        raise NoConfidence(
            "it repeats one token's alternatives for the next, as SGLang does in a stream; "
            "stream = false avoids that"
        )


def _check_probability_is_usable(token: Token, previous: Token | None) -> None:
    """Raise NoConfidence if the probability that comes with a token is not that of its text."""
    if not token.alternatives:
        raise NoConfidence(_NO_ALTERNATIVES_PROBLEM)
    # Servers give a character of several tokens the probability of the last, which is near 1.
    is_listed = any(text.lstrip() == token.text.lstrip() for text, _ in token.alternatives)
    follows_empty_token = previous is not None and not previous.text
    if not token.text.isascii() and (follows_empty_token or not is_listed):
        raise NoConfidence(_SPLIT_CHARACTER_PROBLEM)


def _with_own_entry(token: Token) -> tuple[list[tuple[bytes, float]], bool]:
    """Return a token's alternatives with itself among them, and whether a twin had replaced it.

    Twins are tokens that decode to the same text. SGLang lists only the less likely one.
    """
    counted = list(token.alternatives)
    own = token.text, token.probability
    spaceless = token.text.lstrip(b" "), token.probability
    if own not in counted and spaceless in counted:
        counted.remove(spaceless)
    unlisted = 1 - sum(probability for _, probability in counted)
    listed = [probability for text, probability in counted if text == token.text]
    fits_beside_them = token.probability <= unlisted + _MAX_ROUNDING_ERROR
    was_replaced = (
        bool(listed) and max(listed) + _MAX_ROUNDING_ERROR < token.probability and fits_beside_them
    )
    if was_replaced or not listed:
        counted.append(own)
    return counted, was_replaced


def _token_share(
    token: Token,
    lead: bytes,
    before: bytes,
    labels: list[bytes],
    may_drop_spaces: bool,
    may_have_twins: bool,
) -> float:
    """Return a token's probability among the alternatives that continue one of the labels.

    `lead` is the part of it that precedes the label, and `before` the part of the label that
    precedes it. Alternatives that differ only outside the label count as the same token.
    """
    listed = token.alternatives
    counted, was_replaced = _with_own_entry(token)
    unlisted = 1 - sum(probability for _, probability in counted)
    if len(labels) > 1 and unlisted < -_MAX_ROUNDING_ERROR:
        raise NoConfidence("the probabilities of a token's alternatives add up to more than 1")
    spaced = [label for label in labels if may_drop_spaces and label.startswith(before + b" ")]
    pattern = _lead_pattern(lead)
    by_text: dict[bytes | None, float] = {}

    def continuation(text: bytes) -> bytes | None:
        """Return the label prefix that a token's text leads to, or None."""
        if text in _PARTIAL_CHARACTERS and not all(
            label[len(before) :][:1].isascii() for label in labels
        ):
            return _REPLACEMENT_CHARACTER  # it may begin another label's next character
        if not (found := pattern.match(text)):
            return None
        rest = text[found.end() :]
        return _label_prefix(before, rest, labels) or _label_prefix(before, b" " + rest, spaced)

    for text, probability in counted:
        key = continuation(text)
        by_text[key] = by_text.get(key, 0.0) + probability
    by_text.pop(None, None)
    own = by_text.get(continuation(token.text), 0.0)
    total = sum(by_text.values())
    if not own:
        raise NoConfidence("a token of the label has no probability")
    if listed:
        # Some servers list the likeliest tokens of the whole vocabulary, and so leave out labels.
        unseen = sum(not any(label.startswith(text or b"") for text in by_text) for label in labels)
        lowest = min(token.probability, *(probability for _, probability in listed))
        max_missing = max(unlisted, 0)
        if not (may_have_twins or was_replaced or 0 in by_text.values()):
            max_missing = min(unseen * lowest, max_missing)
        allowed = _MAX_SHARE_UNCERTAINTY
        if len(listed) < TOP_LOGPROBS:
            allowed = _MAX_SHORT_LIST_UNCERTAINTY
        if own / total - own / (total + max_missing) > allowed:
            raise NoConfidence("the other labels are not among the alternatives that it lists")
    return own / total


def _lead_pattern(lead: bytes) -> re.Pattern[bytes]:
    """Compile a pattern for the text that precedes a label in a token, with any whitespace."""
    pattern = b"".join(rb"\s*" + re.escape(bytes([byte])) for byte in b"".join(lead.split()))
    if lead and not lead.endswith(b'"'):
        pattern += rb"\s*"
    return re.compile(pattern)


def _label_prefix(before: bytes, text: bytes, labels: list[bytes]) -> bytes | None:
    """Return the prefix of an allowed label that `text` extends `before` to, or else None."""
    if not text:
        return None
    whole = before + text
    if any(label.startswith(whole) for label in labels):
        return whole
    for label in labels:
        core = label.removesuffix(_LABEL_END)
        if whole.startswith(core) and (core == label or whole[len(core)] in b",]} \t\r\n"):
            return label
    return None


def _json_span(text: str, path: Sequence[str]) -> tuple[int, int, int]:
    """Return the offsets in a JSON text of a path's last key, and its value's start and end."""

    def skip(position: int) -> int:
        return _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]

    key_at = value_at = len(text) - len(text.lstrip())
    try:
        end = _DECODER.raw_decode(text, value_at)[1]
        for name in path:
            members = {}
            position = skip(value_at)
            while text[position] != "}":
                key, key_end = _DECODER.raw_decode(text, position)
                start = len(text) - len(text[key_end:].lstrip().removeprefix(":").lstrip())
                end = _DECODER.raw_decode(text, start)[1]
                members[key] = (position, start, end)
                position = skip(end)
            key_at, value_at, end = members[name]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise NoConfidence("its answer has no allowed label") from None
    return key_at, value_at, end


def why_no_confidence(field: Field) -> str | None:
    """Return why a field cannot have a confidence, or None if it can."""
    if field.is_set or not field.values:
        return f"confidence needs one label from a list, such as an enum, and {field.path} is not"
    return None
