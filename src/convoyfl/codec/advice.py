"""What to tell the user after a refusal: all that cannot travel, and a cure that is known to work.

`trusted_types` is advised only after a `trial` with it. All this is slow, and some callers just
leave a refused value out, so it is done only when a refusal is put into words.
"""

import json
import re
import sys
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from convoyfl.codec import trial
from convoyfl.codec.encoder import Discard, Encoder
from convoyfl.codec.refusal import Refused, Untrusted
from convoyfl.codec.vocabulary import Vocabulary

# Any node may call what is trusted, with arguments of its choice, and so would the trial. Much of
# the standard library opens files or runs code, so only these parts of it are ever advised.
_HARMLESS_IN_PYTHON = re.compile(
    r"(array|bisect|cmath|collections|datetime|decimal|fractions|graphlib|heapq|ipaddress"
    r"|itertools|json|math|statistics|string|textwrap|uuid)\..*"
    r"|_?operator\.(?!attrgetter|methodcaller|call)\w+"
    r"|builtins\.(abs|all|any|len|max|min|pow|round|sorted|sum)"
)
_UNPICKLES = re.compile(r"(cloudpickle|dill|joblib)\..*|.*\.(_load_from_bytes|load|loads)")
_KEEP_IT = "If it need not travel, make it a private attribute or start its name with _."


class _Finding(NamedTuple):
    """One attribute that cannot travel."""

    name: str
    first: Refused
    needs: list[str]  # all that would have to be trusted
    obstacle: Refused | None  # what is refused even then


class Advice:
    """Says the rest of what there is to say, after `refused` has stopped these values."""

    def __init__(self, refused: Refused, values: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        self._attribute = refused.attribute
        self._is_about_trust = isinstance(refused, Untrusted)
        self._values = dict(values)
        self._vocabulary = vocabulary

    def __call__(self, public_words: Container[object] | None) -> str:
        sentences = []
        # The attribute that has been named already comes first.
        for finding in self._findings:
            if finding.name != self._attribute:
                sentences.append(finding.first.describe(public_words))
            if finding.needs and finding not in self._curable:
                sentences.append(self._other_cure(finding, public_words))
        if self._curable:
            line = json.dumps(self._trusting(self._curable).trusted)
            sentences.append(
                f"If every node may load such values, add trusted_types={line} to the runtime."
            )
        return " ".join(sentences)

    @cached_property
    def _findings(self) -> list[_Finding]:
        """An underscore attribute may be one that the caller would leave out."""
        first = [str(self._attribute)] if self._is_about_trust else []
        others = [name for name in self._values if name != self._attribute and name[:1] != "_"]
        return [finding for name in (*first, *others) if (finding := self._examine(name))]

    def _examine(self, name: str) -> _Finding | None:
        """Trust one thing after another, until the attribute travels or that stops helping."""
        first = None
        needs: list[str] = []
        while refused := _refusal({name: self._values[name]}, self._vocabulary.trusting(needs)):
            first = first or refused
            if not isinstance(refused, Untrusted) or refused.needed in needs:
                return _Finding(name, first, needs, refused)
            needs.append(refused.needed)
        return _Finding(name, first, needs, None) if first else None

    @cached_property
    def _curable(self) -> list[_Finding]:
        """Those that `trusted_types` has been seen to cure."""
        hopeful = [each for each in self._findings if not each.obstacle and not _danger(each)]
        if len(hopeful) > 1 and self._arrive(hopeful):
            return hopeful
        return [each for each in hopeful if self._arrive([each])]

    def _arrive(self, findings: list[_Finding]) -> bool:
        values = {each.name: self._values[each.name] for each in findings}
        return trial.arrive(values, self._trusting(findings))

    def _trusting(self, findings: list[_Finding]) -> Vocabulary:
        return self._vocabulary.trusting(name for each in findings for name in each.needs)

    def _other_cure(self, finding: _Finding, public_words: Container[object] | None) -> str:
        if finding.obstacle and not isinstance(finding.obstacle, Untrusted):
            return f"Trusting that is not enough: {finding.obstacle.describe(public_words)}"
        if danger := _danger(finding):
            reason = f"Trusting {danger} could let any node run code or change files on the others."
        else:
            reason = "Trusting it does not help, for in a trial it could not be loaded."
        if self._state_dict_travels(self._values[finding.name]):
            return f"{reason} Send its state_dict(). {_KEEP_IT}"
        return f"{reason} Send plain data from which a step can build it. {_KEEP_IT}"

    def _state_dict_travels(self, value: Any) -> bool:
        with suppress(Exception):
            return not _refusal({"": value.state_dict()}, self._vocabulary.trusting(()))
        return False


def _refusal(values: Mapping[str, Any], vocabulary: Vocabulary) -> Refused | None:
    try:
        Encoder(Discard(), vocabulary).attributes(values)
    except Refused as refused:
        return refused
    except Exception as error:  # a library's own, which must not hide the refusal being explained
        ((name, value),) = values.items()
        failed = Refused(value, f"cannot be turned into data ({type(error).__name__}). {_KEEP_IT}")
        failed.within(values, [(name, value)], ".{}")
        return failed
    return None


def _danger(finding: _Finding) -> str | None:
    return next(filter(_is_dangerous, finding.needs), None)


def _is_dangerous(name: str) -> bool:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return not _HARMLESS_IN_PYTHON.fullmatch(name)
    return bool(_UNPICKLES.fullmatch(name))
