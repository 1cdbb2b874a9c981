"""Where results wait for the application: completions, receives, unread Sends and events."""
