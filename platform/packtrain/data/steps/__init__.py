"""Steps that are not from the corpus: reading their rows, and storing them."""
