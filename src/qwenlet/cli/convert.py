"""`qwenlet quantize` and `qwenlet export`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qwenlet.cli.models import Name
from qwenlet.cli.options import AsJson, ModelName, Source, Threads
from qwenlet.cli.output import print_table
from qwenlet.core.errors import RequestError
from qwenlet.core.report import human_bytes

Recipe = Annotated[str | None, Option(help="q8_0, q6_k, q5_k_m, q4_k_m, q4_0 or bf16. Default: by the model's size.")]
Calibration = Annotated[Path | None, Option(metavar="TEXT", help="A file of typical text, for an importance matrix.")]
Check = Annotated[Path | None, Option(metavar="TEXT", help="A file of other text, to compare with the source on.")]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]


def _checked(quant: str | None, output: Path, force: bool) -> str | None:
    from qwenlet.quantize.recipes import RECIPES

    if quant and quant.lower() not in RECIPES:
        raise RequestError(f"--quant must be one of {', '.join(RECIPES)}, not {quant!r}.")
    if (output.is_file() or (output / "config.json").exists()) and not force:
        raise RequestError(f"{output} exists. Choose another -o, or add --force to replace it.")
    return quant and quant.lower()


def _report(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print(json.dumps(result))
    rows = [("Model", f"{result['path']} ({result['quant']}{', with its MTP head' * result['mtp']})")]
    rows += [("Vision", result["mmproj"])] if result["mmproj"] else []
    rows.append(("Size", f"{human_bytes(result['size_bytes'])}, from {human_bytes(result['source_bytes'])}"))
    if "tokens" in result:
        rows += [
            ("Perplexity", f"{result['perplexity']:.3f}, from {result['source_perplexity']:.3f}"),
            ("KL divergence", f"{result['kl_divergence']:.5f}"),
            ("Top-1 agreement", f"{result['top1_agreement']:.1%} of {result['tokens']:,} tokens"),
        ]
    print_table(rows)


def quantize(
    output: Annotated[Path, Option("--output", "-o", help="The GGUF file. The mmproj file goes beside it.")],
    name: Name = None,
    model: ModelName = "4b",
    quant: Recipe = None,
    calibrate: Calibration = None,
    check: Check = None,
    force: Force = False,
    threads: Threads = None,
    source: Source = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as GGUF, with its MTP head and vision tower."""
    from qwenlet.backends.native import NativeBackend
    from qwenlet.checkpoint.locate import locate_original
    from qwenlet.quantize.export import export_gguf

    if output.suffix != ".gguf" or output.is_dir():
        raise RequestError(f"The output must be a file that ends in .gguf. Change -o {output}.")
    recipe, backend = _checked(quant, output, force), NativeBackend(threads)
    _report(
        export_gguf(backend, locate_original(name or model, source), output, recipe, None, calibrate, check), as_json
    )


def export(
    output: Annotated[Path, Option("--output", "-o", help="A folder for safetensors, or a .gguf file.")],
    folder: Annotated[Path | None, Argument(help="The same as --adapter.", show_default=False)] = None,
    adapter: Annotated[Path | None, Option(help="The folder of a LoRA adapter in PEFT's format.")] = None,
    model: Annotated[str | None, Option("--model", "-m", help="Default: the one that the adapter names.")] = None,
    quant: Recipe = None,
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
    from qwenlet.checkpoint.locate import locate_original
    from qwenlet.quantize.export import export_gguf, export_safetensors

    if not (folder := folder or adapter):
        raise RequestError("Name the adapter's folder. For a whole model, use qwenlet quantize.")
    recipe, opened, backend = _checked(quant, output, force), open_adapter(folder), NativeBackend(threads)
    if not (model := model or opened.base):
        raise RequestError("The adapter does not name its model. Add -m.")
    if output.suffix != ".gguf" and (quant or calibrate or check):
        raise RequestError("--quant, --calibrate and --check are for GGUF. Let -o end in .gguf.")
    path = locate_original(model, source)
    if output.resolve() in (path.resolve(), opened.folder.resolve()):
        raise RequestError("The output would go into the model's or the adapter's own folder. Choose another -o.")
    if output.suffix == ".gguf":
        return _report(export_gguf(backend, path, output, recipe, opened, calibrate, check), as_json)
    export_safetensors(backend, path, output, opened)
    print(json.dumps({"path": str(output)}) if as_json else output)
