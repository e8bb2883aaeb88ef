"""Declining early, so that nothing is compiled or tuned for a plan that contain_nan rules out."""

from convtune.backends.base import Declined, Limits


def spreading_objection(spreads_nan: bool, limits: Limits) -> Declined | None:
    if spreads_nan and limits.contain_nan:
        return Declined("spreads NaN beyond its window, and contain_nan is on")
    return None
