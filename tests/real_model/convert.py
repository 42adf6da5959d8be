"""Fetch a small Llama model from its hub, and write it in llama.cpp's format.

Usage: convert.py REPOSITORY FOLDER. It runs in an environment of its own, which has the packages below.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy
from huggingface_hub import hf_hub_download

FILES = ["config.json", "tokenizer.json", "model.safetensors"]
CONTEXT = 32768  # more than the model was trained for, but the server allows no prompt beyond this figure
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def read_tensors(path):
    """Yield the name and the values of each tensor of a safetensors file."""
    content = memoryview(path.read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8:header_end]))
    header.pop("__metadata__", None)

    for name, entry in header.items():
        assert entry["dtype"] == "BF16", entry
        start, end = entry["data_offsets"]
        # numpy has no bfloat16, which is the upper half of a float32.
        halves = numpy.frombuffer(content[header_end + start : header_end + end], numpy.uint16)
        values = (halves.astype(numpy.uint32) << 16).view(numpy.float32)
        yield name, values.reshape(entry["shape"])


def interleave(weights, heads):
    """The hub rotates a head's first half against its second, and llama.cpp rotates neighbours."""
    halves = weights.reshape(heads, 2, -1, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def add_shape(writer, config, layers):
    writer.add_block_count(layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, config, tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    types = [gguf.TokenType.NORMAL] * len(tokens)
    for token in tokenizer["added_tokens"]:
        types[token["id"]] = gguf.TokenType.CONTROL

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def add_tensors(writer, config, path, layers):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for hub_name, stored in read_tensors(path):
        name = names.get_name(hub_name, try_suffixes=[".weight"])
        if name is None:  # of a layer that is left out
            continue

        if ".attn_q." in name:
            values = interleave(stored, config["num_attention_heads"])
        elif ".attn_k." in name:
            values = interleave(stored, config["num_key_value_heads"])
        else:
            values = stored

        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, QUANTIZATION), raw_dtype=QUANTIZATION)


def convert(source, target, layers=None):
    config = json.loads((source / "config.json").read_bytes())
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    layers = layers or config["num_hidden_layers"]

    writer = gguf.GGUFWriter(target, "llama")
    add_shape(writer, config, layers)
    add_tokenizer(writer, config, tokenizer)
    add_tensors(writer, config, source / "model.safetensors", layers)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(repository, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as download:
        for name in FILES:
            hf_hub_download(repository, name, local_dir=download)
        convert(Path(download), folder / "whole.gguf")
        convert(Path(download), folder / "one-layer.gguf", layers=1)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
