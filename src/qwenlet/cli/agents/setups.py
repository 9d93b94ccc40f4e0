"""Points each coding agent at a server for one run, by flags, variables and temporary files. Its own settings stay."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

PROVIDER = "qwenlet"
KEY_VARIABLE = "QWENLET_API_KEY"
LONGEST_REPLY_TOKENS = 32_000
PATIENCE_MILLISECONDS = str(3_600_000)  # a CPU takes minutes over an agent's first prompt


@dataclass(frozen=True)
class Target:
    """The model that an agent is to use."""

    url: str  # without /v1
    api_key: str
    model: str
    context: int
    sees_images: bool
    can_think: bool

    @property
    def max_tokens(self) -> int:
        """Agents keep this much of the context free for a reply."""
        return min(LONGEST_REPLY_TOKENS, self.context // 4)

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.sees_images else ["text"]


@dataclass(frozen=True)
class Setup:
    """How to run an agent."""

    arguments: Sequence[str]  # with the user's own
    environment: Mapping[str, str]  # added to the user's


@dataclass(frozen=True)
class Agent:
    program: str
    package: str  # on npm
    setup: Callable[[Target, Sequence[str], Path], Setup]  # from the user's arguments and a folder for its files


def _codex(target: Target, arguments: Sequence[str], folder: Path) -> Setup:
    provider = f"model_providers.{PROVIDER}"
    settings = {
        "model": target.model,
        "model_provider": PROVIDER,
        "model_context_window": target.context,
        f"{provider}.name": PROVIDER,
        f"{provider}.base_url": f"{target.url}/v1",
        f"{provider}.wire_api": "responses",
        f"{provider}.env_key": KEY_VARIABLE,
        "web_search": "disabled",
        "analytics.enabled": False,
    }
    flags = []
    for name, value in settings.items():
        flags += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]
    return Setup([*flags, *arguments], {})


def _claude(target: Target, arguments: Sequence[str], folder: Path) -> Setup:
    environment = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.api_key,
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_MODEL": target.model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": target.model,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": target.model,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": target.model,
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_USE_BEDROCK": "",
        "CLAUDE_CODE_USE_FOUNDRY": "",
        "CLAUDE_CODE_USE_VERTEX": "",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.max_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ENABLE_TOOL_SEARCH": "true",  # it is off for other servers than Anthropic's, which makes the prompt far longer
        "API_TIMEOUT_MS": PATIENCE_MILLISECONDS,
    }
    # `env` in the user's settings wins over the process's, and only --settings wins over that.
    settings = _write(folder / "settings.json", json.dumps({"env": environment}))
    return Setup(["--settings", settings, "--model", target.model, *arguments], environment)


def _opencode(target: Target, arguments: Sequence[str], folder: Path) -> Setup:
    model = {
        "name": target.model,
        "tool_call": True,
        "reasoning": target.can_think,
        "modalities": {"input": target.inputs, "output": ["text"]},
        "limit": {"context": target.context, "output": target.max_tokens},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": PROVIDER,
        "env": [KEY_VARIABLE],
        "options": {"baseURL": f"{target.url}/v1", "timeout": False},
        "models": {target.model: model},
    }
    config = {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        "model": f"{PROVIDER}/{target.model}",
        "small_model": f"{PROVIDER}/{target.model}",  # it writes the titles, and would be a hosted one
    }
    return Setup(arguments, {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"})


def _qwen_code(target: Target, arguments: Sequence[str], folder: Path) -> Setup:
    generation = {"contextWindowSize": target.context, "modalities": {"image": target.sees_images}}
    defaults = {"model": {"generationConfig": generation}, "privacy": {"usageStatisticsEnabled": False}}
    environment = {
        "OPENAI_API_KEY": target.api_key,
        "OPENAI_BASE_URL": f"{target.url}/v1",
        "OPENAI_MODEL": target.model,
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH": _write(folder / "defaults.json", json.dumps(defaults)),
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(target.max_tokens),
        "QWEN_CODE_API_TIMEOUT_MS": PATIENCE_MILLISECONDS,
        "QWEN_STREAM_IDLE_TIMEOUT_MS": "0",  # it does not count keep-alives
        "QWEN_STREAM_MAX_LIFETIME_MS": "0",
    }
    flags = ["--auth-type", "openai", "--model", target.model, "--openai-base-url", f"{target.url}/v1"]
    return Setup([*flags, *arguments], environment)


def _pi(target: Target, arguments: Sequence[str], folder: Path) -> Setup:
    model = {
        "id": target.model,
        "name": target.model,
        "reasoning": target.can_think,
        "thinkingLevelMap": {"off": "none"},
        "input": target.inputs,
        "contextWindow": target.context,
        "maxTokens": target.max_tokens,
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
    }
    provider = {"baseUrl": f"{target.url}/v1", "api": "openai-completions", "models": [model]}
    extension = _write(
        folder / "provider.js",
        f"const provider = {json.dumps(provider)};\n"
        f'export default (pi) => pi.registerProvider("{PROVIDER}", '
        f"{{ ...provider, apiKey: process.env.{KEY_VARIABLE} }});\n",
    )
    return Setup(["--extension", extension, "--provider", PROVIDER, "--model", target.model, *arguments], {})


def _write(path: Path, text: str) -> str:
    path.write_text(text, encoding="utf-8")
    return str(path)


AGENTS = {
    "codex": Agent("codex", "@openai/codex", _codex),
    "claude": Agent("claude", "@anthropic-ai/claude-code", _claude),
    "opencode": Agent("opencode", "opencode-ai", _opencode),
    "qwen-code": Agent("qwen", "@qwen-code/qwen-code", _qwen_code),
    "pi": Agent("pi", "@earendil-works/pi-coding-agent", _pi),
}
