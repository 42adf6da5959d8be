"""Installs the server and the model into .tools. Each step runs only once."""

from pathlib import Path

from support import toolchain

SERVER = "llama.cpp=9222=cpu*"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTER = Path(__file__).with_name("convert.py")
CONVERTER_PACKAGES = ["gguf==0.19.0", "huggingface_hub==2.9.0"]


def llama_server():
    return toolchain.from_conda_forge("llama-server", SERVER, need="`make real-model` needs llama.cpp's server")


def models():
    folder = toolchain.TOOLS / "model"
    converter = toolchain.venv("converter", CONVERTER_PACKAGES)
    return toolchain.once(folder, MODEL, [converter / "python", CONVERTER, MODEL, folder])


def whole_model():
    return models() / "whole.gguf"


def one_layer_model():
    """The same tokenizer and so the same counts, for a thirtieth of the work. It cannot form words."""
    return models() / "one-layer.gguf"
