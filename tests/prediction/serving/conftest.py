import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """As in a real server. One that follows collects garbage often, and would scan all earlier tests' too."""
    gc.freeze()
    yield
    gc.unfreeze()
