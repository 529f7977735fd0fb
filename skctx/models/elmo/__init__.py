"""ELMo's files, tokenizer and network."""
