"""The project's own files agree with its code."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from examples import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def imported_in(folder):
    nodes = [node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    own = {"excite", *(path.stem for path in folder.glob("*.py"))}
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - own


@pytest.mark.parametrize(("folder", "extras"), [("src", EXTRAS.keys() - {"test"}), ("tests", EXTRAS)])
def test_every_imported_package_is_declared(folder, extras):
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]
    declared, providers = {canonicalize_name(Requirement(line).name) for line in lines}, packages_distributions()
    modules = imported_in(ROOT / folder)
    assert "torch" in modules
    assert [m for m in modules if declared.isdisjoint(map(canonicalize_name, providers.get(m, [m])))] == []


def test_the_workflow_tries_the_oldest_torch():
    (torch,) = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "torch")
    (oldest,) = torch.specifier
    assert f'"torch=={oldest.version}.*"' in (ROOT / ".github/workflows/tests.yml").read_text()
