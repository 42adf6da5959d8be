import argparse
import inspect
import os
import platform
import time

from . import growth, jobs, lanes, old_waves, overhead, prefix, results, streams

BENCHMARKS = {
    "overhead": overhead.compare,
    "worktree": jobs.worktree,
    "wide": jobs.wide,
    "prefix": prefix.compare,
    "lanes": growth.lanes,
    "waves": growth.waves,
    "chain": growth.chain,
    "binary": results.binary,
    "green": results.green,
    "checked": results.checked,
    "live": lanes.live,
    "wake": lanes.wake,
    "resume": lanes.suspect,
    "old-waves": old_waves.old_waves,
    "tool-results": streams.tool_results,
    "deltas": streams.deltas,
    "answer": streams.long_answer,
}


def positive(text):
    number = int(text)
    if number < 1:
        raise ValueError(text)
    return number


def sizes(text):
    return [positive(word) for word in text.split(",")]


def listing():
    lines = ["benchmarks:"]
    for name, benchmark in BENCHMARKS.items():
        lines.append(f"  {name:14}{benchmark.__doc__}")
        lines.append(f"  {'':14}{inspect.signature(benchmark)}")
    return "\n".join(lines)


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=...",
        description="PMD_TEST_FILE names the pmd.py to measure, if it is not the checkout's.",
        epilog=listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help="default: all")
    parser.add_argument("--rounds", type=positive, help="how often to measure; the median is printed")
    parser.add_argument("--sizes", type=sizes, metavar="N,N", help="in place of a benchmark's own sizes")
    args = parser.parse_args()

    for name in args.names:
        if name not in BENCHMARKS:
            parser.error(f"{name} is none of {', '.join(BENCHMARKS)}")
    if args.sizes and not args.names:
        parser.error("--sizes needs a benchmark's name, since each has its own unit")
    return args


def options_for(benchmark, args):
    given = vars(args)
    return {name: given[name] for name in inspect.signature(benchmark).parameters if given[name]}


def main():
    args = parse_arguments()
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")

    for name in args.names or BENCHMARKS:
        benchmark = BENCHMARKS[name]
        began = time.monotonic()
        benchmark(**options_for(benchmark, args))
        print(f"({name} took {time.monotonic() - began:.0f} s)\n", flush=True)


main()
