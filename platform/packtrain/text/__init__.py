"""Text at the program's edges: files' encodings, terminals, and credentials in messages."""
