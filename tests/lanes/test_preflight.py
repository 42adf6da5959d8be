"""Unusable tools and models end a lane before any model call. Usable ones may come from anywhere."""

import json
import shlex
import sys

import pytest

from support import mcp_server
from support.model import PRICES, bash, call, say
from support.rpc import Session
from support.sandbox import PATIENCE, is_alive, write

WAIT = ["--wait", str(PATIENCE)]


def run_lanes(box, options):
    """Run a lane with each set of options, and give the statuses and the scripts by name."""
    scripts = {name: box.model.script(say("the answer")) for name in options}
    lanes = [{"name": name, "brief": scripts[name].brief, **options[name]} for name in options]
    box.run("dispatch", "--spec", "-", *WAIT, stdin=json.dumps({"wave": "w", "lanes": lanes}), code=None)
    return {lane["name"]: lane for lane in box.json("status", "w")["lanes"]}, scripts


def start_over(box, *flags):
    """Run the command that a checkpoint ends with."""
    line = box.artifact().splitlines()[-1]
    assert line.startswith("pmd resume w a")
    return box.shell(f"{line} {shlex.join(flags)}").stdout


def add_provider(box, name, *models):
    declared = json.loads((box.agent / "models.json").read_text())
    entries = [{"id": model, "cost": PRICES} if isinstance(model, str) else model for model in models]
    declared["providers"][name] = declared["providers"]["scripted"] | {"models": entries}
    write(box.agent / "models.json", declared)


MISCONFIGURED = {
    "a": ({"tools": "read,reed,z*"}, "unknown tool reed, z*; correct --tools"),
    "no-extensions": ({"tools": "codemode", "noExtensions": True}, "unknown tool codemode"),
    "model": ({"model": "scripted/nope"}, "unknown model scripted/nope; see pi --list-models"),
    "bare-model": ({"model": "nope"}, '"nope" not found. Use --list-models'),
    "login": ({"model": "keyless/three"}, "no login for keyless/three; run /login"),
}


def test_a_misconfigured_lane_never_calls_the_model_and_resume_mends_it(each_pi):
    lanes, scripts = run_lanes(each_pi, {name: options for name, (options, _) in MISCONFIGURED.items()})
    for name, lane in lanes.items():
        assert (lane["state"], lane["cause"], lane["outcome"]) == ("failed", "spawn", "configuration_error")
        assert MISCONFIGURED[name][1] in lane["error"] and scripts[name].requests == []
    assert "the answer" in start_over(each_pi, "--tools", "read")
    assert "the answer" in each_pi.run("resume", "w", "model", "--model", "scripted/two", *WAIT).stdout


@pytest.mark.slow
def test_provider_and_model_mean_exactly_that_model(each_pi):
    add_provider(each_pi, "lab", "coder-2-pro", "coder-3:free")
    add_provider(each_pi, "router", "lab/coder-1", "keyless/three", "maker/large")
    models = {  # as it is asked for, and as it answers
        "lab/coder-2": None,
        "lab/coder-1": None,
        "keyless/three": None,
        "maker/large": None,
        "router/lab/coder-1": "router/lab/coder-1",
        "lab/coder-3:free": "lab/coder-3:free",
        "Scripted/Two:high": "scripted/two",
        "coder-2": "lab/coder-2-pro",
    }
    lanes, scripts = run_lanes(each_pi, {f"l{n}": {"model": model} for n, model in enumerate(models)})
    assert dict(zip(models, (lane["model"] for lane in lanes.values()), strict=True)) == models
    for name, lane in lanes.items():
        assert lane["model"] or (lane["outcome"], scripts[name].requests) == ("configuration_error", [])


def test_a_flag_given_once_for_each_lane_is_refused(box):
    message = box.refused("dispatch", "w", "a=One", "--model", "scripted/one", "b=Two", "--model", "scripted/two")
    assert "--spec" in message and box.files() == []


@pytest.mark.slow
def test_a_lane_inherits_a_working_model_that_is_not_in_the_catalogue(each_pi):
    box = each_pi
    first, sequel = box.model.script(say("first")), box.model.script(say("sequel"))
    calls = [["w", f"a={first.brief}", "--model", "inherit"], ["more", f"a={sequel.brief}", "--from", "w/a"]]
    parent = box.model.script(*(bash(shlex.join(["pmd", "dispatch", *words, *WAIT])) for words in calls), say("ok"))
    Session(box, "--model", "scripted/brand-new").prompt(parent.brief)
    for wave in ("w", "more"):
        assert (box.lane(wave)["outcome"], box.lane(wave)["model"]) == ("completed", "scripted/brand-new")


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--max-cost", "--budget"])
def test_a_cost_limit_on_a_model_without_a_price_is_refused(each_pi, flag):
    add_provider(each_pi, "local", {"id": "free"})
    script = each_pi.dispatch(flags=["--model", "local/free", flag, "0.01"])
    lane = each_pi.ended()
    assert (lane["outcome"], script.requests) == ("configuration_error", []) and "--max-turns" in lane["error"]
    assert "the answer" in start_over(each_pi, flag, "none", "--max-turns", "5")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("default", "message"),
    [
        ({"defaultModel": "gone"}, "unknown model scripted/gone"),
        ({"defaultProvider": "keyless", "defaultModel": "three"}, "no login for keyless/three"),
    ],
)
def test_an_unusable_default_model_is_not_swapped_for_another(each_pi, default, message):
    each_pi.settings(**default)
    script = each_pi.dispatch()
    lane = each_pi.ended()
    assert (lane["outcome"], script.requests) == ("configuration_error", []) and message in lane["error"]
    assert "the answer" in start_over(each_pi, "--model", "scripted/one")


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "flags"), [({"enabledModels": ["two"]}, []), ({}, ["--model", "scripted/two"])])
def test_an_unusable_default_does_not_matter_if_another_model_was_chosen(each_pi, settings, flags):
    each_pi.settings(defaultModel="gone", **settings)
    each_pi.dispatch(flags=flags)
    assert each_pi.ended()["model"] == "scripted/two"


@pytest.mark.slow
def test_a_history_keeps_its_model_or_is_refused(each_pi):
    box = each_pi
    login = write(box.agent / "auth.json", {"keyless": {"type": "api_key", "key": "unused"}})
    box.dispatch(flags=["--model", "keyless/three"])
    box.ended()
    box.settings(defaultModel="gone")
    box.dispatch(flags=["--from", "w/a"], wave="same")
    assert box.ended("same")["model"] == "keyless/three"
    box.settings()
    login.unlink()
    script = box.dispatch(flags=["--from", "w/a"], wave="lost")
    assert "no login for keyless/three" in box.ended("lost")["error"] and script.requests == []


@pytest.mark.slow
def test_a_lane_does_not_run_without_the_users_settings(each_pi):
    broken = write(each_pi.agent / "settings.json", '{"defaultModel": "two",}')
    script = each_pi.dispatch()
    lane = each_pi.ended()
    assert (lane["outcome"], script.requests) == ("configuration_error", []) and str(broken) in lane["error"]
    each_pi.settings()
    assert "the answer" in start_over(each_pi)


@pytest.mark.slow
def test_a_pi_with_no_login_at_all_is_a_configuration_error(each_pi):
    for name in ("models.json", "settings.json"):
        (each_pi.agent / name).unlink()
    each_pi.dispatch()
    lane = each_pi.ended()
    assert lane["outcome"] == "configuration_error" and "/login" in lane["error"]


@pytest.mark.slow
def test_a_refused_pi_is_ended_even_if_an_extension_holds_it_open(box):
    box.extension("setInterval(() => {}, 1000);")
    box.dispatch(flags=["--tools", "reed"])
    assert box.ended()["outcome"] == "configuration_error"


@pytest.mark.slow
def test_tools_and_models_from_an_extension_work(each_pi):
    box = each_pi
    box.extension(f"""
        pi.registerTool({{name: "shout", label: "Shout", description: "Shout", parameters: {{type: "object"}},
          execute: async () => ({{content: [{{type: "text", text: "HELLO"}}], details: {{}}}})}});
        pi.registerProvider("extra", {{baseUrl: "{box.model.url}", apiKey: "x", api: "openai-completions",
          models: [{{id: "m", name: "M", input: ["text"], cost: {PRICES}, contextWindow: 99999, maxTokens: 999}}]}});
    """)
    script = box.dispatch(call("shout", {}), say("ok"), flags=["--tools", "shout", "--model", "extra/m"])
    lane = box.ended()
    assert (lane["outcome"], lane["model"]) == ("completed", "extra/m") and "HELLO" in script.transcript()


def add_mcp_server(box):
    server = {"command": sys.executable, "args": [mcp_server.__file__, str(box.project / "child")]}
    write(box.agent / "mcp.json", {"mcpServers": {"lab": server}})


@pytest.mark.slow
def test_mcp_tools_work_through_codemode_and_the_servers_child_is_swept(each_pi):
    add_mcp_server(each_pi)
    ping = call("codemode", {"code": "return await tools.mcp__lab__ping({})"})
    script = each_pi.dispatch(ping, say("ok"), flags=["--tools", "codemode,mcp__lab__*"])
    assert each_pi.ended()["outcome"] == "completed" and "pong from the lab" in script.transcript()
    assert not is_alive(each_pi.pid_in("child"))


@pytest.mark.slow
def test_mcp_servers_do_not_start_for_a_lane_that_cannot_reach_them(box):
    add_mcp_server(box)
    box.dispatch(say("a", "b", pace=0.5))
    assert box.ended()["outcome"] == "completed" and not (box.project / "child").exists()


@pytest.mark.slow
def test_a_misspelt_mcp_tool_or_server_is_a_configuration_error(each_pi):
    add_mcp_server(each_pi)
    tools = {"tool": "mcp__lab__pnig", "server": "mcp__lba__*", "right": "mcp__lab__ping"}
    lanes, scripts = run_lanes(each_pi, {name: {"tools": f"codemode,{tool}"} for name, tool in tools.items()})
    assert lanes.pop("right")["outcome"] == "completed"
    for name, lane in lanes.items():
        assert (lane["outcome"], scripts[name].requests) == ("configuration_error", []) and tools[name] in lane["error"]
