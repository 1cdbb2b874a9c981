"""From FPDUs to messages, judged by the rules of DDP and RDMAP."""
