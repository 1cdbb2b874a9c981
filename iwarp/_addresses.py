"""How an address is written, by the endpoints, the analyser and the commands alike."""

Address = tuple[str, int]


def show(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
