"""From files to frames: unpacked, read in their format, and merged."""
