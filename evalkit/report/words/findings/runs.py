"""Findings about what was and was not measured."""

from evalkit.analysis.decide.model import AssessedCondition
from evalkit.analysis.decide.recommendation import NoDecodeRate, NoneWithinLimits
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.run import NeverChecked, PassesMissing, Reported, Simulated, Skipped
from evalkit.report.words.recommendation import violations
from evalkit.text import counted, sentence

_NAMED = 4

CODES = {
    "simulated": (
        "A backend is the simulator.",
        "Use these figures to test evalkit or a script, never to judge a model or an engine.",
    ),
    "incomplete_run": (
        "Some planned passes are missing; only finished ones are reported.",
        "Run the same command again with --resume.",
    ),
    "start_failed": (
        "A server that evalkit starts did not come up, or its port was taken.",
        "Read its log in the run's logs folder, and try the start command by hand.",
    ),
    "unusable": (
        "A backend could not be reached, lacks the model, rejects the task, hung, or changed.",
        "Fix the server or its entry in the race, confirm it with `evalkit check`, and run again "
        "with --resume. To change a backend that has results, race it alone and report both runs.",
    ),
    "variant_skipped": (
        "The task or a backend cannot take a variant's shape, so it was not raced there.",
        "None is needed: it does not affect the other setups.",
    ),
    "field_dropped": (
        "A server rejects a request parameter that changes no answer, so it was left out.",
        "None is needed: the exported program and `label` leave it out too.",
    ),
    "unlisted_model": (
        "A server answers for a model that it does not list, as gateways do for an alias.",
        "Check that the name is the one you meant.",
    ),
    "outage": (
        "A server went away during the run. Passes that met no server are redone, twice at most.",
        "Find out why in the server's log: it may do the same under your queue.",
    ),
    "no_recommendation": (
        "No setup meets the limits.",
        "Fix what rules them out, or loosen the limit (such as --min-valid).",
    ),
}


def message(finding: Finding) -> str | None:
    """Return the message of a finding about the run, or None for any other finding."""
    match finding:
        case Simulated(backends=names):
            return f"No model ran behind {', '.join(names)}: its timings and labels are made up."
        case Reported(code="variant_skipped", problem=problem):
            return f"`{problem.variant}` was skipped on {finding.backend}: {problem.message}."
        case Reported(problem=problem):
            where = f"at {problem.load}, " if problem.load else ""
            where += f"with {problem.variant}, " if problem.variant else ""
            return sentence(where + problem.message)
        case Skipped():
            return f"`{finding.variant}` was skipped: {finding.reason}."
        case PassesMissing():
            return f"{finding.finished} of its {counted(finding.planned, 'pass')} finished."
        case NeverChecked():
            return "The run stopped before it was checked."
        case NoneWithinLimits():
            return _ruled_out(finding.ruled_out)
        case NoDecodeRate():
            return "No setup has a decode rate with over 95% of its requests answered."
    return None


def _ruled_out(ruled_out: list[AssessedCondition]) -> str:
    """Explain why nothing is recommended, naming the limits that the fastest conditions miss."""
    sentences = ["No setup meets the limits." if ruled_out else "Nothing was measured."]
    sentences += [
        f"{judged.figures.condition}: {violations(judged)}." for judged in ruled_out[:_NAMED]
    ]
    if more := ruled_out[_NAMED:]:
        sentences.append(f"{len(more)} slower ones miss them too.")
    return " ".join(sentences)
