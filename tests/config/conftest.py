"""Loads settings from a file that a test spells out."""

import pytest

from tunnel.config.load import load_settings
from tunnel.errors import UsageError


@pytest.fixture
def load(tmp_path):
    def load(kind, content="", environment=None, **flags):
        path = tmp_path / "c.yaml"
        path.write_bytes((content or "{}").encode() if isinstance(content, str) else content)
        return load_settings(kind, path, environment or {}, flags)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(*arguments, **flags):
        with pytest.raises(UsageError) as caught:
            load(*arguments, **flags)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
