"""Starts the Codex CLI and Claude Code for one task each, in a home of their own and with their telemetry off."""

import subprocess

from harness import TOOLS, has_only_loopback
from support import run

PACKAGES = TOOLS / "agents/node_modules"
INSTRUCTIONS = "You are a careful engineer. Use your tools, and then say what you found."
CODEX_CONFIG = """
model = "smollm2"
model_provider = "recorder"
model_instructions_file = "instructions.md"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
model_providers.recorder = {{ name = "recorder", base_url = "{url}/v1", wire_api = "responses" }}
"""


def start(words, home, environment):
    assert has_only_loopback()
    (home / "work").mkdir(exist_ok=True)
    environment = {"HOME": str(home), "PATH": "/usr/bin:/bin"} | environment
    return run(*words, env=environment, cwd=home / "work", stdin=subprocess.DEVNULL)


def codex(url, home, prompt):
    (home / "codex").mkdir(parents=True, exist_ok=True)
    (home / "codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
    (home / "codex/instructions.md").write_text(INSTRUCTIONS)
    [binary] = PACKAGES.glob("@openai/codex-linux-*/vendor/*/bin/codex")
    # Its own sandbox needs privileges that containers lack, and it runs only the script's `sleep` and `seq`.
    words = [binary, "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", prompt]
    return start(words, home, {"CODEX_HOME": str(home / "codex")})


def claude_code(url, home, prompt, tools="Bash"):
    home.mkdir(exist_ok=True)
    binary = min(PACKAGES.glob("@anthropic-ai/claude-code-linux-*/claude"))
    words = [binary, "--print", prompt, "--model", "smollm2", "--system-prompt", INSTRUCTIONS]
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}
    off = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"]
    return start([*words, "--tools", tools, "--allowedTools", tools], home, environment | dict.fromkeys(off, "1"))
