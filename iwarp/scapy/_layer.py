"""What the layers have in common."""

from typing import Any

from scapy.packet import Packet


class Layer(Packet):
    def words(self) -> str:
        raise NotImplementedError

    def mysummary(self) -> Any:
        """scapy gives only the name of a lower layer, unless the one above asks for more."""
        return self.words(), [type(self.underlayer)]
