import sys

import pytest

from tests.launching import install_plugin

FRAMEWORK = """
class Base:
    def fit(self, model, **options):
        return model

class Trainer(Base):
    @classmethod
    def make(cls, value):
        return cls, value

    @staticmethod
    def double(value):
        return 2 * value

def prepare(model, **hints):
    return model
"""
PLUGIN = """
import fp8cli

plugin = fp8cli.Plugin()
calls = []

@plugin.wraps("toy.engine", "prepare")
def prepare(context, original, model, **hints):
    calls.append("prepare")
    if model is not None:
        context.convert(model, **hints)
    return original(model)

@plugin.wraps("toy.engine", "Trainer.fit")
@plugin.wraps("toy.engine", "Trainer.make")
@plugin.wraps("toy.engine", "Trainer.double")
@plugin.wraps("toy.engine", "only_in_later_versions", optional=True)
@plugin.wraps("toy.later", "function", optional=True)
def note(context, original, *args):
    calls.append(original.__name__)
    return original(*args)
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path, with a framework called toy and its plugin. The machinery needs no heavier one."""
    site = tmp_path / "site"
    install_plugin(site, "toy", PLUGIN)
    (site / "toy").mkdir()
    (site / "toy" / "__init__.py").write_text("from toy.engine import prepare\n")
    (site / "toy" / "engine.py").write_text(FRAMEWORK)
    monkeypatch.syspath_prepend(site)
    yield site
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "toy" or (name.endswith("_plugin") and str(site) in str(module)):
            del sys.modules[name]
