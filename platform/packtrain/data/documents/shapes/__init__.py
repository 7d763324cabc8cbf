"""What a record means, whatever file it came from. A field that bears on training is honoured, or refused by name."""
