"""Describes a framework: the release that we test, what we rely on in it, and what a run can use of it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata

from accelerate.utils import get_int_from_env

from hf_autotp._contract import Contract, check
from hf_autotp.errors import RefusalError
from hf_autotp.log import logger


@dataclass(frozen=True)
class Framework:
    """In each table, a key is one or more of the framework's settings, with spaces between them."""

    package: str
    tested: str  # its version
    contract: Contract
    refused: Mapping[str, str]  # if they are set, with the reason and the way out
    limited: Mapping[str, Collection[object]]  # to these values, if they are set
    switched_off: Mapping[str, str]  # which change speed or memory alone, with the reason
    prefix: str = ""  # of a setting, as a user types it

    def check_release(self) -> None:
        check({}, self.contract)
        if (installed := metadata.version(self.package)) != self.tested:
            _tell(
                f"tested with {self.package} {self.tested}, and not with {installed}, whose new settings go unchecked."
            )

    def check_settings(self, *groups: object) -> None:
        """Refuses all that is not shown to equal one process, and switches off what a run can do without.

        Args:
            groups: The objects that have the framework's settings as their attributes.
        """
        if refusals := [refusal for settings in groups for refusal in self._refusals(settings)]:
            raise RefusalError("\n  ".join([f"hf_autotp cannot run this {self.package} job:", *refusals]))
        for settings in groups:
            for names, reason in self.switched_off.items():
                if found := _given(settings, names):
                    _tell(f"switched off {', '.join(self.prefix + name for name in found)}: {reason}")
                for name in found:
                    setattr(settings, name, False)

    def _refusals(self, settings: object) -> Iterator[str]:
        for names, reason in self.refused.items():
            for name in _given(settings, names):
                yield f"{self.prefix}{name} is set. {reason}"
        for names, allowed in self.limited.items():
            for name, value in _given(settings, names).items():
                for each in value if isinstance(value, list) else [value]:
                    if each not in allowed:
                        way_out = f"Leave it out, or use {' or '.join(map(str, allowed))}."
                        yield f"{self.prefix}{name} {each} is not shown to equal one process. {way_out}"


def _given(settings: object, names: str) -> dict[str, object]:
    return {name: value for name in names.split() if (value := getattr(settings, name, None))}


def _tell(message: str) -> None:
    """Logs on the first rank alone, also before the ranks have joined."""
    if get_int_from_env(["RANK"], 0) == 0:
        logger.warning("hf_autotp: %s", message)
