"""Short runs: these tests check what is timed, and never how long it took."""

import pytest

from kernelext.features.bench import sampling


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name in ("WARM_SECONDS", "SAMPLE_SECONDS", "PROFILE_SECONDS"):
        monkeypatch.setattr(sampling, name, 0.0)
