"""Real inference: the embedded server, Ollama and llama-server, with SmolLM2-135M."""

import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import openai
import pandas as pd
import psutil
import pytest
import tomli_w
from gguf import GGUFReader

import evalkit
from evalkit import files as shipped
from evalkit.servers.embedded import DEFAULT_MODEL, embedded_command, model_file
from tests.support.helpers import (
    ROOT,
    codes,
    fetched,
    findings,
    free_port,
    serving,
    simulator_process,
    tool,
    wait_until,
)
from tests.support.raw_confidence import ours_and_raw

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("one_thread")]


def llama_server(port):
    """A command that lacks only its model."""
    command = [tool("llama-server"), "--host", "127.0.0.1", "--port", str(port), "--offline"]
    return [*command, "--no-webui", "--cache-ram", "0", "-np", "2", "-c", "2048", "-t", "1", "-m"]


@pytest.fixture(scope="module")
def gguf():
    return model_file(DEFAULT_MODEL, Path())


@pytest.fixture(scope="module")
def panel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("panel")
    rows = pd.DataFrame(
        {"text": ["I love it.", "It broke.", "Café au lait 🎉"], "label": ["good", "bad", "good"]}
    )
    schema = json.loads((ROOT / "schemas" / "sentiment.json").read_text())
    schema["properties"]["label"]["enum"] = ["good", "bad"]
    schema["properties"]["rationale"]["maxLength"] = 12
    return evalkit.freeze(rows, folder, text="text", label="label", schema=schema, size="all")


@pytest.fixture(scope="module")
def ollama(gguf, tmp_path_factory):
    """A backend table that starts an Ollama which has the model."""
    home, port, program = tmp_path_factory.mktemp("ollama"), free_port(), tool("ollama")
    env = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    (home / "Modelfile").write_text(f"FROM {gguf}\nPARAMETER num_thread 1\n")
    with serving([program, "serve"], port, env) as url:
        create = [program, "create", "smol", "-f", home / "Modelfile"]
        subprocess.run(create, env=os.environ | env, check=True, capture_output=True)
    return {"url": url, "start": [program, "serve"], "env": env}


def test_one_race_file_starts_races_and_stops_real_servers(cli, tmp_path, gguf, panel, ollama):
    port = free_port()
    llama = llama_server(port)
    backends = {
        "ollama": ollama | {"env": ollama["env"] | {"OLLAMA_NUM_PARALLEL": "{concurrency}"}},
        "llama-server": {"url": f"http://127.0.0.1:{port}", "start": [*llama, str(gguf)]},
        "broken": {"url": f"http://127.0.0.1:{port}", "start": [*llama, "missing.gguf"]},
        "embedded": {"url": "embedded", "model": str(gguf)},
    }
    race = {"panel": str(panel.path), "concurrency": [1, 2], "repeats": 1, "warmup": 1}
    (tmp_path / "race.toml").write_text(tomli_w.dumps(race | {"backends": backends}))
    before = set(psutil.Process().children(recursive=True))
    result = cli("run", "race.toml", "--json")
    report = result.json()
    assert result.code == 0
    assert [condition["valid"] for condition in report["conditions"]] == [3] * 6
    reached = [backend for backend in report["backends"] if backend["identity"]]
    assert [backend["identity"]["engine"] for backend in reached] == [
        "ollama",
        "llamacpp",
        "llamacpp",
    ]
    assert len({backend["prompt_tokens"]["mean"] for backend in reached}) == 1
    assert "missing.gguf" in findings(report, "start_failed")[0]["detail"]
    assert not findings(report, "schema_not_enforced")
    assert set(psutil.Process().children(recursive=True)) <= before


def our_text_and_the_sdks(folder, panel, backend):
    """The first item's answer as evalkit and its exported program read it, and that client."""
    settings = {"concurrency": 1, "repeats": 1, "warmup": 0, "cache": "off", "quiet": True}
    run = evalkit.run(panel=panel, backends={"a": backend}, output=folder, **settings)
    program = {}
    exec(run.report().to_dict()["recommendation"]["request"]["python"], program)
    recorded = run.responses.set_index("id")["text"][panel.items["id"][0]]
    return recorded, program["ask"](program["prompts"][:1], ["1"]), program["client"]


def test_our_reader_gets_the_sdks_text_from_the_embedded_server(tmp_path, gguf, panel):
    port = free_port()
    with serving(embedded_command(gguf, "smol", port, "1", 512), port) as url:
        wait_until(
            lambda: evalkit.check(panel=panel, backends={"a": url}, quiet=True).exit_code == 0
        )
        recorded, answer, client = our_text_and_the_sdks(tmp_path / "run", panel, url)
    assert isinstance(client, openai.OpenAI)
    assert recorded == answer


@pytest.mark.parametrize("engine", ["openai", "ollama"])
def test_our_readers_get_the_reference_text_from_ollama(tmp_path, panel, ollama, engine):
    with serving(ollama["start"], int(ollama["url"].rpartition(":")[2]), ollama["env"]) as url:
        backend = {"url": url, "engine": engine}
        recorded, answer, _ = our_text_and_the_sdks(tmp_path / "run", panel, backend)
    assert recorded == answer


@pytest.fixture(params=["ollama", "llama-server"])
def real_server(request, gguf, ollama):
    if request.param == "ollama":
        port, command, env = int(ollama["url"].rpartition(":")[2]), ollama["start"], ollama["env"]
    else:
        port, env = free_port(), None
        command = [*llama_server(port), gguf]
    with serving(command, port, env, ready=None if env else "/health") as url:
        yield url


def test_llama_server_with_its_default_cache_is_timed_on_text_that_it_has_not_seen(tmp_path, gguf):
    words = (" ".join(f"word{n * 40 + k}" for k in range(40)) for n in range(6))
    schema = {"properties": {"label": {"enum": ["good", "bad"]}}, "required": ["label"]}
    panel = evalkit.freeze(
        pd.DataFrame({"text": words}), tmp_path / "p", text="text", schema=schema
    )
    port = free_port()
    command = [tool("llama-server"), "-m", gguf, "--port", str(port), "--offline", "-t", "1"]
    with serving(command, port, ready="/health") as url:
        settings = {"concurrency": 1, "repeats": 2, "warmup": 0, "quiet": True}
        run = evalkit.run(panel=panel, backends={"a": url}, output=tmp_path / "run", **settings)
    assert "cache_reuse" not in codes(run.report().to_dict())
    read = run.responses["prompt_tokens"] - run.responses["cached_tokens"]
    assert read.min() > 80  # a repeated prompt costs one token
    assert run.responses["timed_on_a_copy"].all()


def test_other_weights_under_the_same_name_are_noticed_and_a_restart_is_not(tmp_path, gguf):
    port, model = free_port(), shutil.copy(gguf, tmp_path / "model.gguf")
    command = [tool("llama-server"), "-m", model, "--port", str(port), "--offline", "-t", "1"]
    task = {"labels": "positive,negative", "prompt": "Is this review positive or negative?"}
    reviews = evalkit.load_panel("reviews").items["prompt"].sample(20, random_state=0)

    def reused_after_a_start():
        with serving(command, port, ready="/health") as url:
            job = {"output": tmp_path / "out.csv", "resume": True, "quiet": True}
            return evalkit.label(reviews, backends=url, **task, **job).to_dict()["reused"]

    assert [reused_after_a_start(), reused_after_a_start()] == [0, 20]
    # The output layer shares these embeddings, so the model now gives the opposite labels.
    weights = GGUFReader(model, "r+")
    tokens = weights.get_field("tokenizer.ggml.tokens").contents()
    pair = [tokens.index("positive"), tokens.index("negative")]
    (embeddings,) = (tensor for tensor in weights.tensors if tensor.name == "token_embd.weight")
    embeddings.data[pair] = embeddings.data[pair[::-1]]
    weights.data.flush()
    with pytest.raises(evalkit.InputError, match="labels would be of two models"):
        reused_after_a_start()


def test_an_ollama_that_was_already_running_keeps_its_model_loaded(tmp_path, panel, ollama):
    with serving(ollama["start"], int(ollama["url"].rpartition(":")[2]), ollama["env"]) as url:
        settings = {"concurrency": 1, "repeats": 2, "warmup": 0, "quiet": True}
        run = evalkit.run(panel=panel, backends={"a": url}, output=tmp_path / "run", **settings)
        assert fetched(f"{url}/api/ps")["models"]
    assert not codes(run.report().to_dict()) & {"cache_reuse", "model_reloaded"}


def test_the_exported_program_gets_our_labels_in_each_kind_of_shape(
    tmp_path, panel, real_server, capsys
):
    settings = {"concurrency": 1, "repeats": 1, "warmup": 0, "cache": "off", "quiet": True}
    for shape in ("default", "stop-early", "prefilled", "letter", "packed-3"):
        shutil.copytree(panel.path, copy := tmp_path / shape)
        task = (copy / "task.toml").read_text()
        (copy / "task.toml").write_text(f'shape = "{shape}"\n{task}')
        race = partial(evalkit.run, panel=copy, backends={"a": real_server}, output=copy / "run")
        if shape == "prefilled" and fetched(f"{real_server}/api/version"):
            with pytest.raises(evalkit.EvalkitError, match="changes the prompt"):  # on Ollama
                race(**settings)
            continue
        run = race(**settings)
        capsys.readouterr()
        exec(run.report().render("python"), program := {})
        labels = [json.loads(line)["label"] for line in capsys.readouterr().out.splitlines()]
        recorded = dict(run.responses[["item_text", "label"]].to_numpy())
        # A pack's labels depend on its order, so the program is given the one that was sent.
        if shape == "packed-3":
            texts = dict(run.responses[["id", "item_text"]].to_numpy())
            program["items"] = [{"text": texts[key]} for key in pack_sent(run)]
            prompts = [program["prompt_of"](*numbered) for numbered in enumerate(program["items"])]
            labels = [values["label"] for values in program["label"](prompts)]
        assert labels == [recorded[item["text"]] for item in program["items"]]


def test_confidence_is_that_of_the_raw_replies(tmp_path, real_server):
    ours, raw = ours_and_raw(tmp_path, real_server, "default")
    assert ours == pytest.approx(raw, abs=0.03)


def test_confidence_is_that_of_the_embedded_servers_raw_replies(tmp_path, gguf):
    port = free_port()
    with serving(embedded_command(gguf, "smol", port, "1", 1024), port, ready="/health") as url:
        for shape in ("default", "letter"):
            ours, raw = ours_and_raw(tmp_path, url, shape)
            assert ours == pytest.approx(raw, abs=0.001)
            assert len(set(ours)) == 3


def pack_sent(run):
    lines = map(json.loads, next((run.path / "passes").iterdir()).read_text().splitlines())
    return next(line["items"] for line in lines if line.get("role") == "scored")


def test_the_sdk_reads_the_simulator_as_we_do(tmp_path):
    with simulator_process() as url:
        demo = evalkit.load_panel(shipped.shipped_panels()["demo"])
        recorded, answer, _ = our_text_and_the_sdks(tmp_path / "run", demo, url)
    assert recorded == answer


def test_every_shape_is_enforced_and_valid_on_the_embedded_server(tmp_path, panel):
    shapes = ["label-only", "prefilled", "letter", "packed-2"]
    settings = {"concurrency": 1, "repeats": 1, "warmup": 0, "output": tmp_path / "run"}
    run = evalkit.run(panel=panel, backends={"a": "embedded"}, variants=shapes, **settings)
    assert dict(run.conditions[["variant", "valid"]].to_numpy()) == dict.fromkeys(
        ["default", *shapes], 3
    )
    tokens = run.conditions.set_index("variant")["mean_output_tokens"]
    assert tokens["letter"] <= tokens["prefilled"] < tokens["label-only"] < tokens["default"]


def test_a_short_tune_on_the_embedded_server_tries_its_shapes_and_reports_offline(tmp_path):
    rows = pd.read_json(shipped.shipped_panels()["support"] / "pool.jsonl", lines=True)
    schema = json.loads((shipped.shipped_panels()["support"] / "schema.json").read_text())
    schema["properties"]["rationale"]["maxLength"] = 12
    panel = evalkit.freeze(
        rows, tmp_path / "panel", text="text", label="label", size=20, schema=schema
    )
    options = {"variants": ["prefilled"], "concurrency": 1, "tolerance": 0.5, "budget": "10m"}
    found = evalkit.tune(
        panel=panel, backends={"a": "embedded"}, output=tmp_path / "run", **options
    ).to_dict()
    assert [setup["variant"] for setup in found["tried"]] == ["default", "prefilled"]
    assert all(setup["invalid"] == 0 for setup in found["tried"])
    assert evalkit.make_report(tmp_path / "run").to_dict() == found


def test_the_embedded_server_decides_beside_chat_and_labels_with_that(panel, tmp_path):
    settings = {"backends": "embedded", "variants": ["decision"], "concurrency": 1, "quiet": True}
    run = evalkit.run(panel=panel, repeats=1, warmup=1, output=tmp_path / "run", **settings)
    chat, decision = run.report().to_dict()["conditions"]
    assert (decision["variant"], decision["valid"], decision["ttft_p50_s"]) == ("decision", 3, None)
    assert chat["valid"] == 3 and 0 <= decision["confidence"]["brier"] <= 1
    texts = ["I love it.", "It broke."]
    job = evalkit.label(texts, panel=panel, confidence=True, **settings).to_pandas()
    raced = run.responses.query("variant == 'decision'").set_index("item_text")
    assert job.predicted_label.tolist() == raced.label[texts].tolist()
    assert job.confidence.tolist() == pytest.approx(raced.confidence[texts].tolist(), abs=0.02)
