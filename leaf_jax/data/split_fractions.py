"""Split fractions and their command-line form. This module imports nothing heavy, so that `--help` can use it."""

from argparse import ArgumentTypeError

SplitFractions = tuple[float, float, float]  # train, validation, test

TASK_FRACTIONS: dict[str, SplitFractions] = {
    "maturity": (0.7, 0.2, 0.1),
    "curing": (0.8, 0.1, 0.1),
    "seedlings": (0.7, 0.15, 0.15),
}


def format_fractions(fractions: SplitFractions) -> str:
    """Format `fractions` as percentages, such as 70/15/15."""
    return "/".join(f"{100 * fraction:.3g}" for fraction in fractions)


def parse_fractions(text: str) -> SplitFractions:
    """Parse `text`, such as 70/15/15, into fractions that sum to 1. For use as an argparse type."""
    try:
        train, validation, test = parts = [float(part) for part in text.split("/")]
        if not (train > 0 and validation > 0 and test >= 0 and abs(sum(parts) - 100) < 0.5):
            raise ValueError
    except ValueError:
        expected = "train/validation/test percentages that add up to 100, such as 70/15/15 (only test may be 0)"
        raise ArgumentTypeError(f"{text!r} is not {expected}") from None
    return train / sum(parts), validation / sum(parts), test / sum(parts)
