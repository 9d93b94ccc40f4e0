"""`qwenlet quantize` and `qwenlet export`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from qwenlet.cli.options import AsJson, ModelName, Source, Threads
from qwenlet.cli.output import print_table
from qwenlet.core.errors import RequestError
from qwenlet.core.report import human_bytes, printable

if TYPE_CHECKING:
    from qwenlet.quantize.export import Exported

Quant = Annotated[str | None, Option(help="q8_0, q6_k, q5_k_m, q4_k_m, q4_0 or bf16. Default: by the model's size.")]
Calibration = Annotated[Path | None, Option(metavar="TEXT", help="A file of typical text, for an importance matrix.")]
Check = Annotated[Path | None, Option(metavar="TEXT", help="A file of other text, to compare with the source on.")]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]


def quantize(
    output: Annotated[Path, Option("--output", "-o", help="The GGUF file. The mmproj file goes beside it.")],
    model: ModelName = "4b",
    quant: Quant = None,
    calibrate: Calibration = None,
    check: Check = None,
    force: Force = False,
    threads: Threads = None,
    source: Source = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as GGUF, with its MTP head and vision tower."""
    from qwenlet.backends.native import NativeBackend
    from qwenlet.core.writer import require_replaceable
    from qwenlet.hub.locate import locate_original
    from qwenlet.quantize.export import FORCE, export_gguf

    if output.suffix != ".gguf" or output.is_dir():
        raise RequestError(f"The output must be a file that ends in .gguf. Change -o {output}.")
    recipe = _recipe(quant)
    if not force:  # before a download
        require_replaceable(output, fix=FORCE)
    backend = NativeBackend(threads)
    path = locate_original(model, source)
    _report(export_gguf(backend, path, output, recipe, None, calibrate, check, force), as_json)


def export(
    adapter: Annotated[Path, Argument(help="The folder of a LoRA adapter in PEFT's format.", show_default=False)],
    output: Annotated[Path, Option("--output", "-o", help="A folder for safetensors, or a .gguf file.")],
    model: Annotated[str | None, Option("--model", "-m", help="Default: the one that the adapter names.")] = None,
    quant: Quant = None,
    calibrate: Calibration = None,
    check: Check = None,
    force: Force = False,
    threads: Threads = None,
    source: Source = None,
    as_json: AsJson = False,
) -> None:
    """Merge an adapter into its model, as safetensors or GGUF."""
    from qwenlet.backends.native import NativeBackend
    from qwenlet.checkpoint.adapter import open_adapter
    from qwenlet.hub.catalog import base_model
    from qwenlet.hub.locate import locate_original
    from qwenlet.quantize.export import export_gguf, export_safetensors

    recipe = _recipe(quant)
    opened = open_adapter(adapter)
    as_gguf = output.suffix == ".gguf"
    if not as_gguf and (quant or calibrate or check):
        raise RequestError("--quant, --calibrate and --check are for GGUF. Let -o end in .gguf.")
    backend = NativeBackend(threads)
    path = locate_original(model or base_model(adapter), source)
    if as_gguf:
        _report(export_gguf(backend, path, output, recipe, opened, calibrate, check, force), as_json)
    else:
        export_safetensors(backend, path, output, opened, force)
        print(json.dumps({"path": str(output)}) if as_json else printable(str(output)))


def _recipe(quant: str | None) -> str | None:
    from qwenlet.quantize.convert import RECIPES

    if not quant:
        return None
    if quant.lower() not in RECIPES:
        raise RequestError(f"--quant must be one of {', '.join(RECIPES)}, not {quant!r}.")
    return quant.lower()


def _report(exported: "Exported", as_json: bool) -> None:
    if as_json:
        print(json.dumps(_as_json(exported)))
    else:
        print_table(_rows(exported))


def _as_json(exported: "Exported") -> dict[str, object]:
    described: dict[str, object] = {
        "path": str(exported.path),
        "quant": exported.recipe,
        "mtp": exported.has_mtp,
        "mmproj": str(exported.mmproj) if exported.mmproj else None,
        "size_bytes": exported.size_bytes,
        "source_bytes": exported.source_bytes,
    }
    if exported.comparison:
        described |= asdict(exported.comparison)
    return described


def _rows(exported: "Exported") -> list[tuple[str, str]]:
    contents = f"{exported.recipe}, with its MTP head" if exported.has_mtp else exported.recipe
    rows = [("Model", printable(f"{exported.path} ({contents})"))]
    if exported.mmproj:
        rows.append(("Vision", printable(str(exported.mmproj))))
    rows.append(("Size", f"{human_bytes(exported.size_bytes)}, from {human_bytes(exported.source_bytes)}"))
    measured = exported.comparison
    if measured:
        rows.append(("Perplexity", f"{measured.perplexity:.3f}, from {measured.source_perplexity:.3f}"))
        rows.append(("KL divergence", f"{measured.kl_divergence:.5f}"))
        rows.append(("Top-1 agreement", f"{measured.top1_agreement:.1%} of {measured.tokens:,} tokens"))
    return rows
