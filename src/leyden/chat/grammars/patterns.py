"""A schema's regular expressions: cutting them up, and doing without lookaround, which llguidance lacks."""

import re
from dataclasses import dataclass
from typing import TypeAlias

Atoms: TypeAlias = list[str]  # each a character, an escape or a class
_ATOM = re.compile(r"\\[pPu]\{[^}]*\}|\\u\w{4}|\\x\w\w|\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_NOT_A_CHARACTER = re.compile(r"[(){}|*+?^$]|\\[bBAZz1-9k]")
_ANY = r"[\s\S]"


@dataclass(frozen=True)
class PlainPatterns:
    patterns: list[str]  # all must match
    exact: bool  # otherwise they admit more than the pattern did


def outermost_alternatives(pattern: str) -> list[Atoms]:
    """A pattern cut at each | outside groups and classes."""
    alternatives: list[Atoms] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += {"(": 1, ")": -1}.get(atom, 0)
        if atom == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    return alternatives


def without_lookaround(pattern: str) -> PlainPatterns:
    """A lookahead at the very start says something of the whole text, and so can become a pattern of its own."""
    atoms = _ATOM.findall(pattern)
    has_one_start = atoms[:1] == ["^"] and len(outermost_alternatives(pattern)) == 1
    rest: Atoms = []
    others: list[str | None] = []
    at = 0
    while at < len(atoms):
        opening = _LOOKAROUND.match("".join(atoms[at : at + 4])) if atoms[at] == "(" else None
        if opening is None:
            rest.append(atoms[at])
            at += 1
            continue
        end = _end_of_group(atoms, at)
        if has_one_start and rest == ["^"]:
            others += _as_patterns(opening[0], "".join(atoms[at + opening.end() : end]))
        else:
            others.append(None)
        at = end + 1
    return PlainPatterns(["".join(rest), *filter(None, others)], exact=None not in others)


def _end_of_group(atoms: Atoms, start: int) -> int:
    depth = 0
    for at in range(start, len(atoms)):
        depth += {"(": 1, ")": -1}.get(atoms[at], 0)
        if depth == 0:
            return at
    return len(atoms)


def _as_patterns(opening: str, body: str) -> list[str | None]:
    """Those that must all match, with None for what cannot be said."""
    alternatives = [atoms[1:] if atoms[:1] == ["^"] else atoms for atoms in outermost_alternatives(body)]
    if opening == "(?=" and not _LOOKAROUND.search(body):
        return ["|".join("^" + "".join(atoms) for atoms in alternatives)]
    if opening == "(?!":
        return [_not_starting_with(atoms) for atoms in alternatives]
    return [None]


def _not_starting_with(atoms: Atoms) -> str | None:
    """For the forms that people write. A dot counts as any character, which can only make the result stricter."""
    match atoms:
        case [".", "*", one] if _are_characters(one):
            return f"^{_other(one)}*$"
        case [".", "*", one, "$"] if _are_characters(one):
            return f"^(?:{_ANY}*{_other(one)})?$"
        case [".", "*", one, *again] if _are_characters(one) and again in ([one], ["{", "2", "}"]):
            return f"^(?:{one}?{_other(one)})*{one}?$"
        case [one, "*", "$"] if _are_characters(one):
            return _other(one)
        case [one, "+", "$"] if _are_characters(one):
            return f"^$|{_other(one)}"
        case [*word, "$"] if _are_characters(*word):
            return _parting_from(word, after_it=f"{_ANY}+")
        case [_, *_] if _are_characters(*atoms):
            return _parting_from(atoms, after_it=None)
    return None


def _parting_from(word: Atoms, after_it: str | None) -> str:
    """Texts that end within the word, or differ from it, or go on with `after_it`."""
    rest = after_it
    for atom in reversed(word):
        goes_on = f"|{atom}{rest}" if rest else ""
        rest = f"(?:{_other(atom)}{_ANY}*{goes_on})?"
    return f"^{rest}$"


def _are_characters(*atoms: str) -> bool:
    return not any(atom == "." or _NOT_A_CHARACTER.fullmatch(atom) for atom in atoms)


def _other(atom: str) -> str:
    """Any character that the atom does not match."""
    if atom.startswith("[^"):
        return "[" + atom[2:].replace("^", r"\^", atom[2] == "^")
    if atom.startswith("["):
        return "[^" + atom[1:]
    return f"[^{re.escape(atom) if len(atom) == 1 else atom}]"
