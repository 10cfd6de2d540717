"""Reading dates as people and programs write them, such as `2024-01-31T09:30Z` or `31 Jan 2024 9:30 PM EST`.

A value is split into its day, its clock and its zone. Days and zones repeat, so each is read only once.
"""

import re
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DATE_TYPE = pa.timestamp("us")
ORDERS = ("dmy", "mdy", "ymd")
LAST_SHORT_YEAR = 2035  # 35 is 2035, and 36 is 1936

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:size]: number for number, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, len(name))
}
# Hours east of UTC. Names that stand for several zones, such as IST, are left out. CST is as in RFC 2822.
_ZONES = {
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "HST": -10},
    **{"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "AKST": -9},
    **{"AKDT": -8, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
_OFFSET = re.compile(r"(?i)(?:Z|UTC?|GMT)? ?(?:([+-])(\d\d?):?(\d\d)?)?(?: ?(?:[(\[].*[)\]]|[A-Z]{3,4}))??")
_MONTH = f"(?:{'|'.join(_MONTH_NUMBERS)})"
_FIELD = rf"(?:\d{{1,4}}(?:st|nd|rd|th)?|{_MONTH})"
_PARTS = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[,.]? +)?"
    rf"(?P<day>{_FIELD}(?:[-/., ]+{_FIELD}){{1,2}}?)\.?"
    r"(?:(?:[T,:_ ]+| at )(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?)?"
    r"[ \x{202f}]?(?P<half>[ap]\.?m\b\.?)? ?(?P<zone>[-+a-z].*?)??(?P<year> \d{4})?)??$"
)
# _SURE text can hardly be anything but a date. _LIKELY text is a date only if its whole column matches.
_SURE = (
    rf"(?i)\d:\d\d|^\d{{4}}-\d\d-\d\d|\d/\d\d?/\d|\d\W*{_MONTH}\W*\d|{_MONTH}\W*\d+\D+\d|\d(st|nd|rd|th) "
    r"|^(19|20)\d\d[-. ]+\d\d?[-. ]+\d|^\d\d?[-. ]+\d\d?[-. ]+(18|19|20|21|99)\d\d"
)
_LIKELY = rf"(?i)^(\d\d[-.]\d\d[-.](\d\d){{1,2}}|\d{{4}}[-/]\d\d|{_MONTH}\W+\d{{4}})$"
_ZONED_YEARS = np.datetime64("1800"), np.datetime64("2200")  # outside these, a date is a placeholder
_EPOCH = date(1970, 1, 1)
_JULIAN_EPOCH = 2_440_587.5
_NUMBERED = r"^((1[89]|2[01])?\d{6}(\.0+)?|24\d{5}\.\d+|(\d{9,10}|\d{12,13}|\d{15,16}|\d{18,19})(\.\d+)?)$"


def _year_month_day(fields: list[str], order: str) -> tuple[str, str, str] | None:
    """A day's fields as year, month and day, or None if they cannot be in this `order`.

    A month's name or a year of four digits settles the order by itself.
    """
    if len(fields) == 2:  # a month stands for its first day
        year, month = fields if fields[0].isdigit() and len(fields[0]) == 4 else fields[::-1]
        return (year, month, "1") if len(year) == 4 else None
    if fields[0] in _MONTH_NUMBERS:
        order = "mdy"
    elif len(fields[0]) == 4:
        order = "ymd"
    elif fields[1] in _MONTH_NUMBERS:
        if order == "ymd" and len(fields[2]) < 4:  # 18-APR-23 is Oracle's, with the day first
            return None
        order = "dmy"
    elif order == "ymd" and any(len(field) != 2 for field in fields):
        return None
    return fields[order.index("y")], fields[order.index("m")], fields[order.index("d")]


@lru_cache(1 << 16)
def _day_number(text: str, order: str) -> int | None:
    """The day as days since 1970, or None if the text is no day in this `order`."""
    fields = re.findall(r"\d+|[a-z]{3,}", text.lower())
    is_decimal = re.fullmatch(r"\d+[., ]+\d+", text)
    if is_decimal or not 2 <= len(fields) <= 3:
        return None
    ordered = _year_month_day(fields, order)
    if ordered is None or len(ordered[0]) not in (2, 4):
        return None
    with suppress(ValueError):
        year, month, day = (_MONTH_NUMBERS.get(field) or int(field) for field in ordered)
        if len(ordered[0]) == 2:
            year = LAST_SHORT_YEAR - (LAST_SHORT_YEAR - year) % 100
        return (date(year, month, day) - _EPOCH).days
    return None


def _in_utc(local: np.ndarray, zone: str) -> np.ndarray:
    """Converts one zone's local times to UTC. An unknown zone gives NaT."""
    zone = re.sub(r" m=[-+][\d.]+$", "", zone)  # Go's monotonic clock
    if zone.upper() in _ZONES:
        return local - np.timedelta64(_ZONES[zone.upper()], "h")
    if (offset := _OFFSET.fullmatch(zone)) and (offset[1] or zone.upper() in ("", "Z", "UT", "UTC", "GMT")):
        minutes = 60 * int(offset[2] or 0) + int(offset[3] or 0)
        return local - np.timedelta64(-minutes if offset[1] == "-" else minutes, "m")
    if "/" in zone:
        import pandas as pd

        with suppress(KeyError, ValueError):
            near = local.clip(*_ZONED_YEARS)
            there = pd.DatetimeIndex(near).tz_localize(zone, np.ones(len(local), bool), "shift_forward")
            return np.where(near == local, there.tz_convert(None).to_numpy(), local)
    return np.full_like(local, "NaT")


def _clock(parts: pa.StructArray) -> tuple[np.ndarray, np.ndarray]:
    """Microseconds since midnight, and whether the clock is a possible one."""

    def number(text: pa.Array) -> np.ndarray:
        return pc.utf8_lpad(text, 1, "0").cast(pa.int64()).to_numpy()

    hour, minute, second = (number(parts.field(name)) for name in ("hour", "minute", "second"))
    microseconds = number(pc.utf8_rpad(pc.utf8_slice_codeunits(parts.field("part"), 0, 6), 6, "0"))
    is_am, is_pm = (np.asarray(pc.starts_with(parts.field("half"), half, ignore_case=True)) for half in "ap")
    is_possible = (hour <= np.where(is_am | is_pm, 12, 23)) & (minute < 60) & (second <= 60)
    hour = np.where(is_am | is_pm, hour % 12 + np.where(is_pm, 12, 0), hour)
    return ((hour * 60 + minute) * 60 + second) * 10**6 + microseconds, is_possible


def _iso_dates(text: pa.Array) -> pa.Array | None:
    """The text as timestamps if every value is in ISO 8601, which Arrow reads fast. Otherwise None."""
    for kind in (DATE_TYPE, pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            text[:16].cast(kind)  # a cast that fails is slow, so most fail here
            return text.cast(kind).cast(DATE_TYPE)
    return None


def read_dates(text: pa.Array, order: str) -> pa.Array:
    """Timestamps in UTC, and null for what is no date in this `order` of day, month and year."""
    if (dates := _iso_dates(text)) is not None:
        return dates
    return pc.coalesce(_written_dates(text, order), _numbered_dates(text, order))


def _numbered_dates(text: pa.Array, order: str) -> pa.Array:
    """Dates such as 20240131, or 240131 with the year first; Unix times in any unit; and Julian days.

    The size of a number tells which it is, for times from 1973 to 2286.
    """
    numbers = pc.if_else(pc.match_substring_regex(text, _NUMBERED), text, None)
    if numbers.null_count == len(numbers):
        return pa.nulls(len(text), DATE_TYPE)
    values = numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)
    unit = np.select(
        [values >= 1e17, values >= 1e14, values >= 1e11, values >= 1e8], [1e-3, 1, 1e3, 1e6], np.nan
    )
    times = np.where(
        (values >= 2.4e6) & (values < 2.5e6),
        ((values - _JULIAN_EPOCH) * 86_400e3).round() * 1e3,
        values * unit,
    )
    is_day = ((values >= 1e7) & (values < 1e8)) | ((values < 1e6) & (order == "ymd"))
    days, places = np.unique(values[is_day].astype(np.int64), return_inverse=True)
    texts = (f"{day // 10_000:02d}-{day // 100 % 100:02d}-{day % 100:02d}" for day in days.tolist())
    times[is_day] = np.array([_day_number(day, "ymd") for day in texts], float)[places] * 86_400e6
    return pa.array(times.round(), from_pandas=True).cast(pa.int64()).cast(DATE_TYPE)


def _written_dates(text: pa.Array, order: str) -> pa.Array:
    distinct = text.unique()
    parts = pc.extract_regex(distinct, _PARTS)
    distinct, parts = distinct.filter(parts.is_valid()), parts.drop_null()
    days = pc.binary_join_element_wise(parts.field("day"), parts.field("year"), "").dictionary_encode()
    numbers = np.array([_day_number(day, order) for day in days.dictionary.to_pylist()], "datetime64[D]")
    clock, is_possible = _clock(parts)
    times = numbers[days.indices.to_numpy()] + clock.astype("timedelta64[us]")
    times[~is_possible] = "NaT"
    zones = parts.field("zone").dictionary_encode()
    for place, zone in enumerate(zones.dictionary.to_pylist()):
        is_there = zones.indices.to_numpy() == place
        times[is_there] = _in_utc(times[is_there], zone)
    return pa.array(np.minimum(times, np.datetime64(datetime.max)), DATE_TYPE).take(
        pc.index_in(text, distinct)
    )


def count_dates(dates: pa.Array) -> dict[str, int]:
    """Of text that can be read as dates, counts what surely is a date and what is at least likely to be.

    A software version such as `3.2.10` is in neither count.
    """
    is_sure = pc.match_substring_regex(dates, _SURE)
    is_likely = pc.or_(is_sure, pc.match_substring_regex(dates, _LIKELY))
    return {"date": is_sure.true_count, "likely date": is_likely.true_count}


def has_zone(text: pa.Array) -> bool | None:
    """Whether some of these dates name a zone. None if none has a time of day."""
    parts = pc.extract_regex(text, _PARTS).drop_null()
    has_clock, is_zoned = (pc.not_equal(parts.field(name), "").true_count > 0 for name in ("hour", "zone"))
    return is_zoned if has_clock else None
