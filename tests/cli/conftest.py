import logging
from types import SimpleNamespace

import pytest

from tensorkiln.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    yield run
    logging.getLogger("tensorkiln").handlers.clear()
    logging.getLogger("tensorkiln").setLevel(logging.NOTSET)
