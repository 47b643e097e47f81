"""Kinds of argument that several commands take."""

from __future__ import annotations

import argparse
import math

MAX_TIMEOUT_S = 86400


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= MAX_TIMEOUT_S:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {MAX_TIMEOUT_S}")
    return value
