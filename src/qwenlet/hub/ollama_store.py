"""Reads the models in Ollama's store, and never writes there.

`manifests/HOST/NAMESPACE/MODEL/TAG` is a JSON file that lists a model's layers, each of which is a file in `blobs/`.
"""

import json
import os
from collections import defaultdict
from pathlib import Path

from qwenlet.core.errors import ModelError, RequestError
from qwenlet.hub.modelfile import Modelfile
from qwenlet.hub.presets import Preset
from qwenlet.hub.uploads import blob_name

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux keeps them
LAYER = "application/vnd.ollama.image."
REFUSED_LAYERS = {
    "adapter": "It has an adapter in llama.cpp's format, and qwenlet reads only PEFT's.",
    "tensor": "It is stored for Ollama's MLX engine, not as GGUF.",
}


def manifests() -> dict[str, Path]:
    """Every model's manifest, by the name that `ollama list` shows."""
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(chosen).expanduser()] if chosen else [Path.home() / ".ollama" / "models", SERVICE_STORE]
    found: dict[str, Path] = {}
    for store in stores:
        for path in sorted(filter(Path.is_file, store.absolute().glob("manifests/*/*/*/[!.]*"))):
            *places, tag = path.parts[-4:]
            name = "/".join(places).removeprefix("registry.ollama.ai/library/").removeprefix("registry.ollama.ai/")
            found.setdefault(f"{name}:{tag}", path)
    if not found:
        raise RequestError(
            f"No model of Ollama's can be read in {' or '.join(map(str, stores))}. Set OLLAMA_MODELS to its folder."
        )
    return found


def read_manifest(name: str, manifest: Path) -> tuple[Preset, Modelfile]:
    """Returns a model's files, and what it says around them. Raises ModelError with the reason if it cannot run."""
    layers = defaultdict[str, list[Path]](list)
    try:
        for layer in json.loads(manifest.read_bytes())["layers"] or ():
            kind = layer["mediaType"].partition(";")[0].removeprefix(LAYER)
            layers[kind].append(manifest.parents[4] / "blobs" / blob_name(layer["digest"]))
        texts = {kind: _text_of(layers[kind]) for kind in ("system", "template", "license", "params", "messages")}
        data = {"parameters": json.loads(texts["params"] or "{}"), "messages": json.loads(texts["messages"] or "[]")}
        modelfile = Modelfile.model_validate(texts | data)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"Its manifest or one of its layers cannot be read: {error!s:.200}") from error
    for kind, reason in REFUSED_LAYERS.items():
        if layers[kind]:
            raise ModelError(reason)
    if not layers["model"]:
        raise ModelError("It has no weights on this machine, as with Ollama's cloud models.")
    settings = {"mmproj": str(layers["projector"][0])} if layers["projector"] else {}
    return Preset(name=name, model=str(layers["model"][0]), settings=settings), modelfile


def _text_of(blobs: list[Path]) -> str:
    return "\n".join(blob.read_text(encoding="utf-8") for blob in blobs)
