import json

import pytest
import torch
from torch import nn, randn

import structio
from structio.program import origin_of
from structio.program.serial import (
    UnencodableArgument,
    UnknownOperation,
    decode_program,
    encode_program,
)


def traced():
    layer = nn.Linear(3, 3)

    def model(x):
        top, where = layer(x.add_(1)).masked_fill(x > 2, float("-inf")).max(0)
        return (
            top * 1j,
            where.to(torch.int8),
            torch.ones(2, device="cpu"),
            x.div(2, rounding_mode="floor"),
        )

    return structio.inferenceModel(model).program(randn(2, 3))


def test_a_program_comes_back_from_json_as_it_was():
    program, weights, inputs = traced()
    data = encode_program(program)
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    twin = decode_program(data)
    assert encode_program(twin) == data and twin.writes == program.writes != {}
    assert [*map(origin_of, twin.operations)] == [*map(origin_of, program.operations)]
    torch.testing.assert_close(
        twin.run(weights, *inputs), program.run(weights, *inputs), equal_nan=True
    )


def test_what_cannot_cross_is_named_with_its_line():
    program = traced()[0]
    data = encode_program(program)
    data["operations"][0][0] = "nobody.has_this.default"
    with pytest.raises(UnknownOperation, match=r"has_this.default, used at .*test_serial.py:\d+"):
        decode_program(data)
    program.operations[0].kwargs = {"generator": torch.Generator()}
    with pytest.raises(UnencodableArgument, match=r"test_serial.py:\d+: it takes a Generator"):
        encode_program(program)
