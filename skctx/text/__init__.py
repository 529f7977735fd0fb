"""Reading, segmenting and tokenizing texts, windows and tag schemes. No module here imports torch."""
