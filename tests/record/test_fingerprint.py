"""A stored run must still resume once races have gained keys."""

from evalkit.record.fingerprint import fingerprint
from evalkit.record.race import Backend, Race


class LaterBackend(Backend):
    stream: bool = True


class LaterRace(Race):
    deadline: float | None = None


def later(race=None, backend=None):
    return LaterRace(backends={"a": LaterBackend(url="h:1", **backend or {})}, **race or {})


def test_a_new_key_counts_only_where_it_is_set():
    today = fingerprint(Race(backends={"a": Backend(url="h:1")}))
    assert fingerprint(later()) == today
    assert fingerprint(later(race={"deadline": 2})) != today
    assert fingerprint(later(backend={"stream": False})) != today


def test_the_order_of_backends_counts_and_the_panels_place_does_not():
    a, b = Backend(url="h:1"), Backend(url="h:2")
    first = fingerprint(Race(panel="here", backends={"a": a, "b": b}))
    assert fingerprint(Race(panel="there", backends={"a": a, "b": b})) == first
    assert fingerprint(Race(panel="here", backends={"b": b, "a": a})) != first
