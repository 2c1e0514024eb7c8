"""External state: what a step's elements depend on, and no graph or checkpoint can hold."""

import warnings
from collections.abc import Iterable
from typing import Literal, TypeAlias

Policy: TypeAlias = Literal["warn", "ignore", "fail"]


class ExternalStateWarning(UserWarning):
    """A graph or a checkpoint is exact only if state outside the pipeline is as it was."""


def enforce(policy: Policy, steps: Iterable[str], what: str, error: type[Exception]) -> None:
    """Warn or raise, as `policy` says, if there are external `steps`, by their labels, in a `what` being saved."""
    if policy not in ("warn", "ignore", "fail"):
        raise ValueError(f'external_state must be "warn", "ignore" or "fail", not {policy!r}.')
    if policy == "ignore" or not (steps := dict.fromkeys(steps)):
        return
    message = (
        f"{', '.join(steps)}: depends on external state, which a {what} cannot hold. The {what} is exact only if the "
        'step gives the same elements when it is run again. If it does, pass external_state="ignore".'
    )
    if policy == "fail":
        raise error(message)
    warnings.warn(message, ExternalStateWarning, stacklevel=3)
