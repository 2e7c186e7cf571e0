"""What the name of a column says about it. Letter case never matters, except in `T`."""

import re

_SPELLINGS = {
    "ms": r"ms|msecs?|milliseconds?",
    "s": r"s|secs?|seconds?",
    "min": r"mins?|minutes?",
    "h": r"h|hrs?|hours?",
    "d": r"d|days?",
}
TIME_UNIT = "|".join(_SPELLINGS.values())

_WITH_UNIT = rf"(?:[ _/,]+(?:in )?(?:{TIME_UNIT})|\s*[(\[](?!\s*(?:°?[CFK]|℃)\s*[)\]]).*[)\]])?"
# In order of trust: beside a column that says "time", T is a species or a temperature.
_TIMES = [
    re.compile(rf"(?:{word}){_WITH_UNIT}", re.I)
    for word in (r"times?|time[ _]?points?", r"elapsed(?:[ _]?time)?|position[ _]t", "t")
]
BARE_T = len(_TIMES) - 1
# These may be the time, or a batch or a minimum.
TIME_WORD = re.compile(r"secs?|seconds?|mins|minutes?|hrs?|hours?|days?", re.I)

_NUMBERED = r"(?:[ _.]?(?:id|number|num|no|nr|index)\.?)?"
CELL = re.compile(rf"id|(?:cell|individual|subject|track|trajectory|particle|run){_NUMBERED}", re.I)
WELL = re.compile(rf"well{_NUMBERED}", re.I)
# What a set of cells shares, and within which cells are often numbered anew.
GROUP = re.compile(
    r"(?:metadata_)?(?:cond(?:ition)?|treatment|group|strain|genotype|sample|rep(?:lica(?:te)?|eat)?"
    rf"|exp(?:eriment)?|batch|plate|well|dish|pos(?:ition)?|field|fov|site|movie|file){_NUMBERED}",
    re.I,
)
# With numbers below them, these may as well be a repressor, a coordinate or an expression level.
GROUP_OR_QUANTITY = re.compile(r"rep|pos|position|exp|site|field", re.I)

COUNTER = re.compile(
    rf"#|id|no\.?|index|(?:kinetic )?(?:cycle|read|reading|frame){_NUMBERED}", re.I
)
SUMMARY = re.compile(
    r"total|sum|mean|average|avg|median|sd|std|st\.? ?dev|std\.? ?dev|sem|cv", re.I
)
_ENVIRONMENT = re.compile(
    r"t|t ?[°º(\[].*|(?:temp|temperat[a-z]+|humidity|co2)(?:[\W_].*)?"
    r"|o2 ?\(?%\)?|date(?: ?time)?|content",
    re.I,
)
_BLANK = re.compile(r"(?<![a-z])(?:blanks?|blk|background|bkg|bg)(?![a-z]|\W?(?:corr|sub))", re.I)
# A well of a plate, or an individual as image analysis numbers them.
ONE_OF_MANY = re.compile(r"[a-p]\d+|(?:cell|track|roi|well|region|trace|mean)[ _#]*\d+", re.I)


def time_rank(name: str) -> int | None:
    """How surely this names the time, from 0 for the surest, or None if it does not."""
    return next((i for i, pattern in enumerate(_TIMES) if pattern.fullmatch(name)), None)


def time_unit_in(heading: str) -> str | None:
    """The unit of time that a heading states, if it states just one."""
    words = re.split(r"[\s_/,()\[\]]+", heading)
    units = {
        unit
        for unit, spelling in _SPELLINGS.items()
        if any(re.fullmatch(spelling, word, re.I) for word in words)
    }
    return units.pop() if len(units) == 1 else None


def mentions_summary(name: str) -> bool:
    """As `Mean (n=3)` and `wt_sd` do."""
    return any(SUMMARY.fullmatch(word) for word in re.split(r"[\W_]+", name))


def is_not_a_cell(name: str, subheading: str) -> bool:
    """Whether, among columns that are each a cell, this is one that instruments add."""
    added = any(pattern.fullmatch(name) for pattern in (COUNTER, SUMMARY, _ENVIRONMENT, TIME_WORD))
    return added or time_rank(name) is not None or bool(_BLANK.search(f"{name} {subheading}"))
