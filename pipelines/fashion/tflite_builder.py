"""Builds float TFLite networks in code, on the object API that ai-edge-litert ships."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import DTypeLike, NDArray

# A tensor's number, a constant to add, or an optional input left out.
Operand = int | NDArray[Any] | None


def options(kind: str, **fields: object) -> Any:
    """An option table, such as `options("Softmax", beta=1.0)`."""
    return getattr(schema, f"{kind}OptionsT")(**fields)


class Graph:
    """A subgraph, and the calls that append to it."""

    def __init__(self, model: Any, subgraph: Any = None) -> None:
        self.model = model
        self.subgraph: Any = subgraph or schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        if subgraph is None:
            model.subgraphs.append(self.subgraph)
        self.index: int = model.subgraphs.index(self.subgraph)

    @classmethod
    def main(cls) -> "Graph":
        """The first subgraph of a new model."""
        return cls(schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()]))

    def tensor(self, shape: Sequence[int], dtype: DTypeLike = np.float32, name: str = "") -> int:
        number = len(self.subgraph.tensors)
        code = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        name = name or f"t{self.index}_{number}"
        self.subgraph.tensors.append(schema.TensorT(shape=list(shape), type=code, name=name, hasRank=True))
        return number

    def shape(self, tensor: int) -> list[int]:
        return [int(size) for size in self.subgraph.tensors[tensor].shape]

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> int:
        number = self.tensor(shape, dtype, name)
        self.subgraph.inputs = [*self.subgraph.inputs, number]
        return number

    def buffer(self, data: bytes) -> int:
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        return len(self.model.buffers) - 1

    def constant(self, values: NDArray[Any], name: str = "") -> int:
        number = self.tensor(values.shape, values.dtype, name)
        self.subgraph.tensors[number].buffer = self.buffer(values.tobytes())
        return number

    def operator(self, op: str, inputs: Sequence[Operand], outputs: Sequence[int], table: Any = None) -> Any:
        """Appends an operator. One that is not builtin is custom, and takes its options as bytes."""
        builtin = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=min(builtin, 127), builtinCode=builtin)
        code.version = 2 if op == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(code)
        numbers = [-1 if x is None else self.constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, numbers, list(outputs))
        if builtin == schema.BuiltinOperator.CUSTOM:
            code.customCode, operator.customOptions = op, list(table or b"")
        elif table is not None:
            kind = type(table).__name__.removesuffix("T")
            if hasattr(schema.BuiltinOptions, kind):
                operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, kind), table
            else:
                operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), table
        self.subgraph.operators.append(operator)
        return operator

    def op(
        self,
        op: str,
        inputs: Sequence[Operand],
        shape: Sequence[int],
        table: Any = None,
        dtype: DTypeLike = np.float32,
        name: str = "",
    ) -> int:
        """Appends an operator with one result."""
        output = self.tensor(shape, dtype, name)
        self.operator(op, inputs, [output], table)
        return output

    def sign(self, key: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Adds a signature that names this subgraph's inputs and outputs, in order."""

        def named(names: Sequence[str], tensors: Sequence[int]) -> list[Any]:
            return [schema.TensorMapT(name, tensor) for name, tensor in zip(names, tensors, strict=True)]

        signature = schema.SignatureDefT(signatureKey=key, subgraphIndex=self.index)
        signature.inputs, signature.outputs = named(inputs, self.subgraph.inputs), named(outputs, self.subgraph.outputs)
        self.model.signatureDefs = [*(self.model.signatureDefs or []), signature]

    def returns(self, *outputs: int) -> "Graph":
        self.subgraph.outputs = list(outputs)
        return self

    def file(self) -> bytes:
        """The whole model."""
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())
