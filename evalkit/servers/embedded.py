"""The built-in llama.cpp server, which runs as a child process, and its models' download."""

import os
import sys
import threading
from pathlib import Path

import filelock

from evalkit.errors import EvalkitError, InputError
from evalkit.stderr import STDERR

DEFAULT_MODEL = "smollm2-135m"
MODELS = {
    "smollm2-135m": ("SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
    "smollm2-360m": ("SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951"),
}
_HUB_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def model_file(model: str, base: Path, *, decides: bool = False) -> Path:
    """Return the path of a GGUF. A built-in model is downloaded and converted on first use.

    If it `decides`, the file is a copy with the keys that llama.cpp's decision route needs.
    """
    if model.lower() not in MODELS:
        path = base / Path(model).expanduser()
        if not path.is_file():
            raise InputError(
                f"the embedded server has no model {model!r}: "
                f"give the path of a GGUF file, or one of {', '.join(MODELS)}"
            )
        return path.resolve()
    name, revision = MODELS[model.lower()]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evalkit"
    if decides:
        cache /= "deciding"
    path = cache / f"{model.lower()}-{revision[:8]}-q8_0.gguf"
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _download_and_convert(name, revision, path, decides=decides)
    return path


def _download_and_convert(name: str, revision: str, path: Path, *, decides: bool) -> None:
    """Download a built-in model and convert it to the GGUF at `path`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download
    from rich.console import Console
    from rich.progress import Progress

    from evalkit.servers.gguf import convert

    repository = f"HuggingFaceTB/{name}"
    try:
        source = snapshot_download(repository, revision=revision, allow_patterns=_HUB_FILES)
    except Exception as error:  # the hub's client raises its own errors and its transport's
        raise EvalkitError(
            f"cannot download {repository} from huggingface.co ({type(error).__name__}): "
            "check the connection, or give a GGUF file with --model"
        ) from None
    partial = path.with_suffix(".partial")
    with Progress(console=Console(file=STDERR), redirect_stderr=False) as bar:
        task = bar.add_task(f"Converting {name}, once")
        convert(
            Path(source),
            partial,
            name,
            lambda done, total: bar.update(task, completed=done, total=total),
            decides=decides,
        )
    partial.replace(path)


def embedded_command(model: Path, name: str, port: int, slots: str, context: int) -> list[str]:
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
