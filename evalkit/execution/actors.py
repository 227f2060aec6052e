"""Ray actors, spread over a cluster's nodes."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from evalkit.client.endpoint import Endpoint
from evalkit.client.engines.address import Address
from evalkit.client.engines.probe import Unusable
from evalkit.errors import EvalkitError, InputError
from evalkit.execution.ray_setup import connected_ray

_MOST_WORKERS = 256
_START_TIMEOUT_S = 120


@dataclass(frozen=True)
class Crew:
    actors: list[Any]
    lost: type[Exception]  # what a call to a dead one raises
    elsewhere: bool

    def require_reach(self, endpoint: Endpoint) -> None:
        if self.elsewhere and any(Address(url, "").on_this_machine for url in endpoint.urls):
            raise Unusable("workers on other machines cannot reach a loopback address")


@contextmanager
def crew_of(kind: type, count: int | None, address: str | None) -> Iterator[Crew]:
    """`count` actors, or one for each node of the cluster. Their class has a method `ready`."""
    if count is not None and not 1 <= count <= _MOST_WORKERS:
        raise InputError(f"workers must be from 1 to {_MOST_WORKERS}")
    with connected_ray(address) as ray:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        elsewhere = {node["NodeManagerHostname"] for node in nodes} != {socket.gethostname()}
        crew = Crew([], ray.exceptions.RayError, elsewhere)
        # Never restarted or retried: that could send a request twice.
        remote = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(kind)
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        try:
            for number in range(count or len(nodes)):
                strategy = on_node(nodes[number % len(nodes)]["NodeID"], soft=False)
                crew.actors.append(remote.options(scheduling_strategy=strategy).remote())
            _await_ready(ray, crew)
            yield crew
        finally:
            for actor in crew.actors:
                ray.kill(actor)


def _await_ready(ray: Any, crew: Crew) -> None:
    try:
        ray.get([actor.ready.remote() for actor in crew.actors], timeout=_START_TIMEOUT_S)
    except crew.lost as error:
        raise EvalkitError(
            f"the workers did not start ({type(error).__name__}): every node needs this "
            "version of evalkit"
        ) from None
