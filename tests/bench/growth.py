"""How the commands on results grow with lanes, waves and follow-ups. Each round has a new repository."""

from .boxes import quick_repository, run_commands
from .changes import assert_landed, change, changes
from .timing import median_cost, print_row, time_pmd, total_cost

FILES = 2000


def time_a_job(box, waves, waves_to_apply, count):
    """Take ended waves, which hold this many changes, from status to release."""
    costs = {}
    costs["collect"] = total_cost([time_pmd(box, "collect", wave) for wave in waves])
    costs["status"] = time_pmd(box, "status")
    costs["apply"] = total_cost([time_pmd(box, "apply", wave) for wave in waves_to_apply])
    assert_landed(box, count)

    costs["status, once applied"] = time_pmd(box, "status")
    costs["release --all"] = time_pmd(box, "release", "--all")
    assert not box.files(), box.run("status").stdout
    return costs


def one_wave(box, size):
    run_commands(box, "w", changes(size), "--worktree")
    return time_a_job(box, ["w"], ["w"], size)


def separate_waves(box, size):
    names = [f"w{number}" for number in range(size)]
    for number, name in enumerate(names):
        run_commands(box, name, [change(number)], "--worktree")
    return time_a_job(box, names, names, size)


def follow_ups(box, size):
    names = [f"w{number}" for number in range(size)]
    flags = ["--worktree"]
    for number, name in enumerate(names):
        run_commands(box, name, [change(number)], *flags)
        flags = ["--from", f"{name}/l0"]
    return time_a_job(box, names, names[-1:], size)


def measure(job, size, rounds):
    runs = []
    for _ in range(rounds):
        with quick_repository(FILES) as box:
            runs.append(job(box, size))
    return {command: median_cost([run[command] for run in runs]) for command in runs[0]}


def print_growth(title, job, rounds, sizes):
    smallest, *larger = sorted(sizes)
    print(f"{smallest} {title}, among {FILES:,} files", flush=True)
    base = measure(job, smallest, rounds)
    for command, cost in base.items():
        print_row(command, cost)

    for size in larger:
        print(f"{size} {title}: {size / smallest:.1f} times as many", flush=True)
        for command, cost in measure(job, size, rounds).items():
            print_row(command, f"{cost}   {cost.cpu_ms / base[command].cpu_ms:5.1f} times the CPU")


def lanes(rounds=1, sizes=(4, 40)):
    """collect, status, apply and release on a wave of N lanes."""
    print_growth("lanes of one wave", one_wave, rounds, sizes)


def waves(rounds=1, sizes=(8, 80)):
    """The same on N unapplied waves. The times of collect and apply are sums over all waves."""
    print_growth("unapplied waves", separate_waves, rounds, sizes)


def chain(rounds=1, sizes=(3, 10, 30)):
    """The same on a chain of N follow-ups. All are collected, and the last is applied."""
    print_growth("follow-ups in a chain", follow_ups, rounds, sizes)
