"""Reports variables that look like settings and that nothing reads."""

import difflib
import logging
from collections.abc import Callable, Collection

from shunter import environment
from shunter.settings import no_effect

log = logging.getLogger(__name__)

_PREFIX = "SHUNTER_"
_NOT_FLAGS = {"SHUNTER_ISA"}
"""The kernels read it."""
_OTHERS_KEYS = ("LLAMA_API_KEY", "VLLM_API_KEY")


def report_unread(own: Collection[str], of_all_commands: Callable[[], Collection[str]]) -> None:
    """An image or a shell sets variables once for all commands, so another command's are fine."""
    if unread := environment.names(_PREFIX) - _NOT_FLAGS - set(own):
        known = {*of_all_commands(), *_NOT_FLAGS}
        for name in sorted(unread - known):
            endings = [each.removeprefix(_PREFIX) for each in known]
            close = difflib.get_close_matches(name.removeprefix(_PREFIX), endings, 1, cutoff=0.8)
            hint = f". Did you mean {_PREFIX}{close[0]}?" if close else ""
            no_effect(name, f"it names none of Shunter's own flags{hint}")


def report_other_servers(*, keyed: bool) -> None:
    """Theirs are not read: they may be set for a server that still runs on the same machine."""
    if names := sorted(environment.names("LLAMA_ARG_")):
        log.warning(
            "llama-server's variables are not read: %s. Give each as its flag, or as SHUNTER_ and "
            "the flag's name",
            ", ".join(names),
        )
    for name in _OTHERS_KEYS:
        if environment.variable(name) and not keyed:
            no_effect(
                name, "this server needs no key unless SHUNTER_API_KEY or --api-key gives one"
            )
