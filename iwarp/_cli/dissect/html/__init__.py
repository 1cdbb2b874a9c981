"""The page that `--html` writes."""
