import onnxscript
from onnxscript import ir, opset18

from structio.torch_private.onnx_export import onnx_input, onnx_recorder


def test_calls_and_operators_are_recorded_and_numbers_take_the_operands_type():
    x, recorder = onnx_input(opset18, "x"), onnx_recorder(opset18)
    x.dtype = ir.DataType.DOUBLE
    with onnxscript.evaluator.default_as(recorder):
        result = opset18.Relu(x + 1)
    constant, add, relu = recorder.nodes
    assert (add.op_type, relu.op_type) == ("Add", "Relu")
    assert constant.attributes["value"].value.dtype is ir.DataType.DOUBLE
    assert result.producer() is relu
    assert not recorder.functions
