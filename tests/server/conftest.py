import pytest

from tests.running import server


@pytest.fixture(scope="session")
def api(parrot, tmp_path_factory):
    """A server of the scripted model. Modules that need another define their own."""
    with server(parrot, tmp_path_factory.mktemp("log") / "log") as running:
        yield running
