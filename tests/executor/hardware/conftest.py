import pytest


@pytest.fixture(autouse=True)
def _no_real_cloud(no_real_cloud):
    """Every test in this folder reaches only the mock of the metadata service."""
