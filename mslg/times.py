"""Parsing of dates and times from file names and user input, and their formatting."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from typing import Literal, NamedTuple

from mslg.errors import MslgError

DateOrder = Literal["dmy", "mdy", "ymd"]

DATE = r"(?<!\d)(?P<year>(?:19|20)\d\d)[-_. /]?(?P<month>0[1-9]|1[0-2])[-_. /]?(?P<day>0[1-9]|[12]\d|3[01])"
_UNORDERED_DATE = r"(?<!\d)(?P<unordered>\d\d?(?P<dash>[-_./])\d\d?(?P=dash)(?:20)?\d\d|(?:\d\d){3,4}(?=[-_ T]\d{6}))"
TIME = (
    r"(?P<hour>[01]\d|2[0-3]|\d(?=[.:h]))(?P<colon>[-_.:h]?)(?P<minute>[0-5]\d)"
    r"(?:(?:(?P=colon)|m)(?P<second>[0-5]\d)(?:s|(?P<fraction>[.,]\d{1,6}|\d{3}))?)?(?!x?\d)"
    r"(?:\s?(?P<half>[AaPp])[Mm](?![A-Za-z]))?"
)
# A minus sign starts a UTC offset only where it cannot be the dash before an end time.
_ZONE = (
    r"(?P<zone>(?:\s?(?:GMT|UTC)|\s?(?=\+)|(?(second)\s?(?=-\d\d:?\d\d)|(?!))|(?(iso)(?=-\d\d:)|(?!)))"
    r"(?P<sign>[-+])(?P<hours>0\d|1[0-4]|\d)[:.]?(?P<minutes>00|30|45)?(?![\d:]|-\d\d)"
    r"|(?:Z|[ _]?UTC|[ _]?GMT)(?![A-Za-z]))?"
)
_DATE_TIME_SEPARATOR = r"(?:(?P<iso>T)|,? (?:at |um |à )?|[-_.@]{1,2}|(?<=\d{8}))"
_DATETIME = re.compile(f"(?:{DATE}|{_UNORDERED_DATE}){_DATE_TIME_SEPARATOR}{TIME}{_ZONE}")


class DatetimeMatch(NamedTuple):
    """A parsed datetime, and its character offsets in the text."""

    value: datetime  # naive, unless the text includes a time zone
    start: int
    end: int


def find_datetime(text: str, order: DateOrder | None = None) -> DatetimeMatch | None:
    """Return the first date and time in `text`, or None.

    `order` disambiguates dates such as 04-01-2027. Without it, an ambiguous date raises MslgError.
    """
    for match in _DATETIME.finditer(text):
        if dates := _list_possible_dates(match, order):
            if len(dates) > 1:
                raise MslgError(
                    f"{match['unordered']} could be {' or '.join(map(str, sorted(dates)))}. Give --start with the year "
                    'first, or set date_order = "dmy", "mdy" or "ymd" in a site file.'
                )
            return DatetimeMatch(
                datetime.combine(dates.pop(), _parse_time_of_day(match), _parse_zone(match)), *match.span()
            )
    return None


def _list_possible_dates(match: re.Match[str], order: DateOrder | None) -> set[date]:
    """Return every valid date that `match` can denote under `order`, or under any order if that is None."""
    if match["year"]:
        candidates = [(match["year"], match["month"], match["day"])]
    else:
        text = match["unordered"]
        first, second, third = text.split(match["dash"]) if match["dash"] else (text[:2], text[2:4], text[4:])
        by_order = {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
        candidates = [by_order[order]] if order else list(by_order.values())
    dates = set()
    for year, month, day in candidates:
        with suppress(ValueError):
            if len(year) == 2 or year.startswith(("19", "20")):
                dates.add(date(int(year) + 2000 * (len(year) == 2), int(month), int(day)))
    return dates


def _parse_time_of_day(match: re.Match[str]) -> time:
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] in "Pp")
    microseconds = int((match["fraction"] or "").lstrip(".,").ljust(6, "0"))
    return time(hour, int(match["minute"]), int(match["second"] or 0), microseconds)


def _parse_zone(match: re.Match[str]) -> tzinfo | None:
    if not match["zone"]:
        return None
    offset = timedelta(hours=int(match["hours"] or 0), minutes=int(match["minutes"] or 0))
    return timezone(-offset if match["sign"] == "-" else offset)


def list_instants(value: datetime, zone: tzinfo | None) -> list[datetime]:
    """Return the instants whose wall-clock time in `zone` (the system's if None) is `value`.

    There are two in the hour that repeats when daylight saving time ends, and none in the hour that is skipped when it
    starts. A timezone-aware `value` is returned as the only instant.
    """
    if value.tzinfo:
        return [value]
    timestamps = {value.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)}
    instants = [convert_unix_time(timestamp, zone) for timestamp in sorted(timestamps)]
    return [instant for instant in instants if instant.replace(tzinfo=None) == value]


def convert_unix_time(unix_s: float, zone: tzinfo | None) -> datetime:
    """Convert `unix_s` to `zone` (the system's if None), with a fixed UTC offset so that adding seconds is exact."""
    local = datetime.fromtimestamp(unix_s, UTC).astimezone(zone)
    return local.replace(tzinfo=timezone(local.utcoffset() or timedelta()))


def parse_time(value: datetime | str, zone: tzinfo | None = None, end_of_day: bool = False) -> datetime:
    """Parse a user-supplied time as a timezone-aware datetime. Raises MslgError unless it denotes exactly one instant.

    Args:
        value: A datetime, or text with a date and an optional time.
        zone: The time zone of a `value` without a UTC offset. None means the system's.
        end_of_day: Whether a date without a time denotes the day's last instant instead of its first.
    """
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(DATE, text):
            text += " 23:59:59.999999" if end_of_day else " 00:00"
        match = find_datetime(text)
        if not match or (match.start, match.end) != (0, len(text)):
            raise MslgError(f"{value!r} is not a date and time. Write it as in 2027-01-04T09:00:00+01:00.")
        value = match.value
    instants = list_instants(value, zone)
    if len(instants) != 1:
        problem = "occurs twice" if instants else "does not exist"
        raise MslgError(
            f"{value} {problem} because of a daylight saving transition. Add the UTC offset, as in {value:%FT%T}+01:00."
        )
    return instants[0]


def format_iso(value: datetime | None) -> str:
    """Format `value` as ISO 8601 with its UTC offset, rounded to milliseconds. None gives an empty string."""
    if value is None:
        return ""
    rounded = value + timedelta(microseconds=500)
    return rounded.isoformat(timespec="milliseconds" if rounded.microsecond >= 1000 else "seconds")


def format_period(start: datetime, end: datetime) -> str:
    """Format a time range for display, omitting the end date if it equals the start date."""
    # strftime is several times slower, and a listing has a period on every line.
    start_text, end_text = start.isoformat(" ")[:19], end.isoformat(" ")[:19]
    return f"{start_text}-{end_text[11:]}" if start_text[:10] == end_text[:10] else f"{start_text} to {end_text}"


def format_offset(seconds: float) -> str:
    """Format an offset into a video as M:SS.s, or as H:MM:SS.s from one hour."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours = f"{minutes // 60}:{minutes % 60:02d}" if minutes >= 60 else minutes
    return f"{hours}:{tenths / 10:04.1f}"


def format_duration(seconds: float) -> str:
    """Format a duration for display, in seconds, minutes, hours or days."""
    for unit, unit_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s or seconds == unit_s < 86400:
            return f"{round(seconds / unit_s, 1):g} {unit}"
    return f"{round(seconds, 1):g} s"
