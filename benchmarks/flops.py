"""The arithmetic of a pass, and the rate at which this machine multiplies matrices."""

from functools import partial

import numpy as np
import torch
import transformers as tf

from benchmarks.harness import time_implementations
from skctx._utils.optional import import_onnx_runtime
from skctx.models.checkpoint import resolve_checkpoint
from skctx.models.loading import find_blocks
from skctx.models.spec import read_spec


def count_work(model, texts):
    """The tokens of one pass, and the FLOPs of its matrix products, with those of full attention."""
    config, max_length = tf.AutoConfig.from_pretrained(model), read_spec(resolve_checkpoint(model)).max_length
    token_ids = tf.AutoTokenizer.from_pretrained(model)(texts, truncation=True, max_length=max_length)["input_ids"]
    lengths = np.array(list(map(len, token_ids)))
    with torch.device("meta"):
        blocks = find_blocks(tf.AutoModel.from_config(config))
    weight_count = sum(p.numel() for block in blocks for p in block.parameters() if p.ndim == 2)
    width = config.num_attention_heads * config.head_dim if hasattr(config, "head_dim") else config.hidden_size
    return lengths.sum(), 2.0 * (weight_count * lengths.sum() + 2 * len(blocks) * width * (lengths @ lengths))


def measure_best_rate(device, precision):
    """The fastest library for a product of BERT-base's largest shape, and its FLOPS in its best of 20 rounds."""
    if device != "cpu":
        return _measure_tensor_cores(device, precision)
    x, weight = torch.randn(2048, 768), torch.randn(3072, 768)
    output, packed = x @ weight.T, torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    products = {
        "torch.mm": partial(torch.mm, x, weight.T, out=output),
        "oneDNN": partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""),
        "NumPy": partial(np.matmul, x.numpy(), weight.numpy().T, out=output.numpy()),
        "ONNX Runtime": _create_onnx_product(x.numpy(), weight.numpy().T),
    }
    # One library at a time, since the idle threads of each keep spinning after a call.
    seconds = {name: time_implementations({name: run}, 20)[0][name].min() for name, run in products.items()}
    best = min(seconds, key=seconds.get)
    return best, 2 * x.numel() * len(weight) / seconds[best]


def _measure_tensor_cores(device, precision):
    x, weight = (torch.randn(count, 768, device=device, dtype=torch.float16) for count in (32_768, 3072))

    def multiply_repeatedly():
        for _ in range(20):
            torch.mm(x, weight.T)
        torch.cuda.synchronize(device)

    seconds = time_implementations({"product": multiply_repeatedly}, 20)[0]["product"].min() / 20
    rate = 2 * x.numel() * len(weight) / seconds
    return ("a third of cuBLAS in float16", rate / 3) if precision == "float32" else ("cuBLAS", rate)


def _create_onnx_product(x, weight):
    import onnx

    onnxruntime = import_onnx_runtime()
    values = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    node, constant = onnx.helper.make_node("MatMul", ["x", "w"], ["y"]), onnx.numpy_helper.from_array(weight, "w")
    graph = onnx.helper.make_graph([node], "product", *values, [constant])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), settings).run, None, {"x": x})
