"""Plain explanations of the terms that a result uses."""

from collections.abc import Iterable

from evalkit.analysis.decide.decision import Decision
from evalkit.analysis.words import no_longer_gives
from evalkit.store.conditions import Condition
from evalkit.text import counted, sentence

_SHAPES = {
    "label-only": "for the label alone",
    "prefilled": "for the label alone, with the start of the JSON already written",
    "letter": "for one letter that stands for the label",
}


def _asks(shape: str) -> str | None:
    """Complete "asks ..." for a shape, or return None if it is the default or unknown."""
    size = shape.removeprefix("packed-")
    return f"about {size} items in each request" if size.isdecimal() else _SHAPES.get(shape)


def in_plain_words(decision: Decision) -> list[str]:
    """Say what a chosen setup does, without its shape's name or the word concurrency."""
    load = decision.condition.load
    request = decision.request
    asks = _asks(request.variant.task.shape) if request else None
    steps = [f"ask {asks}"] if asks else []
    if not load.rate:
        at_once = f"{counted(load.concurrency, 'request')} at a time"
        steps.append(f"send {at_once}")
    sentences = [sentence(f"that is: {', and '.join(steps)}")] if steps else []
    return sentences + no_longer_gives(decision.no_longer_given)


def shapes_explained(conditions: Iterable[Condition]) -> str:
    """Explain each variant that is named after a shape."""
    variants = dict.fromkeys(condition.variant for condition in conditions)
    return " ".join(f"{name} asks {asks}." for name in variants if (asks := _asks(name)))


def baseline_explained(baseline: Condition, is_yours: bool = True) -> str:
    """Name the baseline, and say what that means."""
    return f"{baseline}, which stands for your present setup." if is_yours else f"{baseline}."
