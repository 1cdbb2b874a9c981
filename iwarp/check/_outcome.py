"""The stable form of a failure: its words, less whatever may differ between identical runs.

Baselines that have no `outcome` are read through this too, so a pattern stays when the words that
it matches are no longer written.
"""

import re

_CODE = r"\d+/\d+/\d+"
_PATTERNS = (
    # A Terminate is known by its code as it was sent, however that is explained.
    (
        rf"Terminate: [^()]*\(({_CODE})\)(; or, if layer and type [^()]*\({_CODE}\))?",
        r"Terminate \1",
    ),
    (rf"Terminate ({_CODE}), which with layer and type swapped [^()]*\({_CODE}\)", r"Terminate \1"),
    (rf"Terminate ({_CODE}): the right code, but with layer and type swapped", r"Terminate \1"),
    # A close becomes a reset if something of ours happens to be unread.
    (r"the connection was (closed|reset)", "the connection ended"),
    (r"(only|after) \d+ octets of an", r"\1 a part of an"),
    # What lay in the peer's memory
    (r"the pad [0-9a-f]+ after \d octets", "a pad that is not zero"),
    (r", then [0-9a-f]+$", ""),
    (r"""\bb'(?:[^'\\]|\\.)*'|\bb"(?:[^"\\]|\\.)*\"""", "b'*'"),
    # STags, addresses and CRCs. What an atomic returns or leaves is always the same.
    (r"(?<!it returned )(?<!and left )\b0x[0-9a-fA-F]{6,}\b", "0x*"),
    # Times, ports, and the line at which a case raised
    (r"\b\d+(\.\d+)?(e-?\d+)? ?(s|ms|us|µs|ns|seconds)\b", "* s"),
    (r"(\d+\.\d+\.\d+\.\d+|\]):\d+\b", r"\1:*"),
    (r" \([^()]+, line \d+\)", ""),
)


def stable(actual: str) -> str:
    for pattern, replacement in _PATTERNS:
        actual = re.sub(pattern, replacement, actual)
    return actual
