"""Seeded random programs, traced at one size and called at others."""

import logging
import random

import pytest

from structio import Options, inferenceModel
from tests.random_programs import assert_agrees, random_program

SIZES = (0, 1, 1, 2, 3, 4, 4, 5, 7, 9)


def check(seed, executor, caplog):
    program, draw = random_program(seed), random.Random(seed)
    compiled = inferenceModel(program.function, Options(executor, dynamic=True))
    with caplog.at_level(logging.INFO, "structio"):
        for call in range(8):
            assert_agrees(program, compiled, program.inputs(draw.choices(SIZES, k=3), call))
    assert "Fixing the sizes" not in caplog.text, program


@pytest.mark.parametrize("seed", range(30))
def test_program_matches_eager_at_any_size(seed, caplog):
    check(seed, "simulator" if seed % 5 == 0 else "host", caplog)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 600))
def test_many_more_programs(seed, caplog):
    check(seed, "simulator" if seed % 10 == 0 else "host", caplog)
