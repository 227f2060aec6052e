"""The limit on open files, which is also a limit on connections."""

import sys

from evalkit.errors import InputError

_SPARE_FILES = 128


def allow_connections(count: int) -> None:
    """Raise the open-file limit to fit `count` connections, or raise `InputError`."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise InputError(
            f"{count} requests at once need {needed} open files, and the open-file limit is "
            f"{hard}: raise it (ulimit -n {needed}), or lower the concurrency"
        ) from None
