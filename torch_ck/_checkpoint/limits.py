"""What a checkpoint may ask for. Each limit lies well above any published model."""

import re
import time
from pathlib import Path
from typing import Any

import regex

JSON_BYTES = 256 << 20
_TABLE_BYTES = 8 << 30
_NESTING = 32
# Counts from which a model builds modules in a loop, before anything can be checked.
_COUNTS = (
    (re.compile(r"layers?$|depths?$|blocks$|stages$|codebooks$|quantizers$"), 1024),
    (re.compile(r"experts$"), 1 << 16),
    (re.compile(r"heads?$|num_labels$"), 1 << 20),
    (re.compile(r"(size|dim|positions|embeddings|rank|embd)$"), 1 << 40),
)
_PATTERN_SECONDS = 1.0
_SECONDS_PER_MATCH = 1e-3


def check_config(value: Any, file: Path, field: str = "", depth: int = 0) -> None:
    if depth > _NESTING:
        raise ValueError(f"{file}: {field} is nested deeper than the limit of {_NESTING}")
    if isinstance(value, dict):
        for name, child in value.items():
            check_config(child, file, f"{field}.{name}".removeprefix("."), depth + 1)
    elif isinstance(value, list):
        for child in value:
            check_config(child, file, field, depth + 1)
    elif isinstance(value, int | float) and abs(value) > 1024 and "label2id." not in field:
        limit = next((limit for pattern, limit in _COUNTS if pattern.search(field)), None)
        if limit and abs(value) > limit:
            raise ValueError(f"{file}: {field} is {value}; the limit is {limit}")


def check_tables(sizes: dict[str, int], file: Path) -> None:
    """`sizes` has the bytes of each buffer that a model computes from its config."""
    if sum(sizes.values()) > _TABLE_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"{file}: its sizes, such as max_position_embeddings, ask for "
            f"{sum(sizes.values()) >> 30} GiB of tables such as {largest}; "
            f"the limit is {_TABLE_BYTES >> 30} GiB"
        )


class Patterns:
    """Matches a checkpoint's regular expressions, in a time that backtracking cannot raise."""

    def __init__(self, field: str) -> None:
        self.field, self.seconds_left = field, _PATTERN_SECONDS
        self.compiled: dict[str, Any] = {}

    def match(self, pattern: str, name: str) -> bool:
        start = time.process_time()
        try:
            if pattern not in self.compiled:
                # The library unrolls counted repeats as it compiles, with no timeout.
                counts = [int(count) for count in re.findall(r"\{(\d+)", pattern)]
                if sum(count.bit_length() for count in counts if count > 1) > 16:
                    raise TimeoutError
                self.compiled[pattern] = regex.compile(pattern)
            found = self.compiled[pattern].match(name, timeout=max(self.seconds_left, 1e-6))
        except TimeoutError:
            cause = f"takes longer to match than the limit of {_PATTERN_SECONDS:g} s"
            raise ValueError(f"the pattern {pattern!r:.200} of {self.field} {cause}") from None
        except (regex.error, RecursionError) as error:
            cause = f"is no regular expression: {error}"
            raise ValueError(f"the pattern {pattern!r:.200} of {self.field} {cause}") from error
        spent = time.process_time() - start
        self.seconds_left = min(self.seconds_left - spent + _SECONDS_PER_MATCH, _PATTERN_SECONDS)
        return found is not None
