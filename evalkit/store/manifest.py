"""The names in a run folder, and its manifest: the race, machine, backends and any tune."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from evalkit.store.race import Condition, Load, Race, Setting
from evalkit.task.request import Request
from evalkit.task.shapes.config import OutputConstraint
from evalkit.task.variant import TaskVariant, Variant

# Why a tune's pass was sent. A repeat is the baseline's second answer to some rows. The last four
# compare two loads, ask about the panel's items, time unseen rows, and time the longest rows.
Stage = Literal["search", "confirm", "repeat", "load", "panel", "timing", "long"]

MANIFEST_FILE = "manifest.json"
PANEL_FOLDER = "panel"
PASSES_FOLDER = "passes"
VARIANTS_FOLDER = "variants"
ROWS_FOLDER = "rows"
PREPARATION_FOLDER = "preparation"
SET_ASIDE_FOLDER = "set-aside"
LOGS_FOLDER = "logs"
_TYPICAL_TOKENS_PER_BYTE = 0.3  # short prompts have more, because of their chat template

# What evalkit can do about an engine's prefix cache: give each pass or request its own
# (salt), turn it off (switch), empty it between passes on a server that evalkit started (unload),
# or nothing.
CacheControl = Literal["salt", "switch", "unload", "none"]
# The field that marks the end of what a hosted API is to cache: OpenAI's, or Anthropic's.
CacheMarker = Literal["prompt_cache_breakpoint", "cache_control"]
# What a server that refuses the schema gets: JSON mode, or nothing. The prompt then has the schema.
SchemaFallback = Literal["json_object", "prompt"]
# The problems that keep a backend from being measured.
UNUSABLE_CODES = ("unusable", "start_failed", "rate_limited")
# Those that need no remedy.
HARMLESS_CODES = ("variant_skipped", "unlisted_model", "field_dropped", "only_decides")


class TuneGoal(msgspec.Struct, frozen=True, kw_only=True):
    """A tune's goal: what to keep, the share of it that may be lost, and a latency limit."""

    keep: Literal["labels", "accuracy"] = "labels"
    tolerance: Annotated[float, Meta(ge=0, le=0.9)] = 0.05
    max_p95: Annotated[float, Meta(gt=0)] | None = None


class QueueFacts(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a tune's queue was read, so that the `label` command after it reads it alike."""

    name: str | None = None
    path: str | None = None
    text: list[str] = []
    header: bool = True
    encoding: str | None = None
    sheet: str | None = None
    split: str | None = None


class TuneFacts(msgspec.Struct, frozen=True, kw_only=True):
    """A tune's goal, rows, budget and progress."""

    aim: TuneGoal
    search_rows: int  # the first drawn rows; the others are for confirming
    drawn_rows: int = 0
    long_rows: list[str] = []  # the drawn rows that are timed separately
    queue_rows: int | None = None  # the size of the user's queue, if they were drawn from one
    queue: QueueFacts = QueueFacts()
    queue_digest: str | None = None  # of all its texts, by which `label` knows the same file
    race_file: str | None = None
    budget_s: float
    spent_s: float = 0.0
    baseline: Condition | None = None
    reference_load: Load | None = None  # where the load changes labels: the lowest
    finalists: list[Condition] = []  # in the order that they were tested
    alphas: list[float] = []  # each finalist's risk of being confirmed wrongly
    searched_all: bool = False
    stopped_for_no_gain: bool = False  # going on would take longer than it could save

    @property
    def long_share(self) -> float:
        """The share of the drawn rows that are long, and so are timed separately."""
        return len(self.long_rows) / max(self.drawn_rows, 1)

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether the run's panel is the user's, and the queue's rows are stored beside it."""
        return self.queue_digest is not None


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """A server's software, model and settings.

    Only these fields are kept, since some servers put their API key in their self-description.
    """

    engine: str
    model: str
    version: str | None = None
    source: str | None = None  # the repository or file that the model was loaded from
    digest: str | None = None
    revision: str | None = None
    weight_format: str | None = None
    quantization: str | None = None
    parameters: int | None = None
    weight_bytes: int | None = None
    speculation: str | None = None
    slots: int | None = None
    context: int | None = None
    simulated: bool = False

    def changes_from(self, before: "Identity") -> list[str]:
        """Describe how the software or the weights differ, in the fields that both report."""
        return [
            f"{name} {old} → {new}"
            for name, old, new in self.differences_from(before)
            if old and new and name not in ("slots", "context")
        ]

    def differences_from(self, before: "Identity") -> list[tuple[str, object, object]]:
        """Return (field, old, new) for each difference, ignoring facts that one side lacks."""
        # For these, a server that says nothing has them turned off.
        switches = ["speculation"]
        if self.engine == "sglang":
            switches.append("quantization")
            if not (self.version and before.version):  # it did not give its settings at all
                switches.clear()
        pairs = ((key, getattr(before, key), getattr(self, key)) for key in self.__struct_fields__)
        return [
            (key, old, new)
            for key, old, new in pairs
            if old != new and (key in switches or None not in (old, new))
        ]

    def filled_from(self, earlier: "Identity") -> "Identity":
        """Add the facts that the same server gave only earlier. A digest must be given anew."""
        if (self.engine, self.model) != (earlier.engine, earlier.model):
            return self
        left_out = {"digest", "slots", "context"}
        left_out.update(key for key, _, _ in self.differences_from(earlier))
        missing = (key for key in self.__struct_fields__ if getattr(self, key) is None)
        facts = {key: getattr(earlier, key) for key in missing if key not in left_out}
        return msgspec.structs.replace(self, **facts)


class StoredFinding(msgspec.Struct, frozen=True, kw_only=True):
    """A problem that was seen outside the passes. The report turns it into a finding."""

    code: str
    message: str
    load: Load | None = None  # where the server is started for each
    variant: str | None = None
    log_tail: str = ""


class ExampleRequest(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One item's request as it was sent, less the cache salt."""

    api: Literal["openai", "ollama", "decision"]
    url: str
    body: dict[str, Any]
    tells_schema: bool = False  # in its messages, since the server refuses to enforce it
    moves_rubric: bool = False  # into the user's message, since it refuses the system role

    @property
    def item_key(self) -> str:
        """The key of the body that holds the item."""
        if self.api != "decision":
            return "messages"
        return "state" if "state" in self.body else "input"

    def about(self, request: Request) -> "ExampleRequest":
        """Return this request with the item of another."""
        item = request.prompt if request.questions else self.adapted(request).messages()
        return msgspec.structs.replace(self, body=self.body | {self.item_key: item})

    def adapted(self, request: Request) -> Request:
        """Return a request with its schema and rubric where this one has them."""
        if self.tells_schema:
            request = request.with_schema_told()
        if self.moves_rubric:
            request = request.with_rubric_in_prompt()
        return request


class SearchStep(msgspec.Struct, frozen=True, kw_only=True):
    """The throughput and failures at one level of a concurrency search."""

    concurrency: int
    answers_per_s: float
    failed_share: float


class RateStep(msgspec.Struct, frozen=True, kw_only=True):
    """The share of requests that were on time at one step of an arrival rate search."""

    arrival_rate: float
    requests: int
    on_time_share: float


class SearchFacts(msgspec.Struct, frozen=True, kw_only=True):
    """The steps of an `auto` search for loads, and why it stopped."""

    steps: list[SearchStep]
    rate_steps: list[RateStep] = []
    stopped_by: str


class Counted(NamedTuple):
    """The tokens of one request in the preflight."""

    size: int  # of its messages, in bytes
    prompt: int
    output: int
    cached: int


class SetupFacts(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What was learned of one variant on one backend."""

    request: ExampleRequest | None = None
    latency_s: float | None = None  # of one request alone, in the preflight
    first_token_s: float | None = None  # of that request
    counted: list[Counted] = []
    prompt_words: int | None = None  # that make a decode variant's length there
    search: SearchFacts | None = None
    form: OutputConstraint | None = None

    def prompt_tokens(self, size: float) -> float:
        """Estimate the tokens in `size` bytes of messages, by a line through the counted ones."""
        short = min(self.counted)
        long = max(self.counted)
        if long.size > 1.1 * short.size:
            slope = (long.prompt - short.prompt) / (long.size - short.size)
        else:  # too close in size to give a slope
            slope = min(short.prompt / short.size, _TYPICAL_TOKENS_PER_BYTE)
        return max(short.prompt + max(slope, 0) * (size - short.size), 0)


class Dialect(NamedTuple):
    """How requests to one server differ from its engine's usual ones."""

    cap_field: str | None = None
    dropped: tuple[str, ...] = ()
    asks_for_no_reasoning: bool = False
    cache_marker: CacheMarker | None = None
    schema_fallback: SchemaFallback | None = None
    max_top_logprobs: int | None = None
    avoids_streams: bool = False
    moves_rubric: bool = False


class BackendFacts(msgspec.Struct, frozen=True, kw_only=True):
    """What was learned of a backend outside its passes."""

    identity: Identity | None = None
    cache_control: CacheControl = "none"
    reuses_items: bool | None = None  # from its cache; None where that was not tested
    cap_field: str | None = None  # the output cap's name, where the preflight had to find it
    dropped: tuple[str, ...] = ()  # fields that it rejects, and that change no answer
    asks_for_no_reasoning: bool = False  # as its model thinks unless it is told not to
    cache_marker: CacheMarker | None = None  # that gets its rubric cached
    schema_fallback: SchemaFallback | None = None  # where it refuses the schema
    max_top_logprobs: int | None = None  # where it refuses the usual number
    avoids_streams: bool = False  # as it refuses or garbles them
    moves_rubric: bool = False  # into the user's message, as it refuses the system role
    ready: bool = False  # checked, with its conditions listed
    setups: dict[str, SetupFacts] = {}  # by variant; one that it cannot take is left out
    startups_s: list[float] = []
    problems: list[StoredFinding] = []

    @property
    def sends_per_item(self) -> int:
        """How often a pass sends each item: twice where a marked copy is timed in its place."""
        return 2 if self.reuses_items else 1

    def as_asked(self, variants: Mapping[str, Variant]) -> dict[str, TaskVariant]:
        """Return the task variants that it can take, each with its output constraint."""
        tasks = ((name, variants[name]) for name in self.setups)
        return {
            name: task.constrained(self.setups[name].form)
            for name, task in tasks
            if isinstance(task, TaskVariant)
        }

    @property
    def dialect(self) -> Dialect:
        """The adjustments that requests to this server need."""
        return Dialect(*(getattr(self, key) for key in Dialect._fields))


class LeftOut(msgspec.Struct, frozen=True):
    """A count of ids, and the first few of them."""

    count: int
    first: list[str]


class Recording(msgspec.Struct, frozen=True, kw_only=True):
    """A file of answers that were made elsewhere. Each of its runs is stored as a pass."""

    source: str  # the file's name, and the column's if one was named
    digest: str  # of the answers that were kept
    runs: list[str]  # as the file names them, in the order of the passes
    has_replies: bool  # or else only each item's label
    # The ids that are missing from a run, unknown to the panel, repeated with one answer, or
    # repeated with different ones. An item of the last kind is left out of that run.
    ids: dict[Literal["missing", "unknown", "repeated", "conflicting"], LeftOut] = {}


class Host(msgspec.Struct, frozen=True, kw_only=True):
    """The machine that sent the requests."""

    system: str
    python: str
    cpus: int | None
    memory_gib: float
    gpus: list[str] = []
    gpu_driver: str | None = None
    cuda: str | None = None


class UsedSetup(msgspec.Struct, frozen=True):
    """The run that `run --use` named, and the condition that it chose, under its names there."""

    run: str
    condition: Condition
    tolerance: float | None = None  # of the tune that it goes back to, if any
    text: list[str] = []  # the columns of that tune's queue, where the user named them


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a run's manifest.json."""

    evalkit: str
    created: str
    race: Race  # with its secrets masked
    withheld_digests: dict[str, str] = {}  # by backend, to detect a change in a masked setting
    query_digests: dict[str, str] = {}  # the same for the masked values of an address
    race_fingerprint: str | None = None  # in place of those two: see migrations.py
    items_digest: str | None
    requests_digest: str | None  # of the panel's own variant
    label_path: str = "label"  # it changes no request, but it changes every score
    host: Host
    workers: int = 1
    resumed: bool = False
    sealed: bool = True  # its passes have digests
    variants: dict[str, str] = {}  # the SHA-256 of each one's file; a decode run stores none
    tune: TuneFacts | None = None
    used: UsedSetup | None = None  # where it races only the setup that another run chose
    skipped: dict[str, str] = {}  # why a variant that the task cannot take was left out
    settings: dict[str, Setting] = {}  # by the name that each is raced under
    conditions: list[Condition] = []  # all that are to be measured; a search adds to them
    backends: dict[str, BackendFacts]
    recordings: dict[str, Recording] = {}  # reported as backends, before the live ones

    @property
    def tuned_tolerance(self) -> float | None:
        """The tolerance of this tune, or of the tune whose setup this run sent."""
        if self.tune:
            return self.tune.aim.tolerance
        return self.used.tolerance if self.used else None

    @property
    def tuned_columns(self) -> list[str]:
        """The text columns that were named for this tune, or for the one whose setup it sent."""
        if self.tune:
            return self.tune.queue.text
        return self.used.text if self.used else []

    def repeats_of(self, backend: str) -> int:
        """Return how many passes each condition of a backend or a recording is to have."""
        recording = self.recordings.get(backend)
        return len(recording.runs) if recording else self.race.repeats

    def conditions_of(self, backend: str) -> list[Condition]:
        """Return the conditions of one backend."""
        return [condition for condition in self.conditions if condition.backend == backend]
