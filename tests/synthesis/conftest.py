import pytest

from changebridge.data.store import Store
from tests.synthesis.stubs import create_pool_store


@pytest.fixture(scope="session")
def pool_store(tmp_path_factory):
    return Store(create_pool_store(tmp_path_factory.mktemp("pool_store")))
