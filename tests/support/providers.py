"""Declares the scripted model to a sandbox's pi, under any of the four wire formats."""

import base64
import json

from .model import PRICES
from .sandbox import write

APIS = {
    "chat": "openai-completions",
    "anthropic": "anthropic-messages",
    "responses": "openai-responses",
    "codex": "openai-codex-responses",
}


def codex_key():
    """pi reads an account out of a Codex key, which must therefore look like a JWT."""
    claims = {"https://api.openai.com/auth": {"chatgpt_account_id": "scripted"}}
    return f"unsigned.{base64.b64encode(json.dumps(claims).encode()).decode()}.unused"


def declare_provider(box, wire):
    """Add a provider on loopback that speaks one of APIS, and give the name of its model."""
    provider = {
        "api": APIS[wire],
        "baseUrl": box.model.url.removesuffix("/v1") if wire == "anthropic" else box.model.url,
        "apiKey": codex_key() if wire == "codex" else "unused",
        "models": [{"id": "one", "cost": PRICES, "reasoning": True}],
    }
    models = json.loads((box.agent / "models.json").read_text())
    settings = json.loads((box.agent / "settings.json").read_text())
    models["providers"][f"scripted-{wire}"] = provider
    write(box.agent / "models.json", models)
    write(box.agent / "settings.json", settings | {"transport": "sse"})  # or Codex tries a WebSocket first
    return f"scripted-{wire}/one"
