"""Converting an ONNX graph to mixed precision."""

import onnx
from onnx import TensorProto, helper, numpy_helper

_WEIGHTED_OPERATORS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
_UNARY_OPERATORS = {"Relu", "MaxPool", "Resize"}  # their other inputs are not features


def convert_to_fp16(graph: onnx.GraphProto) -> None:
    """Run convolutions and linear layers in fp16, with their activations and residual sums, in place.

    All else stays in fp32, as under autocast: fp16 would round a coordinate above 1,024 to whole pixels.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer}
    fp16_producers: dict[str, str] = {}  # operator types, by the original name of the output
    fp32_names = {*weights, *(value.name for value in graph.input)}
    fp16_names: dict[str, str] = {}  # by the original name
    nodes = []

    def provide_fp16(name: str) -> str:
        if name not in fp16_names:
            fp16_names[name] = f"{name}_fp16"
            if name in weights:
                values = numpy_helper.to_array(weights[name]).astype("float16")
                graph.initializer.append(numpy_helper.from_array(values, fp16_names[name]))
            else:
                nodes.append(helper.make_node("Cast", [name], [fp16_names[name]], to=TensorProto.FLOAT16))
        return fp16_names[name]

    def provide_fp32(name: str) -> None:
        if name in fp16_producers and name not in fp32_names:
            fp32_names.add(name)
            nodes.append(helper.make_node("Cast", [fp16_names[name]], [name], to=TensorProto.FLOAT))

    for node in graph.node:
        input_count = _count_fp16_inputs(node, weights, fp16_producers)
        node.input[:input_count] = [provide_fp16(name) for name in node.input[:input_count]]
        for name in node.input[input_count:]:
            provide_fp32(name)
        if input_count:
            name = node.output[0]
            fp16_producers[name] = node.op_type
            node.output[0] = fp16_names[name] = f"{name}_fp16"
        nodes.append(node)
    for value in graph.output:
        provide_fp32(value.name)

    used_names = {name for node in nodes for name in node.input}
    initializers = [tensor for tensor in graph.initializer if tensor.name in used_names]
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.initializer.extend(initializers)


def _count_fp16_inputs(
    node: onnx.NodeProto, weights: dict[str, TensorProto], fp16_producers: dict[str, str]
) -> int:
    """The number of leading inputs that `node` takes in fp16, or 0 if it must run in fp32."""
    if node.op_type in _WEIGHTED_OPERATORS:
        return len(node.input) if node.input[1] in weights else 0
    if node.op_type in _UNARY_OPERATORS:
        return int(node.input[0] in fp16_producers)
    if node.op_type == "Add":
        producers = [fp16_producers.get(name) for name in node.input]
        has_vector = any(name in weights and len(weights[name].dims) == 1 for name in node.input)
        return 2 if all(producers) or ("MatMul" in producers and has_vector) else 0
    return 0
