import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_sweep_runs():
    command = [sys.executable, Path(__file__).parents[1] / "tools" / "sweep.py", "--processes", "1"]
    said = subprocess.check_output([*command, "mixtral", "vit"], text=True)
    assert "inspect: 2 passed, 0 failed, 0 not tried\nfloat8: 1 passed, 0 failed, 0 not tried" in said
    assert "fast: 1 passed, 0 failed" in said and "types with rotary embedding: 1" in said
    assert "save: 2 passed, 0 failed, 0 not tried" in said and "exported and trained" in said
