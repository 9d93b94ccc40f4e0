"""`qwenlet run`."""

import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import qwenlet
from qwenlet.agent.loop import DEFAULT_MAX_STEPS, RunnableTool, run_loop
from qwenlet.chat.reply import Reply
from qwenlet.cli.inputs import attachment, checked_options, pointing_to_ask, read_piped, text_or_file
from qwenlet.cli.options import AsJson, System, engine_flags, model_flags, reply_flags, with_flags
from qwenlet.cli.output import reply_json, show_converted, show_plainly
from qwenlet.cli.rows import DateOrder, checked_date_order
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json

TOOLS = "Tools"


@with_flags(settings=[*model_flags, engine_flags], options=[reply_flags])
def run(
    settings: dict[str, Any],
    options: dict[str, Any],
    prompt: Annotated[list[str] | None, Argument(help="Piped text goes before it.", show_default=False)] = None,
    system: System = None,
    image: Annotated[list[str] | None, Option(help="An image's path or URL. Repeatable.")] = None,
    video: Annotated[list[str] | None, Option(help="A video's path or URL. Repeatable.")] = None,
    file: Annotated[
        list[str] | None,
        Option(help="A document (PDF, Office, HTML, mail, text); a.pdf#1-3 takes some pages. Repeatable."),
    ] = None,
    date_order: DateOrder = None,
    as_json: AsJson = False,
    mcp: Annotated[
        Path | None,
        Option(metavar="FILE", help="Let the model use the servers in this mcpServers JSON.", rich_help_panel=TOOLS),
    ] = None,
    allow: Annotated[
        list[str] | None,
        Option(
            metavar="TOOL", help="Run this tool without asking; * is a wildcard. Repeatable.", rich_help_panel=TOOLS
        ),
    ] = None,
    max_steps: Annotated[
        int, Option(min=1, help="The most replies of the model on the way to one answer.", rich_help_panel=TOOLS)
    ] = DEFAULT_MAX_STEPS,
    mcp_timeout: Annotated[
        int, Option(min=1, max=86400, help="Seconds for a server to start, and for each call.", rich_help_panel=TOOLS)
    ] = 120,
) -> None:
    """Answer a prompt, or chat in the terminal when there is none."""
    from qwenlet.api import result_fitter, sampled_for_documents
    from qwenlet.chat.options import Options
    from qwenlet.jobs.prompts.format import RowFormat
    from qwenlet.jobs.typed import TypedFields

    options = checked_options(options)
    typed = TypedFields(RowFormat(options=Options.of(options), date_order=checked_date_order(date_order)))
    if typed.has_any:
        options["schema"] = typed.options.answer_schema
    if prompt and "model" not in settings:
        _refuse_a_model_as_the_prompt(prompt)
    instructions = [_preset_system(settings) if system is None else text_or_file(system)]
    sources = {"file": file, "image": image, "video": video}
    attached = [attachment(kind, source) for kind, given in sources.items() for source in given or ()]
    texts = [read_piped(options.get("encoding")), " ".join(prompt or ())]
    text = "\n\n".join(part for part in texts if part.strip())
    interactive = not prompt and sys.stdin and sys.stdin.isatty()
    if not (text or attached or interactive):
        raise RequestError('There is no prompt. Give one, as in qwenlet run "Hello", or pipe text in.')
    if allow and not mcp:
        raise RequestError("--allow names tools of MCP servers. Add --mcp FILE.")

    with ExitStack() as stack:
        tools: list[RunnableTool] = []
        if mcp:  # before the model, so that a fault in the file does not wait for a download
            from qwenlet.cli.tools import supervised_tools

            offered = stack.enter_context(supervised_tools(mcp, allow or (), mcp_timeout))
            tools = offered.tools
            instructions += offered.instructions
        system = "\n\n".join(filter(None, instructions))
        opening: list[Json] = [{"role": "system", "content": system}] if system else []
        model = stack.enter_context(qwenlet.load(**settings))
        if interactive:
            from qwenlet.cli.terminal import TerminalChat

            TerminalChat(model, opening, tools, max_steps, options, typed).run(attached)
            return
        messages = [*opening, {"role": "user", "content": [*attached, text]}]
        options = sampled_for_documents(model, messages, options)
        with pointing_to_ask(file or ()):
            ask = partial(_streamed, model, as_json or typed.has_any)
            reply = run_loop(ask, messages, tools, max_steps, options, result_fitter(model))
    reply = show_converted(typed, messages, reply, as_json)
    if as_json:
        print(reply_json(reply), flush=True)
    if reply.schema_error:
        raise Error(reply.schema_error)
    if reply.finish_reason == "tool_calls":
        raise Error(f"The model has no answer at the limit of --max-steps {max_steps}. Raise it, or ask for less.")


def _refuse_a_model_as_the_prompt(words: list[str]) -> None:
    """Ollama takes the model where qwenlet takes the prompt. That habit must not start a download of the default."""
    from qwenlet.hub.locate import is_meant_as_a_model

    if is_meant_as_a_model(words[0], is_alone=len(words) == 1):
        raise RequestError(
            f"{words[0]} names a model, so write qwenlet run -m {words[0]}. To send it as a prompt, add -m 4b."
        )


def _preset_system(settings: dict[str, Any]) -> str | None:
    """A preset's system text, which the instructions of MCP servers must join and not replace."""
    from qwenlet.hub.locate import named_preset

    preset = named_preset(settings["model"]) if "model" in settings else None
    return preset.system if preset else None


def _streamed(model: "qwenlet.Model", quietly: bool, messages: list[Json], tools: list[Json], **options: Any) -> Reply:
    """Shows one reply as it comes. If `quietly`, stdout gets none of it."""
    with closing(model.stream(messages, tools, **options)) as events:
        return show_plainly(events, quietly)
