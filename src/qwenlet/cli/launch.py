"""`qwenlet launch`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qwenlet.agent.coding_agents import AGENTS, KEY_VARIABLE, USUAL_URL, require_agent, run_agent
from qwenlet.agent.signals import exiting_on_termination
from qwenlet.cli.options import MODEL_HELP, AdapterFolder, loading_flags, thinking_flags, with_flags
from qwenlet.core.errors import RequestError

RUNNING = "A server that is already running"


def _more_server_flags(
    adapter: AdapterFolder = None,
    cache_dir: Annotated[
        Path | None, Option(help="Keep all prefixes here, not just the agent's opening. It holds private text.")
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
    from qwenlet.agent.coding_server import as_flags, server_for_agent

    require_agent(agent)
    flags = as_flags(server_settings)
    if url and flags:
        flag = flags[0].partition("=")[0]
        raise RequestError(f"{flag} is for a server that launch starts. Leave out either it or --url.")
    with exiting_on_termination(), server_for_agent(url, api_key, model, flags) as served:
        status = run_agent(agent, served, arguments or [])
    raise typer.Exit(status)
