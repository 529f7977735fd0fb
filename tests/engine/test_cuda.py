"""The CUDA backend against transformers: on a GPU, or else under Triton's interpreter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as tf

import skctx
from skctx import ContextualVectorizer
from skctx.engine.backends.attention import AttentionOptions, Packing
from skctx.engine.encoder import load_encoder
from skctx.models.checkpoint import resolve_checkpoint
from tests import oracle
from tests.engine.test_attention import PACKED
from tests.engine.test_parity import ALL_FEATURES, TEXTS, compute_cosines
from tests.helpers import run_python
from tests.tiny import DIM, SENTENCES, build_checkpoint

kernels = pytest.importorskip("skctx.engine.backends.cuda.kernels")
layers = pytest.importorskip("skctx.engine.backends.cuda.layers")
FEW_TEXTS = TEXTS[-7:]  # the interpreter is slow


def get_backend(directory, device, precision="float32"):
    return load_encoder(resolve_checkpoint(directory), device, precision).backend


@pytest.mark.parametrize("family", PACKED)
def test_every_layer_in_float32(tiny, family, cuda_device):
    actual = ContextualVectorizer(tiny(family), device=cuda_device, **ALL_FEATURES).transform(FEW_TEXTS)
    oracle.assert_close(actual, oracle.compute_pooled(tiny(family), FEW_TEXTS))
    assert type(get_backend(tiny(family), cuda_device)).__name__ == "CudaBackend"


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", PACKED)
def test_half_precision(tiny, family, precision, cuda_device):
    if cuda_device == "cpu" and (precision == "bfloat16" or family not in ("bert", "gemma3_text")):
        pytest.skip("the interpreter is slow, and has no bfloat16 arithmetic")
    vectorizer = ContextualVectorizer(tiny(family), precision=precision, device=cuda_device, cache=False)
    expected = oracle.compute_pooled(tiny(family), FEW_TEXTS)[:, -1, :DIM]
    assert compute_cosines(vectorizer.transform(FEW_TEXTS), expected).min() > (
        0.9999 if precision == "float16" else 0.99
    )


@pytest.mark.parametrize(
    ("head_dim", "options"),
    [
        (64, AttentionOptions()),
        (26, AttentionOptions(scale=0.3, sliding_window=20)),
        (128, AttentionOptions(is_causal=True)),
        (256, AttentionOptions(is_causal=True, sliding_window=70)),
        (32, AttentionOptions(position_bias=torch.linspace(-2, 2, 4 * 81).sin().view(4, 81))),
    ],
)
def test_attention_kernel_on_windows_that_cross_tiles(head_dim, options, cuda_device):
    lengths, generator = np.array([1, 150, 2, 39, 64]), torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(256, head_count, head_dim, generator=generator) for head_count in (4, 2, 2))
    double_options = options._replace(position_bias=None if (bias := options.position_bias) is None else bias.double())
    expected = Packing(lengths, torch.device("cpu")).attend(q.double(), k.double(), v.double(), double_options)
    bounds = torch.tensor(np.repeat([lengths.cumsum() - lengths, lengths.cumsum()], lengths, axis=1))
    options = options._replace(position_bias=None if bias is None else bias.to(cuda_device))
    actual = kernels.compute_attention(*(x.to(cuda_device) for x in (q, k, v, bounds)), options)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("input_scale", "weight_scale"), [(1, 0.02), (0.01, 0.001), (1e6, 30)])
def test_split_linear_is_nearly_as_exact_as_float32(input_scale, weight_scale, cuda_device):
    generator = torch.Generator().manual_seed(0)
    x, weight = (scale * torch.randn(20, 1100, generator=generator) for scale in (input_scale, weight_scale))
    actual, expected = (
        layers.SplitLinear(weight.to(cuda_device), None)(x.to(cuda_device)),
        x.double() @ weight.double().T,
    )
    assert (actual.cpu() - expected).norm() < (1e-6 if cuda_device == "cpu" else 1e-5) * expected.norm()


def test_weights_beyond_the_range_of_the_split(tmp_path, cuda_device):
    directory = build_checkpoint("bert", tmp_path)
    model = tf.AutoModel.from_pretrained(directory, disable_mmap=True)
    model.encoder.layer[1].output.dense.weight.data[0, 0] = 300
    model.save_pretrained(directory)
    actual = ContextualVectorizer(directory, device=cuda_device, **ALL_FEATURES).transform(FEW_TEXTS)
    oracle.assert_close(actual, oracle.compute_pooled(directory, FEW_TEXTS))


def test_words_spans_and_predictions(bert, cuda_device):
    words = SENTENCES[0].split()
    expected = oracle.compute_word_vectors(bert, words, "first")[:, -1]
    options = {"device": cuda_device, "cache": False}
    for _ in range(4):  # the last calls replay a graph
        oracle.assert_close(skctx.TokenVectorizer(bert, subwords="first", **options).transform([words])[0], expected)
    spans = skctx.SpanVectorizer(bert, **options).transform([(words, 2)])
    oracle.assert_close(spans, oracle.compute_word_vectors(bert, words, "mean")[2:3, -1])

    classifier = skctx.BertFineTuneClassifier(bert, epochs=1, probe=False, device="cpu", random_state=0).fit(
        FEW_TEXTS[:4], [0, 1] * 2
    )
    network = classifier._load_trainable(classifier.encoder_, classifier._get_task(), [], "cpu", True)[0].eval()
    logits = network.model(**oracle.load_model(bert)[0](FEW_TEXTS, padding=True, return_tensors="pt")).logits
    actual = classifier.set_params(device=cuda_device).predict_proba(FEW_TEXTS)
    np.testing.assert_allclose(actual, logits.detach().softmax(1), atol=1e-4)


@pytest.mark.parametrize("family", PACKED)
def test_small_calls_replay_a_graph(tiny, family, cuda_device):
    if cuda_device == "cpu" and family not in ("bert", "qwen3"):
        pytest.skip("the interpreter is slow")
    texts = ["Good.", "the film", "a room with a view", "Dull.", "not the best book", "no"]
    vectorizer = ContextualVectorizer(tiny(family), device=cuda_device, **ALL_FEATURES)
    actual = np.concatenate([vectorizer.transform([text]) for text in texts])
    oracle.assert_close(actual, oracle.compute_pooled(tiny(family), texts))
    assert len(get_backend(tiny(family), cuda_device)._graphs._graphs) == 1


def test_a_model_that_reads_a_tensor_runs_without_graphs(tmp_path, cuda_device):
    directory = build_checkpoint("gpt2", tmp_path)
    model = load_encoder(resolve_checkpoint(directory), cuda_device, "float32").model
    model.wte.register_forward_hook(lambda module, args, output: output + 0 * args[0].max().item())
    vectorizer = ContextualVectorizer(directory, device=cuda_device, **ALL_FEATURES)
    with pytest.warns(UserWarning, match="without CUDA graphs: The model calls aten"):
        actual = np.concatenate([vectorizer.transform([text]) for text in FEW_TEXTS[-4:]])
    oracle.assert_close(actual, oracle.compute_pooled(directory, FEW_TEXTS[-4:]))


def test_a_kernel_that_does_not_compile_falls_back(bert, cuda_device, monkeypatch):
    def raise_compile_error(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernels, "launch_kernel", raise_compile_error)
    with pytest.warns(UserWarning, match="The fast backend for bert .*C compiler"):
        actual = ContextualVectorizer(bert, device=cuda_device, **ALL_FEATURES).transform(TEXTS)
    oracle.assert_close(actual, oracle.compute_pooled(bert, TEXTS))


@pytest.mark.gpu
def test_threads_share_graphs_while_others_train(tiny):
    def run_job(index):
        directory = tiny(("bert", "qwen3")[index % 2])
        if index in (2, 5):
            classifier = skctx.BertFineTuneClassifier(directory, epochs=6, batch_size=4, device="cuda", random_state=0)
            return classifier.fit(TEXTS, np.arange(len(TEXTS)) % 2).predict_proba(TEXTS)
        vectorizer = ContextualVectorizer(directory, device="cuda", **ALL_FEATURES | {"layers": [index % 3, 3]})
        return np.concatenate([vectorizer.transform(TEXTS[i : i + 1 + index]) for i in range(len(TEXTS))])

    tiny("bert"), tiny("qwen3")
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(run_job, range(8)))
    for index, actual in enumerate(results):
        np.testing.assert_allclose(actual, run_job(index), atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_many_batches_of_a_base_size_model(tmp_path, precision):
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "max_position_embeddings": 512}
    directory = build_checkpoint("bert", tmp_path, noise=0.02, num_hidden_layers=12, **sizes)
    texts = [f"{i} " + " ".join(SENTENCES[i % 300 : i % 300 + 1 + i % 9]) for i in range(4000)]
    vectorizer = ContextualVectorizer(
        directory, precision=precision, device="cuda", **ALL_FEATURES | {"layers": [6, 12]}
    )
    actual, expected = vectorizer.transform(texts)[::400], oracle.compute_pooled(directory, texts[::400])[:, [6, 12]]
    oracle.assert_close(actual, expected, 1e-4 if precision == "float32" else 2e-2)


def test_kernels_compile_for_ampere_and_hopper():
    """Every launch of several shapes of model compiles, within the shared memory of the smallest such GPU."""
    code = """
        import torch, triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from triton.runtime.jit import mangle_type
        from skctx.engine.backends.attention import AttentionOptions
        from skctx.engine.backends.cuda import kernels

        def compile_kernel(kernel, grid, *arguments, **options):
            pairs = list(zip(kernel.params, arguments, strict=True))
            constants = {p.name: value for p, value in pairs if p.is_constexpr or value is None}
            signature = {p.name: "constexpr" if p.name in constants else mangle_type(value) for p, value in pairs}
            indices = [p.num for p, value in pairs if "stride" in p.name or torch.is_tensor(value)]
            aligned = {(index,): [["tt.divisibility", 16]] for index in indices}
            for capability in 80, 90:
                source = ASTSource(kernel, signature, constants, aligned)
                print(triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared)

        kernels.launch_kernel = compile_kernel
        x = torch.ones(64, 768)
        kernels.split_operand(x)
        kernels.split_operand(x, x[0], gelu=True)
        for dtype in torch.float32, torch.bfloat16:
            kernels.add_layer_norm(x.to(dtype), x[0].to(dtype), x.to(dtype), torch.nn.LayerNorm(768, dtype=dtype))
        for dtype, head_dim, bias in (
            (torch.float16, 64, x.half()), (torch.bfloat16, 128, None),
            (torch.float32, 64, None), (torch.float32, 256, None)
        ):
            q, options = x.to(dtype).view(64, -1, head_dim), AttentionOptions(position_bias=bias)
            kernels.compute_attention(q, q, q, torch.ones(2, 64, dtype=torch.int64), options)
    """
    shared_bytes = list(map(int, run_python(code, TRITON_INTERPRET="0").stdout.split()))
    assert len(shared_bytes) == 16
    assert 0 < max(shared_bytes) <= 99 * 1024
