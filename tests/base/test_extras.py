"""The command that adds an extra."""

import json
import sys
from pathlib import Path

import pytest

from gpurail.base.extras import command_for

GIT = {"url": "file:///g", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("mark", "origin", "command"),
    [
        ("pipx_metadata.json", {"url": "file:///usr"}, "pipx install --force '/usr[dask]'"),
        ("uv-receipt.toml", GIT, "uv tool install --force 'gpurail[dask] @ git+file:///g@abc'"),
        ("other", {"url": "file:///gone.whl"}, f"{sys.executable} -m pip install '.[dask]'"),
    ],
)
def test_it_fits_the_installer_and_the_source(monkeypatch, mark, origin, command):
    Path(mark).touch()
    Path("gpurail-1.dist-info").mkdir()
    Path("gpurail-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "prefix", str(Path.cwd()))
    assert command_for("dask") == command
