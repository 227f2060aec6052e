"""Label text with an LLM, in the fastest way that gives the same labels as your present setup.

The names in `__all__` are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from evalkit.errors import EvalkitError, InputError

if TYPE_CHECKING:
    from evalkit.api.labelling import label, tune
    from evalkit.api.panels import Panel, freeze, load_panel
    from evalkit.api.racing import check, decode, reproduce, run
    from evalkit.api.results import Labelled, Report, Result, Reviewed
    from evalkit.api.reviewing import review
    from evalkit.api.runs import Run, gate, load_run, make_report

__version__ = "4.0.0"

__all__ = [
    "EvalkitError",
    "InputError",
    "Labelled",
    "Panel",
    "Report",
    "Result",
    "Reviewed",
    "Run",
    "__version__",
    "check",
    "decode",
    "freeze",
    "gate",
    "label",
    "load_panel",
    "load_run",
    "make_report",
    "reproduce",
    "review",
    "run",
    "tune",
]

# Loaded on first use, so that `import evalkit` and `evalkit --help` stay quick.
_NAMES_BY_MODULE = {
    "labelling": ("label", "tune"),
    "panels": ("Panel", "freeze", "load_panel"),
    "racing": ("check", "decode", "reproduce", "run"),
    "results": ("Labelled", "Report", "Result", "Reviewed"),
    "reviewing": ("review",),
    "runs": ("Run", "gate", "load_run", "make_report"),
}


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"evalkit.api.{module}"), name)
    raise AttributeError(f"module 'evalkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
