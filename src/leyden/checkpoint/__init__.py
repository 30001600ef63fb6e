"""Reading a publisher's files: config, tokenizer and weight formats."""
