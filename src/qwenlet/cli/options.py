"""Flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

Command = Callable[..., None]

ModelName = Annotated[
    str, Option("--model", "-m", help="0.8b, 2b, 4b, 9b, smollm2, a Hub repo, repo:Q4_K_M, a folder or a GGUF file.")
]
Quant = Annotated[str | None, Option(help="q8_0, q6_k, q5_k_m, q4_k_m, q4_0, or none for the stored precision.")]
Source = Annotated[str | None, Option(help="Where to download from: huggingface or modelscope.")]
System = Annotated[str | None, Option(help="Instructions for the model, or @FILE.")]
Media = Annotated[list[str] | None, Option(help="A column that names files to attach, or none. Repeatable.")]
Threads = Annotated[int | None, Option(help="Default: one per physical core.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b?", text.strip().lower())):
        raise typer.BadParameter("give a size such as 500MB or 4GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def loading_flags(
    quant: Quant = None,
    threads: Threads = None,
    context: Annotated[int | None, Option(help="The most tokens in a conversation. Past 262144, YaRN is used.")] = None,
    kv_cache: Annotated[str | None, Option(help="f16 (the default), q8 for half the memory, or f32.")] = None,
    device: Annotated[str | None, Option(help="auto (the default), cpu, cuda or mps.")] = None,
    source: Source = None,
) -> None: ...


def _name_flag(model: ModelName = "4b") -> None: ...


model_flags = (_name_flag, loading_flags)


def engine_flags(
    speculate: Annotated[bool, Option(help="Guess tokens ahead when that is faster.")] = True,
    prefix_cache: Annotated[bool, Option(help="Reuse what earlier prompts have read.")] = True,
    cache_memory: Annotated[
        int | None, Option(parser=parse_size, metavar="SIZE", help="Memory for conversations and cached prefixes.")
    ] = None,
    cache_dir: Annotated[Path | None, Option(help="Keep prefixes here between runs. It holds private text.")] = None,
    cache_dir_size: Annotated[
        int | None, Option(parser=parse_size, metavar="SIZE", help="The most to keep there. Default: 10GB.")
    ] = None,
    file_template: Annotated[bool, Option("--file-template", help="Use the model file's own chat template.")] = False,
    adapter: Annotated[Path | None, Option(help="The folder of a LoRA adapter in PEFT's format.")] = None,
    mmproj: Annotated[Path | None, Option(help="The vision file. One beside the model is found.")] = None,
) -> None: ...


def default_flags(
    think: Annotated[bool | None, Option("--think/--no-think", help="Default: on for 4b and 9b.")] = None,
    think_budget: Annotated[int | None, Option(help="The most tokens of reasoning; -1 for no limit.")] = None,
    image_tokens: Annotated[int | None, Option(help="The most tokens for an image or a page. Default: 1024.")] = None,
    video_tokens: Annotated[int | None, Option(help="The most tokens for a whole video. Default: 4096.")] = None,
    video_fps: Annotated[float | None, Option(help="Frames to take per second of video. Default: 2.")] = None,
) -> None: ...


def reply_flags(
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply, reasoning included.")] = None,
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(help="Sample among the tokens that hold this much probability.")] = None,
    min_p: Annotated[float | None, Option(help="Skip tokens less likely than this share of the best.")] = None,
    presence_penalty: Annotated[float | None, Option(help="Subtracted from tokens already written.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="The same, for each time written.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Divides the scores of tokens already written.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End the answer at this text. Repeatable.")] = None,
    schema: Annotated[str | None, Option(help="A JSON Schema, or its file, that the answer must fit.")] = None,
) -> None: ...


def stream_flags(max_streams: Annotated[int, Option(min=1, help="Replies generated at once.")] = 16) -> None: ...


def with_flags(**groups: list[Command]) -> Callable[[Command], Command]:
    """Adds the flags of some functions to a command, which gets those that are set as one dict per keyword."""
    flags = {
        key: [p for group in made for p in inspect.signature(group).parameters.values()] for key, made in groups.items()
    }

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            for key, parameters in flags.items():
                given[key] = {p.name: value for p in parameters if (value := given.pop(p.name)) is not None}
            command(**given)

        own = [p for p in inspect.signature(command).parameters.values() if p.name not in flags]
        everything = [*own, *(p for parameters in flags.values() for p in parameters)]
        wrapper.__signature__ = inspect.Signature(everything)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in everything}
        return wrapper

    return decorate
