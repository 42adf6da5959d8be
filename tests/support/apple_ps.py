"""A `ps` for Linux that answers as macOS's does, and knows only a few of its options.

It follows print.c of Apple's adv_cmds: `lstart` is strftime's %c, and -E appends the environment to the command,
up to the first empty string. So there is none for a process that has rewritten its title, as pi does. The kernel
also withholds that of Apple's own programs.
"""

import os
import sys
import time

APPLES = {"sh", "bash", "dash", "zsh", "env", "nohup", "sleep", "cat", "tail", "perl", "login"}
WIDTHS = {"pid": ">5", "ppid": ">5", "pgid": ">5", "stat": "<4", "lstart": "<28", "command": ""}
LINE_WIDTHS = {0: 79, 1: 131}  # by the number of -w flags; more lift the limit


def read(path):
    with open(f"/proc/{path}", encoding="utf-8", errors="replace") as file:
        return file.read()


def command(pid, name, with_environment):
    words = read(f"{pid}/cmdline").split("\0")[:-1]
    try:
        if with_environment and words[-1] and os.path.basename(os.readlink(f"/proc/{pid}/exe")) not in APPLES:
            words += read(f"{pid}/environ").split("\0")[:-1]
    except PermissionError, FileNotFoundError, IndexError:
        words = []
    return " ".join(words).replace("\n", "\\012").replace("\t", "\\011") or f"({name})"


def row(pid, columns, with_environment, booted_at):
    head, _, tail = read(f"{pid}/stat").rpartition(") ")
    fields = tail.split()
    state = fields[0].upper().replace("D", "U")
    if fields[3] == pid:  # it leads its session
        state += "s"
    started = time.localtime(booted_at + int(fields[19]) // os.sysconf("SC_CLK_TCK"))
    values = {"pid": pid, "ppid": fields[1], "pgid": fields[2], "stat": state, "lstart": time.strftime("%c", started)}
    if "command" in columns:
        values["command"] = "<defunct>" if state[0] == "Z" else command(pid, head.partition("(")[2], with_environment)
    return " ".join(format(values[column], WIDTHS[column]) for column in columns)


def parse(arguments):
    """The pids, the columns and the letters of the other flags."""
    pids = []
    columns = []
    flags = ""
    words = iter(arguments)
    for word in words:
        if word == "-p":
            pids += next(words).split(",")
        elif word == "-o":
            columns += [column.rstrip("=") for column in next(words).split(",")]
        elif word.startswith("-") and set(word[1:]) <= set("AEw"):
            flags += word
        else:
            sys.exit(f"ps: illegal option -- {word}")
    if unknown := set(columns) - set(WIDTHS):
        sys.exit(f"ps: {unknown.pop()}: keyword not found")
    return pids, columns, flags


def main(arguments):
    pids, columns, flags = parse(arguments)
    if "A" in flags:
        pids = filter(str.isdigit, os.listdir("/proc"))
    booted_at = int(read("stat").partition("\nbtime ")[2].split()[0])
    width = LINE_WIDTHS.get(flags.count("w"))
    found = False
    for pid in pids:
        try:
            line = row(pid, columns, "E" in flags, booted_at)
        except OSError:
            continue
        sys.stdout.buffer.write(line[:width].encode() + b"\n")
        found = True
    sys.exit(not found)


if __name__ == "__main__":
    main(sys.argv[1:])
