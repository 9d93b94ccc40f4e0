import pytest

from qwenlet.model.decoder import Decoder


@pytest.fixture
def steps(monkeypatch):
    """The spans of every step."""
    seen = []
    forward = Decoder.forward

    def watched(decoder, batch):
        seen.append(batch)
        return forward(decoder, batch)

    monkeypatch.setattr(Decoder, "forward", watched)
    return seen
