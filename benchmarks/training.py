"""The peak memory of one LoRA step on 2,048 tokens, nearly all of them learned, at the 0.8B's shapes.

python benchmarks/training.py MODEL_DIR
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from common import QWENLET, TOOLS, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    if not (model := parser.parse_args().models / "0.8B").exists():
        run(sys.executable, TOOLS / "make_model.py", "0.8B", model)
    with tempfile.TemporaryDirectory() as folder:
        for name, count in (("long", 2034), ("short", 1)):  # the chat's markup has 14 tokens
            Path(folder, f"{name}.jsonl").write_text(json.dumps({"prompt": "Go", "answer": "road " * count}))
        flags = ["-m", model, "--epochs", 1, "--max-length", 2048, "--held-out", f"{folder}/short.jsonl"]
        start, (_, peak) = (
            time.perf_counter(),
            run(*QWENLET, "finetune", f"{folder}/long.jsonl", "-o", f"{folder}/o", *flags),
        )
    print(f"Peak memory {peak / 1e9:.2f} GB, with the MTP head; {time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
