"""From a model's name to its files on this machine."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.embedder import ENCODER_TYPES, foreign_embedder
from qwenlet.checkpoint.gguf_file import part_names, read_gguf
from qwenlet.checkpoint.gguf_model import open_gguf
from qwenlet.checkpoint.safetensors_config import ARCHITECTURES
from qwenlet.checkpoint.safetensors_model import INDEX, SIDE_FILES, open_safetensors, read_folder_config, read_json
from qwenlet.checkpoint.vision import holds_vision, read_vision
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.report import notice
from qwenlet.core.vision import VisionCheckpoint
from qwenlet.hub.names import ALIASES, SIZES, HubName, is_short_name, names_a_model, read_name, release_repo
from qwenlet.hub.presets import Preset, find_preset
from qwenlet.hub.repo import NoSuchRepo, OnProgress, RepoVersion
from qwenlet.hub.versions import (
    EMBEDDER_FILES,
    Repo,
    fetch_mmproj,
    gguf_models,
    has_safetensors,
    mmproj_names,
    require_still_here,
    version_of,
    weight_files,
)

USUAL_TAGS = ("Q4_K_M", "Q8_0")  # taken, in this order, when nothing picks among a repo's files
TYPE_IN_NAME = re.compile(r"(?:^|[-._])((?:UD-)?(?:I?Q\d\w*|BF16|F16|F32))(?:-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
MODEL_LIKE = re.compile(r"\S+\.gguf|[a-z][\w.-]*:(latest|[\d.]+[bm]\S*)|[a-z]+\d\.\d")  # gemma3:4b, llama3.2
FILE_TYPES = {2: "q4_0", 7: "q8_0", 15: "q4_k_m", 17: "q5_k_m", 18: "q6_k", 32: "bf16"}  # by general.file_type


@dataclass(frozen=True)
class PendingDownload:
    """Weights that are about to be fetched."""

    path: Path  # where they will be: a GGUF file, or a folder that already has its config.json
    size_bytes: int


@dataclass(frozen=True)
class DownloadOptions:
    """How to get a model's files from a hub."""

    update: bool = False  # ask the hub for changes, even if the model is here
    encoders: bool = False  # accept a model that only embeds or reranks
    before_download: Callable[[PendingDownload], object] | None = None  # may raise, to refuse it
    on_progress: OnProgress | None = None


IF_MISSING = DownloadOptions()


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads the headers of a folder of safetensors or of a GGUF file."""
    return open_safetensors(path) if path.is_dir() else open_gguf(path)


def open_vision(model: Path, mmproj: Path | None, text_width: int) -> VisionCheckpoint:
    """Opens the tower in `mmproj`, or else the model's own, which is downloaded if the model was."""
    require_still_here(model)
    return read_vision(model, mmproj, text_width, fetch_mmproj)


def has_vision(model: Path, mmproj: Path | None) -> bool:
    """Whether `open_vision` would find a tower to try. It downloads nothing."""
    version = version_of(model)
    return bool(mmproj or holds_vision(model) or (version and mmproj_names(version)))


def locate(
    name: str, quant: str | None = None, source: str | None = None, options: DownloadOptions = IF_MISSING
) -> Path:
    """Returns a model's GGUF file or its folder of safetensors. The network is used only for what is not here."""
    path = existing_path(name)
    if path:
        return locate_local(path, quant)
    wanted = read_name(name)
    if not wanted:
        raise ModelError(
            f"There is no model {name!r}. Name a size ({', '.join(SIZES)}), {', '.join(ALIASES)}, a Hub repo such as "
            "Qwen/Qwen3.5-4B, a preset, or the path of a GGUF file or a model folder."
        )
    return locate_on_hub(wanted, quant, source, options)


def locate_on_hub(wanted: HubName, quant: str | None, source: str | None, options: DownloadOptions) -> Path:
    """The same for a name that is not to be taken for a path."""
    wanted = with_quant(wanted, quant)
    repos = [Repo(repo, wanted.source or source) for repo in wanted.repos]
    if not options.update:
        for repo in repos:
            for version in repo.versions():
                with suppress(FileNotFoundError, ModelError):
                    return _gather(version, wanted.tag, quant, options)
    failures: list[Exception] = []
    for repo in repos:  # the first that has the model is taken
        try:
            with repo.updating() as (latest, others):
                path = _gather(latest, wanted.tag, quant, options, others)
                repo.retire(latest, path)
                return path
        except (NoSuchRepo, ModelError) as error:
            failures.append(error)
    raise failures[-1]


def locate_embedder(name: str, source: str | None = None) -> Path:
    """The same for a model that embeds or reranks."""
    preset = named_preset(name)
    if preset:
        name = preset.model
        source = source or preset.settings.get("source")
    return locate(name, None, source, DownloadOptions(encoders=True))


def locate_original(name: str, source: str | None = None) -> Path:
    """The same for work that needs full precision, where a size means the release's safetensors."""
    preset = named_preset(name)
    if preset and "adapter" in preset.settings:
        raise RequestError(f"The preset {preset.name} has an adapter. Name its model and that adapter instead.")
    if preset and not preset.is_only_a_name:
        notice("Of the preset %s only the weights are used here, and not its system text or settings.", preset.name)
    return locate(original_name(name), None, source)


def original_name(name: str) -> str:
    """A model's name as transformers would know it."""
    if preset := named_preset(name):
        name = preset.model
    wanted = None if existing_path(name) else read_name(name)
    if not wanted or wanted.tag or wanted.source == "modelscope":
        return name
    return release_repo(wanted.size) if wanted.size else wanted.repos[0]


def named_preset(name: str) -> Preset | None:
    """The preset that a user's name for a model means. Raises if the name is also the path of another model."""
    preset = find_preset(name)
    if not preset:
        return None
    path = existing_path(name)
    if path and _holds_another_model(path, preset):
        raise RequestError(f"{name} is both a preset and another model here. Write {name}:latest or ./{name}.")
    if preset.own_path and not preset.own_path.exists():
        raise ModelError(
            f"The preset {preset.name} is for {preset.model}, which is gone. Put it back, or create the preset again."
        )
    return preset


def is_meant_as_a_model(word: str, is_alone: bool) -> bool:
    """Whether the first word of a prompt is more likely a model's name. `TCP/IP` has a repo's form, but is not one."""
    if find_preset(word) or MODEL_LIKE.fullmatch(word):
        return True
    if path := existing_path(word):
        return path.is_dir() and any(file.suffix in (".gguf", ".safetensors") for file in path.glob("*.*"))
    is_plain_words = bool(re.fullmatch(r"[A-Za-z]+/[A-Za-z]+|\d+/\d+", word)) and not is_alone
    return names_a_model(word) and not is_plain_words


def with_quant(wanted: HubName, quant: str | None) -> HubName:
    """Settles which file a size means, when its name has no tag."""
    if not wanted.size or wanted.tag:
        return wanted
    if quant == "none":
        return HubName((release_repo(wanted.size),))
    return HubName(wanted.repos, quant or SIZES.get(wanted.size, USUAL_TAGS[0]))


def existing_path(name: str) -> Path | None:
    """The file or folder that a name means, if it means one."""
    if not name or is_short_name(name):
        return None
    with suppress(OSError, RuntimeError, ValueError):
        path = Path(name).expanduser()
        if path.exists():
            return path
    return None


def choose_gguf(where: object, names: list[str], tag: str | None) -> str:
    """The file that a tag picks. The shortest name wins, so that Q4_K_M does not pick UD-Q4_K_M."""
    if not tag and len(names) == 1:
        return names[0]
    for wanted in [tag] if tag else USUAL_TAGS:
        ending = re.escape(wanted.lower().removesuffix(".gguf"))
        matches = [name for name in names if re.search(rf"(^|[-._/]){ending}(-\d+-of-\d+)?\.gguf$", name, re.I)]
        if matches:
            return min(matches, key=len)
    if not (names or tag):
        raise ModelError(f"{where} has no model in safetensors or GGUF. Choose a repo that has one.")
    missing = tag or " or ".join(USUAL_TAGS)
    raise ModelError(f"{where} has no {missing} file. It has: {', '.join(names) or 'no GGUF model'}.")


def require_quant(file: Path, quant: str | None) -> Path:
    """Returns a GGUF file, unless `quant` asks for another type than it has."""
    if not _file_tag(quant):
        return file
    named = TYPE_IN_NAME.search(file.name)
    if named:
        own: str | None = named[1].lower().removeprefix("ud-")
    elif file.exists():
        own = FILE_TYPES.get(read_gguf(file).metadata.get("general.file_type", 0))
    else:
        own = None
    if own != quant:
        raise RequestError(
            f"{file.name} is not in {quant}, and a GGUF file runs as it is. Leave out --quant, or name the model's "
            "safetensors or a file of that type."
        )
    return file


def _holds_another_model(path: Path, preset: Preset) -> bool:
    own = preset.own_path.resolve() if preset.own_path else None
    if own and path.resolve() in (own, own.parent):
        return False
    return path.suffix == ".gguf" or (path / "config.json").exists() or any(path.glob("*.gguf"))


def _file_tag(quant: str | None) -> str | None:
    """`none` runs any file at its stored precision, so it picks none."""
    return None if quant == "none" else quant


def locate_local(path: Path, quant: str | None) -> Path:
    """The GGUF file or the folder of safetensors that a path means."""
    if not path.is_dir():
        return path.parent if path.suffix == ".safetensors" else require_quant(path, quant)
    names = gguf_models(file.name for file in path.glob("*.gguf"))
    if names and not any(path.glob("*.safetensors")):
        return path / choose_gguf(path, names, _file_tag(quant))
    if (path / "config.json").exists():
        return path
    if (path / "adapter_config.json").exists():
        raise ModelError(f"{path} holds an adapter, not a whole model. Name it with --adapter.")
    raise ModelError(f"{path} has no config.json and no GGUF file. Name the folder that holds the model.")


def _gather(
    version: RepoVersion,
    tag: str,
    quant: str | None,
    options: DownloadOptions,
    others: Sequence[RepoVersion] | None = None,
) -> Path:
    """Makes sure of a model's files. Without `others` to draw on, one that is missing raises FileNotFoundError.

    The weights come last, since a version counts as having the model from the moment that they are whole.
    """

    def need(names: Iterable[str]) -> None:
        for name in names:
            if others is not None:
                version.fetch(name, others, options.on_progress)
            elif not version.has(name):
                raise FileNotFoundError(name)

    if tag or not has_safetensors(version):
        first = choose_gguf(version.name, gguf_models(version.files), tag or _file_tag(quant))
        path = require_quant(version.folder / first, quant)
        weights = part_names(first)
        towers = [name for name in mmproj_names(version) if any(other.has(name) for other in others or ())]
    else:
        need(["config.json"])
        _check_kind(version, options.encoders)
        need(name for name in (*SIDE_FILES, INDEX) if name in version.files)
        if options.encoders:
            need(filter(EMBEDDER_FILES.fullmatch, version.files))
        path = version.folder
        weights = [file.name for file in weight_files(version, path)]
        towers = []
    if others is not None and options.before_download and not all(map(version.has, weights)):
        size_bytes = sum(version.files[name].size for name in weights if name in version.files)
        options.before_download(PendingDownload(path, size_bytes))
    need([*towers, *weights])  # a model that could see offline still can after an update
    return path


def _check_kind(version: RepoVersion, encoders: bool) -> None:
    """Refuses a model that cannot be run, before gigabytes of it are fetched."""
    model_type = str(read_json(version.folder / "config.json").get("model_type"))
    if encoders and model_type in ENCODER_TYPES:
        return
    if encoders and model_type not in ARCHITECTURES and "modules.json" in version.files:
        raise foreign_embedder(version.name, model_type)
    read_folder_config(version.folder)
