"""Between text and token ids: the tokenizer, the detokenizer and stop strings."""
