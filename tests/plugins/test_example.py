import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.launching import FP8, SCRIPTS, assert_trained_in_float8, fp8_run, launch, read_evidence

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "plugins" / "example"


@pytest.mark.hub
def test_the_example_plugin_is_discovered_once_installed(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    launch(tmp_path, sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source)

    listed = {
        plugin["name"]: plugin
        for plugin in json.loads(launch(tmp_path, *FP8, "plugins", "--json", path=site).stdout)["plugins"]
    }
    assert listed["ignite"]["source"] == "fp8cli-ignite 0.1.0"
    (point,) = listed["ignite"]["points"]
    assert point["status"] == "ok" and point["version"]
    for name in ("accelerate", "lightning"):
        assert {point["status"] for point in listed[name]["points"]} == {"ok"}

    report = fp8_run(tmp_path, "--", sys.executable, SCRIPTS / "ignite_fit.py", path=site).stderr
    assert_trained_in_float8(read_evidence(tmp_path))
    assert "Sequential (ignite; " in report


def test_the_docs_show_the_whole_example_in_20_lines():
    files = [(EXAMPLE / name).read_text() for name in ("fp8cli_ignite.py", "pyproject.toml")]
    page = (ROOT / "docs" / "plugins.md").read_text()
    assert all(text in page for text in files)
    assert sum(len(text.splitlines()) for text in files) <= 20
