"""Makes presets: from flags, from a Modelfile, and for models that are already on this machine."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwenlet.chat.options import Options
from qwenlet.checkpoint.adapter import open_adapter
from qwenlet.checkpoint.embedder import holds_embedder
from qwenlet.core.errors import Error, ModelError, RequestError
from qwenlet.documents.folders import list_folder
from qwenlet.hub.catalog import IN_HUB_CACHE, find_local, local_models, store_preset
from qwenlet.hub.locate import DownloadOptions, existing_path, locate, locate_local, open_checkpoint
from qwenlet.hub.modelfile import PLAIN_TEMPLATE, parse_modelfile, preset_of_files
from qwenlet.hub.names import names_a_model
from qwenlet.hub.ollama_store import manifests, read_manifest
from qwenlet.hub.presets import PATH_SETTINGS, Preset, check_name, find_preset
from qwenlet.hub.versions import gguf_models
from qwenlet.runtime.settings import Settings
from qwenlet.runtime.weights import longest_context, runnable_checkpoint


@dataclass(frozen=True)
class BroughtModel:
    """A model that was found on this machine."""

    name: str
    path: Path | None  # None if it was left out
    remark: str = ""  # why it was left out, or what of it is not used


def preset_for(settings: Settings, name: str) -> Preset:
    """The preset that `settings` names, or else one for its model alone, under this name."""
    if settings.preset:
        return settings.preset.model_copy(update={"name": name})
    path = existing_path(settings.model)
    return Preset(name=name, model=os.path.abspath(path) if path else settings.model)  # noqa: PTH100


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as a preset keeps them, with paths that hold in any folder."""
    paths = {name: str(Path(settings[name]).expanduser().absolute()) for name in PATH_SETTINGS if settings.get(name)}
    return {**settings, **paths}


def read_modelfile(name: str, text: str, folder: Path) -> Preset:
    """The preset that a Modelfile describes. Its paths start from `folder`."""
    modelfile, sources, adapter = parse_modelfile(text)
    modelfile.require_supported()
    paths = [folder / Path(source).expanduser() for source in sources]
    if len(paths) > 1:
        base = preset_of_files(name, [path.absolute() for path in paths])
    else:
        is_path = os.path.exists(paths[0]) and not (find_preset(sources[0]) and paths[0].is_dir())  # noqa: PTH110
        base = preset_for(Settings.of({"model": paths[0].absolute() if is_path else sources[0]}), name)
    own = storable({"adapter": folder / Path(adapter).expanduser()}) if adapter else {}
    return modelfile.applied_to(base, name).changed({}, own)


def create_preset(preset: Preset) -> None:
    """Downloads a preset's model if it is not here, checks that it runs with these values, and stores the preset."""
    check_name(preset.name)
    Options.of(preset.options)  # before a download
    settings = Settings.of({**preset.settings, "model": Path()})
    path = locate(preset.model, settings.quant, settings.source, DownloadOptions(encoders=True))
    if preset.own_path:
        preset = preset.model_copy(update={"model": str(path)})
    check_preset(preset, path)
    store_preset(preset)


def check_preset(preset: Preset, model: Path) -> None:
    """Raises unless the model at this path can run as the preset says. It reads only headers."""
    Options.of(preset.options)
    settings = Settings.of({**preset.settings, "model": model})
    if holds_embedder(model):
        if preset.system or preset.messages or preset.options or preset.settings.keys() - {"source"}:
            raise RequestError("A model that embeds or reranks takes no system text or settings. Give only its name.")
        return
    locate_local(model, settings.quant)
    if settings.mmproj and not settings.mmproj.is_file():
        raise RequestError(f"There is no file {settings.mmproj}. Check --mmproj.")
    adapter = open_adapter(settings.adapter) if settings.adapter else None
    checkpoint = runnable_checkpoint(model, settings, adapter, quantize=False)
    if adapter:
        adapter.for_text(checkpoint.config)


def bring_path(path: Path, quant: str | None) -> Iterator[BroughtModel]:
    """Makes the model at a path known by name, or every model under a folder. Nothing is copied or changed."""
    path = Path(os.path.abspath(path))  # noqa: PTH100
    downloads = {model.path.resolve(): model.listed_names[0] for model in local_models()}
    for model in _models_under(path):
        name = _name_for(model)
        try:
            model = locate_local(model, quant)
            if model.resolve() in downloads:
                yield BroughtModel(downloads[model.resolve()], model)
                continue
            preset = Preset(name=name, model=str(model), settings={"quant": quant} if quant else {})
            check_preset(preset, model)
            names = [f"{_name_for(model.parent)}/{name}"]
            yield BroughtModel(_store_under(preset, names if names_a_model(name) else [name, *names]), model)
        except Error as error:
            if model == path:
                raise
            yield BroughtModel(name, None, str(error))


def bring_from_ollama() -> Iterator[BroughtModel]:
    """Makes a preset of every model in Ollama's store that can run. Nothing is copied or changed."""
    for name, manifest in manifests().items():
        try:
            yield _bring_manifest(name, manifest)
        except Error as error:
            yield BroughtModel(name, None, re.sub(r"\S*sha256-[0-9a-f]{64}", "Its file", str(error)))


def _bring_manifest(name: str, manifest: Path) -> BroughtModel:
    files, modelfile = read_manifest(name, manifest)
    path = Path(files.model)
    checkpoint = open_checkpoint(path)
    if modelfile.template.strip() == PLAIN_TEMPLATE:  # what a model has that names no template
        modelfile = modelfile.model_copy(update={"template": ""})
    if modelfile.template and not checkpoint.chat_template:
        raise ModelError("Its chat format is only in Ollama's TEMPLATE, which qwenlet cannot honour.")
    preset = modelfile.applied_to(files, name)
    if isinstance(context := preset.settings.get("context"), int):  # Ollama too gives no more than the model has
        preset = preset.changed({}, {"context": min(context, longest_context(checkpoint.config))})
    check_preset(preset, path)
    unused = modelfile.unsupported()
    remark = f"Not used: {', '.join(unused)}." if unused else ""
    return BroughtModel(_store_under(preset, [name, f"ollama/{name}"]), path, remark)


def _store_under(preset: Preset, names: list[str]) -> str:
    """Stores a preset under the first of these names that no other model has, and returns that."""
    for name in names:
        other = find_preset(name)
        if other and other.model == preset.model:  # it keeps whatever the user has given it since
            quant = {"quant": preset.settings["quant"]} if "quant" in preset.settings else {}
            store_preset(other.changed({}, quant))
            return other.name
        is_taken = all(map(Path.exists, other.paths)) if other else find_local(name)
        if not is_taken:
            store_preset(preset.model_copy(update={"name": name}))
            return name
    raise RequestError(f"Another model is called {names[0]}. Name this one with `qwenlet create NAME -m PATH`.")


def _models_under(path: Path) -> list[Path]:
    """The model at a path, or else the GGUF files and the folders of safetensors under it."""
    if not path.is_dir() or any(path.glob("*.safetensors")):
        return [path]
    names = [file.name for file in list_folder(path, (".gguf", ".safetensors")).files]
    folders = {(path / name).parent for name in names if name.endswith(".safetensors")}
    with_config = sorted(folder for folder in folders if (folder / "config.json").exists())
    whole = [folder for folder in with_config if folder.parent not in with_config]  # not an embedder's own modules
    return [*(path / name for name in gguf_models(names)), *whole] or [path]


def _name_for(path: Path) -> str:
    """A model's file's or folder's name, as far as a preset may have it."""
    cached = IN_HUB_CACHE.search(f"{path.parent}/") if path.is_dir() else None
    stem = cached["name"] if cached else re.sub(r"(-\d+-of-\d+)?\.gguf$", "", path.name)
    return re.sub(r"[^\w.-]+", "-", stem).strip(".-")[:80] or "local"
