"""From a model's name to its files on this machine."""

import re
from collections.abc import Iterable
from pathlib import Path

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.gguf_file import part_names
from qwenlet.checkpoint.gguf_model import open_gguf
from qwenlet.checkpoint.hub import REPO_NAME, NoSuchRepo, Repo
from qwenlet.checkpoint.safetensors_model import INDEX, SIDE_FILES, open_safetensors, read_architecture, shard_names
from qwenlet.core.errors import ModelError

DEFAULT_MODEL = "4b"
SIZES = {"0.8b": "Q8_0", "2b": "Q8_0", "4b": "Q4_K_M", "9b": "Q4_K_M"}  # the small ones lose most at 4 bits
ALIASES = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def open_checkpoint(path: Path) -> Checkpoint:
    return open_safetensors(path) if path.is_dir() else open_gguf(path)


def locate(name: str, quant: str | None = None, source: str | None = None, update: bool = False) -> Path:
    """A GGUF file or a folder of safetensors. The network is used only for what is not here, or with `update`."""
    repo_name, _, tag = ALIASES.get(name.lower(), name).partition(":")
    if (size := repo_name.lower()) in SIZES:
        if quant == "none" and not tag:
            return _from_repos([Repo(original_name(size), source)], "", None, update)
        repos = [Repo(f"unsloth/Qwen3.5-{size.upper()}{kind}-GGUF", source) for kind in ("-MTP", "")]
        return _from_repos(repos, tag or quant or SIZES[size], None, update)
    if name and name.lower() not in ALIASES and (path := _existing(name)):
        return _in_folder(path, quant) if path.is_dir() else path.parent if path.suffix == ".safetensors" else path
    if REPO_NAME.fullmatch(repo_name) and not repo_name.lower().endswith((".gguf", ".safetensors")):
        return _from_repos([Repo(repo_name, source)], tag, quant, update)
    raise ModelError(
        f"There is no model {name!r}. Name a size ({', '.join(SIZES)}), {', '.join(ALIASES)}, a Hub repo such as "
        "Qwen/Qwen3.5-4B, or the path of a GGUF file or a model folder."
    )


def original_name(name: str) -> str:
    """As transformers would know it. For work that needs full precision, a size means the release's safetensors."""
    return f"Qwen/Qwen3.5-{name.upper()}" if name.lower() in SIZES else ALIASES.get(name.lower(), name)


def locate_original(name: str, source: str | None = None) -> Path:
    return locate(original_name(name), None, source)


def _existing(name: str) -> Path | None:
    try:
        return path if (path := Path(name).expanduser()).exists() else None
    except (OSError, RuntimeError, ValueError):
        return None


def gguf_models(names: Iterable[str]) -> list[str]:
    """The files that start a model: no vision towers, lone MTP heads or later parts."""
    return sorted(
        name
        for name in names
        if name.endswith(".gguf") and part_names(name)[0] == name and not re.search(r"mmproj|imatrix|(^|/)mtp-", name)
    )


def _choose(where: object, names: list[str], tag: str | None) -> str:
    if not tag and len(names) == 1:
        return names[0]
    for wanted in [tag] if tag else ["Q4_K_M", "Q8_0"]:
        pattern = re.compile(
            rf"(^|[-._/]){re.escape(wanted.removesuffix('.gguf'))}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE
        )
        if matches := [name for name in names if pattern.search(name)]:
            return min(matches, key=len)
    raise ModelError(f"{where} has no {tag or 'Q4_K_M or Q8_0'} file. It has: {', '.join(names) or 'no GGUF model'}.")


def _in_folder(folder: Path, quant: str | None) -> Path:
    names = gguf_models(path.name for path in folder.glob("*.gguf"))
    if names and not any(folder.glob("*.safetensors")):
        return folder / _choose(folder, names, quant)
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} has no config.json and no GGUF file. Name the folder that holds the model.")
    return folder


def _from_repos(repos: list[Repo], tag: str, quant: str | None, update: bool) -> Path:
    """Takes the first repo that has the model, and before that, one that has it here already."""
    failures: list[Exception] = []
    for repo in [] if update else repos:
        try:
            return _gather(repo, tag, quant, fetch=False)
        except (FileNotFoundError, ModelError):
            continue
    for repo in repos:
        try:
            repo.refresh()
            path = _gather(repo, tag, quant, fetch=True)
        except (NoSuchRepo, ModelError) as error:
            failures.append(error)
        else:
            repo.save_listing()
            return path
    raise failures[-1]


def _gather(repo: Repo, tag: str, quant: str | None, fetch: bool) -> Path:
    def need(names: Iterable[str]) -> None:
        for name in names:
            if fetch:
                repo.fetch(name)
            elif not repo.has(name):
                raise FileNotFoundError(name)

    if tag or not (INDEX in repo.files or "model.safetensors" in repo.files):
        first = _choose(repo.name, gguf_models(repo.files), tag or quant)
        need(part_names(first))
        return repo.folder / first
    need(["config.json"])
    read_architecture(repo.folder)  # before gigabytes are fetched
    need(name for name in (*SIDE_FILES, INDEX) if name in repo.files)
    need(["model.safetensors"] if "model.safetensors" in repo.files else shard_names(repo.folder))
    return repo.folder
