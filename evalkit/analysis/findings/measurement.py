"""Findings about the measurement: what is missing, unreliable or not comparable."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, groupby, product, starmap
from statistics import fmean, geometric_mean, median, pstdev

from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.decision import BackendSummary, RunSummary, describe_weights
from evalkit.analysis.finding import Finding
from evalkit.analysis.rates import slot_groups_of
from evalkit.analysis.remedies import DEFAULT_REMEDY, remedy_of
from evalkit.analysis.scoring import ScoredPass
from evalkit.analysis.statistics import group_by_key
from evalkit.analysis.words import load_of
from evalkit.store.manifest import Identity, StoredFinding
from evalkit.text import counted, figure, percent, sentence

_DRIFT_FACTOR = 1.25
_NOISE_FACTOR = 1.05
_UNEVEN_VARIATION = 0.1
_BUSY_CPU_SHARE = 0.2
_FAILED_CHECK = re.compile(r"(?: was (\w+)|could not be checked)(?:: (.*)|$)", re.DOTALL)

_SHORTER_ANSWER_SHARE = 0.10
_ID_FINDINGS = {
    "missing": ("missing_answers", "No answer, in at least one run, for"),
    "conflicting": ("missing_answers", "Different answers in one run, so none is used there, for"),
    "unknown": ("unused_answers", "The panel has no item for"),
    "repeated": ("unused_answers", "The same answer more than once, counted once, for"),
}
_RUN_ASPECTS: dict[str, Callable[[RunSummary], str]] = {
    "task (rubric, template, schema or decoding)": lambda run: (run.requests_digest or "")[:12],
    "property that is the label": lambda run: run.label_path,
    "method": lambda run: run.method,
    "cache mode": lambda run: run.cache,
    "client machine": lambda run: ", ".join([run.host.system, *run.host.gpus]),
}


def skipped_findings(reasons: Mapping[str, str]) -> Iterator[Finding]:
    """Yield a finding for each variant that was measured nowhere."""
    for variant, reason in reasons.items():
        yield Finding("variant_skipped", f"`{variant}` was skipped: {reason}.")


def simulated_findings(backends: Iterable[ScoredBackend]) -> Iterator[Finding]:
    """Yield a finding if any backend is the simulator."""
    if names := ", ".join(backend.name for backend in backends if backend.simulated):
        message = f"No model ran behind {names}: its timings and labels are made up."
        yield Finding("simulated", message)


def reported_findings(backend: str, problems: Iterable[StoredFinding]) -> Iterator[Finding]:
    """Yield a finding for each problem that a run recorded outside a backend's passes."""
    for problem in problems:
        where = f"at {problem.load}, " if problem.load else ""
        if problem.variant:
            where += f"with {problem.variant}, "
        message = sentence(where + problem.message)
        if problem.code == "variant_skipped":
            message = f"`{problem.variant}` was skipped on {backend}: {problem.message}."
        remedy = _remedy_of_check(problem)
        yield Finding(problem.code, message, backend, [], remedy, problem.log_tail or None)


def _remedy_of_check(problem: StoredFinding) -> str:
    """Return the remedy for the outcome or the error that a failed check names, if it has one."""
    failed = _FAILED_CHECK.search(problem.message)
    if problem.code != "failures" or not failed:
        return ""
    remedy = remedy_of(failed[1] or "server_error", failed[2] or "")
    if remedy == DEFAULT_REMEDY:  # a check has no concurrency to lower
        return ""
    return remedy


def id_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding for each kind of id that a file of answers lacks, adds or repeats."""
    for kind, ids in backend.recording.ids.items() if backend.recording else ():
        code, words = _ID_FINDINGS[kind]
        named = ", ".join(ids.first) + (", …" if ids.count > len(ids.first) else "")
        yield Finding(code, f"{words} {counted(ids.count, 'id')}: {named}.", backend.name)


def incomplete_run_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if a backend lacks planned passes, or was never checked."""
    repeats = backend.repeats
    if short := [c for c in backend.planned if backend.finished(c) < repeats]:
        finished = sum(map(backend.finished, backend.planned))
        planned = counted(len(backend.planned) * repeats, "pass")
        yield Finding.on(short, "incomplete_run", f"{finished} of its {planned} finished.")
    elif not backend.facts.ready and not backend.facts.problems:
        yield Finding("incomplete_run", "The run stopped before it was checked.", backend.name)


def rate_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield findings on a backend's unsteady or drifting rates, and on a busy machine."""
    yield from _unsteady_rate_findings(backend)
    yield from _drift_findings(backend)
    yield from _busy_machine_findings(backend)


def _unsteady_rate_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield findings on rates that disagree, omit a replica, or had too little time to settle."""
    conditions = backend.conditions.items()
    counts = {
        key: f"{figure(rates[0])} against {figure(rates[1])} requests/s at {load_of(key)}"
        for key, passes in conditions
        if (rates := disagreeing_rates(passes))
    }
    if counts:
        message = (
            "The rate by the timed items differs from a plain count of all answers: "
            f"{'; '.join(counts.values())}. The lower rate is given. A long queue's latencies may "
            "differ from those shown."
        )
        yield Finding.on(counts, "unsteady_rate", message)
    if partial := [key for key, passes in conditions if any(map(_left_slots_out, passes))]:
        clause = "a replica got no timed item, so it is not in the rate"
        yield Finding.at(partial, "unsteady_rate", clause)
    if brief := [
        key for key, passes in conditions if key not in counts and _too_short_to_settle(passes[0])
    ]:
        clause = (
            "the panel is smaller than the concurrency and its items take uneven times, so a pass "
            "may end before the server has settled"
        )
        yield Finding.at(brief, "unsteady_rate", clause)


def _drift_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if a rate rose or fell steadily from the first passes to the last."""
    drifts = {
        key: f"from {figure(rates[0])} to {figure(rates[1])} requests/s at {load_of(key)}"
        for key, passes in backend.conditions.items()
        if (rates := _drift(passes))
    }
    if evidence := "; ".join(drifts.values()):
        message = f"The rate drifted between the first passes and the last: {evidence}."
        yield Finding.on(drifts, "drift", message)


def _busy_machine_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if other programs kept this machine's CPU busy during any pass."""
    busy = [
        (scored.condition, cpu.other_work)
        for scored in backend.passes
        if (cpu := scored.facts.end.cpu) and cpu.other_work > _BUSY_CPU_SHARE > cpu.idle
    ]
    if busy:
        affected, shares = zip(*busy, strict=True)
        message = (
            f"In {counted(len(busy), 'pass')}, other programs took up to {percent(max(shares))} of "
            "this machine's cores, so the rate may be low."
        )
        yield Finding.on(affected, "machine_busy", message)


def disagreeing_rates(passes: list[ScoredPass]) -> tuple[float, float] | None:
    """Return the mean rates by slot time and by count, if the two disagree."""
    rates = (scored.steady_rate for scored in passes)
    both = [(rate.by_slot_time, rate.by_count) for rate in rates if rate and rate.by_count]
    # A count that is higher changes no figure, and now and then is so by luck.
    if any(by_count < timed for timed, by_count in both) or 2 * len(both) > len(passes):
        return geometric_mean(pair[0] for pair in both), geometric_mean(pair[1] for pair in both)
    return None


def _left_slots_out(scored: ScoredPass) -> bool:
    """Return whether a pass's rate leaves out a replica that had no scored request."""
    return bool(scored.steady_rate and scored.steady_rate.slots_left_out)


def _too_short_to_settle(scored: ScoredPass) -> bool:
    """Return whether a pass has fewer requests than slots, and their durations are uneven."""
    if not scored.steady or len(scored.responses) >= scored.condition.concurrency:
        return False
    groups = ([r.slot_s for r in sent] for sent in slot_groups_of(scored.responses).values())
    return any(pstdev(times) > _UNEVEN_VARIATION * fmean(times) for times in groups)


def _drift(passes: list[ScoredPass]) -> tuple[float, float] | None:
    """Return the rates of the first and last third of the passes, if they show a steady trend."""
    rates = [len(scored.responses) / scored.seconds for scored in passes if not scored.failing]
    if passes[0].condition.load.rate:  # its rate is the one that was offered
        return None
    if len(rates) < 2:
        return None
    third = max(len(rates) // 3, 1)
    early = median(rates[:third])
    late = median(rates[-third:])
    low, high = sorted((early, late))
    in_order = low / _NOISE_FACTOR <= median(rates[third:-third] or rates) <= high * _NOISE_FACTOR
    if in_order and high > _DRIFT_FACTOR * low:
        return early, late
    return None


def _same_weights(first: BackendSummary, second: BackendSummary) -> bool:
    """Return whether the servers' identities or the user's settings show the same weights."""
    a = first.identity
    b = second.identity
    assert a and b
    if first.weights and second.weights:
        return first.weights == second.weights
    if a.engine == b.engine and a.digest and b.digest:
        return a.digest == b.digest
    if (
        _differ(a, b, "quantization", "parameters", "revision")
        or a.weight_format != b.weight_format
    ):
        return False
    if (a.engine, a.version) == (b.engine, b.version) and a.quantization != b.quantization:
        return False  # this build reports quantisation, so one side has none
    if a.engine != b.engine and a.parameters and b.parameters:  # they name one model differently
        if a.quantization and b.quantization:
            return True
        for stated, other in ((a, b), (b, a)):
            if stated.quantization:  # older builds of llama.cpp name it only in the file's name
                return stated.quantization.lower() in (other.source or other.model).lower()
    return (a.source or a.model) == (b.source or b.model)


def _differ(a: Identity, b: Identity, *fields: str) -> bool:
    """Return whether any of these fields is known on both sides and differs, ignoring case."""
    pairs = ((getattr(a, name), getattr(b, name)) for name in fields)
    return any(x and y and str(x).lower() != str(y).lower() for x, y in pairs)


def comparability_findings(
    backends: Sequence[BackendSummary], runs: Sequence[RunSummary]
) -> Iterator[Finding]:
    """Yield findings on backends with different weights, and on runs measured differently."""
    known = [backend for backend in backends if backend.identity]
    # The settings of one backend differ because the user asked for that.
    families = [list(settings) for _, settings in groupby(known, lambda backend: backend.family)]
    if not all(any(starmap(_same_weights, product(*pair))) for pair in combinations(families, 2)):
        groups = group_by_key((describe_weights(backend), backend.name) for backend in known)
        details = "; ".join(f"{', '.join(names)}: {value}" for value, names in groups.items())
        yield Finding("not_like_for_like", f"The weights are not shown to be the same: {details}.")
    for aspect, read in _RUN_ASPECTS.items():
        if len(set(map(read, runs))) > 1:
            values = "; ".join(f"{run.name}: {read(run)}" for run in runs)
            yield Finding("not_like_for_like", f"The {aspect} differs ({values}).")


def _typical_length(summary: BackendSummary, scored: ScoredBackend | None) -> float | None:
    """Return the median length of valid answers, which resists outliers, or a study's mean."""
    if scored is None or not scored.run.panel:
        return summary.mean_output_tokens
    results = (result for scored_pass in scored.plain_passes for result in scored_pass.results)
    valid = [
        result.response.output_tokens for result in results if result.parsed.outcome == "valid"
    ]
    lengths = list(filter(None, valid))
    return median(lengths) if lengths else None


def shorter_answer_findings(
    backends: Sequence[BackendSummary], scored: Mapping[str, ScoredBackend]
) -> Iterator[Finding]:
    """Yield a finding for each backend whose answers are much shorter than another's."""
    firsts = (next(settings) for _, settings in groupby(backends, lambda backend: backend.family))
    lengths = {
        backend.name: n
        for backend in firsts
        if (n := _typical_length(backend, scored.get(backend.name)))
    }
    for name, length in lengths.items():
        longest = max(lengths, key=lengths.__getitem__)
        if (fewer := 1 - length / lengths[longest]) > _SHORTER_ANSWER_SHARE:
            message = (
                f"Its typical answer has {length:.0f} tokens, {percent(fewer)} fewer than the "
                f"{lengths[longest]:.0f} of {longest}."
            )
            yield Finding("shorter_answers", message, name)
