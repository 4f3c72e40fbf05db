"""`make gpu-check`: Steerline on a card, on random weights of Qwen2.5-32B's shape.

The first stage needs only PyTorch and Transformers. The others run the real server, wherever
vLLM imports. Each stage has a process of its own, and no failure stops the rest.
"""

import argparse
import importlib.util
import subprocess
import sys

STAGES = ["blocks", "parity", "start-up", "speed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; all by default")
    parser.add_argument("--layers", type=int, default=16, help="for timing; each takes 2 GB")
    parser.add_argument("--toy", action="store_true", help="try this check itself, on the CPU")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}")
    stages = options.stages or STAGES
    if not options.stages and not importlib.util.find_spec("vllm"):
        print("vLLM is not installed, so the server is not checked.")
        stages = STAGES[:1]
    if stages[1:]:
        flags = ["--layers", str(options.layers), *["--toy"] * options.toy]
        command = [sys.executable, "-m", "tests.gpu_check", *flags]
        failed = [stage for stage in stages if subprocess.run([*command, stage]).returncode]
        sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)

    import torch

    if not options.toy and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here.")
    print(f"== {stages[0]}", flush=True)
    module = "blocks" if stages[0] == "blocks" else "server"
    stage = getattr(
        importlib.import_module(f"tests.gpu_check.{module}"), stages[0].replace("-", "_")
    )
    sys.exit(stage(options.layers, options.toy))


if __name__ == "__main__":
    main()
