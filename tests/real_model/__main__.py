import argparse
import sys

from . import outcomes, prefix

SCENARIOS = {"wave": outcomes.wave_and_continuation, "deadline": outcomes.deadline}
PARTS = [*SCENARIOS, "table", *prefix.ROWS]


def chosen_parts():
    parser = argparse.ArgumentParser(prog="make real-model ARGS=...")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parts = parser.parse_args().parts
    for part in parts:
        if part not in PARTS:
            parser.error(f"{part} is none of {', '.join(PARTS)}")
    return parts or PARTS


def main():
    parts = chosen_parts()
    for name, scenario in SCENARIOS.items():
        if name in parts:
            scenario()

    rows = [name for name in prefix.ROWS if name in parts or "table" in parts]
    if not rows:
        return
    missed = prefix.table(rows)
    if missed:
        sys.exit(f"Over the target: {', '.join(missed)}")


main()
