"""From a connection's octets to its startup frames and FPDUs."""
