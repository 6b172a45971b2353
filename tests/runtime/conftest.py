import pytest


@pytest.fixture
def site(simulated_site):
    return simulated_site
