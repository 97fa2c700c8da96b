"""The tests of the kernels pass with oneDNN and torch held to older instruction sets.

Both libraries read their limit from the environment as they load, so each run is a new process.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from structio.torch_private import onednn, onednn_direct, onednn_int8

ROOT = Path(__file__).parents[3]
HOST = "tests/executors/host"
#: torch's levels on x86, from the lowest.
LEVELS = ["DEFAULT", "AVX2", "AVX512"]
#: For each limit on oneDNN: torch's level, and the tests that it can make a difference to.
LIMITS = {
    "AVX512_CORE": ("AVX512", [f"{HOST}/kernels/test_int8.py", f"{HOST}/kernels/test_per_row.py"]),
    "AVX2": (
        "AVX2",
        [
            f"{HOST}/kernels",
            # These cases run torch's own operators in place of the kernels.
            "-k=not torch-",
            f"{HOST}/passes/test_layers.py",
            "tests/torch_private/test_onednn.py",
            "tests/torch_private/test_onednn_int8.py",
            "tests/torch_private/test_fbgemm.py",
        ],
    ),
    "SSE41": ("DEFAULT", [f"{HOST}/passes", f"{HOST}/kernels/test_int8.py"]),
}
#: Runs pytest, once it has seen that the limit took effect.
MAIN = """
import sys, pytest
from tests.executors.host.test_instruction_sets import assert_limit_holds
assert_limit_holds(sys.argv[1])
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def assert_limit_holds(limit):
    level, _ = LIMITS[limit]
    assert torch.backends.cpu.get_cpu_capability().replace("NO AVX", "DEFAULT") == level
    if level == "DEFAULT":
        assert not onednn.is_available() and not onednn_int8.available()
        return
    assert onednn_int8.saturates(), "oneDNN still uses VNNI."
    if onednn_direct.is_available():
        shapes = (1, 32, 9, 9), (32, 32, 3, 3)
        problem = onednn.Problem(*shapes, onednn.Geometry(), False, onednn.NO_ACTIVATION)
        assert onednn_direct.Kernel(problem).name.endswith(limit.lower())


@pytest.mark.skipif(not onednn.is_available(), reason="needs oneDNN on x86")
@pytest.mark.parametrize("limit", LIMITS)
def test_kernels_under_a_limit(limit):
    level, tests = LIMITS[limit]
    if LEVELS.index(level) > LEVELS.index(torch.backends.cpu.get_cpu_capability()):
        pytest.skip(f"This processor lacks {level}.")
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": limit, "ATEN_CPU_CAPABILITY": level.lower()}
    command = [sys.executable, "-c", MAIN, limit, *tests]
    run = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
