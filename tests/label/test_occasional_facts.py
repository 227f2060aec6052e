"""A fact that a server gives only at times is no change of model. One that differs still is."""

import pytest

import evalkit
from evalkit.store.manifest import Identity
from tests.label.sent import rows_in, times_sent
from tests.support.shaped import answer_correctly


class Router:
    """It lists a model's size only while the model is loaded."""

    def __init__(self, harness, size=None):
        self.size = size
        self.size_at = lambda row: self.size
        routes = {"/v1/models": self.models, "/props": {"role": "router", "model_path": "none"}}
        self.mock = harness.mock(self.answer, routes=routes)
        self.backend = self.mock.backend

    def models(self):
        meta = {"meta": {"n_params": self.size, "size": 2 * self.size}} if self.size else {}
        return {"data": [{"id": "m", "owned_by": "llamacpp"} | meta]}

    async def answer(self, call):
        self.size = self.size_at(max(rows_in(call), default=-1))
        await answer_correctly(call)


@pytest.mark.parametrize("sizes", [(None, 135, None), (135, None, 135)])
def test_a_job_resumes_and_a_run_is_used(harness, label_jobs, sizes):
    router = Router(harness, sizes[0])
    run = harness.run(router)
    queue = label_jobs.queue()
    for step, router.size in enumerate(sizes):
        settings = {"limit": 10 + 5 * step, "resume": step > 0, "use": run.path}
        assert label_jobs.label(router, queue, **settings).to_dict()["warnings"] == []
    assert label_jobs.is_right()
    for router.size in sizes:
        harness.run(router, panel=run.path / "panel", output=run.path, resume=True)


def test_a_fact_is_remembered_over_a_resume_that_lacks_it(harness, label_jobs):
    router = Router(harness)
    router.size_at = lambda row: 135
    queue = label_jobs.queue()
    label_jobs.label(router, queue, limit=5)
    router.size = None
    router.size_at = lambda row: router.size
    label_jobs.label(router, queue, limit=10, resume=True)
    router.size = 360
    with pytest.raises(evalkit.InputError, match="parameters 135 → 360"):
        label_jobs.label(router, queue, resume=True)


@pytest.mark.parametrize("last", [135, 360])
def test_in_mid_job_only_a_fact_that_differs_stops_it(harness, label_jobs, last):
    router = Router(harness)
    router.size_at = lambda row: [None, 135, None, last, None][(row + 1) // 41]
    if last == 135:
        label_jobs.label(router, 160, concurrency=1)
        assert label_jobs.is_right(160)
        return
    with pytest.raises(evalkit.EvalkitError, match="parameters 135 → 360"):
        label_jobs.label(router, 160, concurrency=1)
    assert times_sent(router.mock)


def test_sglang_that_gives_no_settings_has_not_turned_them_off():
    given = Identity(engine="sglang", model="m", version="1", quantization="fp8")
    assert Identity(engine="sglang", model="m").differences_from(given) == []
    assert Identity(engine="sglang", model="m", version="1").differences_from(given)


def test_a_race_remembers_a_fact_that_came_after_its_start(harness, label_jobs):
    router = Router(harness)
    router.size_at = lambda row: 135
    run = harness.run(router, repeats=2)
    router.size = 360
    with pytest.raises(evalkit.InputError, match="parameters 135 → 360"):
        label_jobs.label(router, use=run.path)
