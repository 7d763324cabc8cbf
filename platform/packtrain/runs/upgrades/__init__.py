"""What a run of an earlier release needs when it is opened, so that the rest of `runs/` knows only today's formats."""
