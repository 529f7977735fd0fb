"""Tag sequences: parsing, entity extraction and valid transitions."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from skctx.text.inputs import is_missing, is_sequence, read_target_rows

SCHEMES = ("BIO", "BIOES", "IOB1")

# "B-PER", "b_per", "PER-B", or a bare "B". Of the bare lower-case letters, only b, i and o are tags.
_ENTITY_TAG = re.compile(r"([OBIESLUMWobi])|(?i:([BIESLUMW]))[-_](.+)|(.+)-([BIESLUM])", re.DOTALL)
_SYNONYMS = {"L": "E", "U": "S", "M": "I", "W": "S"}  # BILOU, BMES and BMEWO are aliases of BIOES


def read_tag_lists(y: Any, name: str = "y", lengths: Sequence[int] | None = None) -> list[list[Any]]:
    """A list of tags per sentence, checked against the sentences' `lengths`."""
    if y is None or isinstance(y, str):
        raise ValueError(f"{name} is {y!r:.40}. Expected a list of tags per sentence.")
    rows = read_target_rows(y, "tag lists")
    if lengths is not None and len(rows) != len(lengths):
        raise ValueError(f"{name} has {len(rows)} rows for {len(lengths)} sentences. Give one list of tags each.")
    for i, row in enumerate(rows):
        if not is_sequence(row):
            raise ValueError(f"{name}[{i}] is {row!r:.40}. Expected a list with one tag per word.")
        if lengths is not None and len(row) != lengths[i]:
            raise ValueError(
                f"{name}[{i}] has {len(row)} tags for {lengths[i]} words. Give one tag per word, and pass each "
                "sentence as a list of words."
            )
    tags = [row.tolist() if isinstance(row, np.ndarray) else list(row) for row in rows]
    distinct = {tag for row in tags for tag in row}
    must_parse = are_entity_tags(distinct)
    if invalid := {tag for tag in distinct if is_missing(tag) or (must_parse and not parse_tag(tag))}:
        i, tag = next((i, tag) for i, row in enumerate(tags) for tag in row if tag in invalid)
        if is_missing(tag):
            raise ValueError(f'{name}[{i}] has a missing tag. Tag every word, e.g. with "O".')
        raise ValueError(
            f'{name}[{i}] has the tag {tag!r:.40}, but the others are entity tags such as "B-PER" and "O". Correct it.'
        )
    return tags


@lru_cache(maxsize=4096)
def parse_tag(tag: Any) -> tuple[str, str] | None:
    """("B", "PER") for "B-PER" and ("O", "") for "O". None if it is not an entity tag."""
    if not (match := _ENTITY_TAG.fullmatch(tag) if isinstance(tag, str) else None):
        return None
    prefix = (match[1] or match[2] or match[5]).upper()
    return _SYNONYMS.get(prefix, prefix), match[3] or match[4] or ""


def are_entity_tags(tags: Iterable[Any]) -> bool:
    """Whether the tag set marks entities. With typed tags ("B-PER"), up to half may be malformed."""
    parsed = [parse_tag(tag) for tag in set(tags)]
    is_typed = any(prefix in "BI" and type_ for prefix, type_ in filter(None, parsed))
    return parsed.count(None) <= (len(parsed) / 2 if is_typed else 0)


def find_entities(tags: Sequence[Any]) -> list[tuple[str, int, int]]:
    """(type, start, stop) of each entity, in any scheme. As in conlleval, an unmatched "I-" tag starts an entity."""
    entities: list[tuple[str, int, int]] = []
    open_type = None
    for i, tag in enumerate(tags):
        if (parsed := parse_tag(tag)) is None:
            raise ValueError(f'{tag!r} is not an entity tag such as "B-PER", "I-PER" or "O".')
        prefix, type_ = parsed
        if prefix in "IE" and type_ == open_type:
            entities[-1] = (type_, entities[-1][1], i + 1)
        elif prefix != "O":
            entities.append((type_, i, i + 1))
        open_type = type_ if prefix in "BI" else None
    return entities


def separate_tag(previous: str, tag: str) -> str:
    """`tag`, changed to start an entity if it would continue that of `previous`."""
    match = _ENTITY_TAG.fullmatch(tag)
    if match is None or find_entities([previous, tag]) != [((parsed := parse_tag(tag) or ("", ""))[1], 0, 2)]:
        return tag
    index, prefix = max(map(match.start, (1, 2, 5))), "B" if parsed[0] == "I" else "S"
    return tag[:index] + (prefix if tag[index].isupper() else prefix.lower()) + tag[index + 1 :]


def is_valid_transition(scheme: str, previous: str, tag: str) -> bool:
    """The start and the end of a sentence count as "O"."""
    (last_prefix, last_type), (prefix, type_) = parse_tag(previous) or ("O", ""), parse_tag(tag) or ("O", "")
    continues = last_prefix in "BI" and last_type == type_
    if scheme == "BIOES":
        return continues if prefix in "IE" else last_prefix not in "BI"
    return prefix in "BIO" and (continues or prefix != ("I" if scheme == "BIO" else "B"))


def detect_scheme(sentences: Sequence[Sequence[Any]], preferred: str = "BIO") -> str | None:
    """The scheme with the fewest invalid transitions, `preferred` in a tie. None if it has over one per 4 entities."""
    if not are_entity_tags({tag for tags in sentences for tag in tags}):
        return None
    pairs = Counter(pair for tags in sentences for pair in pairwise(["O", *tags, "O"]))
    errors = {name: sum(n for pair, n in pairs.items() if not is_valid_transition(name, *pair)) for name in SCHEMES}
    best = min((preferred, *SCHEMES), key=errors.__getitem__)
    return best if errors[best] <= sum(len(find_entities(tags)) for tags in sentences) / 4 else None


def get_allowed_transitions(scheme: str | None, tags: Sequence[Any]) -> np.ndarray:
    """Whether tag j may follow tag i: (n_tags + 1, n_tags + 1), with the sentence's boundary last.

    A tag that the scheme would make unreachable, such as "I-PER" without a "B-PER", may follow any tag.
    """
    states = [*tags, "O"]
    allowed = np.array([[scheme is None or is_valid_transition(scheme, a, b) for b in states] for a in states])
    return allowed | (allowed.sum(0) == allowed.diagonal()) & (np.arange(len(states)) < len(tags))
