"""Builds an ONNX graph, one operator at a time.

`torch.onnx.export` takes from several seconds to a minute for a network, which would be spent at
every start and for every new set of weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper
from torch import Tensor

from gcdm_fast.graph.nodes import Node, UnsupportedModelError

_OPSETS = {"": 20, "com.microsoft": 1}
_IR_VERSION = 9
_MOST_BYTES = 2**31 - 2**24
# As the end of a slice.
TO_THE_END = 2**62


class Writer:
    """An operand is a value's name, a node that has been written, a constant, or None.

    A list of integers is int64, and a lone number is float32.
    """

    def __init__(self) -> None:
        self.names: dict[Node, Any] = {}
        self._model = ModelProto(ir_version=_IR_VERSION)
        self._graph: GraphProto = self._model.graph
        self._graph.name = "stage"
        self._bytes = 0
        self._domains = {""}

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.several(operator, 1, *operands, **attributes)[0]

    def several(self, operator: str, count: int, *operands: Any, **attributes: Any) -> list[str]:
        domain, _, operator = operator.rpartition(".")
        self._domains.add(domain)
        inputs = [self._name_of(operand) for operand in operands]
        outputs = [f"value_{len(self._graph.node)}_{index}" for index in range(count)]
        self._graph.node.append(
            helper.make_node(operator, inputs, outputs, domain=domain, **attributes)
        )
        return outputs

    def add_input(self, shape: Sequence[int]) -> str:
        name = f"input_{len(self._graph.input)}"
        self._graph.input.append(_port(name, shape))
        return name

    def for_each_image(self, constant: Tensor) -> str:
        """A constant that was made for a batch of one, repeated along its first axis."""
        batch = self("Shape", "input_0", end=1)
        return self("Tile", constant, self("Concat", batch, [1] * (constant.ndim - 1), axis=0))

    def finish(self, outputs: Mapping[str, Sequence[int]]) -> bytes:
        self._graph.output.extend(_port(name, shape) for name, shape in outputs.items())
        self._model.opset_import.extend(
            helper.make_opsetid(d, _OPSETS[d]) for d in sorted(self._domains)
        )
        return bytes(self._model.SerializeToString())

    def _name_of(self, operand: Any) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, Node):
            return str(self.names[operand])
        if isinstance(operand, Tensor):
            values = operand.detach().contiguous().numpy()
        else:
            values = np.array(
                operand, np.int64 if isinstance(operand, list | tuple) else np.float32
            )
        self._bytes += values.nbytes
        if self._bytes > _MOST_BYTES:
            raise UnsupportedModelError("a stage's weights are over ONNX's limit of 2 GB")
        constant = self._graph.initializer.add(name=f"constant_{len(self._graph.initializer)}")
        constant.data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
        constant.dims.extend(values.shape)
        constant.raw_data = values.tobytes()
        return str(constant.name)


def _port(name: str, shape: Sequence[int]) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape[1:]])
