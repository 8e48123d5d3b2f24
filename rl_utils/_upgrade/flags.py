"""Flags that a script has gained, and whose default or preset is not what earlier releases did."""

from typing import Any

_AS_BEFORE: dict[str, dict[str, Any]] = {
    "RLPD": {
        "from_pixels": False,
        "centre_pixels": True,
        "xavier_init": False,
        "reward_shift": 0.0,
        "shared_shift": False,
        "fresh_features": False,
    },
}


def with_gained_flags(saved: dict[str, Any]) -> dict[str, Any]:
    """A run's saved flags. Each of these that it lacks has the value that does what the run did."""
    as_before = _AS_BEFORE.get(str(saved.get("algorithm")), {})
    return saved | {name: value for name, value in as_before.items() if name not in saved}
