"""The command that starts a backend's server as it was measured."""

import shlex

from evalkit.store.conditions import Load
from evalkit.store.queries import MASK
from evalkit.store.race import LEVEL_PLACEHOLDER, Backend


def launch_command(backend: Backend, load: Load) -> str:
    """Return the POSIX shell command that starts a backend's server for a load.

    A variable whose value was masked is read from that shell, and must be set in it.
    """

    def filled(value: object) -> str:
        return shlex.quote(str(value).replace(LEVEL_PLACEHOLDER, str(load.concurrency)))

    names = [name for name in backend.env if name.isascii() and name.isidentifier()]
    variables = [
        f'{name}="${{{name}:?}}"'
        if backend.env[name] == MASK
        else f"{name}={filled(backend.env[name])}"
        for name in names
    ]
    return " ".join([*(["env", *variables] if variables else []), *map(filled, backend.start)])
