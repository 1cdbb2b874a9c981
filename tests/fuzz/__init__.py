"""The fuzzers (docs/fuzzing.md). Each target is a module with `check(data)` and `seeds()`."""

TARGETS = "framing", "connection", "engines", "capture", "inputs"
