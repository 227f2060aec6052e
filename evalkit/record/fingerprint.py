"""Telling whether a race is the one that a run began with, even where the run masks it."""

import hashlib

import msgspec

from evalkit.record.race import Race

# Any other key counts only where it is set, so that a new key leaves stored fingerprints true.
_ALWAYS_COUNTED = {
    "prompt_tokens",
    "concurrency",
    "repeats",
    "warmup",
    "method",
    "cache",
    "timeout",
    "max_reply_mib",
    "auto_seconds",
    "seed",
    "backends",
}


def fingerprint(race: Race) -> str:
    defaults = msgspec.to_builtins(type(race)())
    counted = {
        key: value
        for key, value in msgspec.to_builtins(race).items()
        if key in _ALWAYS_COUNTED or value != defaults[key]
    }
    counted.pop("panel", None)  # the digests say whether it is the same, wherever it lies
    content = msgspec.json.encode([list(race.backends), counted], order="sorted")
    # Slow to compute, as a withheld variable may be a secret that could otherwise be guessed.
    return hashlib.pbkdf2_hmac("sha256", content, b"evalkit.race", 50_000).hex()
