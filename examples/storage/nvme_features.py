"""The settings of one of the target's controllers, for Get Features and Set Features."""

from nvme import Command, Failed, Feature, Status

MAX_IO_QUEUES = 8

_SAVE, _SELECT = 1 << 31, 7 << 8  # saved and default values, which Identify does not offer
_UNDER_TEMPERATURE, _ALL_SENSORS = 1, 0xF


class Features:
    def __init__(self, keep_alive: int) -> None:
        """`keep_alive` is the timeout of the host's Connect, in milliseconds."""
        self._values: dict[int, int] = {
            Feature.ARBITRATION: 7,  # no limit on a burst
            Feature.POWER_MANAGEMENT: 0,
            Feature.ERROR_RECOVERY: 0,
            Feature.WRITE_CACHE: 1,
            Feature.NUMBER_OF_QUEUES: (MAX_IO_QUEUES - 1) * 0x10001,  # of each kind, from 0
            Feature.WRITE_ATOMICITY: 0,
            Feature.EVENT_CONFIGURATION: 0,
            Feature.KEEP_ALIVE_TIMER: keep_alive,
        }
        self._thresholds = [0xFFFF, 0]  # over and under, in kelvin

    @property
    def caches_writes(self) -> bool:
        return bool(self._values[Feature.WRITE_CACHE] & 1)

    def after_reset(self) -> "Features":
        return Features(self._values[Feature.KEEP_ALIVE_TIMER])

    def get(self, command: Command) -> int:
        feature = command.cdw10 & 0xFF
        if command.cdw10 & _SELECT:
            raise Failed(Status.INVALID_FIELD)
        if feature == Feature.TEMPERATURE_THRESHOLD:
            return self._thresholds[_which_threshold(command.cdw11)]
        if feature not in self._values:
            raise Failed(Status.INVALID_FIELD)
        return self._values[feature]

    def set(self, command: Command) -> int:
        feature, value = command.cdw10 & 0xFF, command.cdw11
        if command.cdw10 & _SAVE:
            raise Failed(Status.FEATURE_NOT_SAVEABLE)
        if feature == Feature.TEMPERATURE_THRESHOLD:
            self._thresholds[_which_threshold(value)] = value & 0xFFFF
            return 0
        if feature not in self._values or not _is_possible(feature, value):
            raise Failed(Status.INVALID_FIELD)
        if feature == Feature.NUMBER_OF_QUEUES:  # a host gets them all, whatever it asks for
            return self._values[feature]
        self._values[feature] = value
        return 0


def _which_threshold(value: int) -> int:
    sensor, which = value >> 16 & 0xF, value >> 20 & 3
    if sensor not in (0, _ALL_SENSORS) or which > _UNDER_TEMPERATURE:  # 0 is our only sensor
        raise Failed(Status.INVALID_FIELD)
    return which


def _is_possible(feature: int, value: int) -> bool:
    match feature:
        case Feature.POWER_MANAGEMENT:
            return value & 0x1F == 0  # there is one power state
        case Feature.ERROR_RECOVERY:
            return not value & 1 << 16  # which asks for an error on reading an unwritten block
        case Feature.NUMBER_OF_QUEUES:
            return 0xFFFF not in (value & 0xFFFF, value >> 16)
    return True
