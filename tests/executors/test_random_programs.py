"""Random programs against eager, on every executor. `-m slow` runs many more of them."""

import pytest

import structio
from structio.executors.registry import resolve_executor
from tests.random_programs import assert_agrees, random_program, random_sizes

pytestmark = pytest.mark.filterwarnings("ignore")

#: Each executor, with how many programs it gets in the quick form and in the long one.
COUNTS = {
    "host": (25, 1500),
    "simulator": (10, 500),
    "onnxruntime": (25, 1500),
    "inductor": (0, 20),
    "ray": (0, 10),
}


def check(executor, seeds, monkeypatch):
    failures = []
    for seed in seeds:
        # For half of them, a wrong first result is not mended by compiling again.
        monkeypatch.setattr(
            type(resolve_executor(executor)), "approximate", seed % 2, raising=False
        )
        program = random_program(seed)
        options = structio.Options(executor, max_signatures=None)
        compiled = structio.inferenceModel(program.function, options)
        try:
            # The second call is the one that nothing holds against the trace.
            for values in range(2):
                assert_agrees(program, compiled, program.inputs(*random_sizes(seed, 1), values))
        except AssertionError as error:
            failures.append(str(error))
        finally:
            compiled.destroy()
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize("executor", [name for name, (quick, _) in COUNTS.items() if quick])
def test_random_programs_match_eager(executor, monkeypatch):
    check(executor, range(COUNTS[executor][0]), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("executor", COUNTS)
def test_many_random_programs_match_eager(executor, monkeypatch):
    check(executor, range(1000, 1000 + COUNTS[executor][1]), monkeypatch)
