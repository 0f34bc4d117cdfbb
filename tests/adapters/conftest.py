"""Each engine's own conftest gives the two sources of a case, `stored` and `started`."""

import pytest


@pytest.fixture
def directory(request, source, case):
    """Holds `run`, `model` and the device's counts."""
    return request.getfixturevalue(source)(case)
