"""The manual's examples run, with random weights in place of downloaded ones."""

import pytest
from examples import python_of


@pytest.mark.parametrize("page", ["README.md", "docs/mechanisms.md", "docs/your-model.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "example"}
    exec(python_of(page).replace("pretrained=True", "pretrained=False"), scope)
    assert "excite" in scope
