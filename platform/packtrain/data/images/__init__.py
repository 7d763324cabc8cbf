"""Images in records: decoding them, storing them by their content, and the tokens that stand for them."""
