"""The testbed, with its daemons yet to be started."""

import pytest

from tests.lab.testbed import Testbed


@pytest.fixture
def bed(lab):
    bed = Testbed(lab)
    yield bed
    assert not bed.internal_errors()
