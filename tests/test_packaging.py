import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fp8cli

ROOT = Path(__file__).parents[1]


def test_plugins_use_the_public_api_alone():
    paths = list(ROOT.glob("plugins/*/*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Attribute):
                names = [ast.unparse(node)]
            for name in names:
                assert not name.startswith("fp8cli.") or name.removeprefix("fp8cli.") in fp8cli.__all__, path
                assert not name.startswith("context._"), path


@pytest.mark.hub
def test_an_install_from_git_works_outside_the_checkout(tmp_path, llama_folder):
    """pip builds the wheel from the repository, and installs that."""
    repository, site = tmp_path / "repository", tmp_path / "site"
    for name in ("fp8cli", "plugins"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        subprocess.run(["git", *arguments], cwd=repository, check=True)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, f"git+{repository.as_uri()}"]
    subprocess.run(install, check=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "fp8cli", "fp8cli_plugins"}
    assert (site / "fp8cli" / "accuracy" / "page.html").is_file()
    assert not list(site.rglob("*.pth")), "installing must patch nothing"

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert run(sys.executable, "-c", "import fp8cli; print(fp8cli.__file__)").startswith(str(site))
    sample = site / "fp8cli" / "training" / "sample" / "train.jsonl"
    assert "15 layers in float8" in run(site / "bin" / "fp8", "train", llama_folder, "--data", sample, "--steps", "1")
