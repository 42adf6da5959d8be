"""Installs the server and the model into .tools. Each step runs only once."""

import shutil
import sys
from pathlib import Path

from support import toolchain

SERVER = "llama.cpp=9222=cpu*"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTER = Path(__file__).with_name("convert.py")
CONVERTER_PACKAGES = ["gguf==0.19.0", "huggingface_hub==2.9.0"]


def llama_server():
    folder = toolchain.TOOLS / "llama"
    if not (folder / ".installed").exists() and not shutil.which("micromamba"):
        sys.exit("Install micromamba, which fetches llama-server from conda-forge.")
    create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", SERVER]
    return toolchain.once(folder, SERVER, create) / "bin/llama-server"


def models():
    folder = toolchain.TOOLS / "model"
    if (folder / ".installed").exists() and (folder / ".installed").read_text() == MODEL:
        return folder  # without the search for Pythons, which is slow

    newest_python = list(toolchain.pythons().values())[-1]
    converter = toolchain.venv("converter", newest_python, CONVERTER_PACKAGES)
    return toolchain.once(folder, MODEL, [converter / "python", CONVERTER, MODEL, folder])


def whole_model():
    return models() / "whole.gguf"


def one_layer_model():
    """The same tokenizer and so the same counts, for a thirtieth of the work. It cannot form words."""
    return models() / "one-layer.gguf"
