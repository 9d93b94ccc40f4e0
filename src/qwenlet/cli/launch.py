"""`qwenlet launch`."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from typer import Argument, Option

from qwenlet.cli.agents.setups import AGENTS, KEY_VARIABLE, Setup, Target
from qwenlet.cli.options import MODEL_HELP, loading_flags, thinking_flags, with_flags
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.report import notice

USUAL_URL = "http://127.0.0.1:8080"
ROOMY_CONTEXT = 32_768  # an agent's instructions and tools alone take up to about half of this
RUNNING = "A server that is already running"


def _more_server_flags(
    adapter: Annotated[Path | None, Option(help="The folder of a LoRA adapter in PEFT's format.")] = None,
    cache_dir: Annotated[
        Path | None, Option(help="Keep prefixes here, so that the next run starts quickly. It holds private text.")
    ] = None,
) -> None:
    """Model"""


@with_flags(server_settings=[loading_flags, _more_server_flags, thinking_flags])
def launch(
    server_settings: dict[str, Any],
    agent: Annotated[str, Argument(help=f"One of {', '.join(AGENTS)}.")],
    arguments: Annotated[
        list[str] | None, Argument(help="The agent's own arguments. Put -- before any that launch would take.")
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", "-m", help=f"{MODEL_HELP} Default: the running server's, or 4b.", rich_help_panel="Model"),
    ] = None,
    url: Annotated[
        str | None, Option(help=f"Its address. Default: {USUAL_URL}, if it has the model.", rich_help_panel=RUNNING)
    ] = None,
    api_key: Annotated[str | None, Option(envvar=KEY_VARIABLE, help="Its key.", rich_help_panel=RUNNING)] = None,
) -> None:
    """Run a coding agent against a local model, without changing the agent's own configuration.

    If no server has the model, one is started, and stopped when the agent ends.
    """
    from qwenlet.cli.agents import servers

    if agent not in AGENTS:
        raise RequestError(f"The agent must be one of {', '.join(AGENTS)}, not {agent!r:.40}.")
    chosen = AGENTS[agent]
    program = shutil.which(chosen.program)
    if not program:
        raise Error(f"{chosen.program} is not on the PATH. Install it with: npm install -g {chosen.package}")
    with ExitStack() as cleanup:
        cleanup.enter_context(_exiting_on_termination())
        target = _running_server(url, api_key, model, server_settings)
        if not target:
            target, log_path = cleanup.enter_context(servers.started(_as_flags(server_settings | {"model": model})))
            notice("Started a server, whose log is %s.", log_path)
        notice(
            "Running %s with %s at %s, with a context of %d tokens.", agent, target.model, target.url, target.context
        )
        if target.context < ROOMY_CONTEXT:
            notice("An agent's instructions may not fit that. Raise --context to %d or more.", ROOMY_CONTEXT)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="qwenlet-launch-"))
        setup = chosen.setup(target, arguments or [], Path(folder))
        status = _run([program, *setup.arguments], _environment(target, setup))
    raise typer.Exit(status)


def _running_server(
    url: str | None, api_key: str | None, model: str | None, settings: Mapping[str, Any]
) -> Target | None:
    """The server that was named, or the usual one if it will do. Settings for a server ask for a new one."""
    from qwenlet.cli.agents import servers

    if url and settings:
        flag = _as_flags(settings)[0].partition("=")[0]
        raise RequestError(f"{flag} is for a server that launch starts. Leave out either it or --url.")
    if url:
        return servers.find(url, api_key, model)
    if settings:
        return None
    try:
        return servers.find(USUAL_URL, api_key, model)
    except servers.NoServer:
        return None
    except servers.Unavailable:
        notice("The server at %s lacks the model or needs an --api-key, so launch starts another.", USUAL_URL)
        return None


def _as_flags(settings: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            flags.append(f"--{flag}={value}")
    return flags


def _environment(target: Target, setup: Setup) -> dict[str, str]:
    """The user's environment with the agent's settings. A proxy must not get the requests for this machine."""
    from qwenlet.cli.agents.servers import is_loopback

    environment = {**os.environ, KEY_VARIABLE: target.api_key, **setup.environment}
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if is_loopback(target.url) and direct != "*":
        hosts = f"{direct},{urlsplit(target.url).hostname}".lstrip(",")
        environment |= {"no_proxy": hosts, "NO_PROXY": hosts}
    return environment


@contextmanager
def _exiting_on_termination() -> Iterator[None]:
    """Turns SIGTERM and a closed terminal into an exit, so that the agent and the server are stopped on the way out."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {number: signal.signal(number, lambda received, _: sys.exit(128 + received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs the agent in this terminal, and returns its status as a shell would."""
    with subprocess.Popen(command, env=environment) as agent:
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the agent gets Ctrl-C too, and decides what it means
        try:
            status = agent.wait()
        finally:
            agent.terminate()
            signal.signal(signal.SIGINT, before)
    return 128 - status if status < 0 else status
