"""`--workers`: run the scheduler in Ray actors, each with its share of the load.

A worker's source and sink stay in the process that started it. The worker queues its calls to them,
and that process polls for the calls and sends back their results.
"""

import asyncio
import logging
import os
import queue
import site
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from evalkit import clock
from evalkit.client.probe import Address, Unusable
from evalkit.errors import EvalkitError, InputError
from evalkit.execution.failures import WorkStopped
from evalkit.execution.scheduler import Executor, Source, Workload, no_more_work, schedule
from evalkit.execution.sender import Sink
from evalkit.execution.spending import Meter, RemoteMeter
from evalkit.store.facts import ClientFacts, Response

_QUIET_LOGGING = {"logging_level": logging.ERROR, "log_to_driver": False}
SMALL_NODE = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": 100 * 2**20}

_MAX_WORKERS = 256
_START_TIMEOUT_S = 120
_POLL_S = 0.1


@contextmanager
def _environment(**settings: str) -> Iterator[None]:
    """Set environment variables, and restore them afterwards."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def starting_locally(stack: ExitStack) -> Iterator[None]:
    """Bind the Ray nodes that start in this block to loopback. `stack` must outlive them."""
    # Even with usage statistics off, Ray asks the clouds' metadata addresses where it is, unless
    # it finds this file in its home.
    home = stack.enter_context(tempfile.TemporaryDirectory())
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    with _environment(
        HOME=home,
        USERPROFILE=home,
        PYTHONUSERBASE=site.getuserbase(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on every system, this binds Ray to loopback
    ):
        yield


@contextmanager
def connected_ray(address: str | None) -> Iterator[Any]:
    """Yield the ray module: as the caller set it up, joined to `address`, or started here."""
    with ExitStack() as stack:
        if address:
            environment = _environment(RAY_USAGE_STATS_ENABLED="0")
        else:
            environment = starting_locally(stack)
        with environment:
            try:
                import ray
            except ImportError:
                raise InputError(
                    "workers need Ray: install evalkit with its ray extra, or `pip install ray`"
                ) from None
            if not ray.is_initialized():
                stack.callback(ray.shutdown)
                _connect(ray, address)
        yield ray


def _connect(ray: Any, address: str | None) -> None:
    """Start a local Ray node, or join the cluster at `address`."""
    if address is None:
        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        ray.init("local", **local, **SMALL_NODE, **_QUIET_LOGGING)
        return
    try:
        ray.init(address, **_QUIET_LOGGING)
    except (ConnectionError, ValueError) as error:
        raise EvalkitError(f"cannot join the Ray cluster at {address}: {error}") from None


class _Call(NamedTuple):
    """A worker's call to its source or sink."""

    name: str
    arguments: tuple[object, ...]
    number: int | None = None  # where the worker awaits the result


class RayWorker:
    """The Ray actor. It runs the scheduler in its own thread, so that no call blocks on it."""

    def __init__(self) -> None:
        self._loop = clock.new_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def ready(self) -> None:
        """Return once the actor has started."""

    def prepare(self, workload: Workload, is_priced: bool) -> None:
        """Take a workload, and give it a source, sink and meter that queue their calls."""
        # These are new each time, so that an abandoned workload leaves nothing to the next.
        calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        awaited: dict[int, Future[Any]] = {}
        urgent = threading.Event()
        numbers = count()

        def notify(name: str, *arguments: object) -> None:
            calls.put(_Call(name, arguments))

        async def ask(name: str, *arguments: object) -> Any:
            awaited[number := next(numbers)] = result = Future[Any]()
            calls.put(_Call(name, arguments, number))
            urgent.set()
            return await asyncio.wrap_future(result)

        notifiers = partial(notify, "record"), partial(notify, "say")
        sink = Sink(
            *notifiers, *(partial(ask, name) for name in ("store", "reconnect", "next_level"))
        )
        if is_priced:
            meter = RemoteMeter(partial(ask, "reserve"), partial(notify, "settle"))
            workload = replace(workload, meter=meter)
        # A pass has all of its requests, and its timing must not wait for a remote call.
        source: Source = no_more_work if workload.requests else partial(ask, "source")
        self._calls = calls
        self._awaited = awaited
        self._urgent = urgent
        self._work = partial(schedule, workload, sink, source, partial(ask, "keep_loaded"))

    def start(self) -> None:
        """Begin to send."""
        self._result = asyncio.run_coroutine_threadsafe(self._work(), self._loop)
        self._result.add_done_callback(lambda _: self._urgent.set())

    def exchange(self, results: dict[int, object]) -> tuple[list[_Call], list[ClientFacts] | None]:
        """Take the results of earlier calls. Return new calls, and the figures at the end."""
        for number, result in results.items():
            if (awaited := self._awaited.pop(number)).set_running_or_notify_cancel():
                awaited.set_result(result)
        self._urgent.wait(_POLL_S)
        self._urgent.clear()
        facts = self._result.result() if self._result.done() else None  # raises what it raised
        return [self._calls.get() for _ in range(self._calls.qsize())], facts

    def abandon(self) -> None:
        """Stop sending."""
        self._result.cancel()


async def _run_in_actors(
    actors: list[Any], workload: Workload, sink: Sink, source: Source
) -> list[ClientFacts]:
    """Run a workload in the actors, and serve their calls until each has finished."""
    parts = workload.load.split(len(workload.requests), len(actors))
    busy = actors[: len(parts)]
    limiter = workload.limiter.share(len(parts))
    all_back = asyncio.Barrier(len(busy))  # each keeps its load on until the last item is back
    handlers: dict[str, Any] = sink._asdict() | {"source": source, "keep_loaded": all_back.wait}
    meter = workload.meter
    workload = replace(workload, meter=None)
    assert isinstance(meter, Meter)
    handlers |= {"reserve": meter.reserve, "settle": meter.settle}

    def count_and_record(response: Response) -> None:
        meter.usage.add(response)
        sink.record(response)

    if not meter.is_priced:  # which spares the workers two calls a request
        handlers["record"] = count_and_record

    async def serve(actor: Any) -> list[ClientFacts]:
        results: dict[int, object] = {}

        async def answer(call: _Call, number: int) -> None:
            results[number] = await handlers[call.name](*call.arguments)

        while True:
            ready = {number: results.pop(number) for number in list(results)}
            calls, facts = await actor.exchange.remote(ready)
            answering = []
            for call in calls:
                if call.number is None:
                    handlers[call.name](*call.arguments)
                else:
                    answering.append(task := tasks.create_task(answer(call, call.number)))
                    unanswered.add(task)
                    task.add_done_callback(unanswered.discard)
            if facts is not None:
                return list(facts)
            if answering:  # most are done at once, and their results go with the next poll
                await asyncio.wait(answering, timeout=_POLL_S)

    await asyncio.gather(
        *(
            actor.prepare.remote(
                replace(
                    workload, load=load, limiter=limiter, worker=n, requests=workload.requests[part]
                ),
                meter.is_priced,
            )
            for n, (actor, (load, part)) in enumerate(zip(busy, parts, strict=True))
        )
    )
    await asyncio.gather(*(actor.start.remote() for actor in busy))
    unanswered: set[asyncio.Task[None]] = set()
    try:
        async with asyncio.TaskGroup() as tasks:
            served = await asyncio.gather(*(tasks.create_task(serve(actor)) for actor in busy))
            for task in unanswered:  # such as a wait for a replica that is no longer needed
                task.cancel()
    except ExceptionGroup as errors:
        for actor in busy:
            actor.abandon.remote()
        raise errors.exceptions[0] from None
    finally:
        meter.write_off()
    return [facts for of_worker in served for facts in of_worker]


@contextmanager
def open_executor(workers: int | None, address: str | None) -> Iterator[tuple[Executor, int]]:
    """Yield an executor and its number of processes. Without workers, it runs in this process.

    With the `address` of a Ray cluster and no number, each of its nodes gets one worker.
    """
    if workers is None and address is None:
        yield schedule, 1
        return
    if workers is not None and not 1 <= workers <= _MAX_WORKERS:
        raise InputError(f"workers must be from 1 to {_MAX_WORKERS}")

    async def execute(workload: Workload, sink: Sink, source: Source) -> list[ClientFacts]:
        is_elsewhere = {node["NodeManagerHostname"] for node in nodes} != {socket.gethostname()}
        if is_elsewhere and any(Address(url, "").is_local for url in workload.endpoint.urls):
            raise Unusable("workers on other machines cannot reach a loopback address")
        try:
            return await _run_in_actors(actors, workload, sink, source)
        except Unusable as error:  # Ray wraps a worker's error in a class that is both
            raise getattr(error, "cause", error) from None
        except ray.exceptions.RayError as error:
            raise WorkStopped(f"a worker was lost ({type(error).__name__})") from None

    with connected_ray(address) as ray:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        hosts = [nodes[n % len(nodes)] for n in range(workers or len(nodes))]
        with _actors_on(ray, hosts) as actors:
            yield execute, len(actors)


@contextmanager
def _actors_on(ray: Any, nodes: list[dict[str, Any]]) -> Iterator[list[Any]]:
    """Start one actor on each of `nodes`, and end them all afterwards."""
    # They are never restarted or retried, since that could send a request twice.
    remote = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(RayWorker)
    on_node: Callable[..., object] = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    actors = []
    try:
        for node in nodes:
            strategy = on_node(node["NodeID"], soft=False)
            actors.append(remote.options(scheduling_strategy=strategy).remote())
        try:
            ray.get([actor.ready.remote() for actor in actors], timeout=_START_TIMEOUT_S)
        except ray.exceptions.RayError as error:
            raise EvalkitError(
                f"the workers did not start ({type(error).__name__}): every node needs this "
                "version of evalkit"
            ) from None
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)
