"""Runs a coding agent against a server, by flags, variables and temporary files. Its own settings stay as they are."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.report import notice

USUAL_URL = "http://127.0.0.1:8080"
ROOMY_CONTEXT = 32_768  # an agent's instructions and tools alone take up to about half of this
PROVIDER = "qwenlet"
KEY_VARIABLE = "QWENLET_API_KEY"
LONGEST_REPLY_TOKENS = 32_000
PATIENCE_MILLISECONDS = str(3_600_000)  # a CPU takes minutes over an agent's first prompt
CODE_SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "presence_penalty": 0}  # Qwen3.5's model cards'


@dataclass(frozen=True)
class AgentModel:
    """The model that an agent is to use."""

    url: str  # without /v1
    api_key: str
    name: str
    context: int
    sees_images: bool
    can_think: bool
    sampling: Mapping[str, float]  # for the agent to send, if it can

    @property
    def max_tokens(self) -> int:
        """Agents keep this much of the context free for a reply."""
        return min(LONGEST_REPLY_TOKENS, self.context // 4)

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.sees_images else ["text"]


@dataclass(frozen=True)
class AgentSettings:
    """What an agent is given for one run."""

    arguments: Sequence[str]  # with the user's own
    environment: Mapping[str, str]  # added to the user's


@dataclass(frozen=True)
class CodingAgent:
    """A program that `qwenlet launch` knows how to point at a server."""

    program: str
    package: str  # on npm
    settings: Callable[[AgentModel, Sequence[str], Path], AgentSettings]  # from the user's arguments and a new folder


def _codex(served: AgentModel, arguments: Sequence[str], folder: Path) -> AgentSettings:
    provider = f"model_providers.{PROVIDER}"
    settings = {
        "model": served.name,
        "model_provider": PROVIDER,
        "model_context_window": served.context,
        f"{provider}.name": PROVIDER,
        f"{provider}.base_url": f"{served.url}/v1",
        f"{provider}.wire_api": "responses",
        f"{provider}.env_key": KEY_VARIABLE,
        "web_search": "disabled",
        "analytics.enabled": False,
    }
    flags = []
    for name, value in settings.items():
        flags += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]
    return AgentSettings([*flags, *arguments], {})


def _claude(served: AgentModel, arguments: Sequence[str], folder: Path) -> AgentSettings:
    environment = {
        "ANTHROPIC_BASE_URL": served.url,
        "ANTHROPIC_AUTH_TOKEN": served.api_key,
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_MODEL": served.name,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": served.name,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": served.name,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": served.name,
        "CLAUDE_CODE_SUBAGENT_MODEL": served.name,
        "CLAUDE_CODE_USE_BEDROCK": "",
        "CLAUDE_CODE_USE_FOUNDRY": "",
        "CLAUDE_CODE_USE_VERTEX": "",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(served.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(served.max_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ENABLE_TOOL_SEARCH": "true",  # it is off for other servers than Anthropic's, which makes the prompt far longer
        "CLAUDE_CODE_EXTRA_BODY": os.environ.get("CLAUDE_CODE_EXTRA_BODY") or json.dumps(served.sampling),
        "API_TIMEOUT_MS": PATIENCE_MILLISECONDS,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": PATIENCE_MILLISECONDS,
        "CLAUDE_ENABLE_STREAM_WATCHDOG": "0",  # it ends a stream that has only keep-alives, as in a prefill
    }
    if not served.can_think:
        environment["MAX_THINKING_TOKENS"] = "0"
    # `env` in the user's settings wins over the process's, and only --settings wins over that.
    settings = _write(folder / "settings.json", json.dumps({"env": environment}))
    return AgentSettings(["--settings", settings, "--model", served.name, *arguments], environment)


def _opencode(served: AgentModel, arguments: Sequence[str], folder: Path) -> AgentSettings:
    model = {
        "name": served.name,
        "tool_call": True,
        "reasoning": served.can_think,
        "modalities": {"input": served.inputs, "output": ["text"]},
        "limit": {"context": served.context, "output": served.max_tokens},
        "options": served.sampling,
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": PROVIDER,
        "env": [KEY_VARIABLE],
        "options": {"baseURL": f"{served.url}/v1", "timeout": False},
        "models": {served.name: model},
    }
    config = {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        "model": f"{PROVIDER}/{served.name}",
        "small_model": f"{PROVIDER}/{served.name}",  # it writes the titles, and would be a hosted one
    }
    return AgentSettings(
        arguments, {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    )


def _qwen_code(served: AgentModel, arguments: Sequence[str], folder: Path) -> AgentSettings:
    generation = {
        "contextWindowSize": served.context,
        "modalities": {"image": served.sees_images},
        "samplingParams": {**served.sampling, "max_tokens": served.max_tokens},
    }
    defaults = {"model": {"generationConfig": generation}, "privacy": {"usageStatisticsEnabled": False}}
    environment = {
        "OPENAI_API_KEY": served.api_key,
        "OPENAI_BASE_URL": f"{served.url}/v1",
        "OPENAI_MODEL": served.name,
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH": _write(folder / "defaults.json", json.dumps(defaults)),
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(served.max_tokens),
        "QWEN_CODE_API_TIMEOUT_MS": PATIENCE_MILLISECONDS,
        "QWEN_STREAM_IDLE_TIMEOUT_MS": "0",  # it does not count keep-alives
        "QWEN_STREAM_MAX_LIFETIME_MS": "0",
    }
    flags = ["--auth-type", "openai", "--model", served.name, "--openai-base-url", f"{served.url}/v1"]
    return AgentSettings([*flags, *arguments], environment)


def _pi(served: AgentModel, arguments: Sequence[str], folder: Path) -> AgentSettings:
    model = {
        "id": served.name,
        "name": served.name,
        "reasoning": served.can_think,
        "thinkingLevelMap": {"off": "none"},
        "input": served.inputs,
        "contextWindow": served.context,
        "maxTokens": served.max_tokens,
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
    }
    provider = {"baseUrl": f"{served.url}/v1", "api": "openai-completions", "models": [model]}
    script = f"""
const provider = {json.dumps(provider)};
const sampling = {json.dumps(served.sampling)};
export default (pi) => {{
  pi.registerProvider("{PROVIDER}", {{ ...provider, apiKey: process.env.{KEY_VARIABLE} }});
  // The pi that npm installs for Node 20 ignores a model's samplingParams.
  pi.on("before_provider_request", ({{ payload }}) =>
    payload.model === provider.models[0].id ? {{ ...payload, ...sampling }} : undefined);
}};
"""
    extension = _write(folder / "provider.js", script)
    return AgentSettings(["--extension", extension, "--provider", PROVIDER, "--model", served.name, *arguments], {})


def _write(path: Path, text: str) -> str:
    path.write_text(text, encoding="utf-8")
    return str(path)


AGENTS = {
    "codex": CodingAgent("codex", "@openai/codex", _codex),
    "claude": CodingAgent("claude", "@anthropic-ai/claude-code", _claude),
    "opencode": CodingAgent("opencode", "opencode-ai", _opencode),
    "qwen-code": CodingAgent("qwen", "@qwen-code/qwen-code", _qwen_code),
    "pi": CodingAgent("pi", "@earendil-works/pi-coding-agent", _pi),
}


def require_agent(name: str) -> str:
    """Returns the path of an agent's program, or says how to install it."""
    if name not in AGENTS:
        raise RequestError(f"The agent must be one of {', '.join(AGENTS)}, not {name!r:.40}.")
    agent = AGENTS[name]
    program = shutil.which(agent.program)
    if not program:
        raise Error(f"{agent.program} is not on the PATH. Install it with: npm install -g {agent.package}")
    return program


def run_agent(name: str, served: AgentModel, arguments: Sequence[str]) -> int:
    """Runs an agent in this terminal with the user's own arguments, and returns its status as a shell would."""
    notice("Running %s with %s at %s, with a context of %d tokens.", name, served.name, served.url, served.context)
    if served.context < ROOMY_CONTEXT:
        notice("An agent's instructions may not fit that. Raise --context to %d or more.", ROOMY_CONTEXT)
    with tempfile.TemporaryDirectory(prefix="qwenlet-launch-") as folder:
        settings = AGENTS[name].settings(served, arguments, Path(folder))
        return _run([require_agent(name), *settings.arguments], _environment(served, settings))


def is_loopback(url: str) -> bool:
    """Whether a URL names this machine, so that no proxy should be asked for it."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _environment(served: AgentModel, settings: AgentSettings) -> dict[str, str]:
    """The user's environment with the agent's settings. A proxy must not get the requests for this machine."""
    environment = {**os.environ, KEY_VARIABLE: served.api_key, **settings.environment}
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if is_loopback(served.url) and direct != "*":
        hosts = f"{direct},{urlsplit(served.url).hostname}".lstrip(",")
        environment |= {"no_proxy": hosts, "NO_PROXY": hosts}
    return environment


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    with subprocess.Popen(command, env=environment) as agent:
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the agent gets Ctrl-C too, and decides what it means
        try:
            status = agent.wait()
        finally:
            agent.terminate()
            signal.signal(signal.SIGINT, before)
    return 128 - status if status < 0 else status
