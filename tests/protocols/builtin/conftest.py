import pytest
from scripted import scripted_server


@pytest.fixture(scope="module")
def script(own_home):
    with scripted_server() as script:
        yield script


@pytest.fixture
def url(script):
    """So that the SDKs' clients reach the scripted model."""
    return script.url
