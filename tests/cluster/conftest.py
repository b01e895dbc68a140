import pytest
from testbed import Cluster


@pytest.fixture
def cluster():
    with Cluster() as raised:
        yield raised
