"""Describes what a fleet pays by the hour beside its machines. Journals store it."""

from pydantic import BaseModel, ConfigDict


class Overheads(BaseModel):
    """Dollars an hour."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    disk: float = 0
    """Of each node. It bills while the node is stopped, too."""
    address: float = 0
    """Of each node, while it runs."""
    reserved_addresses: float = 0
    """Of all nodes, where an address outlives its machine."""
    gateway: float = 0
    """The jump host and the NAT gateway, with their addresses."""
    shared_storage: float = 0

    @property
    def per_node(self) -> float:
        return self.disk + self.address

    @property
    def lasting(self) -> float:
        """Returns the price of what cannot end itself, and bills until it is destroyed."""
        return self.reserved_addresses + self.gateway + self.shared_storage

    def by_item(self, running: int, stopped: int = 0) -> dict[str, float]:
        """Returns what bills for so many nodes, without the items that cost nothing."""
        items = {
            "disks": self.disk * (running + stopped),
            "addresses": self.address * running + self.reserved_addresses,
            "gateways": self.gateway,
            "shared_storage": self.shared_storage,
        }
        return {item: usd for item, usd in items.items() if usd}
