"""Convert SmolLM2's files from the Hugging Face hub into one Q8_0 GGUF."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the weights' type, bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from evalkit.files import read_json

_Q8_0 = gguf.GGMLQuantizationType.Q8_0
# The item comes last, so that all before it is cached. The answer's letter follows directly.
_DECISION_TEMPLATE = (
    "<|im_start|>user\n{{ instructions }}\n"
    "{% for option in options %}{{ option.label }}: {{ option.key }}"
    "{% if option.description %} ({{ option.description }}){% endif %}{{ '\\n' }}{% endfor %}"
    "Answer with the letter alone.\n\n{{ state }}<|im_end|>\n<|im_start|>assistant\n"
)


def convert(
    source: Path,
    target: Path,
    name: str,
    advance: Callable[[int, int], None],
    *,
    decides: bool = False,
) -> None:
    """Write the model in `source` as a GGUF, calling `advance(done, total)` after each tensor."""
    config = read_json(source / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(name)
    _add_architecture(writer, config)
    _add_tokenizer(writer, source, config)
    if decides:
        writer.add_string("llama.decision.type", "pplx-decider")  # which reads a letter's logit
        writer.add_string("tokenizer.chat_template.systemone", _DECISION_TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = sorted(load_file(source / "model.safetensors").items())
    for done, (hub_name, stored) in enumerate(tensors, 1):
        tensor = stored.astype(np.float32)
        if (part := hub_name.split(".")[-2]) in heads:
            tensor = _interleave_rotary_pairs(tensor, heads[part])
        gguf_name = str(names.get_name(hub_name, try_suffixes=(".weight",)))
        if tensor.ndim == 2:
            writer.add_tensor(gguf_name, gguf.quantize(tensor, _Q8_0), raw_dtype=_Q8_0)
        else:
            writer.add_tensor(gguf_name, tensor)
        advance(done, len(tensors))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_rotary_pairs(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Reorder rows for ggml, which pairs neighbours where the hub pairs row i with i + half."""
    rows = np.arange(len(weight)).reshape(heads, 2, -1)
    return weight[rows.transpose(0, 2, 1).ravel()]


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    """Write the model's dimensions and the file's type."""
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    """Write the vocabulary, the merges, the special tokens and the chat template."""
    tokenizer = read_json(source / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(source / "tokenizer_config.json")["chat_template"])
