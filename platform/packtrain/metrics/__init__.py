"""From the ranks' records to one record an iteration, and its line in the log."""
