"""Times trainer_script.py with and without `fp8 run`, eager and with `torch_compile`.

Each run is a fresh process. Further flags go to `fp8 run`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fp8cli.bench.workloads import PRESETS

SCRIPT = Path(__file__).with_name("trainer_script.py")


def measure(prefix: list[str], shape: str, steps: int, mode: str) -> dict[str, Any]:
    config, step = PRESETS[shape]
    flags = [f"--batch-size={step['batch_size']}", f"--seq-len={step['seq_len']}", f"--steps={steps}"]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, str(SCRIPT), json.dumps(config), str(result), *flags]
        if code := subprocess.call([*prefix, *command, *["--compile"] * (mode == "compiled")], stdout=sys.stderr):
            sys.exit(code)
        return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=PRESETS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--modes", nargs="+", choices=("eager", "compiled"), default=["eager", "compiled"])
    flags, planning = parser.parse_known_args()
    for mode in flags.modes:
        plain = measure([], flags.shape, flags.steps, mode)
        float8 = measure([sys.executable, "-m", "fp8cli", "run", *planning, "--"], flags.shape, flags.steps, mode)
        print(json.dumps({"mode": mode, "speedup": plain["ms"] / float8["ms"], "plain": plain, "fp8 run": float8}))


if __name__ == "__main__":
    main()
