"""The child process: llama.cpp's own HTTP server, on loopback, until it is stopped."""

import os
import sys
import threading
from pathlib import Path


def command(model: Path, name: str, port: int, slots: str, context: int) -> list[str]:
    """Return the command that runs `serve` in a child process."""
    return [sys.executable, "-P", "-m", __name__, str(model), name, str(port), slots, str(context)]


def serve(model: str, name: str, port: str, slots: str, context: str) -> None:
    """Serve a GGUF model until the process is stopped. `context` is for each slot."""
    import psutil
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = model
    params.model_alias = {name}
    params.hostnames = ["127.0.0.1"]
    params.port = int(port)
    params.n_parallel = int(slots)
    params.n_ctx = int(context) * int(slots)  # it is divided among the slots
    params.n_threads_http = int(slots) + 32
    params.offline = True
    params.ui = False
    params.cache_ram_mib = 0  # or it would keep whole prompts from one pass to the next
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    threads = int(os.environ.get("OMP_NUM_THREADS") or cores)
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    _server = xllamacpp.Server(params)
    threading.Event().wait()


if __name__ == "__main__":
    serve(*sys.argv[1:])
