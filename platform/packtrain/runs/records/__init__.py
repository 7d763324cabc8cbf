"""What a run writes down as it goes: its metrics, its events and its summary."""
