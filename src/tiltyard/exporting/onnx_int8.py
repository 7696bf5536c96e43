"""Round an ONNX graph's matrices to 8-bit integers, which makes it a quarter of the size.

ONNX Runtime's own quantiser scales a whole batch by one number, so a text's answer depends on the texts beside it, and
no duel could vouch for it. Here each token has a scale of its own, as each column of a matrix has.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# A processor without VNNI adds two products in 16 bits, which weights beyond this could overflow.
_LARGEST_WEIGHT = 64
_LARGEST_VALUE = 127
# A smaller table of embeddings, such as the positions', is not worth rounding.
_FEWEST_TABLE_ROWS = 4096
_TINY = 1e-12


def write_int8(source: Path, out: Path) -> None:
    """Write the graph at `source` again, with its layers' products and its table of embeddings in integers."""
    model = onnx.load(source)
    rewriter = _Rewriter(model.graph)
    nodes = list(model.graph.node)
    for node in nodes:
        # The whitening of `FamiliarityGraph` is small, and magnifies what rounding would lose.
        if node.op_type == "MatMul" and rewriter.is_matrix(node.input[1]) and "whitening" not in node.input[1]:
            rewriter.add_product(node)
        elif node.op_type == "Gather" and rewriter.is_matrix(node.input[0], _FEWEST_TABLE_ROWS):
            rewriter.add_lookup(node)
        else:
            rewriter.nodes.append(node)
    used = {name for node in rewriter.nodes for name in node.input}
    weights = [weight for name, weight in rewriter.weights.items() if name in used]
    graph = model.graph
    graph.CopyFrom(helper.make_graph(rewriter.nodes, graph.name, graph.input, graph.output, weights))
    onnx.save(model, out)


class _Rewriter:
    """Collects the nodes and the weights of the new graph."""

    def __init__(self, graph: Any) -> None:
        self.nodes: list[Any] = []
        self.weights = {weight.name: weight for weight in graph.initializer}
        self._rounded_inputs: dict[str, tuple[str, str]] = {}
        self._step = self._add_weight("int8.step", np.float32(1 / _LARGEST_VALUE))
        self._zero = self._add_weight("int8.zero", np.uint8(_LARGEST_VALUE + 1))
        self._tiny = self._add_weight("int8.tiny", np.float32(_TINY))

    def is_matrix(self, name: str, fewest_rows: int = 0) -> bool:
        """Return whether a name is that of a stored matrix of floats."""
        weight = self.weights.get(name)
        is_floats = weight is not None and weight.data_type == onnx.TensorProto.FLOAT
        return is_floats and len(self.weights[name].dims) == 2 and self.weights[name].dims[0] >= fewest_rows

    def add_product(self, node: Any) -> None:
        """Add the nodes that multiply in integers where `node` multiplies a weight in floats."""
        values, value_scales = self._rounded_input(node.input[0])
        matrix, scales = self._rounded_weight(node.input[1], axis=0, largest=_LARGEST_WEIGHT, factor=1 / _LARGEST_VALUE)
        sums = self._add("Cast", self._add("MatMulInteger", values, matrix, self._zero), to=onnx.TensorProto.FLOAT)
        self.nodes.append(helper.make_node("Mul", [self._add("Mul", sums, scales), value_scales], node.output))

    def add_lookup(self, node: Any) -> None:
        """Add the nodes that read rows of a rounded table where `node` reads those of a table of floats."""
        table, scales = self._rounded_weight(node.input[0], axis=1, largest=_LARGEST_VALUE)
        rows = self._add("Cast", self._add("Gather", table, node.input[1]), to=onnx.TensorProto.FLOAT)
        self.nodes.append(helper.make_node("Mul", [rows, self._add("Gather", scales, node.input[1])], node.output))

    def _rounded_input(self, name: str) -> tuple[str, str]:
        """Return the names of a tensor in integers and of each token's largest value. Layers may share them."""
        if name not in self._rounded_inputs:
            largest = self._add("Max", self._add("ReduceMax", self._add("Abs", name), axes=[-1]), self._tiny)
            values = self._add("QuantizeLinear", self._add("Div", name, largest), self._step, self._zero)
            self._rounded_inputs[name] = (values, largest)
        return self._rounded_inputs[name]

    def _rounded_weight(self, name: str, axis: int, largest: int, factor: float = 1.0) -> tuple[str, str]:
        """Return the names of a matrix in integers, and of the scales that each span `axis`, times `factor`."""
        matrix = numpy_helper.to_array(self.weights[name])
        scales = np.abs(matrix).max(axis, keepdims=True).clip(min=_TINY) / largest
        integers = self._add_weight(f"{name}.int8", (matrix / scales).round().astype(np.int8))
        scales = (scales * factor).astype(np.float32)
        return integers, self._add_weight(f"{name}.scales", scales[0] if axis == 0 else scales)

    def _add(self, operation: str, *inputs: str, **attributes: Any) -> str:
        output = f"int8.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, inputs, [output], **attributes))
        return output

    def _add_weight(self, name: str, values: Any) -> str:
        self.weights[name] = numpy_helper.from_array(np.asarray(values), name)
        return name
