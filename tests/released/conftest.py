import pytest


@pytest.fixture
def offline(monkeypatch):
    """Refuse every connection, so that every paid reply must come from what was stored."""

    def connect(_, address):
        raise ConnectionRefusedError(f"This test is offline, and {address} was called.")

    monkeypatch.setattr("socket.socket.connect", connect)
