"""The built-in cases, with a file for each part of the RFCs."""
