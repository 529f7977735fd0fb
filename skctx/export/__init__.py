"""Exporting a transformer, its tokenizer and the steps after it to one ONNX file."""
