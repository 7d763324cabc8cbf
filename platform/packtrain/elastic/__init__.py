"""Every decision about faults and resizes, as a pure state machine. It imports no Ray, clock, thread or file."""
