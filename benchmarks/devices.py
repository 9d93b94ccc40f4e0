"""The PyTorch backend beside transformers, on one device and one folder of safetensors.

python benchmarks/devices.py MODEL_FOLDER [--device cuda] [--quant q4_k_m]
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import transformers
from common import QWENLET, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "torch-cpu"])
    parser.add_argument("--quant", default="q4_k_m")
    args = parser.parse_args()
    ours = json.loads(
        run(*QWENLET, "bench", "-m", args.folder, "--device", args.device, "--quant", args.quant, "--json")[0]
    )
    device = args.device.removeprefix("torch-")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(args.folder, dtype=dtype, use_kernels=False).to(device)

    def seconds(num_read: int, num_generated: int) -> float:
        ids, times = torch.randint(1000, (1, num_read), device=device), []
        for _ in range(4):  # the first compiles kernels
            start = time.perf_counter()
            model.generate(ids, min_new_tokens=num_generated, max_new_tokens=num_generated, do_sample=False).cpu()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    for key, theirs in (("read", 512 / seconds(512, 1)), ("generate", 64 / (seconds(2, 65) - seconds(2, 1)))):
        print(f"{key}: {ours['kernels']} {ours[key]:.1f}, transformers {theirs:.1f} tokens a second")


if __name__ == "__main__":
    main()
