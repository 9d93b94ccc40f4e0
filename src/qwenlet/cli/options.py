"""Flags that several commands share. Each function declares a group, and its docstring is the heading in --help."""

import copy
import functools
import inspect
import math
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.models import OptionInfo

Command = Callable[..., None]
Group = Command | Sequence["Group"]

MODEL_HELP = "0.8b, 2b, 4b, 9b, smollm2, smollm3, a Hub repo, repo:Q4_K_M, a preset, a folder or a GGUF file."

ModelName = Annotated[str, Option("--model", "-m", help=MODEL_HELP)]
Quant = Annotated[str | None, Option(help="q8_0, q6_k, q5_k_m, q4_k_m, q4_0, or none for the stored precision.")]
Source = Annotated[str | None, Option(help="Where to download from: huggingface or modelscope.")]
System = Annotated[str | None, Option(help="Instructions for the model, or @FILE.")]
Threads = Annotated[int | None, Option(help="Threads for the arithmetic. Default: one per physical core.")]
AdapterFolder = Annotated[Path | None, Option(help="The folder of a LoRA adapter in PEFT's format.")]
Context = Annotated[int | None, Option(help="The most tokens in a conversation. Past 262144, YaRN is used.")]
KvCache = Annotated[str | None, Option(help="The KV cache's type: f16 (the default), q8 for half the memory, or f32.")]
Mmproj = Annotated[Path | None, Option(help="The vision tower's file. Default: the one beside the model.")]
Stop = Annotated[list[str] | None, Option(help="End the answer at this text. Repeatable.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
DocumentMode = Annotated[
    str | None,
    Option("--as", metavar="MODE", help="Give a document's pages as text, pictures or both. Default: auto, by page."),
]
Encoding = Annotated[str | None, Option(help="The encoding of text files, such as cp1250. Default: detected.")]


def parse_size(text: str | int) -> int:
    """Reads a number of bytes such as 500MB or 4GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b?", str(text).strip().lower())
    if not match:
        raise typer.BadParameter("give a size such as 500MB or 4GB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    return int(float(number) * math.pow(base, " kmgt".index(prefix or " ")))


def name_flag(
    model: Annotated[
        str | None, Option("--model", "-m", help=f"{MODEL_HELP} Default: 4b, or the adapter's base.")
    ] = None,
) -> None:
    """Model"""


def loading_flags(
    quant: Quant = None,
    threads: Threads = None,
    context: Context = None,
    kv_cache: KvCache = None,
    device: Annotated[str | None, Option(help="auto (the default), cpu, cuda, mlx or mps.")] = None,
    source: Source = None,
) -> None:
    """Model"""


def file_flags(
    file_template: Annotated[bool, Option("--file-template", help="Use the model file's own chat template.")] = False,
    adapter: AdapterFolder = None,
    mmproj: Mmproj = None,
    exact_vision: Annotated[
        bool, Option("--exact-vision", help="Run the vision tower in full precision, which is slower.")
    ] = False,
) -> None:
    """Model"""


def cache_flags(
    speculate: Annotated[bool, Option(help="Draft tokens ahead and verify them, whenever that is faster.")] = True,
    prefix_cache: Annotated[bool, Option(help="Skip the prefill of what earlier prompts began with.")] = True,
    cache_memory: Annotated[
        int | None, Option(parser=parse_size, metavar="SIZE", help="Memory for the KV cache and cached prefixes.")
    ] = None,
    cache_dir: Annotated[Path | None, Option(help="Keep prefixes here between runs. It holds private text.")] = None,
    cache_dir_size: Annotated[
        int | None, Option(parser=parse_size, metavar="SIZE", help="The most to keep in --cache-dir. Default: 10GB.")
    ] = None,
    cache_openings: Annotated[
        bool, Option("--cache-openings", help="Keep only system texts and tools in --cache-dir, and no conversation.")
    ] = False,
) -> None:
    """Speed and memory"""


def stream_flags(max_streams: Annotated[int, Option(min=1, help="Replies generated at once.")] = 16) -> None:
    """Speed and memory"""


def thinking_flags(
    think: Annotated[
        bool | None, Option("--think/--no-think", help="Reason before answering. Default: on for 4b, 9b and smollm3.")
    ] = None,
    think_budget: Annotated[int | None, Option(help="The most tokens of reasoning; -1 for no limit.")] = None,
) -> None:
    """Reply"""


def length_flags(
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply, reasoning included.")] = None,
    loop_guard: Annotated[
        bool | None, Option("--loop-guard/--no-loop-guard", help="End an answer that repeats itself. Default: on.")
    ] = None,
) -> None:
    """Reply"""


def answer_flags(
    stop: Stop = None,
    schema: Annotated[
        str | None,
        Option(help="What the answer must fit: a JSON Schema, its file, or fields as in 'supplier, total float'."),
    ] = None,
) -> None:
    """Reply"""


def sampling_flags(
    temperature: Annotated[float | None, Option(help="How random the choice is; 0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(help="Sample among the tokens that hold this much probability.")] = None,
    min_p: Annotated[float | None, Option(help="Skip tokens less likely than this share of the best.")] = None,
    presence_penalty: Annotated[
        float | None, Option(help="Subtracted from the logit of each token that was generated already.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(help="Subtracted from a token's logit for each time that it was generated.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Divides the logit of each token that was generated already.")
    ] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Sampling (by default as the model's publisher advises)"""


def media_flags(
    image_tokens: Annotated[int | None, Option(help="The most tokens for an image or a page. Default: 1024.")] = None,
    video_tokens: Annotated[int | None, Option(help="The most tokens for a whole video. Default: 4096.")] = None,
    video_fps: Annotated[float | None, Option(help="Frames to take per second of video. Default: 2.")] = None,
    document_mode: DocumentMode = None,
    encoding: Encoding = None,
) -> None:
    """Images, video and documents"""


model_flags = (name_flag, loading_flags)
engine_flags = (file_flags, cache_flags)
default_flags = (thinking_flags, media_flags)
reply_flags = (default_flags, length_flags, answer_flags, sampling_flags)


def with_flags(**groups: Sequence[Group]) -> Callable[[Command], Command]:
    """Adds groups of flags to a command. For each keyword, the command gets a dict of the flags that have a value."""
    flags = {keyword: list(_parameters(members)) for keyword, members in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            gathered = {}
            for keyword, parameters in flags.items():
                values = {parameter.name: given.pop(parameter.name) for parameter in parameters}
                gathered[keyword] = {name: value for name, value in values.items() if value is not None}
            command(**given, **gathered)

        everything = [p for p in inspect.signature(command).parameters.values() if p.name not in flags]
        for parameters in flags.values():
            everything += parameters
        wrapper.__signature__ = inspect.Signature(everything)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in everything}
        return wrapper

    return decorate


def _parameters(groups: Sequence[Group]) -> Iterator[inspect.Parameter]:
    for group in groups:
        if isinstance(group, Sequence):
            yield from _parameters(group)
        else:
            for parameter in inspect.signature(group).parameters.values():
                yield _under_heading(parameter, inspect.getdoc(group))


def _under_heading(parameter: inspect.Parameter, heading: str | None) -> inspect.Parameter:
    """The same flag under this heading, unless it names one of its own."""
    kind, option = typing.get_args(parameter.annotation) or (parameter.annotation, None)
    if not isinstance(option, OptionInfo) or option.rich_help_panel:
        return parameter
    option = copy.copy(option)
    option.rich_help_panel = heading
    return parameter.replace(annotation=Annotated[kind, option])
