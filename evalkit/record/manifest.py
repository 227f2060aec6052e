"""The manifest of a run: its race, its machine, and what was learned of each server."""

from typing import Any, Literal

import msgspec

from evalkit.record.race import Race

MANIFEST_FILE = "manifest.json"
PANEL_FOLDER = "panel"
PASSES_FOLDER = "passes"
LOGS_FOLDER = "logs"

# What evalkit can do about an engine's prefix cache: give each pass or request its own
# (salt), turn it off (switch), empty it between passes (unload), or nothing.
CacheControl = Literal["salt", "switch", "unload", "none"]
# The problems that keep a backend from being measured.
UNUSABLE_CODES = ("unusable", "start_failed")


class Identity(msgspec.Struct, kw_only=True):
    """Chosen fields only: some servers put their API key in their self-description."""

    engine: str
    model: str
    version: str | None = None
    source: str | None = None  # the repository or file that the model was loaded from
    digest: str | None = None
    revision: str | None = None
    weight_format: str | None = None
    quantization: str | None = None
    parameters: int | None = None
    speculation: str | None = None
    slots: int | None = None
    context: int | None = None
    simulated: bool = False

    def changes_from(self, before: "Identity") -> list[str]:
        """How the software or the weights differ, in what both identities know."""
        return [
            f"{name} {old} → {new}"
            for name, old, new in self._differing(before)
            if old and new and name not in ("slots", "context")
        ]

    def all_changes_from(self, before: "Identity") -> list[str]:
        """Settings too, and what only one side reports: speculation may have been turned on."""
        changes = self._differing(before)
        return [f"{name} {old or 'none'} → {new or 'none'}" for name, old, new in changes]

    def _differing(self, before: "Identity") -> list[tuple[str, object, object]]:
        pairs = ((key, getattr(before, key), getattr(self, key)) for key in self.__struct_fields__)
        return [(name, old, new) for name, old, new in pairs if old != new]


class Problem(msgspec.Struct, frozen=True, kw_only=True):
    """Something wrong that was seen outside the passes. Its code becomes a finding's."""

    code: str
    message: str
    concurrency: int | None = None
    log_tail: str = ""


class ExampleRequest(msgspec.Struct, kw_only=True):
    """One item's request as it was sent, less the cache salt."""

    api: Literal["openai", "ollama"]
    url: str
    body: dict[str, Any]


class SearchStep(msgspec.Struct, kw_only=True):
    concurrency: int
    answers_per_s: float
    failed_share: float


class BackendFacts(msgspec.Struct, kw_only=True):
    identity: Identity | None = None
    cache_control: CacheControl = "none"
    cap_field: str | None = None  # the output cap's name, where the preflight had to find it
    request: ExampleRequest | None = None
    ready: bool = False  # checked, with its levels chosen
    latency_s: float | None = None  # of one request alone, in the preflight
    levels: list[int] = []
    search: list[SearchStep] = []
    search_stopped_by: str | None = None
    prompt_words: dict[str, int] = {}  # the words that make each prompt length, in a decode run
    startups_s: list[float] = []
    problems: list[Problem] = []

    @property
    def prompt_lengths(self) -> list[int | None]:
        return [int(length) for length in self.prompt_words] or [None]


class Host(msgspec.Struct, kw_only=True):
    """The machine that sent the requests."""

    system: str
    python: str
    cpus: int | None
    memory_gib: float
    gpus: list[str] = []
    gpu_driver: str | None = None
    cuda: str | None = None


class Manifest(msgspec.Struct, kw_only=True):
    evalkit: str
    created: str
    race: Race  # with its secrets masked
    race_fingerprint: str  # tells a changed race even where the change is masked
    items_digest: str | None
    requests_digest: str | None
    label_path: str = "label"  # it changes no request, but it changes every score
    host: Host
    workers: int = 1
    resumed: bool = False
    servers: dict[str, BackendFacts]

    @property
    def task_key(self) -> tuple[str | None, str]:
        return self.requests_digest, self.label_path if self.requests_digest else ""
