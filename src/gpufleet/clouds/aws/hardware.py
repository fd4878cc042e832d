"""Supplies facts about EC2's machines that the catalogs leave out."""

import re

# The network cards that hold only one interface, on the types with EFA that have any.
SINGLE_INTERFACE_CARDS = {
    "hpc6id.32xlarge": (0, 1),
    "p7-rubin.48xlarge": (*range(1, 9), *range(10, 18)),
}


def is_arm(machine: str) -> bool:
    """Tells whether a machine has an Arm CPU.

    Graviton families have a `g` straight after the generation, as in m7gd.
    """
    return bool(re.match(r"a1\.|[a-z]+\d+g|p6e-gb", machine))


def quota_family(machine: str) -> str:
    letters = re.split(r"[^a-z]", machine)[0]
    if letters in ("g", "gr", "vt"):
        return "g"
    return letters if letters in ("p", "inf", "trn", "dl", "f", "x", "hpc", "u") else "standard"
