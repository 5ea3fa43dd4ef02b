"""The manual's examples run, with random weights in place of downloaded ones, and its tables match their data."""

import doctest
import inspect
import json
import re
import shlex

import pytest
import reference
import timm
import torch
from examples import ROOT, python_of

import excite
from excite import cli
from excite.bench.tables import markdown
from excite.layers import kinds

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = excite.layers.__all__


@pytest.mark.parametrize(
    "page", ["README.md", "docs/mechanisms.md", "docs/your-model.md", "docs/comparisons.md", "docs/own-gates.md"]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "example"}
    exec(python_of(page).replace("pretrained=True", "pretrained=False"), scope)
    assert "excite" in scope


def test_commands_parse():
    blocks = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    commands = re.findall(r"(?:^|-m |bin/)excite (.*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        assert cli.parse(cli._COMMANDS, shlex.split(command, comments=True)).run


def test_links_lead_somewhere():
    links = [page.parent / to for page in PAGES for to in re.findall(r"\]\((?!#|http)([^)#]+)", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_performance_tables_are_those_of_the_raw_results():
    page = (ROOT / "docs/performance.md").read_text()
    tables = dict(re.findall(r"<!-- (\S+\.json) -->\n(.*?)\n<!-- end -->", page, re.DOTALL))
    files = (ROOT / "docs/benchmarks").iterdir()
    assert tables == {file.name: markdown(json.loads(file.read_bytes()), summaries_only=True) for file in files}


def test_the_verdicts_on_cifar_follow_from_its_scores():
    page = (ROOT / "docs/results.md").read_text().partition("| Variant | Seed 0")[2].partition("\n\n")[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in page.splitlines()[2:]]
    study = excite.judge({name: list(map(float, cells[:3])) for name, *cells in rows})
    for name, *_, change, interval, verdict in rows[1:]:
        found = study[name]
        assert change == f"{found.difference:+.2f}"
        assert interval == "{:+.2f} to {:+.2f}".format(*found.interval)
        assert verdict == found.verdict


def test_the_reference_is_that_of_the_docstrings():
    assert reference.PAGE.read_text() == reference.page(), "run tests/reference.py"


@pytest.mark.parametrize("name", [name for name in excite.__all__ if name[0].islower() or name in LAYERS])
def test_each_function_and_layer_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kinds, "_registered", {})
    scope = {"excite": excite, "timm": timm, "torch": torch}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(excite, name)), scope, name, None, 0)
    assert example.examples
    assert not doctest.DocTestRunner().run(example).failed
