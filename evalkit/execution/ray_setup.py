"""Start or join Ray, without letting it call anywhere."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError, InputError

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
SMALL_NODE = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": 100 * 2**20}


@contextmanager
def _environment(**settings: str) -> Iterator[None]:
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
    """Keep the nodes that are started in here to loopback. `stack` must outlive them."""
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
    """Give the ray module: as the caller set it up, joined to `address`, or started here."""
    with ExitStack() as stack:
        with _environment(RAY_USAGE_STATS_ENABLED="0") if address else starting_locally(stack):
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
    if address is None:
        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        ray.init("local", **local, **SMALL_NODE, **_QUIET)
        return
    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError) as error:
        raise EvalkitError(f"cannot join the Ray cluster at {address}: {error}") from None
