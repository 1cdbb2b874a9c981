"""Times of day, in the local zone as logs and --since have them."""

from datetime import datetime


def _local(time: float) -> datetime | None:
    try:
        return datetime.fromtimestamp(time).astimezone()
    except (OverflowError, OSError, ValueError):  # a damaged file may hold any time
        return None


def time_of_day(time: float, start: float) -> str:
    """It has its date too, if that is not the date of `start`."""
    moment, first = _local(time), _local(start)
    if not moment:
        return f"{time:.3f}"
    clock = moment.time().isoformat("milliseconds")
    return clock if first and first.date() == moment.date() else f"{moment.date()} {clock}"


def span(start: float, stop: float) -> str:
    moment = _local(start)
    times = f"{time_of_day(start, start)} to {time_of_day(stop, start)}"
    return f"{moment.date()} {times} {moment.tzname()}" if moment else times
