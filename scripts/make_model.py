"""Downloads SmolLM2-135M-Instruct and writes it as a Q8_0 GGUF file into the folder given."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(folder: Path, name: str) -> Path:
    return Path(hf_hub_download(MODEL, name, local_dir=folder / "model"))


def add_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_name(MODEL.split("/")[1])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], template: str) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if index in special else gguf.TokenType.NORMAL for index in range(len(vocabulary))]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def add_weights(writer: gguf.GGUFWriter, path: Path, config: dict[str, Any]) -> None:
    # Read by hand, since numpy has no bfloat16: a header's length, a JSON header, then the data.
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in header.items():
        low, high = tensor["data_offsets"]
        halves = np.frombuffer(raw[start + low : start + high], "<u2").astype(np.uint32)
        values = (halves << 16).view(np.float32).reshape(tensor["shape"])
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates adjacent pairs; the checkpoint rotates halves.
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = str(names.get_name(name, try_suffixes=(".weight",)))
        writer.add_tensor(gguf_name, gguf.quants.quantize(values, kind), raw_dtype=kind)


def main(folder: Path) -> None:
    config, tokenizer, tokenizer_config = (
        json.loads(fetch(folder, name).read_text()) for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
    )
    draft = folder / "model.gguf.draft"
    writer = gguf.GGUFWriter(draft, "llama")
    add_settings(writer, config)
    add_tokenizer(writer, tokenizer, tokenizer_config["chat_template"])
    add_weights(writer, fetch(folder, "model.safetensors"), config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(folder / "smollm2-135m-q8_0.gguf")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
