import json
import re
from importlib import metadata

import pytest
import yaml

from tests.launching import install_plugin

pytestmark = pytest.mark.usefixtures("site")


@pytest.fixture(autouse=True)
def _no_heavy_targets(site, monkeypatch):
    """Only the plugins in `site`. The built-in ones are listed in a process of their own, beside the example."""

    def points(group):
        return [e for d in metadata.distributions(path=[str(site)]) for e in d.entry_points.select(group=group)]

    monkeypatch.setattr(metadata, "entry_points", points)


def test_each_point_is_listed_with_its_targets_version(fp8, site):
    install_plugin(
        site,
        "other",
        "import fp8cli\nprint('noise')\nplugin = fp8cli.Plugin()\n"
        "plugin.wraps('yaml', 'safe_load')(print)\nplugin.wraps('not_installed.at_all', 'fit')(print)",
    )
    table = fp8("plugins").stdout
    assert re.search(rf"other +yaml +{yaml.__version__} +ok +yaml.safe_load", table)
    assert re.search("other +not_installed +not installed", table)
    assert re.search("toy +toy +absent +toy.later.function", table)
    assert "noise" not in table
    assert [plugin["name"] for plugin in json.loads(fp8("plugins", "--json").stdout)["plugins"]] == ["other", "toy"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "no attribute 'plugin'"),
        ("plugin = 3", "is not an fp8cli.Plugin"),
        ("import fp8cli; plugin = fp8cli.Plugin()", "wraps nothing"),
    ],
)
def test_a_broken_plugin_is_named_beside_the_others(fp8, fails, site, source, cause):
    install_plugin(site, "faulty", source)
    result = fp8("plugins")
    assert re.search("faulty +broken", result.stdout) and re.search("toy +toy +ok", result.stdout)
    assert cause in result.stderr
    assert cause in fails("run", "--plugin", "faulty", "--", "true")


def test_a_moved_patch_point_is_listed_and_is_an_error(fp8, site):
    (site / "toy" / "engine.py").write_text("def prepare(): pass")
    result = fp8("plugins", code=1)
    assert re.search("ok +toy.engine.prepare", result.stdout) and re.search(
        "moved +toy.engine.Trainer.fit", result.stdout
    )
    assert result.stderr.startswith("Error: The plugin 'toy' patches toy.engine.Trainer.")


def test_a_target_that_fails_to_import_is_not_called_moved(fp8, site):
    (site / "toy" / "__init__.py").write_text("import a_package_that_is_missing")
    result = fp8("plugins")
    assert "import fails" in result.stdout and "moved" not in result.stdout
    assert result.stderr.count("a_package_that_is_missing") == 1
