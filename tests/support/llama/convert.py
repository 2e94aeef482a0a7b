"""Download a SmolLM2 model and write it as an 8-bit GGUF file. conda-forge's llama.cpp has no converter.

uv run --no-project --with gguf,numpy,huggingface_hub tests/support/llama/convert.py REPOSITORY FILE
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

QUANTISED = gguf.GGMLQuantizationType.Q8_0


def describe_network(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def describe_tokenizer(writer, config, tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def read_weights(path):
    """A safetensors file is the length of a JSON index, the index, then the data."""
    with open(path, "rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        origin = file.tell()
    index.pop("__metadata__", None)
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}; only BF16 is handled")
        start, end = entry["data_offsets"]
        halves = np.fromfile(path, "<u2", count=(end - start) // 2, offset=origin + start)
        # numpy has no bfloat16, which is the upper half of a float32.
        yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def interleave(weights, heads):
    """Hugging Face rotates a head's first half against its second; llama.cpp rotates neighbouring rows."""
    rows = np.arange(len(weights)).reshape(heads, 2, -1).transpose(0, 2, 1)
    return weights[rows.ravel()]


def convert(repository, target):
    config, tokenizer = (
        json.loads(Path(hf_hub_download(repository, name)).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    # Under another name until it is whole, so that an interrupted run is not taken for a cached model.
    draft = target.with_suffix(".part")
    draft.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(draft, "llama")
    describe_network(writer, config)
    describe_tokenizer(writer, config, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in read_weights(hf_hub_download(repository, "model.safetensors")):
        if heads := rotated.get(name.split(".")[-2]):
            weights = interleave(weights, heads)
        renamed = names.get_name(name, try_suffixes=[".weight"])
        if weights.ndim == 1:
            writer.add_tensor(renamed, weights)
        else:
            writer.add_tensor(renamed, gguf.quantize(weights, QUANTISED), raw_dtype=QUANTISED)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(target)


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]))
