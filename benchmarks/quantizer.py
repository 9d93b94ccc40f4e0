"""qwenlet's quantizer beside llama-quantize: the error of each tensor, and the KL divergence of whole files.

    python benchmarks/quantizer.py LLAMA_CPP_BIN_DIR SMOLLM2_F16.gguf

Both sets of files are scored by qwenlet against the F16 file, on prose and code that every Python has. The importance
matrices come from other topics of Python's documentation. This needs llama-quantize and llama-imatrix.
"""

import argparse
import logging
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from quality import sample_text

from qwenlet.backends.native import NativeBackend
from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.core.tensors import to_floats
from qwenlet.hub.locate import open_checkpoint
from qwenlet.quantize import measure
from qwenlet.quantize.convert import with_tuned_types
from qwenlet.quantize.export import export_gguf

RECIPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bin_dir", type=Path)
    parser.add_argument("f16", type=Path)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    args, backend, ratios = parser.parse_args(), NativeBackend(), {}
    logging.getLogger("qwenlet").setLevel(logging.ERROR)
    source, temporary = open_checkpoint(args.f16), tempfile.TemporaryDirectory()
    text, other, imatrix, file = (Path(temporary.name, name) for name in ("text", "other", "imatrix.gguf", "m.gguf"))
    text.write_text(sample_text())
    other.write_text("\n".join(topics[name] for name in ("compound", "debugger", "formatstrings"))[:18000])
    windows = measure.read_windows(text, source, 8)

    def peer(tool: str, *arguments: object) -> None:
        subprocess.run([args.bin_dir / tool, *arguments], check=True, capture_output=True)

    def logprobs(path: Path) -> np.ndarray:
        runnable = with_tuned_types(open_checkpoint(path))
        return np.vstack([rows for rows, _ in measure.scored(backend, runnable, "f16", windows, path.name)])

    wanted = logprobs(args.f16)

    def cells() -> str:
        divergence = (np.exp(wanted) * (wanted - logprobs(file))).sum(1, dtype=np.float64).mean()
        return f"{file.stat().st_size / 1e6:.2f} | {divergence:.5f}"

    peer("llama-imatrix", "-m", args.f16, "-f", other, "-o", imatrix)
    print("| Recipe | qwenlet: MB | KL | llama-quantize: MB | KL |\n| --- | --- | --- | --- | --- |")
    for recipe, calibrated in [(r, c) for r in args.recipes for c in (False, True) if "4" in r or not c]:
        export_gguf(backend, args.f16, file, recipe, calibration=other if calibrated else None, force=True)
        ours = cells()
        peer("llama-quantize", *["--imatrix", imatrix] * calibrated, args.f16, file, recipe)
        print(f"| `{recipe}`{', calibrated' * calibrated} | {ours} | {cells()} |", flush=True)
        for name, tensor in {} if calibrated else open_checkpoint(file).tensors.items():
            if tensor.type.name in ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"):
                values, even = source.tensors[name].floats(), np.ones(tensor.shape[1], np.float32)
                copies = to_floats(quantize_rows(tensor.type, values, even), tensor.type), tensor.floats()
                errors = [np.linalg.norm(copy - values) for copy in copies]
                ratios.setdefault(tensor.type.name, {})[name] = errors[0] / errors[1]
    for kind, found in ratios.items():
        low, high = min(found.values()), max(found.values())
        print(f"{kind}: the error is {low:.4f} to {high:.4f} of theirs, in {len(found)} tensors")


if __name__ == "__main__":
    main()
