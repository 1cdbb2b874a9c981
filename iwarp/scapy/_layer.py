"""What the layers have in common."""

from typing import Any

from scapy.packet import Packet


class Layer(Packet):
    def words(self) -> str:
        raise NotImplementedError

    def mysummary(self) -> Any:
        """scapy gives only the name of a lower layer, unless the one above asks for more."""
        many = _is_template(self) or _is_template(self.underlayer)
        return self.name if many else self.words(), [type(self.underlayer)]


def _is_template(layer: Packet | None) -> bool:
    """A list or a range in a field makes it stand for many packets."""
    return layer is not None and any(
        isinstance(value, list | tuple) and not layer.get_field(name).islist
        for name, value in layer.fields.items()
    )
