import pytest
import torch
from torch import randn

from structio import Options, inferenceModel
from tests.helpers import assert_matches_eager


@pytest.mark.parametrize("executor", ["host", "onnxruntime"])
def test_operations_on_lists_of_tensors_are_recorded_one_by_one(executor):
    def model(a, b):
        torch._foreach_add_([a, b], 1)
        return torch._foreach_mul([a, b], [b[:2], b]), torch._foreach_norm([a, b])

    compiled = inferenceModel(model, Options(executor=executor))
    for _ in range(2):
        assert_matches_eager(compiled, model, randn(2), randn(3))
