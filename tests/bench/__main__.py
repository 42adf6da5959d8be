import argparse
import os
import platform
import time

from . import jobs, peer, scale

PARTS = {"peer": peer.main, "worktree": jobs.worktree, "wide": jobs.wide, **scale.PARTS}

parser = argparse.ArgumentParser(prog="make bench ARGS=...")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
parser.add_argument("--rounds", type=int, help="timed rounds (default: 1 to 3, by how long a part takes)")
args = parser.parse_args()
if set(args.parts) - set(PARTS) or (args.rounds is not None and args.rounds < 1):
    parser.error(f"give parts from {', '.join(PARTS)}, and at least one round")

print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
took = {}
for name in args.parts or PARTS:
    began = time.monotonic()
    PARTS[name](*filter(None, [args.rounds]))
    took[name] = time.monotonic() - began
print("This run took:", ", ".join(f"{name} {seconds:.0f} s" for name, seconds in took.items()))
