"""From the files that users have to the rows of an iteration."""
