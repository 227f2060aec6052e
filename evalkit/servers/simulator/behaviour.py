"""How the simulated server behaves."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Behaviour:
    """The simulator's timings and faults: the options of `evalkit simulate`."""

    slots: int = 8
    first_token_s: float = 0.2
    word_s: float = 0.0  # added to the first token's time, for each word of the user message
    tokens: int = 88
    gap_s: float = 0.02
    # How many times longer a reply takes when it starts with at least so many being served.
    slowdown: dict[int, float] = field(default_factory=dict)
    prefix_first: bool = False
    outage: tuple[float, float] | None = None  # seconds after the first chat request, and length
    label_seed: int = 0
    flip_share: float = 0.0
    invalid_share: float = 0.0
    model: str = "simulated"
