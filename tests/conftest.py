import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# The workers of `pytest -n` inherit this. They share cores, so their idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["host", "simulator"])
def wrap(request):
    """`inferenceModel`, with options as keywords, on each of the two built-in executors."""
    import structio

    def wrap(model, **options):
        return structio.inferenceModel(model, structio.Options(executor=request.param, **options))

    return wrap
