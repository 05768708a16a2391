import pytest

import tensorkiln as tk
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def default_device(any_device, monkeypatch):
    """Makes each device in turn the one that scripts get. The emulator's engines travel by a token, not as files."""
    monkeypatch.setattr(tk, "resolve_device", lambda device: device or any_device)
    if any_device == "emulator":
        saved = {}

        def to_bytes(engine):
            saved[token := b"%d" % len(saved)] = engine
            return token

        def load(token, device):
            engine = saved[bytes(token)]
            return tk.Engine(engine.plan, "emulator", engine.metadata)

        monkeypatch.setattr(tk.Engine, "to_bytes", to_bytes)
        monkeypatch.setattr(tk, "load", load)
    return any_device
