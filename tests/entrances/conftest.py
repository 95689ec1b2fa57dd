import pytest

from tests.entrances.cluster import Cluster
from tests.lab.lab import Lab


@pytest.fixture(scope="module")
def cluster():
    with Lab() as lab:
        yield Cluster(lab)
