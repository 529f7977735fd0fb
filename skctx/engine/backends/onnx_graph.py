"""A frozen BertBackend as an ONNX graph on ONNX Runtime's fused operators."""

from itertools import count
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from skctx._utils.optional import import_onnx_runtime
from skctx.engine.backends.bert import BertBackend
from skctx.engine.backends.int8 import Int8Linear

_CONTRIBUTED_DOMAIN = "com.microsoft"
_CONTRIBUTED_OPERATORS = {"BiasGelu", "FusedMatMul", "MatMulIntegerToFloat"}
_MAX_INLINE_SIZE = 16  # larger constants stay outside the graph's protobuf, which copies them and holds only 2 GB


def create_session(backend: BertBackend, thread_count: int) -> Any:
    """Its outputs are "layer0" to the last layer, each of shape (1, tokens, dim). Its inputs are:

    embeddings: (1, tokens, embedding_dim), the sum of each token's embeddings
    score_bias: (1, 1 or heads, tokens, tokens), which is added to the attention scores
    depth: the number of blocks to run. The later layers repeat the last one that ran.
    """
    builder = _GraphBuilder()
    x = builder.add_norm(backend.embeddings.LayerNorm, "embeddings")
    if backend.projection:
        x = builder.add_linear(backend.projection, x)
    x = builder.add_node("Identity", x, name="layer0")
    for index, block in enumerate(backend.blocks):
        is_needed = builder.add_node("Greater", "depth", np.array(index))
        branches = {
            "then_branch": builder.build_branch(builder.add_block, block, x),
            "else_branch": builder.build_branch(builder.add_node, "Identity", x),
        }
        x = builder.add_node("If", is_needed, name=f"layer{index + 1}", **branches)

    inputs = [*map(_describe_value, ("embeddings", "score_bias")), _describe_value("depth", onnx.TensorProto.INT64)]
    outputs = [_describe_value(f"layer{index}") for index in range(len(backend.blocks) + 1)]
    graph = helper.make_graph(builder.nodes, "encoder", inputs, outputs, builder.initializers)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIBUTED_DOMAIN, 1)]
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3
    options.enable_mem_pattern = False  # it would keep a plan for each token count
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave the cores to torch
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, builder.external_arrays.values()))
    options.add_external_initializers(list(builder.external_arrays), values)
    model = helper.make_model(graph, ir_version=11, opset_imports=opsets).SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class _GraphBuilder:
    """Each `add` method returns the name of the value that it computes."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.external_arrays: dict[str, np.ndarray] = {}
        self._names = map("value{}".format, count())

    def add_block(self, block: Any, x: str) -> str:
        names = [next(self._names) for _ in "qkv"]
        self.nodes.append(helper.make_node("Split", [self.add_linear(block.qkv, x)], names, axis=-1, num_outputs=3))
        heads = block.head_count
        attended = self.add_node("Attention", *names, "score_bias", q_num_heads=heads, kv_num_heads=heads)
        # SkipLayerNormalization is slower than these three operators.
        h = self.add_norm(block.attention_norm, self.add_node("Add", self.add_linear(block.output, attended), x))
        intermediate = self.add_node("BiasGelu", self.add_product(block.up, h), block.up.bias)
        return self.add_norm(block.norm, self.add_node("Add", self.add_linear(block.down, intermediate), h))

    def add_norm(self, norm: nn.LayerNorm, x: str) -> str:
        return self.add_node("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)

    def add_linear(self, linear: Any, x: str) -> str:
        return self.add_node("Add", self.add_product(linear, x), linear.bias)

    def add_product(self, linear: Any, x: str) -> str:
        """linear(x), without the bias."""
        if not isinstance(linear, Int8Linear):
            return self.add_node("FusedMatMul", x, linear.weight.to_dense(), transB=1)
        x = self.add_node("Add", self.add_node("Mul", x, linear.quantizer.factor), linear.quantizer.shift)
        largest = self.add_node("ReduceMax", self.add_node("Abs", x), np.array([-1]))
        zero = np.array(128, np.uint8)
        rounded = self.add_node("QuantizeLinear", self.add_node("Div", x, largest), np.array(1 / 127, np.float32), zero)
        return self.add_node("MatMulIntegerToFloat", rounded, linear.weight.T, largest, linear.scales / 127, zero)

    def add_node(self, operator: str, *inputs: str | Tensor | np.ndarray, name: str = "", **attributes: Any) -> str:
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        name, domain = name or next(self._names), _CONTRIBUTED_DOMAIN * (operator in _CONTRIBUTED_OPERATORS)
        self.nodes.append(helper.make_node(operator, input_names, [name], domain=domain, **attributes))
        return name

    def build_branch(self, add_nodes: Any, *arguments: Any) -> onnx.GraphProto:
        """The nodes that add_nodes(*arguments) adds, as a graph of their own."""
        start, name = len(self.nodes), add_nodes(*arguments)
        branch = helper.make_graph(self.nodes[start:], name, [], [_describe_value(name)])
        del self.nodes[start:]
        return branch

    def _add_constant(self, value: Tensor | np.ndarray) -> str:
        name = next(self._names)
        array = value.detach().contiguous().numpy() if isinstance(value, torch.Tensor) else value
        if array.size <= _MAX_INLINE_SIZE:
            self.initializers.append(onnx.numpy_helper.from_array(array, name))
            return name
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        self.initializers.append(tensor)
        self.external_arrays[name] = array
        return name


def _describe_value(name: str, element_type: int = onnx.TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, None)
