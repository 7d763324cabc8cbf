"""The rows of the user's own loop: reading them, and storing each step's."""
