"""Says which of Service Quotas' limits a machine draws on, and which command raises one."""

from gpufleet.clouds.aws.hardware import quota_family
from gpufleet.spec.terms import Market

P_SPOT = "L-7212CCBC"
P5_SPOT = "L-C4BD4855"
"""Where Service Quotas does not know this code, P5 spot machines count under `P_SPOT`."""
ADDRESSES = "L-0263D0A3"
VPCS = "L-F678F1CE"
"""Of the service `vpc`. It also sets the limit on internet gateways."""

# vCPUs in one region, by `quota_family`.
_CODES: dict[str, dict[Market, str]] = {
    "standard": {"on-demand": "L-1216C47A", "spot": "L-34B43A08"},
    "g": {"on-demand": "L-DB2E81BA", "spot": "L-3819A6DF"},
    "p": {"on-demand": "L-417A185B", "spot": P_SPOT},
    "dl": {"on-demand": "L-6E869C2A", "spot": "L-85EED4F7"},
    "f": {"on-demand": "L-74FC7D96", "spot": "L-88CF9481"},
    "inf": {"on-demand": "L-1945791B", "spot": "L-B5D1601B"},
    "trn": {"on-demand": "L-2C3B7624", "spot": "L-6B0D517C"},
    "x": {"on-demand": "L-7295265B", "spot": "L-E3A00192"},
    "hpc": {"on-demand": "L-F7808C92"},
    "u": {"on-demand": "L-43DA4232"},
}


def vcpu_quota(machine: str, market: Market) -> str | None:
    if market == "spot" and machine.startswith("p5"):
        return P5_SPOT
    return _CODES.get(quota_family(machine), {}).get(market)


def request_command(region: str, code: str, amount: str = "{amount}") -> str:
    return (
        f"aws service-quotas request-service-quota-increase --region {region} "
        f"--service-code {'vpc' if code == VPCS else 'ec2'} --quota-code {code} "
        f"--desired-value {amount}"
    )
