"""The part of a job's summary that is about its cascade."""

from collections.abc import Iterator

from evalkit.analysis.labelling import STUDENT, CascadeResult, JobResult
from evalkit.text import counted, duration, percent

_NEXT_TO_NONE = 0.0005


def _name(cascade: CascadeResult) -> str:
    return "the student" if cascade.first_stage == STUDENT else cascade.first_stage


def saving_line(cascade: CascadeResult) -> str:
    """Say how the rows were divided, and what that saved or cost."""
    if rows := cascade.first_stage_rows:
        line = (
            f"The first stage, {_name(cascade)}, labelled {counted(rows, 'row')} "
            f"({percent(rows / cascade.rows)}), which spared the model "
            f"{counted(cascade.requests_saved, 'request')}."
        )
    elif cascade.sample:
        line = f"The model labelled every row, as {_name(cascade)} differs from it too often."
    else:
        line = f"The model labelled every row, as {_name(cascade)} was of no use on these."
    if cascade.saved_s is None or abs(cascade.saved_s) < 1:
        return line
    how = "less" if cascade.saved_s > 0 else "longer"
    return (
        f"{line} The job took about {duration(abs(cascade.saved_s))} {how} than without a cascade."
    )


def bound_lines(job: JobResult, cascade: CascadeResult) -> Iterator[str]:
    """Yield how far the first stage's labels are from the model's, ending with the bound."""
    sample = counted(cascade.sample, "random row")
    own = f"the rows that {_name(cascade)} labelled"
    if not cascade.first_stage_rows:
        yield "The cascade changed no label."
    elif cascade.first_stage_differs is None or cascade.changed is None:
        yield f"A sample of {sample} does not show how many of {own} differ."
    elif cascade.first_stage_differs < _NEXT_TO_NONE:
        yield f"A sample of {sample} shows no sign that {own} differ from the model's labels."
    else:
        yield (
            f"By a sample of {sample}, about {percent(cascade.first_stage_differs)} of {own} "
            f"differ from the model's labels. That is {percent(cascade.changed)} of all rows."
        )
    bound = cascade.changed_at_most
    against = job.condition
    if job.changed_at_most is not None:
        bound = job.changed_at_most
        against = job.reference if job.check and job.reference else against
    if bound:
        yield (
            f"At most {percent(bound)} of the file's labels differ from those of {against}, with "
            "95% confidence."
        )
