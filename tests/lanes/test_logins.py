"""An OAuth login can be revoked, out of reach, or in the middle of a refresh that spends its old token."""

import json

import pytest

from support.model import PRICES, call
from support.sandbox import write

MODEL = ["--model", "club/one"]
HOUR = 3_600_000  # ms


def log_in(box, refresh):
    """Give pi an expired login. `refresh` is JavaScript that runs before each new token, and sees its number."""
    model = {"id": "one", "name": "one", "input": ["text"], "cost": PRICES, "contextWindow": 128_000, "maxTokens": 4096}
    provider = {"baseUrl": box.model.url, "api": "openai-completions", "models": [model]}
    box.extension(f"""
        let attempt = 0;
        pi.registerProvider("club", {{...{json.dumps(provider)}, oauth: {{
          name: "Club",
          login: async () => {{ throw new Error("nobody is there to log in"); }},
          getApiKey: (login) => login.access,
          async refreshToken() {{
            attempt++;
            {refresh}
            return {{access: "new-access", refresh: "new-refresh", expires: Date.now() + {HOUR}}};
          }},
        }}}});""")
    login = {"type": "oauth", "access": "old-access", "refresh": "old-refresh", "expires": 1}
    write(box.agent / "auth.json", {"club": login})


def saved_token(box):
    return json.loads((box.agent / "auth.json").read_text())["club"]["refresh"]


@pytest.mark.slow
def test_an_expired_login_is_refreshed(each_pi):
    log_in(each_pi, "")
    each_pi.dispatch(flags=MODEL)
    assert (each_pi.ended()["outcome"], saved_token(each_pi)) == ("completed", "new-refresh")


@pytest.mark.parametrize(
    "error",
    [
        pytest.param('HTTP request failed. status=400; body={"error": "invalid_grant"}', id="as Anthropic's"),
        pytest.param('token refresh failed (401): {"error": {"code": "refresh_token_reused"}}', id="as Codex's"),
    ],
)
def test_a_revoked_login_is_a_configuration_error(each_pi, error):
    log_in(each_pi, f"throw new Error({json.dumps(error)});")
    script = each_pi.dispatch(flags=MODEL)
    lane = each_pi.ended()
    assert (lane["outcome"], script.requests) == ("configuration_error", [])
    assert "login" in lane["error"]


@pytest.mark.slow
def test_a_refresh_that_the_network_fails_once_does_not_stop_the_lane(each_pi):
    log_in(each_pi, 'if (attempt === 1) throw new TypeError("fetch failed");')
    each_pi.dispatch(flags=MODEL)
    assert each_pi.ended()["outcome"] == "completed"


@pytest.mark.slow
def test_a_login_server_that_is_down_is_a_model_error(each_pi):
    log_in(each_pi, 'throw new Error("token refresh failed (503): Service Unavailable");')
    each_pi.dispatch(flags=MODEL)
    assert each_pi.ended()["outcome"] == "model_error"


@pytest.mark.slow
@pytest.mark.parametrize("slow_attempt", [1, 3], ids=["at the start", "in mid-lane"])
def test_a_kill_during_a_slow_refresh_leaves_the_user_logged_in(each_pi, slow_attempt):
    box = each_pi
    # pi refreshes a token that is about to expire before every request.
    refresh = f"""
        if (attempt < {slow_attempt}) return {{access: "brief", refresh: "spent", expires: Date.now() + 60_000}};
        fs.writeFileSync("refreshing", String(process.pid));
        await new Promise((resolve) => setTimeout(resolve, 8000));"""
    log_in(box, refresh)
    box.dispatch(call("ls", {"path": "."}), flags=MODEL)
    box.pid_in("refreshing")
    box.run("kill", "w")
    assert (box.ended()["outcome"], saved_token(box)) == ("aborted", "new-refresh")
    assert not (box.agent / "auth.json.lock").exists()  # a stale one stalls every pi for 30 s
