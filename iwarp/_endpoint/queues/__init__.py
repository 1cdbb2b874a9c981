"""The queues that the application sees: completions, receives and events."""
