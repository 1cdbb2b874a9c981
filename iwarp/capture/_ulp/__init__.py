"""The upper layer protocols that run over RDMAP."""
