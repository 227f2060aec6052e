"""Every figure of docs/performance.md, in one run. Peers are included where they are on PATH."""

from benchmarks import (
    adaptive,
    cached_items,
    capacity,
    cascade,
    cascade_bound,
    cluster,
    file_check,
    history,
    job_bound,
    label,
    label_rule,
    label_shift,
    load,
    model_check,
    offline,
    search,
    shares,
    short,
    study,
    whole_job,
)

for benchmark in (
    short,
    load,
    capacity,
    offline,
    history,
    cluster,
    study,
    search,
    label_rule,
    label_shift,
    file_check,
    model_check,
    cached_items,
    label,
    cascade_bound,
    cascade,
    adaptive,
    job_bound,
    shares,
    whole_job,
):
    print(f"\n## {benchmark.__doc__.splitlines()[0]}\n", flush=True)
    benchmark.main()
