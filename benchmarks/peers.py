"""The peers' encoders. Each maps texts and a batch size to vectors, in length-sorted batches."""

import warnings

import numpy as np
import torch
import transformers as tf

from skctx._utils.optional import import_onnx_runtime


def has_flash_attention():
    return tf.utils.is_flash_attn_2_available()


def load_sentence_transformer(model, device, precision, *, unpadded=False):
    from sentence_transformers import SentenceTransformer

    settings = {"dtype": getattr(torch, precision)} | ({"attn_implementation": "flash_attention_2"} if unpadded else {})
    encoder = SentenceTransformer(model, device=device, model_kwargs=settings)
    return lambda texts, batch_size: encoder.encode(texts, batch_size=batch_size)


def load_ctranslate2(model, directory, precision, max_length):
    import ctranslate2

    if not (directory / "ct2").exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(directory / "ct2"))
    encoder = ctranslate2.Encoder(str(directory / "ct2"), compute_type=precision, intra_threads=torch.get_num_threads())

    def compute_states(batch):
        ids = [row[mask == 1].tolist() for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        return np.array(encoder.forward_batch(ids).last_hidden_state)

    return _add_pooling(compute_states, model, max_length)


def load_onnx_runtime(model, directory, max_length):
    onnxruntime = import_onnx_runtime()

    class LastLayer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tf.AutoModel.from_pretrained(model)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask).last_hidden_state

    names = ["input_ids", "attention_mask"]
    example = tf.AutoTokenizer.from_pretrained(model)(["A text.", "A longer text."], padding=True, return_tensors="pt")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            LastLayer().eval(),
            tuple(example[name] for name in names),
            directory / "model.onnx",
            input_names=names,
            dynamic_axes={name: {0: "texts", 1: "tokens"} for name in names},
            dynamo=False,
        )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(directory / "model.onnx", settings)
    return _add_pooling(lambda batch: session.run(None, {n: batch[n] for n in names})[0], model, max_length)


def _add_pooling(compute_states, model, max_length):
    tokenizer = tf.AutoTokenizer.from_pretrained(model)

    def encode(texts, batch_size):
        ids = tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]
        order, rows = np.argsort([len(row) for row in ids]), []
        for start in range(0, len(texts), batch_size):
            batch = tokenizer.pad(
                {"input_ids": [ids[i] for i in order[start : start + batch_size]]}, return_tensors="np"
            )
            mask = batch["attention_mask"][:, :, None] == 1
            rows.append(compute_states(batch).mean(1, where=mask))
        return np.concatenate(rows)[order.argsort()]

    return encode
