import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache folder that no other test shares."""
    monkeypatch.setenv("PACKTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
