"""A private run, from its request to its exported model and statement."""
