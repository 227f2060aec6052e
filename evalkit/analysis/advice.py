"""The condition that a race or a tune says to use."""

from typing import NamedTuple

from evalkit.analysis.decide.forecast import forecast
from evalkit.analysis.decide.model import Limits
from evalkit.analysis.runs import analyse_runs
from evalkit.analysis.scoring.backends import score
from evalkit.analysis.tuning.result import tuning_of
from evalkit.errors import InputError
from evalkit.record.conditions import Condition
from evalkit.record.reader import StoredRun


class Advice(NamedTuple):
    condition: Condition
    valid_per_s: float | None  # on the queue's own mix; None where that is not known
    unconfirmed: bool = False


def advice_of(run: StoredRun) -> Advice:
    if run.panel is None:
        raise InputError(f"{run.folder} is a decode run, which has no task to label with")
    if run.manifest.tune:
        decision = tuning_of(run).decision
        if winner := decision.winner:
            rate = winner.valid_per_s if winner.confirming else None
            return Advice(winner.condition, rate, decision.verdict == "unconfirmed")
    elif choice := analyse_runs([run], Limits()).recommendation:
        backend = next(one for one in score([run]) if one.name == choice.best.backend)
        hours = forecast(choice.best, backend, 1).hours
        return Advice(choice.best.condition, 1 / (3600 * hours) if hours else None)
    raise InputError(f"{run.folder} recommends nothing: `evalkit report` says why")
