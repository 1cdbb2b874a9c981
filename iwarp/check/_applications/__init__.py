"""The applications that `--application` knows by name."""

from iwarp.check._application import Application
from iwarp.check._applications.nfs import Nfs
from iwarp.check._applications.nvme import Nvme
from iwarp.check._applications.rping import Rping, RpingClient, RpingServer
from iwarp.check._session import Role

__all__ = ["Rping", "by_name"]


def by_name(role: Role) -> dict[str, type[Application]]:
    rping = RpingServer if role == "responder" else RpingClient
    return {"rping": rping, "nvme": Nvme, "nfs": Nfs}
