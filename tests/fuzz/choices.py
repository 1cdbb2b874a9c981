"""A fuzzer's input, read as a series of choices."""


class Choices:
    """Once the input is used up, every number is 0."""

    def __init__(self, data):
        self._data, self._at = data, 0

    def __bool__(self):
        return self._at < len(self._data)

    def take(self, size):
        self._at += size
        return self._data[self._at - size : self._at]

    def rest(self):
        return self.take(len(self._data))

    def number(self, size=1):
        return int.from_bytes(self.take(size))

    def pick(self, options):
        return options[self.number() % len(options)]

    def flags(self):
        octet = self.number()
        return [bool(octet >> bit & 1) for bit in range(8)]


def stretched(pattern, size):
    pattern = pattern or b"\0"
    return (pattern * (size // len(pattern) + 1))[:size]
