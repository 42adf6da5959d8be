#!/usr/bin/env python3
# /// script
# requires-python = ">=3.9"
# dependencies = []
# ///
# SPDX-License-Identifier: MIT
"""pmd runs sub-agents for the pi coding agent as detached, bounded processes.

A *lane* is one pi working on one *brief*, which is its task. A *wave* is the lanes of one dispatch.
There is no daemon: each call reads the files below and works out the state from them.

A wave's files
--------------
They lie in the work directory, .pi/work by default. For a wave `fix` with a lane `a`:

    fix-manifest.json     what was asked for: each lane's settings. Only dispatch writes it.
    fix-guard.mjs         the *guard*, an extension that keeps a lane's limits from inside its pi
    fix.turns, .spent     the locks with which lanes queue, and what they have cost
    fix-a.brief.md        the brief
    fix-a.events.jsonl    what pi reported; folded into a `Progress`
    fix-a.record.jsonl    what pmd saw and pi could not report; read as a `Record`
    fix-a.lock            locked for as long as someone looks after the lane
    fix-a.kill            asks whoever holds that lock to end the lane
    fix-a.md, .patch      what `collect` writes: the *artifact* (an answer or a checkpoint), and the change

`verdict` turns a Progress and a Record into the lane's outcome. A lane that has not `completed` is *suspect*.

A lane's steps
--------------
Dispatch forks a *supervisor* for each lane, which takes these steps, as far as the lane has them:

    queue -> [worktree] -> [--prepare, seal] -> pi -> [seal, --check] -> sweep -> seal

The steps run their programs one at a time. `Watcher` waits for each, and ends it when `Limits` gives a reason:
the deadline, or a kill. Time in the queue is not on the deadline, and a seal may outlast both.
Inside pi, the guard keeps the gentler limits: turns, costs, and the time for a checkpoint before the deadline.
A *seal* decides which of a worktree's changed files are the lane's work, and commits those.
The *sweep* ends what the steps left running, unless --keep-background spares it. It finds those processes by
their ancestry and by the lane's *mark*, an id in their environment.
If a supervisor dies, a *stand-in* sweeps and seals for it. The next call that waits for the lane forks that.
While --prepare or --check runs, a *dead man's switch* does so at once.

A change's way
--------------
The user's working tree is the *checkout*. A *snapshot* is a git tree of it as it stands, uncommitted work included.

    the checkout -snapshot-> START -the lane works in its worktree, and is sealed-> RESULT
    the checkout, later -snapshot-> OURS
    merge(START, OURS, RESULT) -passes the check-> lands in the checkout

START and RESULT are commits in the user's repository; see `Work`. So is SEEN: the worktree's files at the last seal.
That is RESULT, with any edits that are nobody's work, such as those of --prepare. A seal after pi finds what differs
between SEEN and the worktree, and puts that onto RESULT. What no commit can hold are the lane's *strays*.

Work has *landed* if `apply` once put it into the checkout. It is *delivered* if the checkout has it now, by whatever
way; `Ledger` finds that out by trying the merge.

A *continuation* is a lane that has the history of an earlier one, its *source*. It begins with the source's work merged
into a new START, or on another branch into the source's. One that `resume` made is also its source's *successor*,
which `apply` and `resume` act on in the source's place.

Locks
-----
A call that needs several takes them in this order. The kernel frees those of a process that dies.

    `editing`             on the wave's guard file: one call at a time changes an ended wave. Older waves come first.
    `locked_repository`   on the checkout's folder: one `apply` at a time
    `Worktree.locked`     on a file beside the worktree: one process at a time seals or borrows it

`holding` locks a wave's manifest for a moment, so that nobody reads a wave that is half made or half deleted.

Invariants
----------
- A record is only appended to. For each fact, the last line that gives it counts.
- A lane is ended through its lock's holder. The exceptions are a pi whose supervisor has died, which its guard ends,
  and the checks that `apply` runs, which it ends itself.
- Only `apply` writes to the checkout's files, outside the work directory. Lanes without a worktree do so themselves.
- The user's repository gains objects, refs under refs/pmd, and a journal while `apply` swaps files.
- A manifest may come with a cloned repository. Its commands and settings are reused only if this user signed it.
- A fault of the caller's is raised as a `Refusal`. Only `main` and the commands turn one into an exit code.

The sections
------------
Each uses only those above it. Up to Reports they only decide; the rest touch the system.

    Vocabulary      errors, states and the records above
    Texts for pi    the guard, the host extension, the skill and the launcher
    Options         the rule for every value that a user or a file gives
    Events          from pi's events to a Progress
    Outcomes        from a Progress and a Record to a Status
    Reports         text and JSON
    Files           reading and writing a wave's files
    Settings        the project, and the user's config files
    Processes       forks, locks, queues and the sweep
    Git             running git, and merging trees
    Snapshots       the checkout as a tree
    Worktrees       a lane's folder
    Results         a lane's commits, and sealing
    Delivery        whether the checkout has a lane's work
    Older formats   bringing the results of earlier releases up to date
    Steps           child processes under limits
    Following       a lane from outside, and finishing for a supervisor that died
    Supervisor      a lane from inside
    Dispatching     checking a wave, and starting it
    Collecting      artifacts and patches
    Landing         swapping files in the checkout
    Applying        choosing, merging and checking what lands
    Releasing       deleting a wave
    Terminal        live views
    Commands        a function for each
    Command line    the parser, and main

PMD_TRACE=1 prints each program that pmd runs. A fork has no stderr, so it writes that, and any traceback,
to the lane's .trace file.
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 9):  # noqa: UP036 - an older Python must get this far
    sys.exit("pmd needs Python 3.9 or newer.")

# Start-up is most of a call's time. Python 3.15 imports these at their first use, and rarer ones are imported where
# they are needed.
__lazy_modules__ = ["select", "shlex", "shutil", "subprocess"]

import argparse
import fcntl
import gc
import io
import json
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import time
import zlib
from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, IntEnum, auto
from functools import cache, cached_property, partial
from itertools import accumulate, chain, groupby, takewhile
from typing import IO, Any, Callable, NamedTuple, NewType, NoReturn, TextIO, TypeVar

__version__ = "0.3.0"


# ==== Vocabulary ======================================================================================================

Json = dict[str, Any]
Settings = dict[str, Any]  # some of a record's fields by name, each checked against its rule in Options
Tree = NewType("Tree", str)  # the id of a git tree: a set of files, with no history
Commit = NewType("Commit", str)
T = TypeVar("T")

FORMAT = 3  # of a wave's files
NEVER = float("inf")
DEFAULT_TOOLS = "read,grep,find,ls"
DEFAULT_WORK_DIR = ".pi/work"
CONFIG_FILE = "pi-minimal-dispatch.json"
ROLES_FILE = "task-dispatcher.json"
CHILD_FLAGS = ("PI_MINIMAL_DISPATCH_CHILD", "PI_TASK_DISPATCHER_WORKER")  # set in a lane's environment

# A wave's files are named <wave><suffix>.
MANIFEST = "-manifest.json"
GUARD_FILE = "-guard.mjs"
QUEUES = ".turns"  # a turn here is a place in a queue, and no reply of a model
SPENT = ".spent"
TOLD = ".told"  # the calling pi has been told that the wave has ended
WAVE_FILES = (QUEUES, SPENT, TOLD, GUARD_FILE, MANIFEST)

# A lane's files are named <wave>-<lane><suffix>.
BRIEF = ".brief.md"
EVENTS = ".events.jsonl"
RECORD = ".record.jsonl"
SESSION = ".session.jsonl"
ERR = ".err"  # pi's stderr
OUTPUT = ".out"  # of --prepare or --check
TRACE = ".trace"  # the stderr of pmd's own forks
LOCK = ".lock"  # exists until the lane's processes have been swept
KILL = ".kill"
RELEASING = ".releasing"  # a release has begun to delete the lane's work
DRAFT = ".tmp"
ARTIFACT = ".md"
PATCH = ".patch"
RECEIPT = ".sum"  # after ARTIFACT or PATCH: that file's checksum as pmd wrote it
RECEIPTS = (ARTIFACT + RECEIPT, PATCH + RECEIPT)
LANE_FILES = (RECORD, EVENTS, ERR, OUTPUT, TRACE, SESSION, BRIEF, KILL, DRAFT, *RECEIPTS, LOCK, RELEASING)


class Exit(IntEnum):
    DONE = 0
    SUSPECT = 1
    REFUSED = 2
    RUNNING = 3


class Refusal(Exception):
    """A bad call, config or state. Each argument is one fault, with its remedy."""

    def __str__(self) -> str:
        return "; ".join(self.args)


class NoSuchWave(Refusal):
    pass


class Faults(list[str]):
    """Gathers refusals, so that a caller hears all of them at once."""

    @contextmanager
    def gather(self, where: str = "") -> Iterator[None]:
        prefix = f"{where}: " if where else ""
        try:
            yield
        except Refusal as refusal:
            self.extend(prefix + fault for fault in refusal.args)

    def refuse(self) -> None:
        if self:
            raise Refusal(*unique(self))


class Word(str, Enum):
    """A state whose value is how it is spelled in files, in JSON and on the screen."""

    def __str__(self) -> str:
        return str(self.value)


class Step(Word):
    """What a supervisor is doing.

    A new step that runs a command needs what CHECK has:
    - a method of `Supervisor`, a branch in `seal_after_command`, and words in `activity`;
    - for when it fails, a `Stop`, with words in `judge_stop` and `resumed_brief`;
    - for when it is cut off, a fact like `Record.checked`, without which `judge_answer` must not accept the lane.
    """

    QUEUE = "turn"
    WORKTREE = "worktree"
    PREPARE = "prepare"
    PI = "pi"
    SEAL = "seal"
    CHECK = "check"


class Stop(Word):
    """What cut a lane's steps short."""

    DEADLINE = "deadline"
    KILLED = "killed"
    BUDGET = "budget"
    PREPARE = "prepare"  # that command failed
    CHECK = "check"  # likewise
    FAULT = "fault"  # pmd could not do its own part

    @property
    def is_failed_command(self) -> bool:
        return self not in (Stop.DEADLINE, Stop.KILLED, Stop.BUDGET, Stop.FAULT)


class State(Word):
    STARTING = "starting"
    RUNNING = "running"
    SETTLED = "settled"
    FAILED = "failed"


class Cause(Word):
    """Why a lane is in the state FAILED."""

    DEADLINE = "deadline"
    KILLED = "killed"
    CRASHED = "crashed"
    SPAWN = "spawn"


class Outcome(Word):
    COMPLETED = "completed"
    CHECK_FAILED = "check_failed"
    INCOMPLETE = "incomplete"
    MODEL_ERROR = "model_error"
    TIMEOUT = "timeout"
    TURN_LIMIT = "turn_limit"
    COST_LIMIT = "cost_limit"
    ABORTED = "aborted"
    PROCESS_ERROR = "process_error"
    CONFIGURATION_ERROR = "configuration_error"


class Rejection(Word):
    """Why `apply` left a lane out, where the lane itself can mend that."""

    CONFLICT = "conflict"
    RED_CHECK = "red check"


class WorkDir(NamedTuple):
    """A folder of waves, as this call sees it. Commands and paths that it prints work in the caller's shell."""

    path: str
    program: tuple[str, ...] = ("pmd",)
    caller_folder: str = ""
    is_named: bool = False  # by --work-dir, so pmd would not find it by itself

    def command(self, *words: str) -> str:
        """A pmd command, quoted for pasting."""
        location = ["--work-dir", self.path] if self.is_named else []
        return shlex.join([*self.program, *words, *location])

    def nearby(self, path: str) -> str:
        return path.removeprefix(self.caller_folder + "/")


class Site(NamedTuple):
    """Where a lane's worktree is, and what it is a copy of."""

    repo: str  # the checkout
    path: str  # the worktree
    branch: str = ""  # that the lane's work is for; empty if HEAD was detached


class Lane(NamedTuple):
    """What a lane was asked to be. This is its part of the manifest."""

    name: str
    cwd: str
    deadline_sec: int
    checkpoint_grace_sec: int
    tools: str
    mcp: bool
    model: str | None = None
    thinking: str | None = None
    no_extensions: bool = False
    max_turns: int | None = None
    max_cost: float | None = None
    from_: str | None = None
    worktree: bool = False
    keep_background: bool = False
    prepare: str | None = None
    check: str | None = None
    approve: bool | None = None

    # Dispatch works these out.
    title: str = ""  # the first line of the brief that began the job
    shared_bytes: int | None = None  # how many at the start of its brief are the same in all of the wave's
    item: str | None = None  # from --each
    resumes: str | None = None  # the WAVE/LANE that `resume` made it for
    role: str | None = None  # from `delegate`
    proven_model: bool = False  # the calling pi runs on it, so it need not be in pi's catalogue
    trusted: bool | None = None  # whether pi is told to load the project's setup
    site: Site | None = None

    # These come from its wave, and are not stored with the lane.
    wave: str = ""
    number: int = 0  # its place in the wave, from 1
    stem: str = ""  # the path of its files, less their suffixes
    mark: str = ""  # unique; it names the lane's processes and refs

    def path(self, suffix: str) -> str:
        return self.stem + suffix

    @property
    def address(self) -> str:
        return f"{self.wave}/{self.name}"

    @property
    def is_plain(self) -> bool:
        """Whether pi is its first step."""
        return not (self.site or self.prepare)

    @property
    def origin(self) -> str:
        """The lane's folder, or that folder's counterpart in the checkout."""
        if self.site:
            return self.site.repo + self.cwd.removeprefix(self.site.path)
        return self.cwd

    def at(self, path: str) -> Lane:
        """The same lane, with its worktree in another folder."""
        assert self.site
        cwd = path + self.cwd.removeprefix(self.site.path)
        return self._replace(site=self.site._replace(path=path), cwd=cwd)


class Owner(NamedTuple):
    """The process that dispatched a wave or, under pi, that pi."""

    pid: int
    host: str
    started_at: float  # when it dispatched: a process that is younger only reuses its pid
    session_id: str | None = None
    machine: str | None = None  # stays when the host's name changes
    pid_space: str = ""


class Wave(NamedTuple):
    name: str
    home: WorkDir
    owner: Owner
    id: str  # random, since a name can be used again
    pi_bin: str
    kill_grace_ms: int
    lanes: tuple[Lane, ...] = ()
    jobs: int | None = None
    budget: float | None = None
    manifest: Mapping[str, Any] = {}  # as it is stored

    def file(self, suffix: str) -> str:
        return f"{self.home.path}/{self.name}{suffix}"

    def command(self, verb: str, *words: str) -> str:
        return self.home.command(verb, self.name, *words)

    def enrol(self, lane: Lane, number: int) -> Lane:
        """Give a lane the fields that come from its wave."""
        stem = self.file(f"-{lane.name}")
        return lane._replace(wave=self.name, number=number, stem=stem, mark=f"{self.id}-{lane.name}")

    def spawns_at_once(self, lane: Lane) -> bool:
        """Whether the lane's pi has a pid by the time that dispatch returns."""
        return lane.is_plain and lane.number <= (self.jobs or NEVER)


class Record(NamedTuple):
    """The facts about a lane that cannot be derived from pi's events. Each has a rule in RECORD_RULES."""

    # Its steps.
    step: Step | None = None  # format 1 has none
    step_at: float = 0
    started_at: float | None = None  # the deadline counts from this. A wait in a queue moves it, and so does `check`.
    pid: int | None = None  # pi's
    lstart: str = ""  # when that process started
    code: int | None = None  # its exit code
    stop: Stop | None = None
    fault: str | None = None  # more about that stop
    output: str = ""  # the end of a failed command's
    checked: bool = False  # its check passed
    orphaned: bool = False  # its supervisor died, and a stand-in has taken over
    leftovers: int = 0  # how many processes the sweep ended
    ended_at: float | None = None

    # Its worktree.
    start: Commit | None = None  # which the lane sees as PMD_BASE
    carries_work: bool = False  # of its source
    changed_under_it: Sequence[str] = ()  # since its source ended
    conflicts: Sequence[str] = ()  # files that pmd left with conflict markers
    unresolved: Sequence[str] = ()  # those of them that still have markers in the result
    step_to_seal: Step | None = None  # whose the changes since the last seal are. PI stands for edits by hand too.
    prepared: Sequence[str] = ()  # tracked files that only --prepare changed
    prepare_failure: str = ""  # the end of its output, where the lane goes on all the same
    undone_by_check: Sequence[str] = ()  # files in which a passing check undid the lane's work
    result_before_check: Commit | None = None  # which still has that work
    moved: bool = False  # the lane moved to another commit
    strays: Sequence[str] = ()  # work that no result can hold
    partial: bool = False  # the result is incomplete without some of those

    # What the caller has done with it since.
    rechecked: bool = False  # `check` has taken its steps again
    check: str | None = None  # a corrected command, from `check --check`
    check_signature: str = ""
    green_trees: Sequence[Tree] = ()  # on which its check has passed
    rejection: Rejection | None = None
    rejection_detail: str = ""
    rejected_on: str | None = None  # that branch
    passed_over: bool = False  # it failed its check, and `apply` has said that `release` will drop its work
    undone: bool = False  # by `apply --undo`
    continued: bool = False  # by `resume` or --from
    successor: str | None = None  # the wave in which `resume` carried it on
    successor_id: str = ""


# After a whole answer, `pmd check` sets these facts back to their defaults, and the steps after pi find them anew.
FACTS_OF_LAST_STEPS = ("stop", "fault", "output", "checked", "green_trees")


class Usage(NamedTuple):
    input: float = 0
    output: float = 0
    cache_read: float = 0
    cache_write: float = 0
    cost: float = 0

    @property
    def tokens(self) -> float:
        return self.input + self.output + self.cache_read + self.cache_write


def total(usages: Iterable[Usage]) -> Usage:
    return Usage(*(sum(column) for column in zip(*usages)))


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def without_nulls(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}


@cache
def camel(field: str) -> str:
    """A field's name as JSON spells it."""
    first, *rest = field.split("_")
    return first + "".join(word.title() for word in rest)


def camel_keys(fields: Mapping[str, object]) -> Json:
    return {camel(field): value for field, value in fields.items()}


def is_inside(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def parents(path: str) -> list[str]:
    """The folders above a path, outermost first. The root is spelled as the empty string."""
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def one_line(text: str, width: int) -> str:
    line = " ".join(text[: width * 4].split())
    if len(line) <= width:
        return line
    return line[: width - 1] + "…"


def count(number: float, noun: str) -> str:
    plural = "" if number == 1 else "s"
    return f"{number} {noun}{plural}"


def listing(names: Collection[str], most: int = 12) -> str:
    shown = ", ".join(one_line(name, 200) for name in list(names)[:most])
    if len(names) <= most:
        return shown
    return f"{shown} and {len(names) - most} more"


def joined(separator: str, parts: Iterable[str | None]) -> str:
    """Join the parts that say something."""
    return separator.join(part for part in parts if part)


# ==== Texts for pi ====================================================================================================

UNATTENDED = "You run unattended: nobody can answer you, and your last message is what gets delivered."
APART = """\
You work in your own copy of the checkout {repo}. Change nothing in that checkout, and link to nothing there. \
The copy may lack dependencies: install what you need in it."""
BLOCKED = "Not run: this lane has reached a limit."
ROLE_INSTRUCTIONS = {
    "mechanic": "You are a mechanic: carry out the task exactly as given, and nothing beyond it. If it is unclear or "
    "does not fit what you find, stop and say so. End with a short report of what you changed and how you checked it.",
    "engineer": "You are an engineer: investigate or implement the task within its scope, and state your assumptions. "
    "End with a short report of your findings or changes, the evidence for them, and what is still open.",
}

# Its settings arrive as JSON in the environment, so that no user's text becomes source.
GUARD = r"""// pmd's guard: what only an extension inside pi can do for a lane.
//
// It checks that pi started as the lane asks, keeps the limits, fences off the checkout, and shapes requests so
// that a provider's prompt cache can serve them.
//
// Its settings arrive as JSON in PMD_GUARD. Those marked ? may be absent or null.
//   The task    brief          the path of the brief
//               sharedBytes?   how many bytes at its start are the same in all the briefs of the wave
//               instructions   text for the system prompt, which must not vary from lane to lane
//               note?          text for this lane alone, which follows the brief
//               cacheKey       the wave's key for the prompt cache
//   The pi      tools          a [name, regular expression] for each tool that must exist
//               model?         the model that was asked for
//               provenModel?   true if it works although pi's catalogue may lack it
//   Limits      deadlineSec, graceSec, maxTurns?, maxCost?, budget?
//               blocked        the result of a tool call that a limit has blocked
//   A worktree  tree?          { repo, path }: the user's checkout, and the lane's copy of it
//               outerRules     the rule files in the folders above the checkout
//               agentDir       pi's own folder, whose rule file holds everywhere
//   The end     supervisor     its pid
//               killGraceMs    how long pi may take to shut down
//   Files       record, err    the lane's record, and pi's stderr
//               spent          the wave's costs, one amount a line
//               loginLock      exists while a pi refreshes its login
//
// It reports through session entries of the type "pmd-guard", which also appear among pi's events:
//   { refused, name }                   the lane did not start, because of its settings, tool, model, login or price
//   { armed, thinking, cacheKey, cwd }  the lane started; the guard of a continuation reads the last two
//   { interrupted }                     its turn was cut off, to leave time for a checkpoint
//   { limit }                           it stopped early: timeout, turn_limit or cost_limit
//   { cutBy, tokens }                   a reply was cut short, by the model's maxTokens, its contextWindow, or null
import { appendFileSync, existsSync, readFileSync, readlinkSync, realpathSync } from "node:fs";
import { homedir } from "node:os";
import { basename, dirname, join, relative, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

const lane = JSON.parse(process.env.PMD_GUARD);

const ENTRY_TYPE = "pmd-guard";
const TICK_MS = 100;
const LONGEST_LOGIN_REFRESH_SEC = 16;
const CHECKPOINT_REQUEST =
  "You have reached a limit, and no more tools will run. Write a checkpoint now, so that someone can carry on: " +
  "the work done, the files changed, the checks run and their results, what was interrupted, and what is still " +
  "open. Claim nothing that you have not seen.";

// ---- Helpers ----

function read(path) {
  return readFileSync(path, "utf8");
}

function isInside(path, folder) {
  return `${path}/`.startsWith(`${folder}/`);
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

async function until(condition, seconds) {
  const end = Date.now() + 1000 * seconds;
  while (!condition() && Date.now() < end) await sleep(50);
}

// pi only logs a handler's error, and the lane would run on without its limits.
function orExit(handler) {
  return async (...args) => {
    try {
      return await handler(...args);
    } catch (error) {
      console.error(`pmd's guard failed: ${error}`);
      process.exit(1);
    }
  };
}

function report(pi, facts) {
  pi.appendEntry(ENTRY_TYPE, facts);
}

// A user message would pass through the user's input handlers first, and could miss the next turn.
function tellModel(pi, content, options) {
  pi.sendMessage({ customType: ENTRY_TYPE, content, display: true }, options);
}

// ---- The history: what a continuation or a fork starts with ----

// Returns the history's model, last folder, cache key, tool names and prompt sections, or nothing for a fresh lane.
function readHistory(sessionManager) {
  const entries = sessionManager.getBranch();
  const messages = entries.filter((entry) => entry.type === "message").map((entry) => entry.message);
  if (messages.length === 0) return undefined;

  const updates = messages.filter((message) => message.role === "system");
  const armed = entries.findLast((entry) => entry.customType === ENTRY_TYPE && entry.data?.cacheKey);
  return {
    model: lastModel(entries),
    cwd: armed?.data.cwd,
    cacheKey: armed?.data.cacheKey ?? sessionManager.getSessionId(),
    tools: replayTools(updates),
    sections: replaySections(updates),
  };
}

function lastModel(entries) {
  for (const { type, provider, modelId, message } of entries.toReversed()) {
    if (type === "model_change") return `${provider}/${modelId}`;
    if (message?.role === "assistant") return `${message.provider}/${message.model}`;
  }
  return undefined;
}

function replayTools(updates) {
  const names = new Set();
  for (const { toolsRemoved = [], toolsAdded = [] } of updates) {
    for (const tool of toolsRemoved) names.delete(tool.name);
    for (const tool of toolsAdded) names.add(tool.name);
  }
  return [...names];
}

// Returns the text of each section of the system prompt, without the tags that pi puts around it.
function replaySections(updates) {
  const sections = {};
  for (const update of updates) {
    for (const [name, tagged] of Object.entries(update.sections ?? {})) {
      sections[name] = tagged?.match(/^<.*?>\n(.*)\n<\/.*>$/s)?.[1];
    }
  }
  return sections;
}

// ---- Refusals: a lane is the pi that the user chose, or it does not start ----

async function findRefusal(pi, context, history) {
  return settingsRefusal() ?? (await toolRefusal(pi)) ?? (await modelRefusal(pi, context, history));
}

// pi only warns of settings that it could not read, and goes on without their model and packages.
function settingsRefusal() {
  const warning = read(lane.err).match(/Warning: Invalid settings file (.*settings\.json: .*)/);
  if (!warning) return undefined;
  return { refused: "settings", name: warning[1] };
}

function missingTools(pi) {
  const known = pi.getAllTools();
  const missing = lane.tools.filter(([, pattern]) => !known.some((tool) => tool.name.match(pattern)));
  return missing.map(([name]) => name);
}

async function toolRefusal(pi) {
  // MCP servers register their tools late. One that is still connecting gets longer.
  const hasMcpTools = () => !missingTools(pi).some((name) => /__|mcp_resource/.test(name));
  const isConnecting = () => pi.getPendingNamespaces?.().length > 0;
  await until(hasMcpTools, 10);
  await until(() => hasMcpTools() || !isConnecting(), 50);

  const missing = missingTools(pi);
  if (missing.length === 0) return undefined;
  return { refused: "tool", name: missing.join(", ") };
}

function fullName(model) {
  return `${model.provider}/${model.id}`;
}

// pi quietly swaps a model that it cannot use for one with a like name, or even for another provider's.
function intendedModel(pi, context, history) {
  const actual = fullName(context.model);
  if (lane.model) {
    const wanted = lane.model.replace(/:(off|minimal|low|medium|high|xhigh|max)$/, "");
    const isPattern = !wanted.includes("/");
    if (isPattern || wanted.toLowerCase() === actual.toLowerCase()) return actual;
    return wanted;
  }
  if (history?.model) return history.model;

  const { defaultProvider, defaultModel } = pi.getSettings();
  if (!defaultProvider || !defaultModel || context.scopedModels.length > 0) return actual;
  return `${defaultProvider}/${defaultModel}`;
}

async function hasLogin(registry, model, provider) {
  if (registry.hasConfiguredAuth(model)) return true;
  const login = await registry.getProviderAuth(provider).catch(() => undefined);
  return Boolean(login);
}

async function modelRefusal(pi, context, history) {
  const { model, modelRegistry } = context;
  if (!model || model.provider === "unknown") return { refused: "login", name: "any model" };

  const name = intendedModel(pi, context, history);
  const [provider, ...idParts] = name.split("/");
  const listed = modelRegistry.find(provider, idParts.join("/"));
  if (!listed && !lane.provenModel) return { refused: "model", name };
  if (!(await hasLogin(modelRegistry, listed ?? model, provider))) return { refused: "login", name };
  if (lane.model && name !== fullName(model)) return { refused: "model", name };

  const hasCostLimit = lane.maxCost || lane.budget;
  const hasPrice = listed?.cost.input || listed?.cost.output || model.api === "pi-virtual";
  if (hasCostLimit && !hasPrice) return { refused: "price", name };
  return undefined;
}

// ---- The prompt ----
// A provider caches a request up to its first differing byte: tools, then the system prompt, then the messages.
// So all that differs between lanes follows the brief, and a history's system prompt stays as it was.

// With this before it, pi and the user's extensions take no brief for a command or a template.
const TASK_HEADING = "Your task:\n\n";
const FOLDER_IS_NAMED_LATER = "Named after your task. Relative paths start there.";
const SHORTEST_SHARED_BYTES = 400;
const MOST_CACHE_MARKS = 4; // Anthropic refuses a request with more

class Prompt {
  constructor(context, history) {
    const brief = readFileSync(lane.brief);
    this.task = TASK_HEADING + brief;
    this.sharedText = sharedStart(brief);
    this.cwd = context.cwd;
    this.sessionId = context.sessionManager.getSessionId();
    this.cacheKey = history?.cacheKey ?? lane.cacheKey;
    this.pastCwd = history?.cwd;
    this.pastSections = history?.sections ?? {};
    this.shownCwd = this.pastSections.cwd ?? (lane.tree ? FOLDER_IS_NAMED_LATER : this.cwd);
    this.shownInstructions = instructionsToShow(this.pastSections);
  }

  // Returns the sentence that names the lane's folder, unless the system prompt does that.
  folderNote() {
    const named = [this.pastCwd, this.shownCwd].filter((cwd) => cwd && cwd !== FOLDER_IS_NAMED_LATER);
    const outdated = named.find((cwd) => cwd !== this.cwd);
    if (outdated) return `Your working directory is no longer ${outdated}, but ${this.cwd}`;
    if (this.shownCwd === FOLDER_IS_NAMED_LATER) return `Your working directory is ${this.cwd}`;
    return "";
  }

  // Returns what holds for the whole run but is missing from the system prompt.
  standingNotes() {
    const laterInstructions = lane.instructions.slice(this.shownInstructions.length).trim();
    return [laterInstructions, this.folderNote()];
  }

  firstMessage() {
    const notes = laneNotes([...this.standingNotes(), lane.note]);
    if (!notes) return this.task;
    return `${this.task}\n\n${notes}`;
  }

  // A compaction's summary may leave out what followed the brief.
  reminder() {
    return laneNotes(this.standingNotes());
  }

  // A section that is set here replaces the one that pi would build under that name.
  shapeSystemPrompt(options) {
    const past = this.pastSections;
    options.sections.cwd = this.shownCwd;
    options.sections.lane = this.shownInstructions;

    if (lane.tree) options.contextFiles = rulesForWorktree(options.contextFiles, this.cwd);
    if (holdsSameRules(past.project_context, options.contextFiles)) {
      options.sections.project_context = past.project_context;
    }

    if (past.skills) {
      options.sections.skills = past.skills;
      options.skills = [{ name: "", description: "", filePath: "" }]; // keeps the section in its usual place
    }
  }

  // Anthropic caches only whole blocks. The session keeps the split, so a continuation sends the same blocks.
  splitOffSharedText(message) {
    const [first, ...others] = message.content;
    if (!this.sharedText || !first?.text?.startsWith(this.sharedText)) return undefined;

    const ownText = first.text.slice(this.sharedText.length);
    if (!ownText.trim()) return undefined;

    const blocks = [this.sharedText, ownText].map((text) => ({ type: "text", text }));
    return { ...message, content: [...blocks, ...others] };
  }

  shapeRequest(payload) {
    // pi's key is the id of the session, which must stay unique, since extensions keep their state under it.
    for (const field of ["prompt_cache_key", "promptCacheKey"]) {
      if (payload[field] === this.sessionId) payload[field] = this.cacheKey;
    }
    if (this.sharedText) markForCache(payload, this.sharedText);
  }
}

function laneNotes(notes) {
  const text = notes.filter(Boolean).join("\n");
  if (!text) return "";
  return `<lane>\n${text}\n</lane>`;
}

// A history keeps the instructions that it had, or its lack of any, as long as this lane's only add to them.
function instructionsToShow(pastSections) {
  const hasPastPrompt = pastSections.cwd !== undefined;
  const past = pastSections.lane ?? "";
  if (hasPastPrompt && lane.instructions.startsWith(past)) return past;
  return lane.instructions;
}

// Returns the start of the task that the wave's lanes share, if that is worth a block of its own.
// It ends with a line or a sentence, since a server may put a line break between two blocks.
function sharedStart(brief) {
  const common = brief.subarray(0, lane.sharedBytes ?? 0);
  let end = common.length;
  if (end < brief.length) end = Math.max(common.lastIndexOf("\n"), common.lastIndexOf(". ")) + 1;

  if (end < SHORTEST_SHARED_BYTES) return "";
  return TASK_HEADING + common.subarray(0, end);
}

// Returns the rules that the lane would get in the checkout, under names that are the same in every worktree.
function rulesForWorktree(files, cwd) {
  const users = files.filter(({ path }) => dirname(path) === lane.agentDir);
  const outer = lane.outerRules.map((path) => ({ path, content: read(path) }));
  const inner = files.filter(({ path }) => isInside(path, lane.tree.path));
  const renamed = inner.map(({ path, content }) => ({ path: relative(cwd, path), content }));
  return [...users, ...outer, ...renamed];
}

// Whether a section of a system prompt holds exactly these rule files, whatever paths it gives them.
function holdsSameRules(section, files) {
  if (!section) return false;
  const [, ...held] = section.split(/\n\n<project_instructions path=".*">\n/);
  if (held.length !== files.length) return false;
  return files.every(({ content }, index) => held[index] === `${content}\n</project_instructions>`);
}

// Gives the block with this text one of Anthropic's cache marks, if the request has such marks.
function markForCache(payload, text) {
  const contents = [payload.messages ?? []].flat().map((message) => message.content);
  const blocks = [payload.tools, payload.system, ...contents].flat();
  const marked = blocks.filter((block) => block?.cache_control);
  const target = blocks.findLast((block) => block?.text === text);
  if (marked.length === 0 || !target || target.cache_control) return;

  target.cache_control = marked.at(-1).cache_control;
  if (marked.length >= MOST_CACHE_MARKS) delete marked[0].cache_control; // the next mark covers the same text
}

// The order of the tools shapes the system prompt, and --tools may name a history's in any order.
function keepToolOrder(pi, history) {
  const active = pi.getActiveTools();
  const kept = history.tools.filter((name) => active.includes(name));
  const added = active.filter((name) => !kept.includes(name));
  const ordered = [...kept, ...added];
  if (ordered.join() === active.join()) return;

  pi.setActiveTools([]); // or pi would keep the order that it has
  pi.setActiveTools(ordered);
}

// ---- Replies that ran out of room ----

function outputLimitOf(payload) {
  return payload.max_tokens ?? payload.max_completion_tokens ?? payload.max_output_tokens ?? Infinity;
}

// Some servers call a reply complete although they ended it at the request's limit. Others ignore that limit.
function withTrueEnding(reply, outputLimit) {
  const seemsWhole = ["stop", "toolUse"].includes(reply.stopReason);
  if (seemsWhole && reply.usage.output === outputLimit) return { ...reply, stopReason: "length" };
  return reply;
}

// pi asks for less than the model's maxTokens when the context has no room for more.
function causeOfCut(reply, outputLimit, model) {
  if (outputLimit < model.maxTokens) return { cutBy: "contextWindow", tokens: model.contextWindow };
  if (reply.usage.output >= model.maxTokens) return { cutBy: "maxTokens", tokens: model.maxTokens };
  return { cutBy: null };
}

// ---- The fence around the checkout ----

// Returns where a write would land, although the file, its folder or a link's target may not exist yet.
function realTarget(path, linksLeft = 40) {
  if (existsSync(path)) return realpathSync.native(path);
  if (linksLeft === 0) return path;

  const folder = realTarget(dirname(path), linksLeft);
  try {
    return realTarget(resolve(folder, readlinkSync(path)), linksLeft - 1);
  } catch {
    return join(folder, basename(path)); // it is no link
  }
}

function expandPath(path) {
  if (path.startsWith("~/")) return homedir() + path.slice(1);
  if (!path.startsWith("file://")) return path;
  try {
    return fileURLToPath(path);
  } catch {
    return path; // the tool will fail on it too
  }
}

// Returns each file that a tool's path may mean. Some versions of pi drop a leading @, and replace odd spaces.
function possibleTargets(path, cwd) {
  const tidied = path.replace(/^@/, "").replace(/\p{Space_Separator}/gu, " ");
  return [path, tidied].map((spelling) => realTarget(resolve(cwd, expandPath(spelling))));
}

function fence({ toolName, input }, cwd) {
  if (!lane.tree || !["write", "edit"].includes(toolName)) return undefined;
  if (typeof input.path !== "string") return undefined; // an extension's own tool of that name

  const { repo, path: worktree } = lane.tree;
  const trespass = possibleTargets(input.path, cwd).find((target) => isInside(target, repo));
  if (!trespass) return undefined;
  return { block: true, reason: `That is not yours. Use ${join(worktree, relative(repo, trespass))}` };
}

// ---- The gentle limits: those that let a lane write a checkpoint. The supervisor keeps the hard ones. ----

// BOOTING -> WORKING <-> RESTING. At a limit: WORKING -> (INTERRUPTED ->) (ASKED ->) STOPPED. From any: CLOSING.
const Phase = Object.freeze({
  BOOTING: "booting", // before the first turn
  WORKING: "working",
  RESTING: "resting", // the model has answered, but an extension may start another turn
  INTERRUPTED: "interrupted", // a turn is being aborted, to leave time for a checkpoint
  ASKED: "asked", // the next reply is the checkpoint
  STOPPED: "stopped", // the model is not to be called again
  CLOSING: "closing", // pi is shutting down
});

// Counts what the lane spends, and enters it in the file that the wave's lanes share.
class Purse {
  constructor(sessionManager) {
    this.sessionManager = sessionManager;
    this.pastEntries = sessionManager.getEntries().length;
    this.entered = 0;
  }

  cost() {
    const entries = this.sessionManager.getEntries().slice(this.pastEntries);
    const usages = entries.map((entry) => (entry.message ?? entry).usage);
    return sum(usages.map((usage) => usage?.cost?.total ?? 0));
  }

  enterCost() {
    if (!lane.budget) return;
    const cost = this.cost();
    if (cost !== this.entered) appendFileSync(lane.spent, `${cost - this.entered}\n`);
    this.entered = cost;
  }

  isBudgetSpent() {
    if (!lane.budget) return false;
    this.enterCost();
    const amounts = read(lane.spent).split("\n").map(Number);
    return sum(amounts) >= lane.budget;
  }
}

class GentleLimits {
  phase = Phase.BOOTING;
  reached = undefined; // the first limit that the lane has reached
  turns = 0;
  hasWorked = false; // it has written text or run a tool, so a checkpoint would have something to tell
  hasToolResults = false; // in this turn, so pi will call the model again
  unfinishedText = ""; // of the reply that is arriving
  isPastMidGrace = false;

  constructor(pi, context, startedAt) {
    this.pi = pi;
    this.context = context;
    this.purse = new Purse(context.sessionManager);
    this.deadline = startedAt + lane.deadlineSec;
  }

  // In the grace no tool starts. Its first half lets a turn end by itself, and the second is for the checkpoint.
  watchClock() {
    const secondsLeft = this.deadline - Date.now() / 1000;
    if (secondsLeft > lane.graceSec) return;
    this.reached ??= "timeout";

    if (secondsLeft > lane.graceSec / 2 || this.isPastMidGrace) return;
    this.isPastMidGrace = true;
    const isInTurn = this.phase === Phase.WORKING && !this.context.isIdle();
    if (isInTurn && this.hasWorked && secondsLeft > 0) this.interrupt();
  }

  interrupt() {
    this.phase = Phase.INTERRUPTED;
    report(this.pi, { interrupted: true });
    this.context.abort();
  }

  // Ends a run that would go on: with a checkpoint, unless that would be invented or would overdraw the budget.
  windUp() {
    if (!this.hasWorked || this.purse.isBudgetSpent()) {
      this.stop();
      return;
    }
    this.phase = Phase.ASKED;
    report(this.pi, { limit: this.reached });
    tellModel(this.pi, CHECKPOINT_REQUEST, { deliverAs: "steer", triggerTurn: true });
  }

  stop() {
    this.phase = Phase.STOPPED;
    report(this.pi, { limit: this.reached });
    this.context.abort();
  }

  onTurnStart() {
    this.hasToolResults = false;
    this.unfinishedText = "";
    if (this.phase === Phase.CLOSING) return;

    if (this.purse.isBudgetSpent()) {
      this.reached ??= "cost_limit";
      this.stop();
    } else if (this.phase === Phase.STOPPED) {
      this.stop(); // another extension, or a call to an unknown tool, has kept the run going
    } else if (this.phase === Phase.BOOTING || this.phase === Phase.RESTING) {
      this.phase = Phase.WORKING;
    }
  }

  onText(text) {
    this.unfinishedText += text;
    if (text.trim()) this.hasWorked = true;
  }

  onReply({ stopReason }) {
    if (!hasFailed(stopReason)) this.unfinishedText = "";
  }

  onToolCall() {
    if (this.reached) return { block: true, reason: lane.blocked, terminate: this.phase === Phase.ASKED };
    this.hasWorked = true;
    return undefined;
  }

  onToolEnd({ result, parentToolCallId }) {
    if (!parentToolCallId && !result?.terminate) this.hasToolResults = true;
  }

  onTurnEnd({ stopReason }) {
    if (hasFailed(stopReason) || this.phase === Phase.CLOSING) return;
    this.countTurn();

    if (this.phase === Phase.ASKED) {
      this.phase = Phase.STOPPED;
    } else if (!this.hasToolResults) {
      this.phase = this.reached ? Phase.STOPPED : Phase.RESTING; // an answer in the last turn is a whole answer
    } else if (this.reached && this.phase === Phase.WORKING) {
      this.windUp();
    }
  }

  countTurn() {
    this.turns += 1;
    if (this.turns >= (lane.maxTurns ?? Infinity)) this.reached ??= "turn_limit";
    if (this.purse.cost() >= (lane.maxCost ?? Infinity)) this.reached ??= "cost_limit";
    if (this.purse.isBudgetSpent()) this.reached ??= "cost_limit";
  }

  onSettled() {
    this.purse.enterCost(); // a compaction may have followed the last turn
    if (this.phase !== Phase.INTERRUPTED) return;

    // pi leaves an aborted reply out of every later request.
    if (this.unfinishedText.trim()) {
      const content = `You were interrupted while you wrote this:\n\n${this.unfinishedText}`;
      tellModel(this.pi, content, { triggerTurn: false });
    }
    this.windUp();
  }
}

function hasFailed(stopReason) {
  return stopReason === "error" || stopReason === "aborted";
}

// ---- The end of pi ----

function isSupervised(firstParent) {
  if (process.ppid !== firstParent) return false;
  try {
    process.kill(lane.supervisor, 0);
    return true;
  } catch {
    return false; // it is gone, although a wrapper around pi is still there
  }
}

// Does what the supervisor would: one SIGTERM, as a second cuts pi's shutdown short, and an exit after the grace.
function endWithoutSupervisor(isClosing) {
  let patienceMs = lane.killGraceMs;
  if (existsSync(lane.loginLock)) patienceMs += 1000 * LONGEST_LOGIN_REFRESH_SEC;
  setTimeout(() => process.exit(1), patienceMs).unref();
  if (!isClosing) process.kill(process.pid, "SIGTERM");
}

// A refresh spends the old token, and pi 1.4 would exit before it has saved the new one.
async function awaitLoginRefresh(context) {
  if (context.isIdle() || !existsSync(lane.loginLock)) return;
  context.abort();
  await until(() => !existsSync(lane.loginLock), LONGEST_LOGIN_REFRESH_SEC);
}

// ---- pi's events ----

function lastStep() {
  const lines = read(lane.record).match(/^\{"step".*/gm);
  return JSON.parse(lines.at(-1));
}

class Guard {
  hasHadInput = false;
  isClosing = false;
  limits = undefined; // these two exist once the lane has started
  prompt = undefined;
  outputLimit = Infinity; // of the last request, in tokens

  constructor(pi) {
    this.pi = pi;
    this.firstParent = process.ppid;
    const tick = orExit(() => this.tick());
    this.timer = setInterval(tick, TICK_MS).unref();
  }

  tick() {
    if (isSupervised(this.firstParent)) {
      this.limits?.watchClock();
      return;
    }
    clearInterval(this.timer);
    endWithoutSupervisor(this.isClosing);
  }

  // The first input is the brief. pi has loaded all that it will by then, and has not called the model.
  async onInput(context) {
    if (this.hasHadInput) return undefined;
    this.hasHadInput = true;
    delete process.env.PMD_GUARD;

    // pi also gets here when its supervisor dies before it has given the lane its turn.
    const { step, startedAt } = lastStep();
    if (step !== "pi") return { action: "handled" };

    const history = readHistory(context.sessionManager);
    const refusal = await findRefusal(this.pi, context, history);
    if (refusal) {
      report(this.pi, refusal);
      return { action: "handled" };
    }

    if (history) keepToolOrder(this.pi, history);
    this.limits = new GentleLimits(this.pi, context, startedAt);
    this.prompt = new Prompt(context, history);
    const { cacheKey, cwd } = this.prompt;
    report(this.pi, { armed: true, thinking: this.pi.getThinkingLevel(), cacheKey, cwd });

    // pi's own text for an @file starts with the file's path, and pi may have taken the file for an image.
    return { action: "transform", text: this.prompt.firstMessage(), images: [] };
  }

  onRequest(payload) {
    this.outputLimit = outputLimitOf(payload);
    this.prompt.shapeRequest(payload);
  }

  // A message that is returned here replaces pi's, in the session and in the events.
  onMessageEnd(message, model) {
    if (message.role === "user") return { message: this.prompt.splitOffSharedText(message) };
    if (message.role !== "assistant") return undefined;

    const reply = withTrueEnding(message, this.outputLimit);
    if (reply.stopReason === "length") report(this.pi, causeOfCut(reply, this.outputLimit, model));
    this.limits.onReply(reply);
    return { message: reply };
  }

  onCompacted() {
    const reminder = this.prompt.reminder();
    const hasSentBrief = this.limits.phase !== Phase.BOOTING;
    if (reminder && hasSentBrief) tellModel(this.pi, reminder, { triggerTurn: false });
  }

  async onShutdown(context) {
    this.isClosing = true;
    if (this.limits) this.limits.phase = Phase.CLOSING;
    await awaitLoginRefresh(context);
  }
}

export default function (pi) {
  const guard = new Guard(pi);

  function on(event, handler) {
    pi.on(event, orExit(handler));
  }

  // An extension may start a run of its own before the brief has come.
  function onceStarted(event, handler) {
    on(event, (data, context) => guard.limits && handler(data, context));
  }

  on("input", (_, context) => guard.onInput(context));
  on("tool_call", (call, context) => guard.limits?.onToolCall() ?? fence(call, context.cwd));
  on("session_shutdown", (_, context) => guard.onShutdown(context));

  onceStarted("before_agent_start", (event) => guard.prompt.shapeSystemPrompt(event.systemPromptOptions));
  onceStarted("before_provider_request", ({ payload }) => guard.onRequest(payload));
  onceStarted("turn_start", () => guard.limits.onTurnStart());
  onceStarted("message_update", ({ assistantMessageEvent: update }) => {
    if (update.type === "text_delta") guard.limits.onText(update.delta);
  });
  onceStarted("message_end", ({ message }, context) => guard.onMessageEnd(message, context.model));
  onceStarted("tool_execution_end", (event) => guard.limits.onToolEnd(event));
  onceStarted("turn_end", ({ message }) => guard.limits.onTurnEnd(message));
  onceStarted("agent_settled", () => guard.limits.onSettled());
  onceStarted("session_compact", () => guard.onCompacted());

  // A compaction and a refresh of the cache are model calls too.
  onceStarted("session_before_compact", () => {
    if (guard.limits.purse.isBudgetSpent()) return { cancel: true };
  });
  onceStarted("cache_warming_decision", () => {
    if (guard.limits.purse.isBudgetSpent()) return { action: "stop" };
  });
}
"""

SETUP_PROBE = r"""// Prints what a pi in the user's checkout would load, and exits before that pi does any work.
import { writeSync } from "node:fs";
import { DefaultPackageManager, getAgentDir, SettingsManager } from "@earendil-works/pi-coding-agent";

async function enabledExtensions(cwd) {
  const agentDir = getAgentDir();
  const settingsManager = SettingsManager.create(cwd, agentDir, { projectTrusted: true });
  const packages = new DefaultPackageManager({ cwd, agentDir, settingsManager });
  const { extensions } = await packages.resolve(async () => "skip");
  return extensions.filter(({ enabled }) => enabled).map(({ path }) => path);
}

export default function (pi) {
  pi.on("session_start", async (_, context) => {
    const trusted = context.isProjectTrusted();
    const extensions = trusted ? await enabledExtensions(context.cwd) : [];
    writeSync(1, `\n${JSON.stringify({ type: "pmd-setup", trusted, extensions })}\n`);
    process.exit(0);
  });
}
"""

SETUP_MARK = "Written by `pmd setup`, which replaces or removes this file."

HOST_EXTENSION = r"""// Shows pmd's lanes in pi. Written by `pmd setup`, which replaces or removes this file.
//
// It keeps the footer, tells a session when a wave of its own has ended, adds what lanes spent to the session's
// total, passes the session's trust in the project on to pmd, and provides /lanes.
import { execFile } from "node:child_process";
import { existsSync, mkdirSync, readdirSync, readFileSync, statSync, unlinkSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";

// bin: the folder of pmd's launcher. bills: the folder where lanes leave what they spent.
// setup: the files that make up a project's setup.
const { bin, bills, setup } = __SETTINGS__;

const POLL_MS = 1000;
const LONGEST_VIEW_MS = 15000;
const MOST_LINES_SHOWN = 40;

// ---- Helpers ----

// Returns the action's result, or nothing if it fails. Other processes remove these files at any time.
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

function succeeds(action) {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}

function namesIn(folder) {
  return attempt(() => readdirSync(folder)) ?? [];
}

function runPmd({ cwd, sessionManager }, args) {
  const env = {
    ...process.env,
    PATH: bin + delimiter + process.env.PATH,
    PI_SESSION_ID: sessionManager.getSessionId(),
    PI_SESSION_FILE: sessionManager.getSessionFile(),
  };
  return new Promise((done) => {
    execFile("pmd", args, { cwd, env, maxBuffer: Infinity }, (failed, out, err) => done({ failed, out, err }));
  });
}

// pi calls a folder without a setup trusted, although nobody has decided so.
function trustDecision(context) {
  const hasSetup = setup.some((name) => existsSync(join(context.cwd, name)));
  if (!hasSetup) return "";
  const answer = context.isProjectTrusted() ? "yes" : "no";
  return `${answer}:${context.cwd}`;
}

// ---- Watching the waves ----

class Watcher {
  session = undefined; // pi's context, while a session is open
  view = undefined; // the last answer of `pmd status --host`
  askedAt = 0;
  timer = undefined;
  mayWake = false; // whether a notice starts a turn: not after Esc, and not before the user has spoken

  constructor(pi) {
    this.pi = pi;
  }

  start(session) {
    this.session = session;
    // Lanes leave bills only if this folder exists.
    if (this.pi.appendUsage) attempt(() => mkdirSync(bills, { recursive: true, mode: 0o700 }));
    if (session.hasUI) this.keepPolling();
  }

  stop() {
    this.session = undefined;
    clearTimeout(this.timer);
  }

  async keepPolling() {
    try {
      await this.poll();
    } catch {
      // pmd gave no view, or the session has closed meanwhile. A later poll tries again.
    }
    if (this.session) this.timer = setTimeout(() => this.keepPolling(), POLL_MS).unref();
  }

  async poll() {
    this.payBills();
    if (this.needsNewView()) await this.refreshView();
    if (this.isViewCurrent() && this.session.isIdle()) this.announce();
  }

  // The work directory changes when a lane starts, ends or is collected.
  isViewCurrent() {
    if (!this.view) return false;
    const changedAt = attempt(() => String(statSync(this.view.workDir, { bigint: true }).mtimeNs));
    return changedAt === this.view.changedAt;
  }

  needsNewView() {
    const isOld = Date.now() > this.askedAt + LONGEST_VIEW_MS;
    if (!this.view) return isOld; // a faulty config may have been mended
    if (!this.isViewCurrent()) return true;
    return isOld && Boolean(this.view.line); // a supervisor that dies changes nothing in the work directory
  }

  async refreshView() {
    this.view = undefined;
    this.askedAt = Date.now();
    const { out } = await runPmd(this.session, ["status", "--host"]);
    this.view = JSON.parse(out);
    this.session.ui.setStatus("pmd", this.view.line || undefined);
  }

  // Several windows may show one session. Only one of them can create a wave's mark.
  announce() {
    const texts = [];
    for (const { mark, text } of this.view.notices) {
      if (succeeds(() => writeFileSync(mark, "", { flag: "wx" }))) texts.push(text);
    }
    this.view.notices = [];
    if (texts.length === 0) return;

    const message = { customType: "pmd", content: texts.join("\n"), display: true };
    this.pi.sendMessage(message, { triggerTurn: this.mayWake });
  }

  // A bill's name starts with the id of its session. Only one window can delete it, and that one pays.
  payBills() {
    if (!this.session || !this.pi.appendUsage) return;
    const sessionIds = this.view?.sessions ?? [this.session.sessionManager.getSessionId()];

    for (const name of namesIn(bills)) {
      const [sessionId] = name.split(".");
      if (!sessionIds.includes(sessionId)) continue;

      const path = join(bills, name);
      const bill = attempt(() => JSON.parse(readFileSync(path, "utf8")));
      if (bill && succeeds(() => unlinkSync(path))) this.pi.appendUsage(bill);
    }
  }
}

// ---- The /lanes command ----

function completions(workDir, prefix) {
  const waves = namesIn(workDir).flatMap((name) => name.match(/^[a-z0-9-]+(?=-manifest\.json$)/) ?? []);
  const choices = waves.flatMap((wave) => [wave, `kill ${wave}`]);
  const matching = choices.filter((choice) => choice.startsWith(prefix));
  return matching.map((value) => ({ value, label: value }));
}

async function showLanes(text, context) {
  const words = text.match(/\w\S*/g) ?? []; // no word starts with a dash, so none is a flag
  const isKill = words[0] === "kill" && words.length > 1;
  const args = isKill ? words : ["status", ...words];

  const { failed, out, err } = await runPmd(context, args);
  const lines = (out + err).trim().split("\n");
  context.ui.notify(lines.slice(-MOST_LINES_SHOWN).join("\n"), failed ? "error" : "info");
}

export default function (pi) {
  if (process.env.PI_MINIMAL_DISPATCH_CHILD) return; // this pi is a lane
  const watcher = new Watcher(pi);

  pi.on("session_start", (_, context) => {
    process.env.PMD_TRUST = trustDecision(context);
    watcher.start(context);
  });
  pi.on("turn_end", () => watcher.payBills());
  pi.on("agent_settled", ({ aborted }) => {
    watcher.mayWake = !aborted;
  });
  pi.on("session_shutdown", () => watcher.stop());

  pi.registerCommand("lanes", {
    description: "Show pmd's waves; /lanes WAVE shows one, and /lanes kill WAVE ends it",
    getArgumentCompletions: (prefix) => completions(watcher.view?.workDir, prefix),
    handler: showLanes,
  });
}
"""

SKILL = """\
---
name: pmd
description: Run sub-agents from bash. Use to survey or change many things in parallel, to compare models, or to \
hand off a bounded task whose details would flood your context.
---
<!-- Written by `pmd setup`, which replaces or removes this file. -->

A lane is one sub-agent, and a wave is the lanes of one dispatch. A lane sees nothing of this conversation, so its
brief must be complete. A brief is text, @file or @- (stdin). Names are lower-case kebab-case.

```sh
# Survey with read-only lanes. --wait prints the answers, or returns after 5 minutes with the next command.
pmd dispatch survey api='Map the API' db=@brief.md --wait
# Change things, each in its own copy of the checkout, uncommitted work included. Copies lack ignored files, so
# --prepare installs the dependencies. --check must pass; $PMD_BASE is the lane's start.
pmd dispatch fix a='...' b='...' --tools read,edit,write,bash --worktree --prepare 'npm ci' \\
  --check 'npm test && git diff --quiet $PMD_BASE -- tests/golden' --wait
# Merge the lanes, run --prepare and --check on the merged files in a copy, and land what passes as unstaged edits.
# Nothing is committed or installed in the checkout.
pmd apply fix
# Send back each lane that stopped early, conflicted or broke a check. The new wave is fix-2, but go on saying fix.
pmd resume fix --wait && pmd apply fix
pmd release --all    # deletes every wave that is finished, read and applied
# One lane for each file, for $5 in all. The item follows the brief, and a check sees it as $PMD_ITEM.
pmd dispatch migrate --each 'Migrate this file:' src/*.js --tools read,edit --worktree --budget 5 --wait
# Review by running the change: a new lane gets the patch of fix/a. Never apply the reviewer.
pmd dispatch review r='Run and review the change in `git diff HEAD`' --tools read,bash --worktree \\
  --prepare "git apply --index '$PWD/.pi/work/fix-a.patch' && npm ci" --wait
# Follow up. The lane keeps its history, work and settings, so `apply more` lands both parts.
pmd dispatch more a='The reviewer found: ...' --from fix/a --wait
pmd release review --force    # drops the reviewer's scratch files
# Fork this conversation. Name exactly the tools that you have, or the prompt cache is lost.
pmd dispatch fork a='Try the other way' --from "$PI_SESSION_FILE" --model inherit --tools read,bash,edit,write \\
  --worktree --wait
# Flags apply to all lanes. A spec gives each its own model (see `pi --list-models`), tools, check or cwd.
pmd dispatch --spec - --tools read,edit --worktree --wait \\
  <<<'{"wave": "best", "lanes": [{"name": "a", "brief": "...", "model": "provider/model"}]}'
```

- Grant the fewest tools; the default is read,grep,find,ls. Bound lanes with `--deadline 10m`, `--max-turns N` or
  `--max-cost USD`. Costs can overshoot by one reply for each working lane. On `resume`, the limits and the budget
  start afresh, and flags override them.
- Exit 0: done. 1: a lane has not completed, or could not be merged. 2: refused, with the remedy. 3: still running.
- `pmd status` lists the waves: what each was for, and what is unfinished (`resume`), uncollected (`collect --print`)
  or unapplied (`apply`). If it names another branch, switch to that first: `apply` merges into the current one.
- `pmd apply fix a` takes one lane, and `--undo` takes it out again. `release WAVE --force` drops what is unapplied.
- `pmd check fix` takes in your edits to a lane's worktree, and checks again with no model call. `--check CMD`
  corrects the command.
- Without `--wait`, dispatch returns at once. Then: `collect WAVE --wait`, `log WAVE LANE`, `kill WAVE`.
- Lines that start with `|` are a lane's words. A report is evidence, not proof: check what matters.
"""

# Python compiles a script on every call, which takes longer than most of pmd's commands.
LAUNCHER = """
# Runs pmd.py from cached bytecode. Written by `pmd setup`, which replaces or removes this file.
import contextlib
import gc
import importlib.util
import marshal
import os
import sys
import zlib

path = os.path.join(os.path.dirname(os.path.realpath(__file__)), __SOURCE__)
folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pmd")
cache = f"{folder}/{zlib.crc32(os.fsencode(path)):x}.{sys.implementation.cache_tag}.pyc"


def without_annotations(source):
    # Only mypy reads them, and loading them takes an eighth of a short call. Of a record's, only the names matter.
    import ast

    tree = ast.parse(source, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.ClassDef):
            fields = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
            if fields:
                node.body += ast.parse(f"__annotations__ = dict.fromkeys({fields}, object)").body
    return tree


def load():
    with open(path, "rb") as file:
        source = file.read()

    # The header of a hash-checked .pyc, as in PEP 552.
    header = importlib.util.MAGIC_NUMBER + (3).to_bytes(4, "little") + importlib.util.source_hash(source)
    with contextlib.suppress(OSError, ValueError, EOFError, TypeError), open(cache, "rb") as file:
        if os.fstat(file.fileno()).st_uid == os.geteuid() and file.read(len(header)) == header:
            return marshal.loads(file.read())

    from importlib.machinery import SourceFileLoader

    code = compile(without_annotations(source), path, "exec")
    with contextlib.suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
        SourceFileLoader("pmd", path).set_data(cache, header + marshal.dumps(code))  # whole or not at all
    return code


gc.disable()  # loading makes many objects and no garbage; pmd turns it on again
try:
    code = load()
except OSError as error:
    print(f"pmd: cannot read {path}: {error.strerror}; install pmd again, or run its setup", file=sys.stderr)
    sys.exit(2)
exec(code, {"__name__": "__main__", "__file__": path})
"""


# ==== Options =========================================================================================================


class Rule(NamedTuple):
    """What a value must be."""

    wants: str  # for the message that refuses one
    accepts: Callable[[Any], object]
    parse: Callable[[str], Any] = str  # from a flag's text
    load: Callable[[Any], Any] | None = None  # from JSON, if the field has another type


Rules = Mapping[str, Rule]  # by field


def whole(least: int, most: int = 10**9, parse: Callable[[str], int] = int) -> Rule:
    return Rule(f"an integer from {least} to {most}", lambda n: type(n) is int and least <= n <= most, parse)


def matching(wants: str, pattern: str) -> Rule:
    return Rule(wants, lambda value: isinstance(value, str) and re.fullmatch(pattern, value))


def one_of(*choices: str) -> Rule:
    return Rule("one of " + ", ".join(choices), lambda value: value in choices)


def member_of(states: type[Word]) -> Rule:
    return one_of(*states)._replace(load=states)


def list_of(wants: str, rule: Rule) -> Rule:
    return Rule(wants, lambda value: isinstance(value, list) and all(map(rule.accepts, value)))


def parse_time(text: str) -> int:
    """Seconds, from a text such as 90, 10m or 1.5h."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|secs?|m|mins?|h|hrs?)", text)
    if not found:
        return int(text)
    unit = {"s": 1, "m": 60, "h": 3600}[found[2][0]]
    return round(float(found[1]) * unit)


def parse_dollars(text: str) -> float:
    return float(text.lstrip("$"))


def is_text(value: object) -> bool:
    """Whether this can be a path or an argument: no NUL, and no surrogate that stands for no byte."""
    try:
        return isinstance(value, str) and bool(value.strip()) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False


MAX_LANES = 1000
JOBS_ON_A_BUDGET = 4  # so that the money goes into finished lanes, and not into many half-finished ones
KEBAB = "[a-z0-9]+(-[a-z0-9]+)*"

TEXT = Rule("a non-empty string", is_text)
STRING = Rule("a string", lambda value: isinstance(value, str))
SWITCH = Rule("true or false", lambda value: isinstance(value, bool))
AMOUNT = Rule("a number above 0", lambda n: type(n) in (int, float) and 0 < n < 1e15, parse_dollars)
MOMENT = Rule("a time", lambda n: n == 0 or AMOUNT.accepts(n))
OBJECT = Rule("a JSON object", lambda value: isinstance(value, dict))
LANES = Rule("a list of lanes", lambda value: isinstance(value, list))
NAMES = list_of("a list of names", STRING)
TOOLS = Rule("tool names, separated by commas", lambda value: STRING.accepts(value) or NAMES.accepts(value))
NAME = matching("lower-case kebab-case of at most 64 characters, such as fix-login", "(?!.{65})" + KEBAB)
HEX = matching("hexadecimal", "[0-9a-f]{16,64}")
THINKING = one_of("off", "minimal", "low", "medium", "high", "xhigh", "max")


class Option(NamedTuple):
    """A flag. In a spec and in the manifest, its key is its field in camel case."""

    flag: str
    value: str  # what the help calls its value; a switch has none
    field: str
    rule: Rule
    help: str
    opposite: str | None = None  # the flag that turns a switch off
    liftable: bool = False  # by the value `none`


def switch(flag: str, field: str, meaning: str, opposite: str | None = None) -> Option:
    return Option(flag, "", field, SWITCH, meaning, opposite)


def liftable(option: Option) -> Option:
    return option._replace(liftable=True)


# The options of a lane, as the help groups them. A row here and a field in Lane put a new one into the flags, the
# spec, the manifest and `resume`. If pmd is to run its value, call that CMD: see COMMAND_FIELDS.
LANE_OPTION_GROUPS = {
    "the model and its tools": (
        Option("--model", "MODEL", "model", TEXT, "provider/model, or inherit for the calling pi's (default: pi's)"),
        Option("--thinking", "LEVEL", "thinking", THINKING, f"{THINKING.wants} (default: pi's)"),
        Option("--tools", "LIST", "tools", TOOLS, f"names and * patterns (default: {DEFAULT_TOOLS})"),
        switch("--mcp", "mcp", "connect MCP servers (default: only with codemode or tool_search)", "--no-mcp"),
        switch("--no-extensions", "no_extensions", "load none of pi's extensions", "--extensions"),
        switch("--approve", "approve", "load the project's .pi setup (default: as you told pi)", "--no-approve"),
    ),
    "where a lane works": (
        Option("--from", "SOURCE", "from_", TEXT, "continue an ended WAVE/LANE, or fork a pi session file"),
        Option("--cwd", "DIR", "cwd", TEXT, "the lane's folder (default: yours)"),
        switch("--worktree", "worktree", "work in a copy of the repository, to merge with apply", "--no-worktree"),
        liftable(Option("--prepare", "CMD", "prepare", TEXT, "a bash command to run before pi, such as uv sync")),
        liftable(Option("--check", "CMD", "check", TEXT, "a bash command that must pass; its stdin is the answer")),
        switch("--keep-background", "keep_background", "spare its servers if it completes", "--no-keep-background"),
    ),
    "limits for each lane": (
        Option("--deadline", "TIME", "deadline_sec", whole(1, parse=parse_time), "for all its steps (default: 15m)"),
        Option(
            "--grace",
            "TIME",
            "checkpoint_grace_sec",
            whole(0, parse=parse_time),
            "the deadline's last part, kept for a checkpoint (default: a tenth, at most 45s)",
        ),
        liftable(Option("--max-turns", "N", "max_turns", whole(1), "model replies before it stops (default: none)")),
        liftable(Option("--max-cost", "USD", "max_cost", AMOUNT, "dollars before it stops (default: none)")),
    ),
}
LANE_OPTIONS = tuple(chain(*LANE_OPTION_GROUPS.values()))
PACE_OPTIONS = (
    liftable(Option("--jobs", "N", "jobs", whole(1), "lanes at work at once (default: all, or 4 with --budget)")),
    liftable(Option("--budget", "USD", "budget", AMOUNT, "dollars for the whole wave (default: none)")),
)
COMMAND_FIELDS = [option.field for option in LANE_OPTIONS if option.value == "CMD"]  # run only from one's own wave
LANE_OPTION_RULES = {option.field: option.rule for option in LANE_OPTIONS}
PACE_RULES = {option.field: option.rule for option in PACE_OPTIONS}

SPEC_RULES = {"wave": STRING, "work_dir": TEXT, "lanes": LANES, **PACE_RULES}
SPEC_LANE_RULES = {"name": STRING, "brief": STRING, "brief_path": TEXT, **LANE_OPTION_RULES}


class Config(NamedTuple):
    """The settings of CONFIG_FILE."""

    work_dir: str = DEFAULT_WORK_DIR
    worktree_dir: str = ""
    deadline_sec: int = 900
    kill_grace_ms: int = 5000
    poll_ms: int = 2000
    pi_bin: str = "pi"
    timeout_bin: str = "timeout"  # only accepted: the extension that shares the file reads it


CONFIG_RULES = {
    "work_dir": TEXT,
    "deadline_sec": whole(1),
    "kill_grace_ms": whole(100),
    "poll_ms": whole(100),
    "pi_bin": TEXT,
    "timeout_bin": TEXT,
    "worktree_dir": TEXT,
}
# A cloned repository must not be able to choose a program, or a place for copies of the user's secrets.
PROJECT_CONFIG_RULES = CONFIG_RULES | {
    "pi_bin": matching("a bare program name here (give a path with --pi-bin)", r"[\w.+@-]+"),
    "worktree_dir": Rule("in your own config, in pi's agent directory", lambda _: False),
}


class Arguments(NamedTuple):
    """A command line, parsed and checked."""

    words: list[str]
    settings: Settings  # from LANE_OPTIONS
    pace: Settings  # from PACE_OPTIONS
    work_dir: str | None = None
    pi_bin: str | None = None
    spec: str | None = None
    each: str | None = None
    wait: int | None = None
    json: bool = False
    any: bool = False
    all: bool = False
    line: bool = False
    watch: bool = False
    host: bool = False
    follow: bool = False
    print: bool = False
    undo: bool = False
    no_check: bool = False
    allow_conflicts: bool = False
    force: bool = False
    remove: bool = False

    @property
    def config_flags(self) -> Settings:
        return without_nulls({"work_dir": self.work_dir, "pi_bin": self.pi_bin})


class Call(NamedTuple):
    """One call of pmd."""

    args: Arguments
    config: Config
    home: WorkDir
    faults: Faults  # found so far. A command that starts lanes reports these together with its own.


class Role(NamedTuple):
    """The settings of ROLES_FILE for one kind of `delegate`."""

    model: str
    thinking: str
    timeout_seconds: int
    checkpoint_grace_seconds: int
    max_turns: int


ROLES = {
    "mechanic": Role("openai-codex/gpt-5.6-luna", "max", 300, 30, 20),
    "engineer": Role("openai-codex/gpt-5.6-terra", "max", 900, 45, 30),
}
ROLE_RULES = {
    "model": matching("provider/model or inherit", r"inherit|[\w.@-]+/[!-~]+"),
    "thinking": THINKING,
    "timeout_seconds": whole(1),
    "checkpoint_grace_seconds": whole(1),
    "max_turns": whole(1),
}

# pmd's own files are checked too, since they may be damaged or come with a cloned repository.
WAVE_RULES = {"id": HEX, "pi_bin": TEXT, "kill_grace_ms": whole(100), **PACE_RULES}
OWNER_RULES = {
    "pid": whole(0, 2**31 - 1),
    "started_at": MOMENT,
    **dict.fromkeys(("host", "session_id", "machine", "pid_space"), STRING),
}
LANE_RULES = LANE_OPTION_RULES | {
    "name": NAME,
    "tools": STRING,
    "title": STRING,
    "shared_bytes": whole(0),
    "item": TEXT,
    "resumes": matching("WAVE/LANE", f"{KEBAB}/{KEBAB}"),
    "role": one_of(*ROLES),
    "proven_model": SWITCH,
    "trusted": SWITCH,
}
SITE_RULES = {
    "repo": TEXT,
    "path": matching("a worktree of pmd's", r"(?s)/.*-[0-9a-f]{16}/[a-z0-9-]+/[^/\0]+"),
    "branch": STRING,
    "stem": matching("a lane's stem", KEBAB),  # format 1 has this in place of a path
}
RECORD_RULES = {
    "step": member_of(Step),
    "step_to_seal": member_of(Step),
    "stop": member_of(Stop),
    "rejection": member_of(Rejection),
    "pid": whole(0, 2**31 - 1),
    "code": whole(-255, 255),
    "leftovers": whole(0),
    "start": HEX,
    "result_before_check": HEX,
    "undone_by_check": NAMES,
    "successor": NAME,
    "check": TEXT,
    **dict.fromkeys(("step_at", "started_at", "ended_at"), MOMENT),
    **dict.fromkeys(("lstart", "fault", "output", "prepare_failure", "check_signature"), STRING),
    **dict.fromkeys(("rejection_detail", "rejected_on", "successor_id"), STRING),
    **dict.fromkeys(("changed_under_it", "conflicts", "unresolved", "prepared", "strays", "green_trees"), NAMES),
    **dict.fromkeys(("checked", "orphaned", "carries_work", "moved", "partial"), SWITCH),
    **dict.fromkeys(("rechecked", "passed_over", "undone", "continued"), SWITCH),
}


def require(name: str, value: Any, rule: Rule) -> Any:
    """A value, if it keeps its rule."""
    if not rule.accepts(value):
        raise Refusal(f"{name} must be {rule.wants}, not {json.dumps(value)[:80]}")
    return rule.load(value) if rule.load else value


def users_fields(where: str, values: Any, rules: Rules) -> Settings:
    """The fields in a JSON object that a user wrote, or a refusal with all of its faults."""
    field_of = {camel(field): field for field in rules}
    fields = {}
    faults = Faults()
    for key, value in require(where, values, OBJECT).items():
        with faults.gather(where):
            if key not in field_of:
                raise Refusal(f"unknown key {key!r}; use one of {', '.join(field_of)}")
            fields[field_of[key]] = require(key, value, rules[field_of[key]])

    faults.refuse()
    return fields


def stored_fields(values: Any, rules: Rules) -> Settings:
    """The fields in a JSON object that pmd wrote. Nulls and unknown keys are passed over."""
    fields = {}
    for field, rule in rules.items():
        value = values.get(camel(field))
        if value is not None:
            fields[field] = require(camel(field), value, rule)
    return fields


def tool_pattern(entry: str) -> str:
    """An entry of --tools as a regular expression, for Python and for JavaScript."""
    return "^" + ".*".join(map(re.escape, entry.split("*"))) + "$"


def split_tools(tools: str | list[str]) -> list[str]:
    text = tools if isinstance(tools, str) else ",".join(tools)
    return unique(entry.strip() for entry in text.split(",") if entry.strip())


def reaches_mcp(tools: list[str]) -> bool:
    return "codemode" in tools or "tool_search" in tools


def tool_faults(tools: list[str]) -> Iterator[str]:
    unnamed = [tool for tool in ("bash", "edit", "write") if tool not in tools]
    for entry in tools:
        if entry[0] in "+-":
            yield f"tools has {entry!r}, but is a plain allowlist: name each tool without + or -"
        elif not re.fullmatch(r"[\w*.:/-]+", entry) or entry.count("*") > 8:
            yield f"tools has {entry!r}; give names without quotes, with commas between them"
        elif granted := [tool for tool in unnamed if re.match(tool_pattern(entry), tool)]:
            yield f"the tools pattern {entry!r} would grant {', '.join(granted)}; name or avoid them"


def lane_faults(lane: Lane) -> Iterator[str]:
    """What is wrong with a lane's options when they are taken together."""
    tools = split_tools(lane.tools)
    yield from tool_faults(tools)
    if not tools and not lane.role:
        yield f"tools is empty; name some, or leave it out to get {DEFAULT_TOOLS}"

    names_mcp = any(tool.startswith("mcp__") for tool in tools)
    if (lane.mcp or names_mcp) and not reaches_mcp(tools):
        yield "the lane could not reach MCP tools; add codemode or tool_search to its tools"
    elif names_mcp and not lane.mcp:
        yield "tools names an MCP tool, but MCP is off; drop one or the other"

    if lane.checkpoint_grace_sec >= lane.deadline_sec:
        yield f"the grace must be below the deadline of {lane.deadline_sec} s; lower --grace"


def plan_lane(name: str, settings: Settings, config: Config, environment: Mapping[str, str]) -> Lane:
    """A lane with these settings, and the defaults for the rest. Some defaults depend on other settings."""
    chosen = without_nulls(settings)
    tools = split_tools(chosen.pop("tools", DEFAULT_TOOLS))
    deadline = chosen.get("deadline_sec", config.deadline_sec)
    grace = min(deadline // 10, 45)
    lane = Lane(name, ".", deadline, grace, ",".join(tools), mcp=reaches_mcp(tools))
    return with_callers_model(lane._replace(**chosen), environment)


def with_callers_model(lane: Lane, environment: Mapping[str, str]) -> Lane:
    """Resolve `--model inherit`, from what pi exports to its bash tool."""
    provider = environment.get("PI_PROVIDER")
    model = environment.get("PI_MODEL")
    callers = f"{provider}/{model}"
    if lane.model == callers:
        return lane._replace(proven_model=True)
    if lane.model != "inherit":
        return lane

    if not (provider and model):
        source = f" (also in {ROLES_FILE})" if lane.role else ""
        raise Refusal(f"the model inherit{source} works only from pi's bash tool; give --model provider/model")
    thinking = lane.thinking or environment.get("PI_REASONING_LEVEL")
    if not THINKING.accepts(thinking):
        thinking = None
    return lane._replace(model=callers, thinking=thinking, proven_model=True)


def inherited_settings(source: Lane, overrides: Settings) -> Settings:
    """The settings of a lane that continues another: its source's, unless they are overridden."""
    kept = {*LANE_OPTION_RULES, "role", "item", "proven_model"} - {"from_"}
    settings = {field: getattr(source, field) for field in kept}
    settings["cwd"] = source.origin

    # Each of these was worked out from another setting, and goes with it.
    follows = {"checkpoint_grace_sec": "deadline_sec", "mcp": "tools", "proven_model": "model"}
    for field, leader in follows.items():
        if leader in overrides:
            del settings[field]
    return settings | overrides


def role_settings(name: str, chosen: Settings, flags: Settings) -> Settings:
    """A role's defaults, the user's choices for it and the flags, as a lane's settings."""
    role = ROLES[name]._replace(**chosen)
    grace = role.checkpoint_grace_seconds
    if grace >= role.timeout_seconds:
        raise Refusal(f"{name}: checkpointGraceSeconds ({grace}) must be below timeoutSeconds; set a lower one")

    settings = {"role": name, "model": role.model, "deadline_sec": role.timeout_seconds, "max_turns": role.max_turns}
    if grace * 2 <= flags.get("deadline_sec", NEVER):  # or it would take up most of a shorter deadline
        settings["checkpoint_grace_sec"] = grace

    inherits_thinking = flags.get("model") == "inherit" or (role.model == "inherit" and "thinking" not in chosen)
    if not inherits_thinking:
        settings["thinking"] = role.thinking
    return settings | flags


def names_for(items: Sequence[str]) -> list[str]:
    """A valid lane name for each item of --each, all different. A long path keeps its end."""
    names: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for item in items:
        stem = "-".join(re.findall("[a-z0-9]+", item.lower()))[-40:].lstrip("-") or "item"
        name = stem
        while name in names:
            repeats[stem] += 1
            name = f"{stem}-{repeats[stem] + 1}"
        names[name] = None
    return list(names)


# ==== Events ==========================================================================================================

# pi writes `type` first, so a line's start tells what it is. Should that change, lines are parsed and then ignored.
UPDATE = b'{"type":"message_update"'
MESSAGE_END = b'{"type":"message_end"'
TOOL_RESULT = MESSAGE_END + b',"message":{"role":"toolResult"'
TOOL_END = b'{"type":"tool_execution_end"'
TOOL_UPDATE = b'{"type":"tool_execution_update"'
REPEATS = (b'{"type":"message_start"', b'{"type":"turn_end"', b'{"type":"agent_end"', TOOL_UPDATE)

# A provider's words for a reply that is not over. pi reports them as "stop", or as an error.
CUTOFFS = ("pause_turn", "queued", "in_progress", "model_context_window_exceeded")


def dig(value: Any, *keys: str) -> Any:
    """What lies at a path of keys in JSON of any shape, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_at(value: Any, *keys: str) -> str:
    found = dig(value, *keys)
    return found if isinstance(found, str) else ""


def number_at(value: Any, *keys: str) -> float:
    found = dig(value, *keys)
    return found if AMOUNT.accepts(found) else 0


def blocks_of(message: Any, kind: str) -> list[Json]:
    content = dig(message, "content")
    if not isinstance(content, list):
        return []
    return [block for block in content if dig(block, "type") == kind]


def text_in(blocks: Iterable[Json]) -> str:
    """A provider may split one sentence over several blocks."""
    return "".join(text_at(block, "text") for block in blocks)


def text_of(message: Any) -> str:
    return text_at(message, "content") or text_in(blocks_of(message, "text"))


def is_commentary(block: Json) -> bool:
    return '"phase":"commentary"' in text_at(block, "textSignature")


def usage_of(holder: Any) -> Usage:
    usage = dig(holder, "usage")
    return Usage(
        input=number_at(usage, "input"),
        output=number_at(usage, "output"),
        cache_read=number_at(usage, "cacheRead"),
        cache_write=number_at(usage, "cacheWrite"),
        cost=number_at(usage, "cost", "total"),
    )


def guard_note(event: Json) -> Json:
    """What the guard says in this event, if it is one of the guard's."""
    data = dig(event, "entry", "data")
    if dig(event, "entry", "customType") == "pmd-guard" and isinstance(data, dict):
        return data
    return {}


def provider_cutoff(message: Any) -> str:
    """The provider's word for it, if a reply that pi calls whole was not over."""
    if dig(message, "endTurn") is False:
        return "the provider meant to go on"
    reason = text_at(message, "rawStopReason")
    return reason if reason in CUTOFFS else ""


class ToolCall(NamedTuple):
    tool: str
    subject: str

    def __str__(self) -> str:
        return one_line(f"{self.tool}: {self.subject}", 120)

    @property
    def writes(self) -> bool:
        return self.tool in ("edit", "write")


def tool_call_of(event: Json) -> ToolCall:
    arguments = event.get("args")
    subject = joined(" ", (text_at(arguments, key) for key in ("command", "pattern", "path", "code", "query")))
    subject = subject or json.dumps(arguments or {})
    return ToolCall(text_at(event, "toolName"), subject[:4096])


class Doing(Word):
    """What pi is doing while no tool runs."""

    STARTING = "starting"
    WAITING = "waiting for the model"
    THINKING = "thinking"
    WRITING = "writing"
    RETRYING = "retry"
    COMPACTING = "compacting"
    SHUTTING_DOWN = "shutting down"


class Progress:
    """A fold over pi's events. Each `on_` method is named after the event that it takes."""

    def __init__(self) -> None:
        self.started = False
        self.briefed = False  # pi has taken its brief
        self.settled = False  # pi has nothing more to do
        self.answered = False  # its last message is a whole answer
        self.guard: Json = {}  # all that the guard has noted
        self.doing = Doing.STARTING
        self.retry = ""  # which attempt, and why

        self.heard = False  # the model has sent something
        self.in_reply = False  # a reply has begun and not ended
        self.turns = 0
        self.lost_usage = False  # a reply broke off, and its usage would have come at its end
        self.spent = Usage()
        self.streaming = Usage()  # of a reply that has not ended

        # Of the last reply.
        self.model = ""
        self.stop_reason = ""
        self.error = ""
        self.provider_cutoff = ""
        self.replied_at = 0.0
        self.endings: dict[str, str | None] = {}  # for each of its tool calls: the result, if that ends the run

        self.answers: list[str] = []
        self.reports: deque[str] = deque(maxlen=5)  # long texts that were no answer
        self.text = ""  # of the last reply that had any
        self.fragments: list[str] = []  # of a reply that has not ended
        self.interrupted_text = ""  # of the reply that the guard cut off

        self.open_calls: dict[str, ToolCall] = {}
        self.interrupted_calls: list[ToolCall] = []
        self.recent_calls: deque[str] = deque(maxlen=40)
        self.finished_calls: Counter[str] = Counter()  # by tool
        self.tool_errors = 0
        self.last_tool_error = ""
        self.written: dict[str, None] = {}  # paths, in order

    @property
    def usage(self) -> Usage:
        return total([self.spent, self.streaming])

    @property
    def limit(self) -> Outcome | None:
        """The limit at which the guard stopped the work."""
        limits = (Outcome.TIMEOUT, Outcome.TURN_LIMIT, Outcome.COST_LIMIT)
        return next((limit for limit in limits if self.guard.get("limit") == limit), None)

    @property
    def gave_final_answer(self) -> bool:
        """Whether it ended its task with an answer, and not with a checkpoint."""
        return self.answered and not self.limit

    @property
    def answer(self) -> str:
        return "\n\n".join(self.answers)

    def absorb(self, event: Json) -> None:
        handler = getattr(self, "on_" + text_at(event, "type"), None)
        if handler:
            handler(event)

    def charge(self, holder: Any) -> None:
        self.spent = total([self.spent, usage_of(holder)])

    def on_session(self, _: Json) -> None:
        self.started = True
        self.guard = {}  # an earlier boot may have been refused

    def on_turn_start(self, _: Json) -> None:
        self.settled = False
        self.answered = False
        if self.doing is not Doing.RETRYING:
            self.doing = Doing.WAITING

    def on_agent_settled(self, _: Json) -> None:
        self.settled = True
        self.doing = Doing.SHUTTING_DOWN

    def on_auto_retry_start(self, event: Json) -> None:
        attempt = f"{number_at(event, 'attempt')}/{number_at(event, 'maxAttempts')}"
        self.retry = f"{attempt}: {one_line(text_at(event, 'errorMessage'), 80)}"
        self.doing = Doing.RETRYING

    def on_compaction_start(self, _: Json) -> None:
        self.doing = Doing.COMPACTING

    def on_compaction_end(self, event: Json) -> None:
        self.charge(event.get("result"))
        self.doing = Doing.WAITING

    def on_entry_appended(self, event: Json) -> None:
        if dig(event, "entry", "type") == "usage":
            self.charge(event["entry"])

        said = guard_note(event)
        self.guard.update(said)
        if said.get("interrupted"):
            self.interrupted_calls += self.open_calls.values()
            self.open_calls.clear()

    def on_message_update(self, event: Json) -> None:
        update = event.get("assistantMessageEvent")
        kind = text_at(update, "type")
        self.heard = True
        self.in_reply = True
        self.streaming = usage_of(event)  # cumulative, and replaced when the reply ends
        self.doing = Doing.THINKING if kind.startswith("thinking") else Doing.WRITING
        if kind == "text_delta":
            self.fragments.append(text_at(update, "delta"))

    def on_message_end(self, event: Json) -> None:
        message = event.get("message")
        role = dig(message, "role")
        if role == "user":
            self.briefed = True
        elif role == "toolResult":
            self.charge(message)
        elif role == "assistant":
            self.charge(message)
            self.take_reply(message)
            self.take_text(message)

    def take_reply(self, message: Any) -> None:
        self.stop_reason = text_at(message, "stopReason")
        self.error = text_at(message, "errorMessage")
        self.provider_cutoff = provider_cutoff(message)
        self.replied_at = (number_at(message, "timestamp") + number_at(message, "durationMs")) / 1000
        self.endings = dict.fromkeys(text_at(call, "id") for call in blocks_of(message, "toolCall"))

        self.in_reply = False
        self.streaming = Usage()
        self.fragments = []
        self.doing = Doing.WAITING

        if self.stop_reason in ("error", "aborted"):
            self.take_broken_reply(message)
            return
        self.heard = True
        self.turns += 1
        model = text_at(message, "responseModel") or text_at(message, "model")
        self.model = one_line(f"{text_at(message, 'provider')}/{model}", 100)

    def take_broken_reply(self, message: Any) -> None:
        if dig(message, "content"):
            self.heard = True
            self.lost_usage = True
        if self.guard.get("interrupted") and not self.limit:
            self.interrupted_text = text_of(message)

    def take_text(self, message: Any) -> None:
        """Sort a reply's text into an answer, and the rest."""
        text = text_of(message)
        if text.strip():
            self.text = text

        blocks = blocks_of(message, "text")
        commentary = text_in(block for block in blocks if is_commentary(block))
        final = text_in(block for block in blocks if not is_commentary(block)) if commentary else text
        is_whole = self.stop_reason == "stop" and not self.provider_cutoff and not self.endings
        self.answered = is_whole and bool(final.strip())
        if self.answered:
            self.answers.append(final)

        rest = commentary if self.answered else text
        if len(rest) >= 200 and self.stop_reason != "error":
            self.reports.append(rest)

    def on_tool_execution_start(self, event: Json) -> None:
        self.open_calls[text_at(event, "toolCallId")] = tool_call_of(event)

    def on_tool_execution_end(self, event: Json) -> None:
        key = text_at(event, "toolCallId")
        result = event.get("result")
        call = self.open_calls.pop(key, None)
        if call is None:
            return
        if event.get("isError"):
            self.take_tool_error(call, text_of(result) or "failed")
            return

        self.finished_calls[call.tool] += 1
        self.recent_calls.append(str(call))
        if call.writes:
            self.written[call.subject] = None
        if key in self.endings and dig(result, "terminate"):
            self.take_ending(key, result)

    def take_tool_error(self, call: ToolCall, error: str) -> None:
        if error == BLOCKED:
            return
        self.finished_calls[call.tool] += 1
        self.recent_calls.append(f"{call} (failed)")
        self.tool_errors += 1
        culprit = str(call) if call.writes else call.tool
        self.last_tool_error = f"{culprit}: {one_line(error, 100)}"

    def take_ending(self, key: str, result: Any) -> None:
        """A tool can end the run with its result. That is the answer, once all calls of the reply have done so."""
        details = dig(result, "details")
        shown = json.dumps(details, ensure_ascii=False) if details else None
        self.endings[key] = joined("\n", [text_of(result), shown])
        self.answered = all(self.endings.values())
        if self.answered:
            self.answers += filter(None, self.endings.values())


def parse_line(line: bytes) -> Json:
    """A line's JSON object, or an empty one for junk."""
    try:
        value = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def parse_tool_end(line: bytes) -> Json:
    """Parse the end of a tool call. Tool results are most of a lane's events, so a long one is cut to its start."""
    is_built_in = re.search(rb'"toolName":"(read|bash|grep|find|ls)"', line[:300])
    keys = line[-200:] if is_built_in else line  # only a hook can make a built-in tool end the run, with a last key
    success = line.rfind(b',"isError":false', -100)
    if len(line) <= 2000 or success < 0 or b'"terminate":' in keys:
        return parse_line(line)

    start = re.match(rb'.{0,400}?"text":"(?:[^"\\]|\\u....|\\.){0,200}', line)
    shortened = parse_line(start[0] + b'"}]}' + line[success:]) if start else {}
    return shortened or parse_line(line)


def is_repeat(line: bytes) -> bool:
    """Whether a line says nothing that others do not. A tool's result is news only if it has usage, near its end."""
    if line.startswith(TOOL_RESULT):
        return b',"isError":' in line[-100:] and b'"usage":' not in line[-2000:]
    return line.startswith(REPEATS)


def parse_lines(lines: Iterable[bytes], every_delta: bool) -> Iterator[Json]:
    """The events that matter. Deltas matter only until their message's end repeats them."""
    deltas: deque[bytes] = deque(maxlen=None if every_delta else 1)

    # A line that starts with UPDATE sorts between these two, so a run of deltas is passed without a Python loop.
    position_of = partial(bisect, [UPDATE, UPDATE + b"\xff"])
    for position, run_of_lines in groupby(lines, key=position_of):
        if position == 1:
            deltas.extend(run_of_lines)
            continue
        for line in run_of_lines:
            if is_repeat(line):
                continue
            if not line.startswith(MESSAGE_END):
                yield from map(parse_line, deltas)
            deltas.clear()
            yield parse_tool_end(line) if line.startswith(TOOL_END) else parse_line(line)

    yield from map(parse_line, deltas)


class Scanner:
    """Folds blocks of pi's output into a Progress.

    One line can be hundreds of megabytes. Unless the scan is `verbatim`, the strings in such a line are cut short
    while it is read, so that a supervisor or `status` stays small.
    """

    PIECE = 1 << 16
    LONG_STRING = rb'("(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\.){0,2000})[^"\\]*(?:\\.[^"\\]*)*("|\\?\Z)'  # its start, and end

    def __init__(self, verbatim: bool = False) -> None:
        self.verbatim = verbatim
        self.progress = Progress()
        self.listener: Callable[[Json], None] = lambda _: None
        self.offset = 0
        self.torn = bytearray()  # the start of a line whose end is yet to come
        self.allowance = 0  # the size at which that is next shortened; 0 until it outgrows a block

    def scan(self, blocks: Iterable[bytes]) -> Progress:
        lines = chain.from_iterable(map(self.whole_lines, blocks))
        for event in parse_lines(lines, self.verbatim):
            self.progress.absorb(event)
            self.listener(event)
        return self.progress

    def whole_lines(self, block: bytes) -> list[bytes]:
        self.offset += len(block)
        lines = io.BytesIO(block).readlines()
        tail = lines.pop() if lines and not block.endswith(b"\n") else b""
        if not lines:
            self.extend_long_line(tail)
            return []

        lines[0] = bytes(self.torn) + lines[0]
        self.torn = bytearray(tail)
        self.allowance = 0
        return lines

    def extend_long_line(self, more: bytes) -> None:
        if not self.allowance:
            more = bytes(self.torn) + more
            self.torn = bytearray()
            self.allowance = self.PIECE

        for start in range(0, len(more), self.PIECE):  # in pieces, since the pattern's memory grows with its input
            if not self.torn.startswith(REPEATS):
                self.torn += more[start : start + self.PIECE]
            if len(self.torn) > self.allowance and not self.verbatim:
                self.torn = bytearray(re.sub(self.LONG_STRING, rb"\1\2", bytes(self.torn)))
                self.allowance = max(2 * len(self.torn), self.PIECE)


# ==== Outcomes ========================================================================================================

# pi checks these before it loads the guard, and says so only on stderr.
PI_REFUSALS = r'Model ".*" (not found|is ambiguous)|Unknown provider|No (API key|models? )|Failed to load ext'
REVOKED_LOGIN = r"(?s)OAuth refresh failed.*(invalid_grant|\b40[013]\b)"
UNKNOWN_MODEL = r'Model ".*" not found|Unknown provider|No models? '
CONTEXT_OVERFLOW = r"(?i)context[ _](size|length|window)|prompt is too long"
RATE_LIMITED = r"(?i)\b429\b|rate.?limit"


class Verdict(NamedTuple):
    state: State
    outcome: Outcome | None = None
    error: str | None = None  # why it is suspect
    cause: Cause | None = None


class Status(NamedTuple):
    """All that is known of a lane at one moment."""

    wave: Wave
    lane: Lane
    progress: Progress
    record: Record
    alive: bool = False
    err_tail: str = ""
    age: float | None = None  # of the last event, in seconds
    now: float = 0

    @property
    def verdict(self) -> Verdict:
        return verdict(self)

    @property
    def outcome(self) -> Outcome | None:
        return self.verdict.outcome

    @property
    def suspect(self) -> bool:
        return self.outcome is not Outcome.COMPLETED

    @property
    def only_left_conflicts(self) -> bool:
        """Whether it would have completed, but for conflicts that it has not resolved."""
        return self.outcome is Outcome.INCOMPLETE and self.progress.answered

    @property
    def needs_resume(self) -> bool:
        """Whether it has ended with more to do, which is what `resume` is for."""
        return not self.alive and (self.suspect or bool(self.record.rejection))

    @property
    def usage_is_partial(self) -> bool:
        """Whether a reply broke off before its usage was known."""
        return self.progress.lost_usage or (self.progress.in_reply and not self.alive)

    @property
    def overdue(self) -> bool:
        deadline = (self.record.started_at or NEVER) + self.lane.deadline_sec
        return self.alive and self.record.step is not Step.QUEUE and self.now > deadline


def verdict(status: Status) -> Verdict:
    """A lane's state and outcome. The first judge to answer decides.

    A whole answer outranks how pi ended, but not a command that failed. A stop outranks what pi last said.
    """
    progress = status.progress
    if status.alive:
        state = State.RUNNING if progress.started else State.STARTING
        return Verdict(state, error=one_line(progress.error, 500) or None)
    return judge_answer(status) or judge_stop(status) or judge_last_reply(status) or judge_breakdown(status)


def judge_answer(status: Status) -> Verdict | None:
    record = status.record
    if not status.progress.answered:
        return None
    if status.progress.limit:
        return limit_reached(status, status.progress.limit)
    if record.step_to_seal and record.step:  # format 1 has no steps, and is sealed when it is first read
        error = f"its work is not committed yet: {record.fault or 'collect does that'}"
        return Verdict(State.FAILED, Outcome.PROCESS_ERROR, error, Cause.CRASHED)

    has_failed_command = record.stop and record.stop.is_failed_command
    if has_failed_command or (status.lane.check and not record.checked):
        return None
    if record.unresolved:
        return Verdict(State.SETTLED, Outcome.INCOMPLETE, f"it left conflicts in {listing(record.unresolved)}")
    return Verdict(State.SETTLED, Outcome.COMPLETED)


def judge_stop(status: Status) -> Verdict | None:
    record = status.record
    if record.stop is Stop.CHECK:
        return Verdict(State.SETTLED, Outcome.CHECK_FAILED, f"--check {record.fault}")
    if record.stop is Stop.KILLED:
        return Verdict(State.FAILED, Outcome.ABORTED, "killed", Cause.KILLED)

    problem = misconfiguration(status)
    if problem:
        return Verdict(State.FAILED, Outcome.CONFIGURATION_ERROR, problem, Cause.SPAWN)

    if record.stop is Stop.DEADLINE or status.progress.guard.get("expired"):  # format 1's guard kept the deadline
        error = f"ended by its deadline of {status.lane.deadline_sec} s"
        if was_never_answered(status.progress):
            error += "; the model never answered. If its server takes few requests at once, use --jobs"
        return Verdict(State.FAILED, Outcome.TIMEOUT, error, Cause.DEADLINE)
    if record.stop is Stop.BUDGET:
        return limit_reached(status, Outcome.COST_LIMIT)
    return None


def judge_last_reply(status: Status) -> Verdict | None:
    """For a pi that came to rest without an answer."""
    progress = status.progress
    if not progress.settled or progress.answered:
        return None
    if progress.limit:
        return limit_reached(status, progress.limit)

    is_error = progress.stop_reason == "error" and not progress.provider_cutoff
    why = one_line(progress.error, 500) if is_error else why_incomplete(progress)
    if is_context_full(progress):
        why = f"the model's context is full: {why}. Resume with a --model that has a larger one, or shorten the brief"
    return Verdict(State.SETTLED, Outcome.MODEL_ERROR if is_error else Outcome.INCOMPLETE, why)


def why_incomplete(progress: Progress) -> str:
    if not progress.provider_cutoff and progress.stop_reason in ("stop", ""):
        return "the answer is empty"

    why = f"the last message was cut short ({progress.provider_cutoff or progress.stop_reason})"
    if progress.stop_reason == "length" and progress.guard.get("cutBy") == "maxTokens":
        why += f" at the model's maxTokens of {number_at(progress.guard, 'tokens')}; resume lets it go on"
    return why


def is_context_full(progress: Progress) -> bool:
    if progress.stop_reason == "length":
        return progress.guard.get("cutBy") == "contextWindow"
    if progress.provider_cutoff == "model_context_window_exceeded":
        return True
    return progress.stop_reason == "error" and bool(re.search(CONTEXT_OVERFLOW, progress.error))


def was_never_answered(progress: Progress) -> bool:
    return progress.briefed and not progress.heard and not progress.error


def may_lack_provider(status: Status) -> bool:
    """Whether --no-extensions may be why pi did not know the lane's model."""
    if not status.lane.no_extensions or status.progress.briefed:
        return False
    refused = status.progress.guard.get("refused")
    return refused in ("model", "login") if refused else bool(re.search(UNKNOWN_MODEL, status.err_tail))


def judge_breakdown(status: Status) -> Verdict:
    record = status.record
    could_not_run = record.code in (126, 127) and not status.progress.started
    cause = Cause.SPAWN if record.pid is None or could_not_run else Cause.CRASHED
    return Verdict(State.FAILED, Outcome.PROCESS_ERROR, record.fault or breakdown(status), cause)


def breakdown(status: Status) -> str:
    code = status.record.code
    if status.record.pid is None:
        return "the lane never started: its dispatch or its supervisor was cut off, or the disk was full"
    if status.progress.answered:
        return "its supervisor died before the check was done"
    if code is None:
        return "its supervisor died"

    ending = f"died of signal {-code}" if code < 0 else f"exited with {code}"
    return one_line(f"pi {ending} before it answered. {status.err_tail[-250:]}", 300)


def limit_reached(status: Status, limit: Outcome) -> Verdict:
    lane = status.lane
    if limit is Outcome.TIMEOUT:
        error = f"stopped to leave time for a checkpoint before its deadline of {lane.deadline_sec} s"
    elif limit is Outcome.TURN_LIMIT:
        error = f"stopped at its limit of {count(lane.max_turns or 0, 'turn')}"
    elif status.progress.spent.cost >= (lane.max_cost or NEVER):
        error = f"stopped at its limit of ${lane.max_cost}"
    else:
        error = "the wave's budget is spent"
    return Verdict(State.SETTLED, limit, error)


def misconfiguration(status: Status) -> str | None:
    """Why a lane could not start as it was asked to, if that is so."""
    record = status.record
    progress = status.progress
    if record.stop is Stop.PREPARE:
        return f"--prepare {record.fault}: {' '.join(record.output.split())[-300:]}"
    if re.match(REVOKED_LOGIN, progress.error):
        return f"the login was revoked; run /login in pi ({one_line(progress.error, 200)})"
    if progress.guard.get("refused"):
        problem = guards_refusal(status)
    elif not progress.briefed and re.search(PI_REFUSALS, status.err_tail):
        problem = pis_refusal(status)
    else:
        return None

    if may_lack_provider(status):
        problem += ". If an extension provides it, --no-extensions hides it; resume with --extensions"
    return problem


def pis_refusal(status: Status) -> str:
    complaint = one_line(status.err_tail, 300)
    if status.lane.site and "Failed to load ext" in status.err_tail:
        return f"{complaint}. If it needs the project's dependencies, install them with --prepare"
    return complaint + role_advice(status.lane)


def guards_refusal(status: Status) -> str:
    name = one_line(text_at(status.progress.guard, "name"), 300)
    advice = role_advice(status.lane)
    messages = {
        "tool": f"unknown tool {name}; correct --tools, or load the extension or MCP server that has it",
        "settings": f"pi cannot read {name}; mend that file, or remove a .lock left beside it",
        "price": f"{name} has no price, so no cost limit can be kept; use --max-turns, with --max-cost none "
        "and --budget none, or give it a cost in models.json",
        "model": f"unknown model {name}; see pi --list-models, and choose one with --model{advice}",
        "login": f"no login for {name}; run /login in pi, or choose another --model{advice}",
    }
    return messages.get(text_at(status.progress.guard, "refused"), "the guard refused to start it")


def role_advice(lane: Lane) -> str:
    if not lane.role:
        return ""
    return f". Set the {lane.role}'s model in {ROLES_FILE}, or pass --model inherit (from pi) or --model NAME"


def exit_code(statuses: Sequence[Status]) -> Exit:
    if not statuses or any(status.alive for status in statuses):
        return Exit.RUNNING
    if any(status.suspect for status in statuses):
        return Exit.SUSPECT
    return Exit.DONE


# ==== Reports =========================================================================================================

PRINT_BUDGET = 48_000  # in `weight`: at most 24,000 characters, and within the 50 KB and 2,000 lines that pi keeps
WIDE = 8  # beyond this many lanes, a report leaves out the detail


def printable(text: str) -> str:
    """Text with nothing left in it that a terminal would obey, or that could start a line unseen."""
    if text.replace("\n", "").isprintable():
        return text
    unsafe = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(unsafe, "\ufffd", text.replace("\r\n", "\n"))


def quoted(text: str, bar: str = "| ") -> str:
    """A lane's or a command's text, marked so that none of its lines can pass for pmd's."""
    return bar + text.rstrip("\n").replace("\n", "\n" + bar)


def last_lines(text: str, most: int = 25) -> str:
    return "\n".join(text.rstrip().split("\n")[-most:])


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("m", 60), ("h", 3600)):
        if seconds < 100 * size:
            return f"{max(0, int(seconds // size))}{unit}"
    return f"{int(seconds // 86400)}d"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows as a table. A column that is empty throughout takes no room."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths) if width]
        lines.append("  ".join(cells).rstrip())
    return lines


# ---- Figures


def usage_in(statuses: Iterable[Status]) -> Usage:
    return total(status.progress.usage for status in statuses)


def as_figure(text: str, statuses: Iterable[Status]) -> str:
    return f"at least {text}" if any(status.usage_is_partial for status in statuses) else text


def tokens_text(statuses: Sequence[Status]) -> str:
    tokens = usage_in(statuses).tokens
    text = f"{tokens / 1e6:.1f}M tok" if tokens >= 1e6 else f"{tokens / 1e3:.1f}k tok"
    return as_figure(text, statuses)


def cost_text(statuses: Sequence[Status]) -> str:
    return as_figure(f"${usage_in(statuses).cost:.3f}", statuses)


def cached_text(statuses: Sequence[Status]) -> str | None:
    """The share of the input that the provider took from its cache."""
    usage = usage_in(statuses)
    sent = usage.tokens - usage.output
    return f"{usage.cache_read / sent:.0%} cached" if sent else None


def usage_json(statuses: Sequence[Status]) -> Json:
    usage = usage_in(statuses)
    figures = camel_keys(usage._replace(cost=round(usage.cost, 10))._asdict())
    if any(status.usage_is_partial for status in statuses):
        figures["partial"] = True
    return figures


def tally(words: Iterable[str]) -> str:
    """Such as "2 running · 1 completed". What still runs comes first."""
    counts = Counter(words)
    ranked = sorted(counts, key=lambda word: word != State.RUNNING)
    return " · ".join(f"{counts[word]} {word}" for word in ranked)


def outcomes_text(statuses: Iterable[Status]) -> str:
    return tally(status.outcome or State.RUNNING for status in statuses)


def models_of(statuses: Iterable[Status]) -> list[str]:
    return sorted({status.progress.model for status in statuses} - {""})


def totals_line(wave: Wave, statuses: Sequence[Status], branch: str | None = None) -> str:
    """`branch` is the wave's, if the checkout is now on another."""
    models = models_of(statuses)
    model = models[0] if len(models) == 1 else None
    parts = [outcomes_text(statuses), model, tokens_text(statuses), cached_text(statuses), cost_text(statuses)]
    if branch:
        parts.append(f"for branch {branch}, which you are not on")
    return f"{wave.name}: {joined(' · ', parts)}"


# ---- `status`


class Line(NamedTuple):
    """A line of a status. On a terminal, the word after the lane's name is coloured."""

    text: str
    status: Status | None = None


def activity(status: Status) -> str | None:
    """What a living lane is doing, and for how long."""
    if not status.alive:
        return None

    lane = status.lane
    progress = status.progress
    record = status.record
    steps = {
        Step.QUEUE: "waiting for a slot",
        Step.WORKTREE: "making the worktree",
        Step.PREPARE: f"prepare: {lane.prepare}",
        Step.SEAL: "committing its work",
        Step.CHECK: f"check: {lane.check}",
    }
    elapsed = status.now - (record.step_at or record.started_at or status.now)
    if record.step in steps:
        doing = steps[record.step]
    elif progress.open_calls:
        doing = "; ".join(map(str, progress.open_calls.values()))
        elapsed = status.now - progress.replied_at
    else:
        doing = f"retry {progress.retry}" if progress.doing is Doing.RETRYING else progress.doing
        elapsed = elapsed if status.age is None else status.age
    return f"{one_line(doing, 120)} ({duration(elapsed)})"


def tool_errors_text(progress: Progress) -> str | None:
    if not progress.tool_errors:
        return None
    return f"{count(progress.tool_errors, 'tool error')} ({progress.last_tool_error})"


def sequel_text(record: Record) -> str | None:
    """What has become of a lane since it ended."""
    if record.successor:
        return f"resumed as {record.successor}"
    if record.rejection:
        return f"apply left it out ({record.rejection})"
    return None


def remarks(status: Status) -> str:
    """What a lane is doing or why it failed, and all else that its caller should notice."""
    notes = [activity(status) or status.verdict.error, sequel_text(status.record), tool_errors_text(status.progress)]
    if status.overdue:
        notes.insert(0, "overdue")
    if status.record.leftovers:
        notes.append(f"pmd ended {count(status.record.leftovers, 'background job')}")
    if status.err_tail and status.verdict.cause not in (Cause.SPAWN, Cause.CRASHED):  # whose errors quote it
        notes.append("stderr: " + one_line(status.err_tail[-160:], 160))
    return joined("; ", notes)


def alike(statuses: Sequence[Status]) -> list[list[Status]]:
    """Group the lanes that failed in the same way before they did any work, or that wait in a wide wave."""
    groups: dict[object, list[Status]] = defaultdict(list)
    for status in statuses:
        error = status.verdict.error or ""
        if status.outcome is Outcome.MODEL_ERROR:  # its status code tells ways apart, but its ids and figures do not
            error = error[:4] + re.sub(r"\w*\d\w*", "", error)

        queued = status.alive and status.record.step is Step.QUEUE and len(statuses) > WIDE
        failed_idle = not status.alive and not status.progress.heard
        if queued or failed_idle:
            groups[status.outcome, error, status.record.successor].append(status)
        else:
            groups[status.lane.name].append(status)
    return list(groups.values())


def shared_line(group: Sequence[Status]) -> str:
    names = listing([status.lane.name for status in group], most=40)
    return f"{names}: {len(group)} {group[0].outcome or State.STARTING} · {remarks(group[0])}"


def status_word(status: Status) -> str:
    return status.outcome or status.verdict.state


def status_cells(status: Status, with_model: bool, narrow: bool) -> list[str]:
    """The columns of a lane's row. On a narrow screen, only those that say what it is doing."""
    lane = status.lane
    if narrow:
        return [lane.name, status_word(status), remarks(status)]
    return [
        lane.name,
        status_word(status),
        count(status.progress.turns, "turn"),
        cost_text([status]),
        status.progress.model if with_model else "",
        one_line(lane.item or lane.title, 40),
        remarks(status),
    ]


def status_lines(wave: Wave, statuses: Sequence[Status], narrow: bool = False, branch: str | None = None) -> list[Line]:
    """A row for each lane, and the totals."""
    groups = alike(statuses)
    singles = [group[0] for group in groups if len(group) == 1]
    with_model = len(models_of(statuses)) > 1
    rows = aligned([status_cells(status, with_model, narrow) for status in singles])

    lines = [Line(row, status) for row, status in zip(rows, singles)]
    lines += [Line(shared_line(group)) for group in groups if len(group) > 1]
    lines.append(Line(totals_line(wave, statuses, branch)))
    return lines


def lane_json(lane: Lane, fields: Json) -> Json:
    worktree = lane.site.path if lane.site else None
    return {"name": lane.name, **fields, **without_nulls({"item": lane.item, "worktree": worktree})}


def lane_paths(lane: Lane) -> Json:
    return {"briefPath": lane.path(BRIEF), "eventsPath": lane.path(EVENTS), "errPath": lane.path(ERR)}


def spawn_error(status: Status) -> str | None:
    never_spawned = status.verdict.cause is Cause.SPAWN and status.record.pid is None
    return status.verdict.error if never_spawned else None


def lane_status_json(status: Status) -> Json:
    judged = status.verdict
    progress = status.progress
    fields = {
        "title": status.lane.title,
        "pid": status.record.pid,
        "state": judged.state,
        "cause": judged.cause,
        "outcome": judged.outcome,
        "overdue": status.overdue,
        "turns": progress.turns,
        "usage": usage_json([status]),
        "stopReason": progress.stop_reason or None,
        "lastEventAgeSec": status.age,
        "model": progress.model or None,
        "activity": activity(status),
        "toolErrors": progress.tool_errors,
        "leftovers": status.record.leftovers,
        "error": judged.error,
        "spawnError": spawn_error(status),
        "errTail": status.err_tail or None,
    }
    return lane_json(status.lane, fields | without_nulls({"successor": status.record.successor}))


def status_json(wave: Wave, statuses: Sequence[Status]) -> Json:
    return {"wave": wave.name, "usage": usage_json(statuses), "lanes": list(map(lane_status_json, statuses))}


class Chores(NamedTuple):
    """The ended lanes of a wave that still wait for their caller, by name."""

    unfinished: list[str]
    uncollected: list[str]
    unapplied: list[str]


class Summary(NamedTuple):
    """A wave's row in the overview."""

    wave: Wave
    statuses: list[Status]
    chores: Chores
    branch: str | None  # if the checkout is now on another

    @property
    def needs_attention(self) -> bool:
        return any(self.chores) or exit_code(self.statuses) is Exit.RUNNING


def summary_cells(summary: Summary) -> list[str]:
    statuses = summary.statuses
    titles = unique(status.lane.title for status in statuses)
    purpose = one_line("; ".join(titles[:5]), 50)

    notes = [f"{len(names)} {chore}" for chore, names in summary.chores._asdict().items() if names]
    successors = unique(status.record.successor for status in statuses if status.record.successor)
    if successors:
        notes.append(f"resumed as {listing(successors)}")
    if summary.branch:
        notes.append(f"for branch {summary.branch}")

    age = duration(statuses[0].now - summary.wave.owner.started_at)
    return [summary.wave.name, f"{age} ago", purpose, outcomes_text(statuses), cost_text(statuses), ", ".join(notes)]


def summary_json(summary: Summary) -> Json:
    branch = without_nulls({"branch": summary.branch})
    return status_json(summary.wave, summary.statuses) | summary.chores._asdict() | branch


def overview_lines(home: WorkDir, summaries: Sequence[Summary]) -> list[str]:
    if not summaries:
        return [f"No waves in {home.path}"]

    statuses = [status for summary in summaries for status in summary.statuses]
    pending = [summary.wave.name for summary in reversed(summaries) if summary.needs_attention]
    attention = f"to attend to: {listing(pending, 5) or 'none'}"
    last = " · ".join([count(len(summaries), "wave"), tokens_text(statuses), cost_text(statuses), attention])
    if len(pending) < len(summaries):
        those = "the others" if pending else "them"
        last += f". To delete {those}: {home.command('release', '--all')}"
    return [*aligned(list(map(summary_cells, summaries))), last]


# ---- `collect`


class Change(NamedTuple):
    """A lane's result, for its report."""

    commit: str | None  # unless it changed nothing
    patch: str  # the file's path
    files: Sequence[str]
    added: int  # lines
    removed: int
    diffstat: str
    delivered: bool  # the checkout has it
    worktree: str | None  # unless a continuation has taken it over
    notes: Sequence[str]


class Collected(NamedTuple):
    status: Status
    artifact: str | None = None
    faults: Sequence[str] = ()  # why it has no artifact, or no patch
    change: Change | None = None
    text: str | None = None  # the artifact's, if it is to be printed
    earlier: str = ""  # what the lane reported before its last words

    @property
    def notes(self) -> list[str]:
        return [*self.faults, *(self.change.notes if self.change else ())]

    @property
    def changed_nothing(self) -> bool:
        return not (self.change.files if self.change else self.status.progress.written)


class Quote(NamedTuple):
    """A text in a report, which may have to be cut."""

    text: str
    source: str  # where to find it whole


def collected_json(result: Collected) -> Json:
    status = result.status
    fields = {
        "artifact": result.artifact,
        "suspect": status.suspect or bool(result.faults),
        "outcome": status.outcome,
        "stopReason": status.progress.stop_reason or None,
    }
    optional = {
        "reason": "; ".join(result.notes) or None,
        "text": result.text,
        "earlier": result.earlier or None,
        "successor": status.record.successor,
    }
    if result.change:
        optional |= {"patch": result.change.patch, "commit": result.change.commit}
    return lane_json(status.lane, fields | without_nulls(optional))


def collect_json(wave: Wave, results: Sequence[Collected]) -> Json:
    return {"wave": wave.name, "lanes": list(map(collected_json, results))}


def collect_code(results: Sequence[Collected]) -> Exit:
    code = exit_code([result.status for result in results])
    if code is Exit.DONE and any(result.faults for result in results):
        return Exit.SUSPECT
    return code


def weight(text: str) -> int:
    """What a text takes of PRINT_BUDGET: by its characters, or by its bytes and lines."""
    return max(2 * len(text), len(text.encode(errors="replace")) + 24 * (text.count("\n") + 1))


def excerpt(text: str, allowance: int, source: str) -> str:
    """A text as it is printed. A long one loses its middle, since a conclusion comes last."""
    half = allowance // 4
    if len(text) <= 2 * half:
        shown = quoted(printable(text))
        if weight(shown) <= allowance:
            return shown

    while half := half * 19 // 20:
        head = quoted(printable(text[:half]))
        tail = quoted(printable(text[-half:]))
        shown = f"{head}\n[cut; the whole text: {source}]\n{tail}"
        if weight(shown) <= allowance:
            return shown
    return ""


def heading(result: Collected, wide: bool, with_model: bool) -> str:
    status = result.status
    item = status.lane.item if status.lane.item != status.lane.name else None
    facts = [status.outcome, one_line(item or "", 200), status.progress.model if with_model else None]
    if wide:
        facts += [change_summary(result.change), *result.notes, status.verdict.error or activity(status)]
        facts.append(sequel_text(status.record))
        if result.changed_nothing:  # an error may be the reason, whatever its answer claims
            facts.append(tool_errors_text(status.progress))
    else:
        facts.append("check passed" if status.record.checked else None)
        facts += [status.wave.home.nearby(result.artifact or ""), *result.notes, remarks(status)]
    return f"== {status.lane.name}: {joined(' · ', unique(facts))}"


def change_summary(change: Change | None) -> str | None:
    if not change:
        return None
    if not change.files:
        return "no changes"
    return f"{count(len(change.files), 'file')} +{change.added} -{change.removed}"


def quotes(result: Collected, wide: bool) -> Iterator[str | Quote]:
    """What a report prints of a lane's own words, or of its check's."""
    status = result.status
    log = status.wave.command("log", status.lane.name)
    source = status.wave.home.nearby(result.artifact) if result.artifact else log
    if status.outcome is Outcome.CHECK_FAILED and status.record.output.strip():
        yield Quote(last_lines(status.record.output), source)
    elif result.text is None:
        return
    elif status.outcome is Outcome.CHECK_FAILED:
        yield from ("The check printed nothing. The lane had answered:", Quote(status.progress.answer, source))
    elif wide and status.suspect:
        yield Quote(status.progress.text or "".join(status.progress.fragments), source)
    else:
        if result.earlier:
            yield from ("Earlier, it reported:", Quote(result.earlier, log), "In the end:")
        yield Quote(result.text, source)


def change_lines(home: WorkDir, change: Change) -> Iterator[str]:
    if change.commit:
        yield change.diffstat
        yield f"Commit: {change.commit[:12]} · Patch: {home.nearby(change.patch)}"
    else:
        yield "No changes."
    if change.worktree:
        yield f"Worktree: {change.worktree}"


def file_patterns(wave: Wave, results: Sequence[Collected]) -> str:
    """Where a wide wave's files are, in one line."""
    line = f"Files: {wave.home.nearby(wave.file('-LANE.md'))}"
    patterns = set()
    for result in results:
        if result.change and result.change.worktree:
            around_name = result.change.worktree.rsplit(f"/{result.status.lane.name}/", 1)
            patterns.add("/LANE/".join(around_name))
    if patterns:
        line += f", .patch; worktrees: {listing(sorted(patterns))}"
    return line


def resume_flags(wave: Wave, statuses: Sequence[Status]) -> list[str]:
    """The flags with which `resume` will not fail as these lanes did."""
    flags = []
    if any(status.outcome is Outcome.TIMEOUT and was_never_answered(status.progress) for status in statuses):
        flags += ["--jobs", "1"]
    elif len(wave.lanes) > 1 and any(re.search(RATE_LIMITED, status.progress.error) for status in statuses):
        fewer = (wave.jobs or len(wave.lanes)) // 2
        flags += ["--jobs", str(max(1, min(4, fewer)))]

    if any(status.progress.guard.get("refused") == "price" for status in statuses):
        flags += ["--budget", "none", "--max-cost", "none"]
    elif wave.budget:
        flags += ["--budget", f"{wave.budget:g}"]

    if any(map(may_lack_provider, statuses)):
        flags.append("--extensions")
    return [*flags, "--wait"]


def next_steps(wave: Wave, results: Sequence[Collected], job: Wave) -> Iterator[str]:
    """The commands that take the job further. They name lanes only where the wave's name would mean others too."""
    is_whole_wave = len(results) == len(wave.lanes)
    current = [result for result in results if not result.status.record.successor]

    ready = {}
    for result in current:
        is_finished = not result.status.alive and not result.status.needs_resume
        if not is_finished or not result.change or result.change.delivered:
            continue
        name = result.status.lane.name
        if result.status.record.partial:
            yield f"To apply the part of {name} that can be merged: {wave.command('apply', name)}"
        else:
            ready[name] = result.change.files
    contested = [name for name, lanes in Counter(chain(*ready.values())).items() if lanes > 1]
    take_all = job.command("apply") if is_whole_wave else job.command("apply", *ready)
    if contested:
        take_one = job.command("apply", "LANE")
        yield f"Several lanes change {listing(contested, 3)}. If they are alternatives, take only one: {take_one}"
        yield f"If they belong together: {take_all}"
    elif ready:
        yield f"Apply: {take_all}"

    unfinished = [result.status for result in current if result.status.needs_resume]
    mendable = [status for status in unfinished if not is_context_full(status.progress)]
    if mendable:
        names = [] if is_whole_wave and mendable == unfinished else [status.lane.name for status in mendable]
        yield f"Resume: {wave.command('resume', *names, *resume_flags(wave, mendable))}"


def fit_quotes(parts: Sequence[str | Quote]) -> list[str]:
    """A report's lines. Short quotes stay whole, and long ones share what is left of the budget."""
    lines = {index: part for index, part in enumerate(parts) if isinstance(part, str)}
    waiting = {index: part for index, part in enumerate(parts) if isinstance(part, Quote) and part.text}
    budget = PRINT_BUDGET - sum(map(weight, lines.values()))

    for index in sorted(waiting, key=lambda index: len(waiting[index].text)):
        share = max(0, budget) // len(waiting)
        quote = waiting.pop(index)
        lines[index] = excerpt(quote.text, share, quote.source)
        budget -= weight(lines[index])
    return [lines[index] for index in sorted(lines) if lines[index]]


def collect_lines(wave: Wave, results: Sequence[Collected], job: Wave, conclusion: str) -> list[str]:
    """The report. `job` is the wave that this one resumes, or else this one; `apply` on it reaches every lane."""
    statuses = [result.status for result in results]
    result_of = {result.status.lane.name: result for result in results}
    wide = len(results) > WIDE
    with_model = len(models_of(statuses)) > 1

    parts: list[str | Quote] = []
    for group in alike(statuses):
        if len(group) > 1:
            parts.append(f"== {shared_line(group)}")
            continue
        result = result_of[group[0].lane.name]
        parts += [heading(result, wide, with_model), *quotes(result, wide)]
        if result.change and not wide:
            parts += change_lines(wave.home, result.change)

    if wide:
        parts.append(file_patterns(wave, results))
    parts += next_steps(wave, results, job)

    if exit_code(statuses) is Exit.RUNNING:
        conclusion += f". Next: {wave.command('collect', '--wait')}"
    return fit_quotes([*parts, conclusion])


def delegate_summary(status: Status) -> tuple[Json, str]:
    """The figures that `delegate` adds, as JSON and as a line."""
    lane = status.lane
    progress = status.progress
    model = progress.model or lane.model
    thinking = text_at(progress.guard, "thinking") or lane.thinking
    elapsed = round(max(0, (status.record.ended_at or 0) - (status.record.started_at or NEVER)), 1)

    data = {
        "role": lane.role,
        "model": model,
        "thinking": thinking,
        "outcome": status.outcome,
        "turns": progress.turns,
        "durationSec": elapsed,
        "usage": usage_json([status]),
    }
    facts = [lane.role, model, f"thinking {thinking}", status.outcome, f"{elapsed}s", count(progress.turns, "turn")]
    return data, joined(" · ", [*facts, tokens_text([status]), cost_text([status])])


# ---- Checkpoints and transcripts


def bullets(items: Iterable[object]) -> str:
    return "\n".join(f"- {item}" for item in items)


def block_quote(text: str) -> str:
    return quoted(text, "> ") if text.strip() else ""


def checkpoint(status: Status, brief: str) -> str:
    """The artifact of a suspect lane: all that someone needs to carry on."""
    lane = status.lane
    progress = status.progress
    if len(brief) > 2000:
        brief = f"{brief[:2000]}\n[cut; the whole brief: {lane.path(BRIEF)}]"

    texts = [progress.interrupted_text, *progress.answers]
    if not progress.answered:
        texts += [progress.text, "".join(progress.fragments)]

    completed = list(progress.recent_calls)
    earlier = sum(progress.finished_calls.values()) - len(completed)
    if earlier:
        completed.insert(0, f"({earlier} earlier)")

    interrupted = [*progress.interrupted_calls, *progress.open_calls.values()]
    tools = {*progress.finished_calls, *(call.tool for call in interrupted)}
    risky = sorted(tools.difference(split_tools(DEFAULT_TOOLS)))

    misconfigured = status.outcome is Outcome.CONFIGURATION_ERROR
    next_title = "To start over, with that mended" if misconfigured else "To continue"
    sections = {
        "Why it stopped": f"{status.outcome}: {status.verdict.error}",
        "Task": block_quote(brief),
        "Last text": block_quote(joined("\n\n", unique(texts))),
        "The end of the command's output": block_quote(status.record.output),
        "Completed tool calls": bullets(completed),
        "Interrupted tool calls": bullets(interrupted),
        "Files written by edit or write": bullets(name.replace("\n", " ") for name in progress.written),
        "Effects on disk": f"May remain in {lane.cwd}, from {listing(risky)}. Nothing was undone." if risky else "",
    }
    if status.record.successor:
        sections["Since then"] = f"It was resumed as the wave {status.record.successor}."
    elif not is_context_full(progress):  # or it would fail in the same way
        sections[next_title] = status.wave.command("resume", lane.name, *resume_flags(status.wave, [status]))
    body = [f"## {title}\n{text}\n" for title, text in sections.items() if text]
    return "\n".join([f"# Checkpoint of {lane.address}: not finished\n", *body])


class Narrator:
    """Turns events into a transcript, a piece at a time."""

    def __init__(self) -> None:
        self.streamed = 0  # characters of the current reply that have been told
        self.mid_line = False

    def tell(self, event: Json) -> str:
        update = event.get("assistantMessageEvent")
        if dig(update, "type") == "text_delta":
            return self.prose(text_at(update, "delta"))
        if event.get("type") == "message_end":
            return self.tell_message(event.get("message"))

        happening = self.describe(event)
        return self.line(happening) if happening else ""

    def tell_message(self, message: Any) -> str:
        role = dig(message, "role")
        if role in ("user", "custom"):
            return self.line(quoted(text_of(message), "> "))
        if role != "assistant":
            return ""

        rest = self.prose(text_of(message)[self.streamed :])
        self.streamed = 0
        error = one_line(text_at(message, "errorMessage"), 300)
        return rest + self.line(f"! {error}" if error else "")

    @staticmethod
    def describe(event: Json) -> str | None:
        kind = text_at(event, "type")
        if kind == "tool_execution_start":
            return f"→ {tool_call_of(event)}"
        if kind == "tool_execution_end":
            ending = "failed" if event.get("isError") else "ok"
            return f"  {ending}: {one_line(text_of(event.get('result')), 160)}"

        said = guard_note(event)
        if said and not said.get("armed"):
            return f"· guard: {json.dumps(said)}"
        return {"auto_retry_start": "· retrying", "compaction_start": "· compacting"}.get(kind)

    def prose(self, text: str) -> str:
        if not text:
            return ""
        bar = "" if self.mid_line else "| "
        self.mid_line = True
        self.streamed += len(text)
        return bar + text.replace("\n", "\n| ")

    def line(self, text: str) -> str:
        """End any line of prose, and add this one, if it says something."""
        ending = "\n" if self.mid_line else ""
        self.mid_line = False
        return f"{ending}{text}\n" if text else ending


# ==== Files ===========================================================================================================

BLOCK = 1 << 18
MAX_INPUT = 8 * 2**20  # bytes in a brief, a spec or a config


@contextmanager
def refusing(action: str, remedy: str = "check the disk's space and permissions") -> Iterator[None]:
    """Turn an error of the system's into a refusal."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"cannot {action}: {error.strerror or error}; {remedy}") from error


def agent_dir() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("PI_CODING_AGENT_DIR") or "~/.pi/agent"))


def state_dir() -> str:
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(f"{base}/pmd")


def open_own(path: str, flags: int = os.O_RDONLY) -> int:
    """Open one of pmd's files. A link is never followed, and a new file is for its owner only."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def read_blocks(path: str, offset: int = 0) -> Iterator[bytes]:
    """One of pmd's files, from an offset that counts from its end if it is negative. A missing one is empty."""
    with suppress(FileNotFoundError, IsADirectoryError), open(path, "rb", buffering=0, opener=open_own) as file:
        size = file.seek(0, os.SEEK_END)
        first = offset if offset >= 0 else max(0, size + offset)
        for start in range(first, size, BLOCK):
            yield os.pread(file.fileno(), min(BLOCK, size - start), start)


def read_own(path: str, offset: int = 0) -> bytes:
    return b"".join(read_blocks(path, offset))


def read_text(path: str, offset: int = 0) -> str:
    return read_own(path, offset).decode(errors="replace")


def checksum(path: str) -> str:
    size = 0
    crc = 0
    for block in read_blocks(path):
        size += len(block)
        crc = zlib.crc32(block, crc)
    return f"{size} {crc:08x}\n"


def open_on(stack: ExitStack, path: str, mode: str, buffering: int = -1) -> IO[bytes]:
    """Open a file until a stack closes. `enter_context` would cost each call the import of `inspect`."""
    file = open(path, mode, buffering, opener=open_own)  # noqa: SIM115
    stack.callback(file.close)
    return file


def remove(path: str) -> None:
    with refusing(f"remove {path}"), suppress(FileNotFoundError):
        os.unlink(path)


def remove_folder(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if not os.path.lexists(path):
        return

    # It holds read-only folders, as Go's module cache does.
    with refusing(f"remove {path}"):
        os.chmod(path, 0o700)
        for folder, children, _ in os.walk(path):
            for child in children:
                if not os.path.islink(f"{folder}/{child}"):
                    os.chmod(f"{folder}/{child}", 0o700)
        shutil.rmtree(path)


def create(path: str, pieces: Iterable[bytes] = ()) -> None:
    """Write a file that must not exist yet, whole or not at all."""
    with refusing(f"write {path}"), ExitStack() as undo:
        with open(path, "xb", opener=open_own) as file:
            undo.callback(remove, path)
            file.writelines(pieces)
        undo.pop_all()


def replace(path: str, text: str, draft: str | None = None) -> None:
    """Write a file in one step, by way of a draft."""
    draft = draft or path + DRAFT
    remove(draft)
    create(draft, [os.fsencode(text)])
    with refusing(f"write {path}"):
        os.replace(draft, path)


def move(source: str, target: str) -> None:
    """Rename a file, to a name that is free or is an empty folder's."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.isdir(target) and not os.path.islink(target):
        for folder, _, _ in os.walk(target, topdown=False):
            os.rmdir(folder)
    if os.path.lexists(target):
        raise FileExistsError(target)
    os.rename(source, target)


def list_folder(folder: str) -> list[str]:
    with refusing(f"list {folder}", "choose another --work-dir"), suppress(FileNotFoundError):
        return os.listdir(folder)
    return []


def write(stream: TextIO, text: str) -> None:
    stream.write(printable(text))
    stream.flush()


def warn(*messages: str) -> None:
    with suppress(OSError):
        write(sys.stderr, "".join(f"pmd: {message}\n" for message in messages))


# ---- Whose a wave is


@cache
def machine_key() -> str:
    """Random, and made once for this user on this machine. Its first half names the machine, and the rest is secret."""
    path = f"{state_dir()}/machine"
    try:
        os.makedirs(state_dir(), 0o700, exist_ok=True)
        if not os.path.exists(path):
            draft = f"{path}.{os.getpid()}"
            create(draft, [os.urandom(32).hex().encode()])
            with suppress(FileExistsError):  # another call came first
                os.link(draft, path)
            remove(draft)
        return read_text(path)
    except (OSError, Refusal):
        return os.urandom(32).hex()  # then only the host's name tells where a wave is from


def machine_id() -> str:
    return machine_key()[:32]


def sign(value: object) -> str:
    """Proof that this user, on this machine, chose a value."""
    import hashlib

    text = json.dumps(value, sort_keys=True)
    return hashlib.blake2s(text.encode(), key=machine_key()[32:64].encode()).hexdigest()


def manifest_signature(manifest: Mapping[str, Any]) -> str:
    return sign([manifest.get(key) for key in ("id", "piBin", "jobs", "budget", "lanes")])


def is_local(wave: Wave) -> bool:
    return wave.owner.host == os.uname().nodename or wave.owner.machine == machine_id()


def is_mine(wave: Wave) -> bool:
    """Whether this user dispatched the wave as its manifest now has it, so that its settings can be used again."""
    manifest = wave.manifest
    if manifest["formatVersion"] == FORMAT:
        return manifest.get("signature") == manifest_signature(manifest)

    # Format 2 signed only a wave that names programs or commands, and format 1 none.
    as_written = parse_lanes(manifest, wave.home.path)
    powers = [(lane.origin, lane.prepare, lane.check, lane.approve) for lane in as_written]
    used = {field for lane in as_written for field in ("approve", *COMMAND_FIELDS) if getattr(lane, field)}
    if used or manifest.get("signature"):
        is_covered = used <= {"prepare", "check", "approve"}
        return is_covered and manifest.get("signature") == sign([wave.id, wave.pi_bin, powers])
    return wave.owner.machine == machine_id() if wave.owner.machine else is_local(wave)


def not_mine(wave: Wave) -> str:
    return f"the manifest of wave {wave.name} was edited, or comes from another user or machine"


# ---- Manifests


def manifest_of(wave: Wave) -> Json:
    lanes = []
    for lane in wave.lanes:
        stored = camel_keys({field: getattr(lane, field) for field in LANE_RULES})
        site = lane.site._asdict() if lane.site else None
        lanes.append(stored | lane_paths(lane) | {"tree": site})

    manifest = {
        "formatVersion": FORMAT,
        "wave": wave.name,
        **camel_keys({field: getattr(wave, field) for field in WAVE_RULES}),
        "owner": camel_keys(wave.owner._asdict()),
        "lanes": lanes,
    }
    return manifest | {"signature": manifest_signature(manifest)}


def parse_lanes(manifest: Mapping[str, Any], folder: str) -> list[Lane]:
    lanes = []
    for values in manifest["lanes"]:
        lane = Lane(**stored_fields(values, LANE_RULES))
        site = stored_fields(values.get("tree") or {}, SITE_RULES)
        if "stem" in site:  # format 1 kept worktrees in the work directory
            site["path"] = f"{folder}/{site.pop('stem')}.worktree"
        lanes.append(lane._replace(site=Site(**site), worktree=True) if site else lane)
    return lanes


def first_folder(manifest: Mapping[str, Any]) -> str:
    """The work directory in which a wave was dispatched."""
    return os.path.dirname(text_at(manifest["lanes"][0], "briefPath"))


def relocate(lane: Lane, old_folder: str, folder: str) -> Lane:
    """A lane whose project was moved or copied, as the place of its work directory shows."""
    if lane.site and is_inside(old_folder, lane.site.repo):
        old_root = lane.site.repo
    else:
        old_root = old_folder.removesuffix("/" + DEFAULT_WORK_DIR)
    way_down = old_folder.removeprefix(old_root)
    if old_folder == folder or not way_down or not folder.endswith(way_down):
        return lane

    def moved(path: str) -> str:
        if is_inside(path, old_root):
            return folder.removesuffix(way_down) + path.removeprefix(old_root)
        return path

    if not lane.site:
        return lane._replace(cwd=moved(lane.cwd))
    cwd = moved(lane.cwd) if is_inside(lane.cwd, old_folder) else lane.cwd  # format 1's worktree moved along
    return lane._replace(cwd=cwd, site=lane.site._replace(repo=moved(lane.site.repo)))


def parse_manifest(manifest: Mapping[str, Any], home: WorkDir, name: str) -> Wave:
    path = f"{home.path}/{name}{MANIFEST}"
    version = manifest.get("formatVersion")
    if type(version) is int and version > FORMAT:
        raise Refusal(f"{path} has format {version}, which needs a newer pmd; update this one")

    try:
        if version not in range(1, FORMAT + 1) or manifest.get("wave") != name or not manifest.get("lanes"):
            raise Refusal("not a manifest that pmd wrote for this wave")
        owner = Owner(**stored_fields(manifest["owner"], OWNER_RULES))
        wave = Wave(name, home, owner, manifest=manifest, **stored_fields(manifest, WAVE_RULES))
        lanes = [relocate(lane, first_folder(manifest), home.path) for lane in parse_lanes(manifest, home.path)]
    except Refusal as refusal:
        raise Refusal(f"{path} is damaged or foreign ({refusal}); move it away") from refusal
    except (TypeError, KeyError, AttributeError) as error:
        raise Refusal(f"{path} is damaged or foreign (a field is missing); move it away") from error
    return wave._replace(lanes=tuple(wave.enrol(lane, number) for number, lane in enumerate(lanes, 1)))


def is_abandoned_claim(home: WorkDir, name: str, data: bytes) -> bool:
    """Whether a dispatcher died between making a manifest and writing it. It makes the guard's file only later."""
    return not data and not os.path.lexists(f"{home.path}/{name}{GUARD_FILE}")


def load_manifest(data: bytes, home: WorkDir, name: str) -> Wave:
    path = f"{home.path}/{name}{MANIFEST}"
    if is_abandoned_claim(home, name, data):
        raise Refusal(f"{path} is empty: its dispatch was cut off. Run {home.command('release', name)}")
    if not data:
        results = "git log --no-walk --glob='refs/pmd/*/result'"
        raise Refusal(f"{path} is empty, so pmd keeps that wave's files. Restore it, or find its work with: {results}")
    return parse_manifest(parse_line(data), home, name)


def wave_names(files: Iterable[str]) -> list[str]:
    names = (file.removesuffix(MANIFEST) for file in files if file.endswith(MANIFEST))
    return sorted(filter(NAME.accepts, names))


@contextmanager
def locked_manifest(home: WorkDir, name: str, how: int = fcntl.LOCK_SH) -> Iterator[bytes]:
    """A manifest's bytes. Its lock is held exclusively only while lanes are being started, or files deleted."""
    path = f"{home.path}/{name}{MANIFEST}"
    mode = "r+b" if how == fcntl.LOCK_EX else "rb"
    data = None
    with ExitStack() as stack:
        with refusing(f"open {path}", "it must be a plain file of yours"), suppress(FileNotFoundError, BlockingIOError):
            if NAME.accepts(name):
                file = open_on(stack, path, mode, buffering=0)
                fcntl.flock(file, how)
                if os.fstat(file.fileno()).st_nlink:  # or it was released meanwhile
                    data = file.read()

        if data is None:
            waves = listing(wave_names(list_folder(home.path)), 30) or "none"
            raise NoSuchWave(f"no such wave {name!r} in {home.path}; the waves there: {waves}")
        yield data


def read_wave(home: WorkDir, name: str) -> Wave:
    with locked_manifest(home, name) as data:
        return load_manifest(data, home, name)


@contextmanager
def holding(wave: Wave, how: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Keep a wave that was read earlier from being deleted meanwhile."""
    with locked_manifest(wave.home, wave.name, how) as data:
        if wave.id.encode() not in data:
            raise Refusal(f"wave {wave.name} was released and its name reused; run the call again")
        yield


@contextmanager
def editing(wave: Wave) -> Iterator[None]:
    """Wait until no other call collects, checks, applies, resumes or releases a wave, or continues a lane."""
    with ExitStack() as stack:
        with suppress(OSError):  # a dispatch or a release was cut off, or the disk is read-only
            lock = open_on(stack, wave.file(GUARD_FILE), "r+b")
            fcntl.flock(lock, fcntl.LOCK_EX)
        with holding(wave):
            pass  # it may have been released during the wait
        yield


def readable_waves(home: WorkDir, names: Iterable[str], faults: Faults, patient: bool = False) -> Iterator[Wave]:
    """Each of these waves that can be read. One that is being started is passed over, unless we are `patient`."""
    how = fcntl.LOCK_SH if patient else fcntl.LOCK_SH | fcntl.LOCK_NB
    for name in names:
        with faults.gather(), suppress(NoSuchWave), locked_manifest(home, name, how) as data:
            yield load_manifest(data, home, name)


def select_lanes(wave: Wave, names: Sequence[str]) -> list[Lane]:
    """The lanes with these names, or else all."""
    lane_of = {lane.name: lane for lane in wave.lanes}
    for name in names:
        if name not in lane_of:
            raise Refusal(f"wave {wave.name} has no lane {name!r}; it has {listing(lane_of, 40)}")
    return [lane_of[name] for name in unique(names or lane_of)]


# ---- Records


def read_facts(lane: Lane) -> Json:
    facts: Json = {}
    for line in read_own(lane.path(RECORD)).splitlines():
        facts |= parse_line(line)
    return facts


def read_record(lane: Lane) -> Record:
    """A lane's record. A fact that is damaged counts as not given."""
    facts = read_facts(lane)
    if facts.get("unsealedSince"):  # as format 2 has it
        facts["stepToSeal"] = Step.PI

    rules = {field: rule for field, rule in RECORD_RULES.items() if camel(field) in facts}
    sound = {field: rule for field, rule in rules.items() if rule.accepts(facts[camel(field)])}
    return Record(**stored_fields(facts, sound))


def note(lane: Lane, **facts: object) -> bool:
    """Add to a lane's record if possible: a full disk must not keep the lane's processes from being ended."""
    line = json.dumps(camel_keys(facts)).encode() + b"\n"
    try:
        with open(open_own(lane.path(RECORD), os.O_RDWR | os.O_APPEND), "ab", buffering=0) as file:
            size = file.tell()
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # the last line is torn
                line = b"\n" + line
            return file.write(line) == len(line)
    except OSError:
        return False


def must_note(lane: Lane, **facts: object) -> None:
    if not note(lane, **facts):
        raise Refusal("cannot write the lane's record; check the disk's space")


def has_corrected_check(lane: Lane, record: Record) -> bool:
    """Whether this user has given the lane another check, with `check --check`."""
    return bool(record.check_signature) and record.check_signature == sign([lane.mark, record.check])


def with_current_check(lane: Lane, record: Record) -> Lane:
    return lane._replace(check=record.check) if has_corrected_check(lane, record) else lane


def read_progress(lane: Lane, verbatim: bool = False) -> Progress:
    return Scanner(verbatim).scan(read_blocks(lane.path(EVENTS)))


def title_of(brief: str) -> str:
    return one_line(brief.strip().partition("\n")[0], 200)


def with_title(lane: Lane) -> Lane:
    """Before format 3, a manifest had no titles."""
    if lane.title:
        return lane
    first_block = next(read_blocks(lane.path(BRIEF)), b"")
    return lane._replace(title=title_of(first_block.decode(errors="replace")))


# ==== Settings ========================================================================================================

PI_SETUP = [f".pi/{name}" for name in ("settings.json", "extensions", "mcp.json", "SYSTEM.md", "APPEND_SYSTEM.md")]


def decode_input(data: bytes, name: str) -> str:
    if len(data) > MAX_INPUT:
        raise Refusal(f"{name} is over 8 MB; shorten it, and let the lane read the rest from a file")
    if b"\0" in data:
        raise Refusal(f"{name} has a NUL byte, as UTF-16 and binary files do; save it as UTF-8 text")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Refusal(f"{name} is not UTF-8 at byte {error.start}; save it as UTF-8") from error


def read_input(path: str) -> str:
    """The text of a user's file, or of stdin for "-"."""
    if path == "-":
        with refusing("read stdin", "check the redirection"), open(0, "rb", closefd=False) as file:
            return decode_input(file.read(MAX_INPUT + 1), "stdin")
    with refusing(f"read {path}", "check the path"), open(os.path.expanduser(path), "rb") as file:
        return decode_input(file.read(MAX_INPUT + 1), path)


def read_json(path: str, required: bool = False) -> Any:
    """A user's JSON file. A blank one, or a missing one that is not required, is an empty object."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        values = dict(pairs)
        if len(values) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f"the key {key!r} is given twice")
        return values

    def number(text: str) -> float:  # to JavaScript, which shares the config files, 500.0 is an integer
        value = float(text)
        return int(value) if value.is_integer() else value

    text = read_input(path) if required or os.path.exists(path) else ""
    try:
        return json.loads(text if text.strip() else "{}", object_pairs_hook=without_repeats, parse_float=number)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON, which has no comments or trailing commas ({error})") from error


def upward(folder: str) -> Iterator[str]:
    """A folder and those above it, as far as the repository's root, but never into the home folder."""
    home = os.path.realpath(os.path.expanduser("~"))
    yield folder
    while not os.path.lexists(f"{folder}/.git"):
        folder = os.path.dirname(folder)
        if folder in (home, "/"):
            return
        yield folder


def project_roots() -> list[str]:
    """The folders from here upward that have a .pi or a .git, nearest first; or else just this one."""
    here = os.getcwd()
    marked = [each for each in upward(here) if os.path.isdir(f"{each}/.pi") or os.path.lexists(f"{each}/.git")]
    private = [each for each in marked if not os.stat(each).st_mode & 0o1000]  # anyone can put a .pi into /tmp
    return private or [here]


def config_layers(flags: Settings, faults: Faults) -> dict[str, Settings]:
    """The settings that each source gives. Later sources win."""
    layers = {"default": Config(worktree_dir=f"{state_dir()}/worktrees")._asdict()}
    for folder, rules in ((agent_dir(), CONFIG_RULES), (f"{project_roots()[0]}/.pi", PROJECT_CONFIG_RULES)):
        path = f"{folder}/{CONFIG_FILE}".removeprefix(os.getcwd() + "/")
        with faults.gather():
            layers[path] = users_fields(path, read_json(path), rules)
    return layers | {"flag": flags}


def load_config(flags: Settings, faults: Faults) -> Config:
    config = Config()
    for layer in config_layers(flags, faults).values():
        config = config._replace(**layer)

    worktree_dir = os.path.join(agent_dir(), os.path.expanduser(config.worktree_dir))
    return config._replace(worktree_dir=os.path.realpath(worktree_dir))


def search_path() -> str:
    return os.environ.get("PATH", os.defpath)


def which(program: str) -> str | None:
    """The program that a shell would run. Nearly every call asks, and shutil takes 5 ms to import."""
    program = os.path.expanduser(program)
    folders = [""] if "/" in program else search_path().split(":")
    for folder in folders:
        path = os.path.join(folder, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    return None


def own_program() -> tuple[str, ...]:
    """The words that run this pmd from the caller's shell."""
    path = os.path.abspath(sys.argv[0])
    name = os.path.basename(path)
    if os.path.realpath(which(name) or "") == os.path.realpath(path):
        return (name,)
    if which(path):
        return (path,)
    return (sys.executable, path)


def find_work_dir(config: Config, is_named: bool, faults: Faults) -> WorkDir:
    """A work directory that the caller names starts from their folder, and any other from the project's root."""
    spelled = os.path.expanduser(config.work_dir)
    root = project_roots()[0]
    path = os.path.realpath(spelled if is_named else os.path.join(root, spelled))

    # A symlink in a cloned repository could otherwise point pmd's writes at any folder.
    if not is_named and not spelled.startswith(("/", "..")) and not is_inside(path, root):
        faults.append(f"{spelled} leads to {path}; if that is meant, name it with --work-dir")
    return WorkDir(path, own_program(), os.getcwd(), is_named)


def home_of(name: str, usual: WorkDir) -> WorkDir:
    """The work directory that holds a wave: the usual one, or that of a project around this one."""
    roots = project_roots()
    if usual.is_named or not is_inside(usual.path, roots[0]):
        return usual

    for root in roots:
        path = root + usual.path.removeprefix(roots[0])
        if os.path.lexists(f"{path}/{name}{MANIFEST}") and os.path.realpath(path) == path:
            return usual._replace(path=path)
    return usual


def load_role(role: str, flags: Settings) -> Settings:
    """A role's settings. All roles are checked, so that a fault in the file shows at once."""
    path = f"{agent_dir()}/{ROLES_FILE}"
    chosen = users_fields(path, read_json(path), dict.fromkeys(ROLES, OBJECT))
    settings = {}
    faults = Faults()
    for name in ROLES:
        with faults.gather(path):
            settings[name] = role_settings(name, users_fields(name, chosen.get(name, {}), ROLE_RULES), flags)

    faults.refuse()
    return settings[role]


def saved_trust(folder: str) -> bool | None:
    """What the user has told pi about a folder or one above it, or about all projects."""
    saved = read_json(f"{agent_dir()}/trust.json")
    for each in reversed(parents(folder + "/")):
        decision = dig(saved, each or "/")
        if isinstance(decision, bool):
            return decision

    usual = text_at(read_json(f"{agent_dir()}/settings.json"), "defaultProjectTrust")
    return {"always": True, "never": False}.get(usual)


def has_setup(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in PI_SETUP)


def decide_trust(folder: str, approve: bool | None) -> bool | None:
    """What to tell pi of the project's setup. It reads that only from its own folder, and drops it without a word."""
    setups = list(filter(has_setup, upward(folder)))
    if not setups:
        return approve

    # The host extension passes on what the calling pi has decided, and for which folder.
    word, _, callers_folder = os.environ.get("PMD_TRUST", "").partition(":")
    setup = setups[0]
    told = approve
    if approve is None and word == "yes" and callers_folder in setups:
        setup = callers_folder
    if approve is None and callers_folder in (folder, setup):
        told = word == "yes"

    decision = saved_trust(setup) if told is None else told
    choice = "to run with it, or --no-approve to run without"
    if decision is not False and setup != folder:
        flags = ["--cwd", setup] if decision else ["--cwd", setup, "--approve"]
        raise Refusal(f"pi would not load the setup in {setup}/.pi from {folder}; give {shlex.join(flags)} {choice}")
    if decision is None:
        raise Refusal(f"you have not told pi whether to trust the setup in {setup}/.pi; give --approve {choice}")
    return told  # pi knows a saved decision by itself


def session_lineage() -> list[str]:
    """The ids of the calling pi session, and of those that it was forked from."""
    ids = [os.environ.get("PI_SESSION_ID", "")]
    path = os.environ.get("PI_SESSION_FILE", "")
    with suppress(OSError, ValueError):
        while path and len(ids) < 100:
            with open(path, "rb") as file:
                header = parse_line(file.readline(BLOCK))
            ids.append(text_at(header, "id"))
            path = text_at(header, "parentSession")
    return [each for each in ids if each]


# ==== Processes =======================================================================================================

LINUX = sys.platform == "linux"  # with /proc and prctl
MARKER = "PMD_LANE"  # in the environment of all that a lane starts


class Ran(NamedTuple):
    code: int
    output: bytes
    complaint: str


def trace(argv: Sequence[str]) -> None:
    if os.environ.get("PMD_TRACE", "0") not in ("", "0"):
        warn(f"+ {shlex.join(argv)}")


def run(
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    feed: bytes = b"",
    into: IO[bytes] | None = None,
) -> Ran:
    """Run a helper program to its end. Its output goes `into` a file if it may be large."""
    trace(argv)
    stdout = into or subprocess.PIPE
    try:
        done = subprocess.run(argv, env=env, input=feed, stdout=stdout, stderr=subprocess.PIPE, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Ran(127, b"", str(error))
    return Ran(done.returncode, done.stdout or b"", done.stderr.decode(errors="replace").strip())


# ---- Forks


def detach(lane: Lane, keep: Iterable[int]) -> None:
    """Leave the caller's session and descriptors, so that this fork neither ends with it nor holds it up."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)

    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(nowhere, standard)
    if os.environ.get("PMD_TRACE"):
        keep_stderr(lane)

    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, *keep}:
        with suppress(OSError):  # one of them was the listing's own
            os.close(descriptor)


def keep_stderr(lane: Lane) -> None:
    with suppress(OSError):
        os.dup2(open_own(lane.path(TRACE), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)


def explain_failure(lane: Lane, error: Exception) -> str:
    """Why a fork failed. Nobody would see its traceback, so that is kept in the lane's files."""
    if isinstance(error, Refusal):
        return str(error)

    import traceback

    keep_stderr(lane)
    warn(traceback.format_exc())
    return f"{type(error).__name__}: {error}; see {lane.path(TRACE)}"


def fork(lane: Lane, action: Callable[[], object], keep: Iterable[int] = ()) -> int:
    """Start a detached fork that works for a lane, and give its pid. If it fails, the lane's record says why."""
    pid = os.fork()
    if pid:
        return pid

    try:
        detach(lane, keep)
        action()
        os._exit(0)
    except Exception as error:
        note(lane, fault=explain_failure(lane, error))
    finally:
        os._exit(1)


def run_unbroken(lane: Lane, action: Callable[[], Json], keep: Iterable[int] = ()) -> Json:
    """The answer of an action that must not be left half done. It runs in a fork, which outlives a killed caller."""
    reader, writer = os.pipe()

    def answer() -> None:
        reply: Json
        try:
            reply = {"answer": action()}
        except Exception as error:
            reply = {"error": explain_failure(lane, error)}
        with suppress(BrokenPipeError), open(writer, "w") as pipe:
            json.dump(reply, pipe)

    pid = fork(lane, answer, keep=[writer, *keep])
    os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            reply = parse_line(pipe.read())
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGINT)  # an action that can stop early listens for this
        raise
    finally:
        os.waitpid(pid, 0)

    if "answer" not in reply:
        raise Refusal(reply.get("error", "it was cut off; run the call again to finish it"))
    return dict(reply["answer"])


# ---- Locks and queues


def try_lock(file: IO[bytes], how: int, patience: float = 0) -> bool:
    """Take a lock if it comes free in time. This polls, since a timer's signal could swallow a Ctrl-C."""
    end = time.monotonic() + patience
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, how | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= end:
            return False
        time.sleep(0.004)


def is_locked(path: str, patience: float = 0) -> bool:
    try:
        with open(path, "rb", buffering=0, opener=open_own) as file:
            return not try_lock(file, fcntl.LOCK_SH, patience)
    except OSError:
        return False


def within(seconds: float, sleep_on_lock: Callable[[], object]) -> bool:
    """Whether a call gets its lock in time. For supervisors, of which a thousand may wait, and none hears a Ctrl-C."""

    def expire(*_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    with suppress(OSError):
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
            sleep_on_lock()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return True
    return False


class Queue(IntEnum):
    """What the lanes of a wave stand in line for."""

    STANDBY = 0  # to be among those that work, or that boot ahead of their slot
    BOOT = 1
    WORK = 2


class Queues:
    """One lane's view of its wave's queues, which are locks on the bytes of one empty file.

    Each queue has a byte for every place in its line, and then one for every slot. Place 0 is the dispatcher's.
    The kernel frees the place and the slot of a process that dies.
    """

    def __init__(self, wave: Wave, place: int) -> None:
        self.descriptor = open_own(wave.file(QUEUES), os.O_RDWR | os.O_CREAT)
        self.place = place
        self.places = len(wave.lanes) + 1

    def lock(self, how: int, queue: Queue, start: int, length: int = 1) -> None:
        fcntl.lockf(self.descriptor, how, length, queue * 2 * self.places + start)

    def join(self, queue: Queue) -> None:
        self.lock(fcntl.LOCK_EX, queue, self.place)

    def await_front(self, queue: Queue) -> None:
        """Sleep until nobody is ahead. The nearest place comes first, so that a move wakes only one lane."""
        for start, length in ((self.place - 1, 1), (0, self.place)):
            try:
                self.lock(fcntl.LOCK_SH, queue, start, length)
            finally:
                self.lock(fcntl.LOCK_UN, queue, start, length)

    def lock_slot(self, queue: Queue, slots: int) -> bool:
        slots = min(slots, self.places - 1)
        for attempt in range(slots):
            with suppress(BlockingIOError, PermissionError):
                self.lock(fcntl.LOCK_EX | fcntl.LOCK_NB, queue, self.places + (self.place + attempt) % slots)
                return True
        return False

    def has_free_slot(self, queue: Queue, slots: int) -> bool:
        is_free = self.lock_slot(queue, slots)
        self.lock(fcntl.LOCK_UN, queue, self.places, self.places)
        return is_free

    def leave_line(self, queue: Queue) -> None:
        self.lock(fcntl.LOCK_UN, queue, self.place)

    def leave(self, queue: Queue) -> None:
        self.lock(fcntl.LOCK_UN, queue, 0, 2 * self.places)


# ---- The process table


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    marked: bool | None  # None if its environment is hidden, as macOS does for Apple's own programs


class PsRow(NamedTuple):
    pid: int
    parent: int
    column: str


def ps(column: str, *selection: str) -> list[PsRow]:
    """One column for each living process that is selected. There are no rows if ps cannot answer."""
    columns = [word for name in ("pid", "ppid", "stat", column) for word in ("-o", name + "=")]
    pinned = {"PATH": search_path(), "TZ": "UTC0", "LC_ALL": "C"}
    output = run(["ps", *selection, *columns], pinned, timeout=20).output.decode(errors="replace")
    rows = re.findall(r"^ *(\d+) +(\d+) +[^Z ]\S* +(.*?) *$", output, re.MULTILINE)
    return [PsRow(int(pid), int(parent), value) for pid, parent, value in rows]


def start_time(pid: int) -> str:
    """When a process started, or "" if it is dead or ps cannot answer."""
    return next((row.column for row in ps("lstart", "-p", str(pid))), "")


def processes_from_ps(variable: str, only: int | None) -> Iterator[Process]:
    selection = ["-p", str(only)] if only else ["-A"]
    for row in ps("command", "-E", "-ww", *selection):
        words = row.column.split()
        is_known = "PATH=" in row.column or words[:1] == ["pi"]  # pi's title hides its environment
        with suppress(OSError):
            yield Process(row.pid, row.parent, os.getpgid(row.pid), variable in words if is_known else None)


def processes_from_proc(variable: str, only: int | None) -> Iterator[Process]:
    pids = [only] if only else [int(name) for name in os.listdir("/proc") if name.isdigit()]
    for pid in pids:
        marked = False
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
            marked = os.fsencode(variable) in environment.read().split(b"\0")
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            state, parent, group = stat.read().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                yield Process(pid, int(parent), int(group), marked)


def processes(variable: str, only: int | None = None) -> list[Process]:
    """All living processes, or one. Each is marked if its environment has this NAME=VALUE."""
    source = processes_from_proc if LINUX else processes_from_ps
    return list(source(variable, only))


def family_of(mark: str, is_root: Callable[[Process], bool]) -> set[int]:
    """The roots, the processes that bear a lane's mark, and all of their descendants."""
    table = processes(f"{MARKER}={mark}")
    family = {process.pid for process in table if process.marked or is_root(process)}
    while children := {process.pid for process in table if process.parent in family} - family:
        family |= children
    return family - {os.getpid()}


def sweep(mark: str, grace: float, is_root: Callable[[Process], bool], warned: int | None = None) -> int:
    """End a lane's processes with one SIGTERM each, then SIGKILL, and count them. `warned` has had its SIGTERM."""
    seen = {warned}
    kill_at = time.monotonic() + grace
    pause = 0.004
    while time.monotonic() < kill_at + 5:  # another user's process, or one stuck in the kernel, is given up on
        family = family_of(mark, is_root)
        if not family:
            break

        is_forced = time.monotonic() >= kill_at
        for pid in family:
            with suppress(OSError):
                if is_forced:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in seen:
                    os.kill(pid, signal.SIGTERM)
        seen |= family
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
    return len(seen) - 1


def become_subreaper() -> bool:
    """On Linux, become the parent of every orphan below this process."""
    if not LINUX:
        return False
    try:
        import ctypes
    except ImportError:  # Python can be built without it
        return False

    set_child_subreaper = 36
    arguments = [ctypes.c_ulong(value) for value in (1, 0, 0, 0)]
    return not ctypes.CDLL(None).prctl(set_child_subreaper, *arguments)


def pid_space() -> str:
    link = "/proc/self/ns/pid"
    return os.readlink(link) if os.path.islink(link) else ""


def find_owner() -> Owner:
    """Under pi, the owner is the nearest ancestor that did not inherit the session's id."""
    session = os.environ.get("PI_SESSION_ID") or None
    pid = os.getppid()
    while session and pid > 1:
        found = processes(f"PI_SESSION_ID={session}", pid)
        if not found or found[0].marked is False:
            break
        pid = found[0].parent
    return Owner(pid, os.uname().nodename, time.time(), session, machine_id(), pid_space())


def is_someone_elses(owner: Owner) -> bool:
    """Whether a wave's pi lives, and is neither the caller's nor one that the caller was forked from."""
    lineage = session_lineage()
    if owner.session_id is None or owner.session_id in lineage:
        return False
    if lineage and owner.pid == find_owner().pid:  # the same pi, in a new session
        return False

    import calendar

    started = start_time(owner.pid)
    return bool(started) and calendar.timegm(time.strptime(started, "%a %b %d %H:%M:%S %Y")) <= owner.started_at + 1


# ==== Git =============================================================================================================

OLDEST_GIT = (2, 38)  # for merge-tree --write-tree
GIT_POINTERS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")  # as a git hook has them
GIT_SETTINGS = (
    # Nothing of the user's is run or changed as a side effect.
    "core.hooksPath=/dev/null",
    "core.fsmonitor=",
    "submodule.recurse=false",
    # pmd's indexes are plain files that can be copied.
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "index.sparse=false",
    # Many lanes may write their refs at once.
    "core.filesRefLockTimeout=30000",
    "core.packedRefsTimeout=30000",
    "reftable.lockTimeout=30000",
    "core.safecrlf=false",
    "core.quotePath=false",
)
SUBMODULE_MODE = "160000"
OURS_LABEL = "checkout"  # in conflict markers


class GitError(Refusal):
    pass


class Difference(NamedTuple):
    """How a file differs between two trees."""

    old_mode: str
    new_mode: str
    old_id: str
    new_id: str

    @property
    def is_added(self) -> bool:
        return self.old_mode == "000000"

    @property
    def is_deleted(self) -> bool:
        return self.new_mode == "000000"

    @property
    def is_submodule(self) -> bool:
        return SUBMODULE_MODE in (self.old_mode, self.new_mode)


class Index(NamedTuple):
    """What an index holds."""

    names: set[str]
    edits_ignored: list[str]  # files whose edits git ignores: outside a sparse checkout, or assumed unchanged
    submodules: dict[str, Commit]


class Ref(NamedTuple):
    name: str
    commit: Commit
    tree: Tree
    parents: tuple[Commit, ...]


def without_git_location() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in GIT_POINTERS}


def pmd_identity(date: str) -> dict[str, str]:
    """The environment for a commit of pmd's own. With the same date, it gets the same id each time."""
    fields = {"NAME": "pmd", "EMAIL": "pmd@localhost", "DATE": date}
    return {f"GIT_{role}_{field}": value for role in ("AUTHOR", "COMMITTER") for field, value in fields.items()}


def nul_ended(names: Iterable[str]) -> str:
    return "".join(name + "\0" for name in names)


class Git(NamedTuple):
    """Runs git on the files in a folder, with the repository of `repo`: its objects, config and filters.

    Git runs programs that a repository's config names. A clone can hold a bare repository but no .git,
    so naming the .git keeps a forged manifest from choosing one.
    """

    folder: str
    repo: str | None  # None lets git search from the folder
    index_file: str | None = None
    settings: tuple[str, ...] = ()

    @staticmethod
    def of(repo: str) -> Git:
        return Git(repo, repo)

    def setting(self, *settings: str) -> Git:
        return self._replace(settings=(*self.settings, *settings))

    def attempt(
        self, *words: str, feed: str = "", env: Mapping[str, str] | None = None, into: IO[bytes] | None = None
    ) -> Ran:
        environment = without_git_location() | {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0"} | dict(env or {})
        if self.repo:
            environment |= {"GIT_DIR": f"{self.repo}/.git", "GIT_WORK_TREE": self.folder}
        if self.index_file:
            environment["GIT_INDEX_FILE"] = self.index_file

        options = [word for setting in (*GIT_SETTINGS, *self.settings) for word in ("-c", setting)]
        return run(["git", "-C", self.folder, *options, *words], environment, feed=os.fsencode(feed), into=into)

    def failure(self, words: Sequence[str], ran: Ran) -> GitError:
        complaint = one_line(ran.complaint, 300) or f"exit {ran.code}"
        return GitError(f"`git {one_line(shlex.join(words), 80)}` failed in {self.folder}: {complaint}")

    def run(
        self, *words: str, feed: str = "", env: Mapping[str, str] | None = None, into: IO[bytes] | None = None
    ) -> str:
        """The output of a command that must succeed, less its last newline."""
        ran = self.attempt(*words, feed=feed, env=env, into=into)
        if ran.code:
            raise self.failure(words, ran)
        return os.fsdecode(ran.output).removesuffix("\n")

    def ask(self, *words: str, feed: str = "") -> str:
        """The output of a command that exits with 1 to say no."""
        ran = self.attempt(*words, feed=feed)
        if ran.code not in (0, 1):
            raise self.failure(words, ran)
        return os.fsdecode(ran.output).removesuffix("\n")

    def names(self, verb: str, *words: str) -> list[str]:
        return self.run("--literal-pathspecs", verb, "-z", *words).split("\0")[:-1]

    def path_of(self, name: str) -> str:
        return self.run("rev-parse", "--path-format=absolute", "--git-path", name)

    def branch(self) -> str:
        return self.ask("symbolic-ref", "--quiet", "--short", "HEAD")

    def has_branch(self, name: str) -> bool:
        return self.attempt("show-ref", "--verify", "--quiet", f"refs/heads/{name}").code == 0

    # ---- Refs and commits

    def refs(self, *selection: str) -> list[Ref]:
        refs = []
        listed = self.run("for-each-ref", "--format=%(refname) %(objectname) %(tree) %(parent)", *selection)
        for line in filter(None, listed.split("\n")):
            name, commit, tree, *parent_ids = line.split(" ")
            refs.append(Ref(name, Commit(commit), Tree(tree), tuple(Commit(each) for each in parent_ids if each)))
        return refs

    def update_refs(self, commits: Mapping[str, Commit | None]) -> None:
        """Set these refs together. None deletes one."""
        lines = [f"update {name} {commit}" if commit else f"delete {name}" for name, commit in commits.items()]
        if lines:
            self.run("update-ref", "--stdin", feed="\n".join(lines) + "\n")

    def commit(self, tree: Tree, parent_ids: Iterable[Commit], message: str, identity: Mapping[str, str]) -> Commit:
        options = [word for parent in parent_ids for word in ("-p", parent)]
        return Commit(self.run("commit-tree", "--no-gpg-sign", *options, tree, feed=message + "\n", env=identity))

    def head(self) -> Commit | None:
        """None on a branch that has no commit yet."""
        commit = self.ask("rev-parse", "--quiet", "--verify", "HEAD")
        return Commit(commit) if commit else None

    def merge_base(self, first: Commit, second: Commit) -> Commit | None:
        commit = self.ask("merge-base", first, second)
        return Commit(commit) if commit else None

    def rev_list(self, *selection: str) -> list[Commit]:
        return [Commit(commit) for commit in self.run("rev-list", *selection).split()]

    def describe(self, commit: Commit, placeholders: str) -> str:
        return self.run("rev-list", "-1", "--no-commit-header", f"--format={placeholders}", commit, "--")

    def lacks(self, objects: Iterable[str]) -> set[str]:
        """Those of these objects that the repository does not have."""
        feed = "".join(each + "\n" for each in objects)
        if not feed:
            return set()
        lines = self.run("cat-file", "--batch-check", feed=feed, env={"GIT_NO_LAZY_FETCH": "1"})
        return {line.split()[0] for line in lines.splitlines() if line.endswith(" missing")}

    def config(self) -> list[tuple[str, str]]:
        """Each setting in force, in order, with includes followed."""
        entries = (entry.partition("\n") for entry in self.run("config", "--list", "-z").split("\0")[:-1])
        return [(key, value if has_value else "true") for key, has_value, value in entries]

    # ---- Indexes

    @contextmanager
    def scratch(self, index: str = "") -> Iterator[Git]:
        """The same, with a throwaway index: an empty one, or a copy of another."""
        import tempfile

        with tempfile.TemporaryDirectory(prefix="pmd-") as folder:
            with suppress(FileNotFoundError):
                shutil.copy2(index, f"{folder}/index")  # git trusts the cached file times by the index's own
            yield self._replace(index_file=f"{folder}/index")

    def read_index(self) -> Index:
        index = Index(set(), [], {})
        for entry in self.names("ls-files", "--stage", "-v"):
            facts, _, name = entry.partition("\t")
            tag, mode, object_id, _ = facts.split(" ")
            index.names.add(name)
            if tag == "S" or tag.islower():
                index.edits_ignored.append(name)
            if mode == SUBMODULE_MODE:
                index.submodules[name] = Commit(object_id)
        return index

    def update_index(self, names: Collection[str], *options: str) -> None:
        if names:
            exact = self.setting("core.ignorecase=false")  # or a new spelling would be entered under the old one
            exact.run("update-index", *options, "-z", "--stdin", feed=nul_ended(names))

    def add_tracked(self, index: Index) -> None:
        """Bring the index up to date with the files that it names."""
        present = [name for name in index.edits_ignored if os.path.lexists(f"{self.folder}/{name}")]
        self.update_index(present, "--no-skip-worktree")
        self.update_index(present, "--no-assume-unchanged")
        self.setting("core.sparseCheckout=false").run("add", "--update")

    def add_new(self, names: Collection[str]) -> None:
        """Add files to the index. A server that is still running may delete some of them meanwhile."""
        for _ in range(5):  # git passes over a file that is missing, but not one that goes while it reads
            with suppress(GitError):
                return self.update_index(names, "--add", "--remove", "--replace")
        return self.update_index(names, "--add", "--remove", "--replace")

    def ignored(self, names: Collection[str]) -> set[str]:
        if not names:
            return set()
        feed = nul_ended(f"./{name}" for name in names)  # so that none can pass for a pattern
        found = self.ask("check-ignore", "--no-index", "-z", "--stdin", feed=feed)
        return {name.removeprefix("./") for name in found.split("\0")[:-1]}

    # ---- Trees

    def write_tree(self) -> Tree:
        """What the index holds."""
        return Tree(self.run("write-tree"))

    def empty_tree(self) -> Tree:
        return Tree(self.run("mktree"))

    def changes(self, old: Tree, new: Tree) -> Mapping[str, Difference]:
        return tree_changes(self, old, new) if old != new else {}

    def with_files(self, tree: Tree, files: Mapping[str, Difference]) -> Tree:
        """A tree, with these files as the new side of each difference has them."""
        if not files:
            return tree

        deletions_first = sorted(files, key=lambda name: not files[name].is_deleted)
        entries = [f"{files[name].new_mode} {files[name].new_id}\t{name}" for name in deletions_first]
        with self.setting("core.ignorecase=false").scratch() as git:
            git.run("read-tree", tree)
            git.run("update-index", "-z", "--index-info", feed=nul_ended(entries))
            return git.write_tree()

    def take(self, tree: Tree, source: Tree, names: Iterable[str]) -> Tree:
        """A tree, with these files as another tree has them."""
        wanted = set(names)
        changes = self.changes(tree, source) if wanted else {}
        if changes and wanted >= changes.keys():
            return source
        return self.with_files(tree, {name: changes[name] for name in wanted & changes.keys()})


# Objects never change, so the answers to these questions can be kept.


@cache
def tree_of(git: Git, commit: Commit) -> Tree:
    return Tree(git.run("rev-parse", "--verify", commit + "^{tree}"))


@cache
def tree_changes(git: Git, old: Tree, new: Tree) -> Mapping[str, Difference]:
    fields = git.names("diff-tree", "-r", "--ignore-submodules=none", old, new)
    return {name: Difference(*facts.lstrip(":").split()[:4]) for facts, name in zip(fields[::2], fields[1::2])}


@cache
def wrap(git: Git, tree: Tree, *parent_ids: Commit) -> Commit:
    """A commit that only holds a tree, for where git wants a commit."""
    return git.commit(tree, parent_ids, "pmd", pmd_identity("@0 +0000"))


@cache
def merge_drivers(git: Git) -> list[str]:
    return git.ask("config", "--name-only", "--get-regexp", r"^merge\..*\.driver$").split()


@cache
def git_version() -> tuple[int, ...]:
    numbers = re.findall(rb"\d+", run(["git", "--version"]).output)
    return tuple(map(int, numbers[:3]))


class Merge(NamedTuple):
    tree: Tree  # a file with a conflict has markers, if its kind allows them
    conflicts: tuple[str, ...] = ()


def safe_base(git: Git, base: Tree, ours: Tree, theirs: Tree) -> Tree:
    """A base with which git loses no edit.

    Git drops one side's edit of a file, with no conflict, if the other side has renamed the file and both sides have
    the same file at the new name. With that file in the base too, it sees an edit against a deletion: a conflict.
    """
    our_changes = git.changes(base, ours)
    their_changes = git.changes(base, theirs)
    on_both_sides = our_changes.keys() & their_changes.keys()
    if all(our_changes[name].is_deleted == their_changes[name].is_deleted for name in on_both_sides):
        return base

    alike = [name for name in on_both_sides if our_changes[name] == their_changes[name]]
    return git.with_files(base, {name: our_changes[name] for name in alike if our_changes[name].is_added})


def run_merge(git: Git, base: Tree, ours: Tree, theirs: Tree, label: str) -> Merge:
    root = wrap(git, safe_base(git, base, ours, theirs))

    # Spelled as `git describe` does, the commits have names in the conflict markers.
    sides = [f"{OURS_LABEL}-0-g{wrap(git, ours, root)}", f"{label}-0-g{wrap(git, theirs, root)}"]
    words = ["merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", *sides]
    ran = git.attempt(*words)
    if ran.code not in (0, 1) or not ran.output:
        raise git.failure(words, ran)

    tree, *conflicts = unique(filter(None, os.fsdecode(ran.output).split("\0")))
    if ran.code and not conflicts:  # such as a folder that was split, so that no file can be blamed
        conflicts = list(git.changes(base, theirs))
    return Merge(Tree(tree), tuple(conflicts))


@cache
def merge(git: Git, base: Tree, ours: Tree, theirs: Tree, label: str = "lane") -> Merge:
    """A three-way merge of whole trees, as `git merge` would make it."""
    if theirs in (base, ours):
        return Merge(ours)
    if ours == base:
        return Merge(theirs)

    merged = run_merge(git, base, ours, theirs, label)
    if not merge_drivers(git):
        return merged

    # A driver such as `merge=ours` drops one side and calls that success. A plain merge shows where it did.
    plain = git.setting(*(f"{driver}=git merge-file %A %O %B" for driver in merge_drivers(git)))
    by_drivers = git.changes(run_merge(plain, base, ours, theirs, label).tree, merged.tree)
    from_both = git.changes(ours, merged.tree).keys() & git.changes(theirs, merged.tree).keys()
    dropped = [name for name in by_drivers if name not in from_both]
    return Merge(git.take(merged.tree, ours, dropped), tuple(unique([*merged.conflicts, *dropped])))


def merge_keeping_both(git: Git, base: Tree, ours: Tree, theirs: Tree, lane_name: str) -> Merge:
    """A merge that loses neither side. Where markers cannot show a conflict, theirs goes beside ours as NAME~LANE."""
    merged = merge(git, base, ours, theirs, f"lane-{lane_name}")
    if not merged.conflicts:
        return merged

    # Markers in git-lfs's pointer to a file would take the place of the file.
    attributes = git.run("check-attr", "-z", "--stdin", "filter", feed=nul_ended(merged.conflicts)).split("\0")
    in_lfs = [name for name, value in zip(attributes[::3], attributes[2::3]) if value == "lfs"]
    tree = git.take(merged.tree, ours, in_lfs)

    marked = git.changes(ours, tree)
    beside = {}
    for name, change in git.changes(ours, theirs).items():
        if name in merged.conflicts and name not in marked and not change.is_deleted:
            content = smudged(git, change.new_id, name) if name in in_lfs else change.new_id
            beside[f"{name}~{lane_name}"] = change._replace(new_id=content)
    return Merge(git.with_files(tree, beside), (*merged.conflicts, *beside))


def smudged(git: Git, blob: str, name: str) -> str:
    """A blob with what git would check out for another, under this name."""
    import tempfile

    with tempfile.NamedTemporaryFile(prefix="pmd-") as file:
        git.run("cat-file", "--filters", f"--path={name}", blob, into=file)
        return git.run("hash-object", "-w", "--no-filters", file.name)


def unresolved(git: Git, tree: Tree, conflicts: Sequence[str]) -> list[str]:
    """Those conflicts of `merge_keeping_both` that a tree still has."""
    if not conflicts:
        return []

    marker = f"^<<<<<<<+ {OURS_LABEL}-0-g"
    found = git.ask("--literal-pathspecs", "grep", "--no-color", "-lzE", marker, tree, "--", *conflicts)
    marked = [name.removeprefix(f"{tree}:") for name in found.split("\0")[:-1]]
    beside = [name for name in conflicts if name.rpartition("~")[0] in conflicts]
    if not beside:
        return marked
    return marked + git.names("ls-tree", "--name-only", tree, "--", *beside)


@contextmanager
def locked_repository(repo: str) -> Iterator[int]:
    """Let one call at a time change a checkout. Gives the lock, for a fork to keep."""
    with refusing(f"open {repo}", "if the project has moved, move its work directory with it"):
        descriptor = os.open(repo, os.O_RDONLY)
    try:
        with suppress(OSError):  # its file system may lock only files
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


# ==== Snapshots =======================================================================================================

LARGEST_UNTRACKED_FILE = 10 * 2**20
LARGEST_UNTRACKED_FOLDER = 1000  # files
PI_INSTALLS = ("--exclude=**/.pi/npm/.gitignore", "--exclude=**/.pi/git/.gitignore")  # which ignore all but themselves
VENV_TAG = "pyvenv.cfg"
JOURNAL = "pmd-journal"  # in the user's .git, where a clone cannot supply one, while `apply` swaps files


class Snapshot(NamedTuple):
    """A checkout as it stands: its tracked files, and the untracked ones that git does not ignore."""

    repo: str
    tree: Tree
    tracked: Index  # the user's
    untracked: set[str]  # those that the tree has
    left_out: dict[str, str]  # those that it lacks, and why


@cache
def locate(folder: str) -> tuple[str, str]:
    """A folder's repository and its path in there, both in git's spelling: the caller's may have the wrong case."""
    if git_version() < OLDEST_GIT:
        raise Refusal("--worktree needs git {}.{} or newer; install it, or drop --worktree".format(*OLDEST_GIT))
    try:
        output = Git(folder, None).run("rev-parse", "--show-toplevel", "--show-prefix", "--verify", "HEAD")
    except GitError as error:
        remedy = "--worktree needs a git repository with a commit; make one, or drop --worktree"
        raise Refusal(f"{remedy} ({error})") from error

    root, prefix, *_ = output.split("\n")
    return root, prefix


def is_direct(path: str) -> bool:
    """Whether no link leads to a file's folder."""
    return os.path.realpath(os.path.dirname(path)) == os.path.dirname(path)


def is_file(path: str) -> bool:
    """Whether git would take this for a file."""
    return (os.path.islink(path) or os.path.isfile(path)) and is_direct(path)


def is_spelled_so(path: str) -> bool:
    """Whether a file has exactly this name, also where the file system ignores case."""
    folder = os.path.dirname(path)
    return os.path.isdir(folder) and os.path.basename(path) in os.listdir(folder)


def folders_above(names: Iterable[str]) -> set[str]:
    """Every folder that holds one of these files, however deep."""
    return {parent for folder in set(map(os.path.dirname, names)) for parent in parents(folder + "/")}


def tagged_folders(names: Iterable[str], *tags: str) -> set[str]:
    """The folders in which one of these names is a file that says what the folder is."""
    return {os.path.dirname(name) for name in names if os.path.basename(name) in tags} - {""}


def folder_among(name: str, folders: Collection[str]) -> str | None:
    """The outermost of these folders that holds a file."""
    return next((folder for folder in parents(name) if folder in folders), None) if folders else None


def bulky_folders(untracked: Sequence[str], tracked: Collection[str]) -> dict[str, str]:
    """The untracked folders that a snapshot leaves out, and why."""
    bulky = dict.fromkeys(tagged_folders(untracked, VENV_TAG), "a virtual environment")
    if len(untracked) <= LARGEST_UNTRACKED_FOLDER:
        return bulky

    tracked_folders = folders_above(tracked)
    sizes: Counter[str] = Counter()
    for name in untracked:
        if not folder_among(name, bulky):
            sizes.update([folder for folder in parents(name) if folder not in tracked_folders][:1])

    large = [folder for folder, size in sizes.items() if size > LARGEST_UNTRACKED_FOLDER]
    return bulky | dict.fromkeys(large, f"over {LARGEST_UNTRACKED_FOLDER:,} files")


def reason_to_leave_out(path: str) -> str | None:
    if path.endswith("/"):
        return "a repository"
    if os.path.islink(path) or not os.path.isfile(path):
        return None
    if not os.access(path, os.R_OK):
        return "unreadable"
    if os.path.getsize(path) > LARGEST_UNTRACKED_FILE:
        return "over 10 MB"
    return None


def require_no_swap(repo: str, journal: str) -> None:
    """A checkout in which `apply` has swapped only some files must not be believed."""
    if not os.path.lexists(journal):
        return
    with locked_repository(repo):
        if os.path.lexists(journal):
            raise Refusal(f"an apply in {repo} was cut off halfway; run that apply again, which first undoes it")


def take_snapshot(repo: str, work_dir: str) -> Snapshot:
    """The user's index and branch stay as they are."""
    index_file = Git.of(repo).path_of("index")
    require_no_swap(repo, f"{os.path.dirname(index_file)}/{JOURNAL}")

    with Git.of(repo).scratch(index_file) as git:
        index = git.read_index()
        git.add_tracked(index)

        others = git.names("ls-files", "--others", "--exclude-standard", *PI_INSTALLS)
        others = [name for name in others if os.path.dirname(f"{repo}/{name}") != work_dir]
        bulky = bulky_folders(others, index.names)
        left_out = {f"{folder}/": reason for folder, reason in bulky.items()}
        untracked = set()
        for name in others:
            if folder_among(name, bulky):
                continue
            if reason := reason_to_leave_out(f"{repo}/{name}"):
                left_out[name] = reason
            else:
                untracked.add(name)

        git.add_new(untracked)
        return Snapshot(repo, git.write_tree(), index, untracked, left_out)


def with_checkouts_files(git: Git, tree: Tree, present: Collection[str], absent: Collection[str] = ()) -> Tree:
    """A snapshot's tree, with some files that snapshots leave out, and without some others."""
    if not present and not absent:
        return tree
    with git.scratch() as scratch:
        scratch.run("read-tree", tree)
        scratch.update_index(absent, "--force-remove")
        scratch.add_new(present)
        return scratch.write_tree()


SNAPSHOT_SUBJECT = "Uncommitted work"


@cache
def commit_snapshot(git: Git, tree: Tree) -> Commit:
    """A snapshot as a commit: HEAD if the checkout is clean, or else a child of it that no branch has."""
    head, head_tree, seconds = git.describe(Commit("HEAD"), "%H %T %ct").split()
    if tree == head_tree:
        return Commit(head)
    return git.commit(tree, [Commit(head)], SNAPSHOT_SUBJECT, pmd_identity(f"@{seconds} +0000"))


# ==== Worktrees =======================================================================================================
# A worktree is a folder outside the project, with a repository of its own that borrows the user's objects. Git's linked
# worktrees would share the user's stash and branches. That repository is the lane's to use, and to break.
# So pmd reads and writes the files through the user's repository, with an index that it keeps beside the folder.

RULE_FILES = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD")  # pi takes a folder's first

# What a tool can make again, provided that git ignores it too.
CACHES = (
    r"(^|/)(__pycache__|node_modules|\.?venv|Pods|[^/]*\.(egg-info|pyc|tsbuildinfo)|\.\w*cache|\.DS_Store"
    r"|\.(tox|nox|gradle|next|turbo|yarn|pnpm-store|hypothesis|coverage|terraform|pi/(npm|git|work)))(/|$)"
)
CACHE_TAG = "CACHEDIR.TAG"
ALTERNATES = "objects/info/alternates"  # in a .git: where else it finds objects

# The settings that describe the user's repository itself, or that have been followed already.
OWN_SETTINGS = r"core\.(bare|worktree|repositoryformatversion)$|(extensions|include|includeif)\.|lfs\.storage$"
PUSH_SETTINGS = r"remote\..*\.pushurl$|url\..*\.pushinsteadof$"
NO_PUSH = "/this copy holds the user's uncommitted work, so it cannot push"  # git quotes it, as a bad address


def config_text(settings: Iterable[tuple[str, str]]) -> str:
    def in_quotes(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    lines = []
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, dot, name = rest.rpartition(".")
        header = f"{section} {in_quotes(subsection)}" if dot else section
        lines.append(f"[{header}]\n\t{name} = {in_quotes(value)}\n")
    return "".join(lines)


def without_pushing(settings: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    kept = [(key, value) for key, value in settings if not re.match(PUSH_SETTINGS, key)]
    remotes = [key.removesuffix(".url") for key, _ in settings if re.fullmatch(r"remote\..*\.url", key)]
    blocks = [(f"{remote}.pushurl", NO_PUSH) for remote in remotes]
    return [*kept, *blocks, (f"url.{NO_PUSH}: .pushinsteadof", "")]


class Part(Word):
    """A lane's refs in the user's repository, each refs/pmd/<its mark>/<part>. They keep its commits from git gc."""

    START = "start"
    RESULT = "result"  # its parent is the start
    SEEN = "seen"  # the worktree's files as pmd last saw them
    HEAD = "head"  # an earlier result, at which the worktree's repository began
    CARRIED = "carried"  # only for a continuation. Its tree is Work.bare, and its parents are Work.carried.
    LANDED = "landed"  # only once it has been applied. It holds a `Landed`: the base as its tree, the rest as parents.
    OLD_BASE = "base"  # only before format 3


def ref_name(mark: str, part: Part) -> str:
    return f"refs/pmd/{mark}/{part}"


class LaneRepository:
    """The repository in a worktree, or in one of its submodules. Writing it by hand is quicker than a clone."""

    def __init__(self, path: str, source: str) -> None:
        self.path = path
        self.users = Git.of(source)

    @cached_property
    def folder(self) -> str:
        """Its .git. The lane's git may have moved a submodule's into that of the worktree, and left a pointer."""
        own = f"{self.path}/.git"
        pointer = os.fsdecode(read_own(own)).removeprefix("gitdir: ").strip()
        target = os.path.realpath(os.path.join(self.path, pointer))

        # Any other pointer, such as that of a linked worktree in format 1, may lead to a repository of the user's.
        is_absorbed = any(is_inside(target, f"{folder}/.git/modules") for folder in parents(self.path))
        return target if is_absorbed and not os.path.exists(f"{target}/commondir") else own

    @cached_property
    def git(self) -> Git:
        """If the project has moved, the repository is first told where the user's objects now are."""
        borrowed = os.fsdecode(read_own(f"{self.folder}/{ALTERNATES}")).strip() if self.exists() else ""
        if borrowed and not os.path.isdir(borrowed):
            self.borrow_objects()
        return Git.of(self.path)

    def borrow_objects(self) -> None:
        self.write(ALTERNATES, f"{self.source_folders[1]}/objects\n")

    def exists(self) -> bool:
        return os.path.isfile(f"{self.folder}/HEAD")

    def write(self, name: str, text: str) -> None:
        path = f"{self.folder}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace(path, text)

    @cached_property
    def source_folders(self) -> list[str]:
        """The user's .git, and the one that it shares with other linked worktrees."""
        return self.users.run("rev-parse", "--path-format=absolute", "--git-dir", "--git-common-dir").split("\n")

    def create(self, branch: str, commit: Commit) -> None:
        """Make it, with the user's history, branches, hooks and sparse patterns."""
        own, common = self.source_folders
        for name in ("info", "hooks", "git-crypt"):
            with suppress(FileNotFoundError):
                shutil.copytree(f"{common}/{name}", f"{self.folder}/{name}", symlinks=True, dirs_exist_ok=True)
        for folder, name in ((common, "shallow"), (own, "info/sparse-checkout")):
            with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
                self.write(name, os.fsdecode(file.read()))

        kinds = ("refs/heads", "refs/remotes", "refs/tags")
        refs = self.users.run("for-each-ref", "--format=%(objectname) %(refname)", *kinds)
        self.write("packed-refs", refs and refs + "\n")
        self.write(f"refs/heads/{branch}", commit + "\n")
        self.write("HEAD", f"ref: refs/heads/{branch}\n")

    def configure(self, commit: Commit, may_push: bool) -> None:
        """Give it the user's objects, and the settings that git has in the checkout but would lack here."""
        self.borrow_objects()
        own = [
            ("core.repositoryformatversion", "1"),
            ("extensions.objectformat", "sha1" if len(commit) == 40 else "sha256"),
            ("core.logallrefupdates", "true"),  # the reflog shows where the lane has moved
            ("lfs.storage", "lfs"),  # git-lfs finds the user's files through the alternates, and cannot prune them
        ]
        self.write("config", config_text(own))

        # Copies, and no include, so that conditions such as `includeIf "gitdir:..."` are as they are in the checkout.
        everywhere = Counter(self.git.config())
        settings = []
        for setting in self.users.config():
            if everywhere[setting]:
                everywhere[setting] -= 1
            elif not re.match(OWN_SETTINGS, setting[0]):
                settings.append(setting)
        if not may_push:
            settings = without_pushing(settings)
        self.write("config", config_text([*settings, *own]))

    def reset_to(self, commit: Commit) -> None:
        """Begin anew at a commit. Branches that HEAD has merged go, or they would look like work set aside."""
        branch = f"refs/heads/{self.git.branch()}"
        with suppress(GitError):  # HEAD has no commit yet
            merged = [ref.name for ref in self.own_refs("--merged=HEAD") if ref.name != branch]
            self.git.update_refs(dict.fromkeys(merged))
        self.git.run("update-ref", "HEAD", commit)
        remove(f"{self.folder}/logs/HEAD")

    def own_refs(self, *selection: str) -> list[Ref]:
        """Its branches and its stash, if they hold commits that were made here."""
        refs = self.git.refs(*selection, "refs/heads", "refs/stash")
        made_here = self.users.lacks(ref.commit for ref in refs)
        return [ref for ref in refs if ref.commit in made_here]

    def unmerged_refs(self) -> list[str]:
        """The refs of a stash, and of commits that the files no longer show."""
        if not self.exists():
            return []
        refs = self.own_refs("--no-merged=HEAD") if self.git.head() else self.own_refs()
        return [f".git/{ref.name}" for ref in refs]

    def changed_files(self) -> list[str]:
        return [entry[3:] for entry in self.git.names("status", "--porcelain", "--no-renames", "--untracked-files=all")]


def check_out_submodules(folder: str, source: str, before: Mapping[str, Commit], after: Mapping[str, Commit]) -> None:
    """Bring each submodule to its commit, from the user's copy of it.

    One that the user lacks stays empty. One in which the lane has worked stays as it is, and so is named later.
    """
    for name, commit in after.items():
        if commit == before.get(name) or not os.path.lexists(f"{source}/{name}/.git"):
            continue

        repository = LaneRepository(f"{folder}/{name}", f"{source}/{name}")
        git = repository.git
        if not repository.exists():
            inner_before = {}
            repository.create("pmd", commit)
            repository.configure(commit, may_push=True)
            git.run("read-tree", "--reset", "-u", commit)
        elif git.run("rev-parse", "HEAD") == before.get(name):
            inner_before = git.read_index().submodules
        else:
            continue

        git.attempt("checkout", "--quiet", "--detach", commit)  # this fails if it would overwrite the lane's edits
        check_out_submodules(repository.path, f"{source}/{name}", inner_before, git.read_index().submodules)


class Inventory(NamedTuple):
    """The files in a worktree that are in no tree. A stamp shows whether one has changed since."""

    made: dict[str, str]  # by --prepare or --check. One that the lane then changes becomes its work.
    private: dict[str, str]  # copied, or made by those and ignored. These never become its work.
    strays: list[str]  # the lane's own, which no result can hold
    from_checks: list[str]  # those of `made` that appeared during a check. A merge must pass without them.


class Kind(Enum):
    """What a file is that the worktree's last tree lacks."""

    WORK = auto()  # it goes into the result
    KEPT_ASIDE = auto()  # git ignores it. It is named and kept, but the result is whole without it.
    UNMERGEABLE = auto()  # it is named and kept, and the result is only a part
    WORTHLESS = auto()  # a cache, a link into the checkout, or not the lane's


class Survey(NamedTuple):
    """A worktree as it stands."""

    tree: Tree
    strays: list[str]  # what is in no tree, and is worth keeping
    partial: bool  # some of that belongs with the tree


def stamp(path: str, by_content: bool) -> str:
    try:
        if os.path.islink(path):
            return os.readlink(path)
        if os.path.isdir(path):
            return os.fsdecode(Git.of(path).attempt("rev-parse", "HEAD").output)
        if by_content:
            return checksum(path)
        stat = os.lstat(path)
    except OSError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns}"


class Sorter:
    """Decides the Kind of each file that a worktree has besides those of its last tree.

    The file                                        untouched by the lane   made or changed by the lane
    was copied, or a command made it, and ignored   WORTHLESS               KEPT_ASIDE, unless it is a cache
    was made by a command, and is not ignored       WORTHLESS               WORK
    is new, and is not ignored or was `meant`                               WORK
    is new, and is ignored                                                  KEPT_ASIDE, unless it is a cache
    is in a submodule, or is a nested repository                            UNMERGEABLE

    A virtual environment counts as an ignored cache, unless its folder has tracked files too.
    """

    def __init__(self, worktree: Worktree, index: Index, meant: set[str]) -> None:
        in_submodules = set(worktree.changes_in_submodules(index.submodules))
        names = [*worktree.others(), *in_submodules]

        self.names = names
        self.worktree = worktree
        self.inventory = worktree.read_inventory()
        self.strays = set(self.inventory.strays)
        self.in_submodules = in_submodules
        self.meant = meant  # the lane chose to make these, so ignore rules do not hide them
        self.venvs = tagged_folders(names, VENV_TAG)
        if self.venvs:
            self.venvs -= folders_above(index.names)
        self.caches = tagged_folders(names, CACHE_TAG)
        unknown = [name for name in names if name not in self.inventory.private and name not in in_submodules]
        self.ignored = worktree.git.ignored(unknown)

    def is_cache(self, name: str) -> bool:
        """Whether an ignored file is one that a tool can make again."""
        return bool(re.search(CACHES, name) or folder_among(name, self.caches) or folder_among(name, self.venvs))

    def kind_of(self, name: str) -> Kind:
        path = f"{self.worktree.path}/{name}"
        if name in self.inventory.private:
            return self.kind_of_private(name)
        if name in self.inventory.made and self.inventory.made[name] == stamp(path, by_content=True):
            return Kind.WORTHLESS
        if self.worktree.leads_into_checkout(name):
            return Kind.WORTHLESS
        if name in self.in_submodules:
            return Kind.UNMERGEABLE
        return self.kind_of_new(name)

    def kind_of_private(self, name: str) -> Kind:
        if self.is_cache(name) and name not in self.meant and name not in self.strays:
            return Kind.WORTHLESS
        is_unchanged = self.inventory.private[name] == stamp(f"{self.worktree.path}/{name}", by_content=False)
        return Kind.WORTHLESS if is_unchanged else Kind.KEPT_ASIDE

    def kind_of_new(self, name: str) -> Kind:
        is_hidden = self.is_hidden(name) and name not in self.meant
        if name.endswith("/"):  # a repository
            return Kind.KEPT_ASIDE if is_hidden else Kind.UNMERGEABLE
        if not is_hidden:
            return Kind.WORK
        return Kind.WORTHLESS if self.is_cache(name) else Kind.KEPT_ASIDE

    def is_hidden(self, name: str) -> bool:
        is_pi_install = re.search(r"(^|/)\.pi/(npm|git)/\.gitignore$", name)
        return name in self.ignored or bool(is_pi_install or folder_among(name, self.venvs))


class Worktree:
    """A lane's folder, and the files of pmd's that lie beside it."""

    def __init__(self, lane: Lane) -> None:
        assert lane.site
        self.lane = lane
        self.repo = lane.site.repo
        self.path = lane.site.path
        self.index_file = f"{self.path}.index"
        self.inventory_file = f"{self.path}.inventory"
        self.parked_git = f"{self.path}.git-aside"  # while the folder is lent to `apply`
        self.deed = f"{self.path}.{lane.mark}"  # renaming this file hands the folder on, to exactly one taker
        self.git = Git(self.path, self.repo, self.index_file)
        self.repository = LaneRepository(self.path, self.repo)

    # ---- Whose it is

    def is_held(self) -> bool:
        """Whether the folder exists and is this lane's: not a continuation's, and not that of a copy of the project."""
        return self.has_deed() and os.path.isdir(self.path) and os.path.realpath(self.path) == self.path

    def has_deed(self) -> bool:
        """The deed names the lane's record. If that has gone, the project was moved, so the deed is signed anew."""
        if not os.path.isfile(self.deed):
            return False
        holder = os.fsdecode(read_own(self.deed))
        if holder != self.lane.path(RECORD) and not os.path.lexists(holder):
            self.sign_deed()
            return True
        return holder == self.lane.path(RECORD)

    def sign_deed(self, holder: str | None = None) -> None:
        with refusing(f"write {self.deed}"), open(self.deed, "wb", opener=open_own) as file:
            file.write(os.fsencode(holder or self.lane.path(RECORD)))

    @contextmanager
    def locked(self, how: int = fcntl.LOCK_EX) -> Iterator[None]:
        """Let one process at a time work on the folder. Any lock on its index is then a dead git's."""
        with open(self.deed, "rb", opener=open_own) as deed:
            fcntl.flock(deed, how)
            remove(f"{self.index_file}.lock")
            yield

    def create(self) -> None:
        """Make the folder, empty. Any that is there was left half made."""
        self.remove()
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        os.mkdir(self.path)
        self.sign_deed()

    def remove(self) -> None:
        """Delete the folder, if it is this lane's. A removal that was cut off can be run again."""
        doomed = f"{self.deed}.gone"
        if self.has_deed():
            with refusing(f"remove {self.path}"), suppress(FileNotFoundError):  # a continuation came first
                os.rename(self.deed, doomed)

        if os.path.isfile(doomed) and os.path.realpath(self.path) == self.path:
            remove_folder(self.path)
            remove_folder(self.parked_git)
            for path in (self.index_file, f"{self.index_file}.lock", self.inventory_file, doomed):
                remove(path)

    # ---- Reading it

    def read_inventory(self) -> Inventory:
        stored = parse_line(read_own(self.inventory_file))
        return Inventory(
            made=stored.get("made", {}),
            private=stored.get("private", {}),
            strays=stored.get("strays", []),
            from_checks=stored.get("from_checks", []),
        )

    def write_inventory(self, inventory: Inventory) -> None:
        replace(self.inventory_file, json.dumps(inventory._asdict()))

    def leads_into_checkout(self, name: str) -> bool:
        """Whether a file is a link that, once applied, would point at itself or at the user's dependencies."""
        path = f"{self.path}/{name}"
        if not os.path.islink(path):
            return False
        target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        return not is_inside(target, self.path) and is_inside(os.path.realpath(target), self.repo)

    def make_link_relative(self, name: str) -> None:
        """A link that names the worktree by its whole path would dangle once that is gone."""
        path = f"{self.path}/{name}"
        if os.path.islink(path) and is_inside(os.readlink(path), self.path):
            target = os.path.relpath(os.readlink(path), os.path.dirname(path))
            os.unlink(path)
            os.symlink(target, path)

    def others(self) -> list[str]:
        """Every file that the index lacks, ignored or not. A nested repository is one name, ending in a slash."""
        words = ("ls-files", "-z", "--others")
        ran = self.git.setting("core.ignorecase=false").attempt(*words)
        is_incomplete = re.search("could not open directory .*: Permission denied", ran.complaint)
        if ran.code or is_incomplete:
            raise self.git.failure(words, ran)
        return os.fsdecode(ran.output).split("\0")[:-1]

    def changes_in_submodules(self, submodules: Mapping[str, Commit]) -> Iterator[str]:
        """Each submodule that is at another commit, and each file or ref that has changed in one."""
        for name, commit in submodules.items():
            path = f"{self.path}/{name}"
            repository = LaneRepository(path, f"{self.repo}/{name}")
            if not os.path.lexists(f"{path}/.git"):
                inside = [f"{folder}/{file}" for folder, _, files in os.walk(path) for file in files]
                yield from (file.removeprefix(self.path + "/") for file in inside)
                continue

            if repository.git.run("rev-parse", "HEAD") != commit:
                yield name
            yield from (f"{name}/{file}" for file in repository.changed_files())
            if os.path.lexists(f"{self.repo}/{name}/.git"):
                yield from (f"{name}/{ref}" for ref in repository.unmerged_refs())

    def moved_here(self, names: Iterable[str]) -> set[str]:
        """Those of these files that are tracked ones under a new name. The index still has their inodes."""
        details = self.git.run("ls-files", "--deleted", "--debug")
        gone = set(re.findall(r"mtime: (\d+):\d+\n +dev: \d+\tino: (\d+)\n.*\n +size: (\d+)", details))
        if not gone:
            return set()

        moved = set()
        for name in names:
            with suppress(FileNotFoundError):
                stat = os.lstat(f"{self.path}/{name}")
                if (str(int(stat.st_mtime)), str(stat.st_ino % 2**32), str(stat.st_size)) in gone:
                    moved.add(name)
        return moved

    def sort_others(self, seen: Tree, meant: Iterable[str]) -> tuple[Index, Sorter]:
        self.git.run("read-tree", "--reset", seen)
        index = self.git.read_index()
        return index, Sorter(self, index, set(meant))

    def survey(self, seen: Tree, meant: Iterable[str] = ()) -> Survey:
        """The folder as it stands, given the tree that pmd last saw there. Every change counts as the lane's.

        This updates pmd's index and list of strays, and makes the lane's links to its own folder relative.
        """
        index, sorter = self.sort_others(seen, meant)
        kinds = {name: sorter.kind_of(name) for name in sorter.names}
        hidden = [name for name in sorter.ignored if kinds[name] is not Kind.WORK and not name.endswith("/")]
        if hidden:
            kinds |= dict.fromkeys(self.moved_here(hidden), Kind.WORK)

        new = [name for name, kind in kinds.items() if kind is Kind.WORK]
        tree, lost_submodules = self.record_tree(seen, index, new)
        kinds |= dict.fromkeys(lost_submodules, Kind.UNMERGEABLE)

        strays = sorted(name for name, kind in kinds.items() if kind in (Kind.KEPT_ASIDE, Kind.UNMERGEABLE))
        if strays != sorter.inventory.strays:  # or `record_byproducts` would take them for a command's
            self.write_inventory(sorter.inventory._replace(strays=strays))
        return Survey(tree, strays, Kind.UNMERGEABLE in kinds.values())

    def record_tree(self, seen: Tree, index: Index, new: Sequence[str]) -> tuple[Tree, list[str]]:
        """A tree of the indexed files and these new ones, and the submodules that the folder no longer has."""
        self.git.add_tracked(index)
        for name in new:
            self.make_link_relative(name)
        self.git.add_new(new)

        # Where the file system ignores case, a file that was only respelled still answers to its old name.
        respelled = {name.casefold() for name in new}
        twins = [name for name in index.names if name.casefold() in respelled]
        old_spellings = [name for name in twins if not is_spelled_so(f"{self.path}/{name}")]
        self.git.update_index(old_spellings, "--force-remove")

        tree = self.git.write_tree()
        changes = self.git.changes(seen, tree)
        submodules = [name for name, change in changes.items() if change.is_submodule]
        links = [name for name in changes if any(map(self.leads_into_checkout, [name, *parents(name)]))]
        lost = [name for name in submodules if changes[name].new_mode != SUBMODULE_MODE]
        in_lost = [name for name in changes if folder_among(name, lost)]
        return self.git.take(tree, seen, [*submodules, *links, *in_lost]), lost

    def tracked_tree(self, seen: Tree) -> Tree:
        """The files of the tree that pmd last saw here, as they now stand."""
        self.git.run("read-tree", "--reset", seen)
        return self.record_tree(seen, self.git.read_index(), [])[0]

    def record_byproducts(self, seen: Tree, copied: Collection[str] = (), after_check: bool = False) -> Tree:
        """Enter each new file as nobody's work, and give a tree of the tracked ones as they stand."""
        index, sorter = self.sort_others(seen, ())
        earlier = sorter.inventory
        inventory = Inventory({}, {}, earlier.strays, [])

        for name in sorter.names:
            path = f"{self.path}/{name}"
            is_private = name in earlier.private or name in copied or sorter.is_hidden(name)
            if name in sorter.strays:
                if name in earlier.private:
                    inventory.private[name] = earlier.private[name]
            elif not is_private:
                inventory.made[name] = stamp(path, by_content=True)
            else:
                inventory.private[name] = "" if sorter.is_cache(name) else stamp(path, by_content=False)

        from_checks = inventory.made.keys() & earlier.from_checks
        if after_check:
            from_checks |= inventory.made.keys() - earlier.made.keys()
        inventory.from_checks.extend(name for name in from_checks if not sorter.is_cache(name))
        self.write_inventory(inventory)
        return self.record_tree(seen, index, [])[0]

    # ---- Writing it

    def bring(self, seen: Tree | None, tree: Tree) -> None:
        """Make the tracked files those of a tree. `seen` is what they are now, or None in an empty folder."""
        self.git.run("read-tree", "--reset", "-u", tree)
        os.makedirs(self.lane.cwd, exist_ok=True)  # it may hold no tracked file

        if not seen:
            check_out_submodules(self.path, self.repo, {}, self.git.read_index().submodules)
            return

        changes = self.git.changes(seen, tree).items()
        before = {name: Commit(change.old_id) for name, change in changes if change.old_mode == SUBMODULE_MODE}
        after = {name: Commit(change.new_id) for name, change in changes if change.new_mode == SUBMODULE_MODE}
        check_out_submodules(self.path, self.repo, before, after)

    def restore(self, seen: Tree, tree: Tree, names: Iterable[str]) -> Tree:
        """Put these files back as a tree has them, since --prepare must not undo work. Gives the folder's tree."""
        restored = self.git.take(seen, tree, names)
        if restored != seen:
            self.bring(seen, restored)
        return restored

    def reveal(self, names: Iterable[str]) -> None:
        """Write those of these files that a sparse checkout's patterns have kept off the disk."""
        missing = [name for name in names if not os.path.lexists(f"{self.path}/{name}")]
        if missing:
            self.git.run("checkout-index", "--ignore-skip-worktree-bits", "-z", "--stdin", feed=nul_ended(missing))

    def attach(self, start: Commit, head: Commit, anew: bool = False) -> None:
        """Give the folder a repository at `head`: the start, or a commit on it.

        One that already began at this very start stays as it is, with the lane's own commits.
        """
        repository = self.repository
        beginning = f"{start} {self.repo}"
        if os.path.isfile(f"{self.path}/.git"):  # format 1 had linked worktrees
            return
        if not anew and os.fsdecode(read_own(f"{self.path}/.git/pmd-start")) == beginning:
            return

        is_new = not repository.exists()
        if is_new:
            repository.create(self.lane.mark, head)
        is_draft = Git.of(self.repo).describe(start, "%an %s") == f"pmd {SNAPSHOT_SUBJECT}"
        repository.configure(start, may_push=not is_draft)
        if not is_new:
            repository.reset_to(head)

        shutil.copy2(self.index_file, f"{self.path}/.git/index")
        repository.write("pmd-start", beginning if head == start else "")
        if head != start:
            repository.users.update_refs({ref_name(self.lane.mark, Part.HEAD): head})

    def copy_extras(self) -> set[str]:
        """Copy the ignored files that lanes get, where the folder lacks them."""
        copies = {}
        for name in extra_files(self.repo, self.lane.origin, os.path.dirname(self.lane.stem)).wanted:
            if not os.path.lexists(f"{self.path}/{name}"):
                copies[name] = f"{self.path}/{name}"

        for name, copy in copies.items():
            os.makedirs(os.path.dirname(copy.rstrip("/")), exist_ok=True)
            if name.endswith("/"):  # a nested repository
                shutil.copytree(f"{self.repo}/{name}", copy, symlinks=True)
            else:
                shutil.copy2(f"{self.repo}/{name}", copy, follow_symlinks=False)

        for name, copy in copies.items():
            if not os.path.exists(copy):  # a relative link that leads out of the repository
                os.unlink(copy)
                os.symlink(os.path.realpath(f"{self.repo}/{name}"), copy)
        return set(copies)

    # ---- Lending it to `apply`, for a check of the merged files

    def lend(self, seen: Tree, start: Commit, tree: Tree) -> None:
        """Park the lane's repository, its strays and what its checks made. The parked repository shows the loan."""
        os.rename(f"{self.path}/.git", self.parked_git)
        os.mkdir(f"{self.path}/.git")
        with suppress(FileNotFoundError):  # its submodules may point there
            os.rename(f"{self.parked_git}/modules", f"{self.path}/.git/modules")

        inventory = self.read_inventory()
        for name in inventory.strays:
            if name not in inventory.private:
                move(f"{self.path}/{name}".rstrip("/"), self.parked(name))
        for name in inventory.from_checks:
            path = f"{self.path}/{name}"
            if is_file(path) and stamp(path, by_content=True) == inventory.made[name]:
                move(path, self.parked(name))
        self.bring(seen, tree)
        self.attach(start, start)

    def parked(self, name: str) -> str:
        return f"{self.parked_git}/pmd-strays/{name}".rstrip("/")

    def take_back(self, seen: Tree) -> None:
        if not os.path.isdir(self.parked_git):
            return
        for name in self.read_inventory().from_checks:
            with suppress(OSError):  # the check has made it anew
                if os.path.lexists(self.parked(name)):
                    move(self.parked(name), f"{self.path}/{name}")

        lent = self.record_byproducts(self.git.write_tree(), after_check=True)
        self.bring(lent, seen)
        for name in self.read_inventory().strays:
            if os.path.lexists(self.parked(name)):
                path = f"{self.path}/{name}".rstrip("/")
                shutil.rmtree(path, ignore_errors=True)  # the check may have made it anew, as a folder or as a file
                remove(path)
                move(self.parked(name), path)

        with suppress(FileNotFoundError):
            os.rename(f"{self.path}/.git/modules", f"{self.parked_git}/modules")
        remove_folder(self.parked(""))
        remove_folder(f"{self.path}/.git")
        os.rename(self.parked_git, f"{self.path}/.git")


class Extras(NamedTuple):
    wanted: list[str]
    venvs: list[str]  # which .worktreeinclude matches in vain


def extra_files(repo: str, origin: str, work_dir: str) -> Extras:
    """The ignored files that a worktree gets: pi's setup and rules, and those that .worktreeinclude matches."""
    git = Git.of(repo)
    setup = [f"{folder}/{name}" for folder in upward(origin) for name in (".pi", *RULE_FILES)]
    names = git.names("ls-files", "--others", "--exclude=**/.pi/work", "--", *setup)

    patterns = f"{repo}/.worktreeinclude"
    if os.path.exists(patterns):
        names += sorted(git.ignored(git.names("ls-files", "--others", "--ignored", f"--exclude-from={patterns}")))

    # An environment holds its own path, and an editable install in it would import the user's code.
    venvs = {folder for folder in folders_above(names) if folder and os.path.isfile(f"{repo}/{folder}/{VENV_TAG}")}
    wanted = [name for name in names if not folder_among(name, venvs) and not is_inside(f"{repo}/{name}", work_dir)]
    return Extras(unique(wanted), sorted(venvs))


def lacking(snapshot: Snapshot, work_dir: str, is_prepared: bool) -> Iterator[str]:
    """Says what the worktrees that start from a snapshot will not have."""
    repo = snapshot.repo
    if snapshot.left_out:
        names = [f"{name} ({reason})" for name, reason in snapshot.left_out.items()]
        yield f"Untracked, and left out of the worktrees: {listing(names)}. To include one, git add it."

    yield from lacking_ignored_files(repo, work_dir, is_prepared)

    for name in snapshot.tracked.submodules:
        if not os.path.lexists(f"{repo}/{name}/.git"):
            yield f"The submodule {name} is not checked out, so it is empty in the worktrees too."
        elif Git.of(f"{repo}/{name}").names("status", "--porcelain"):
            yield f"The worktrees lack your uncommitted work in the submodule {name}. To include it, commit it there."


def lacking_ignored_files(repo: str, work_dir: str, is_prepared: bool) -> Iterator[str]:
    git = Git.of(repo)
    folders = ("ls-files", "--others", "--directory", "--no-empty-directory")
    ignored = git.names(*folders, "--ignored", "--exclude-standard")
    if os.path.exists(f"{repo}/.worktreeinclude"):
        read_input(f"{repo}/.worktreeinclude")  # git would pass over one in another encoding without a word
        extras = extra_files(repo, repo, work_dir)
        copied = {*extras.wanted, *(f"{folder}/" for name in extras.wanted for folder in parents(name))}
        ignored = [name for name in ignored if name not in copied]
        if extras.venvs:
            yield f"A virtual environment is never copied: {listing(extras.venvs)}. Make one with --prepare."

    is_setup = re.compile(rf"(^|/)(\.pi/|({'|'.join(RULE_FILES)})$)").search
    ignored = [name for name in ignored if not is_setup(name) and not is_inside(f"{repo}/{name}", work_dir)]
    ignored = [name for name in ignored if not (re.search(CACHES, name) and (is_prepared or "/" in name[:-1]))]
    if ignored:
        names = sorted(ignored, key=lambda name: name[:-1].count("/"))
        remedy = "If lanes need them, list them in .worktreeinclude"
        if not is_prepared:
            remedy += ", or install them with --prepare"
        yield f"Ignored, so not in the worktrees: {listing(names, 20)}. {remedy}."


# ==== Results =========================================================================================================


class Landed(NamedTuple):
    """How `apply` landed a lane's work."""

    base: Tree  # the tree that the merge took for its base
    result: Commit
    before: Commit | None = None  # with the files that this changed in the checkout; not before format 3
    after: Commit | None = None


class Work(NamedTuple):
    """A lane's commits and trees, as its refs have them."""

    mark: str
    start: Commit
    result: Commit  # the start, until there is one
    tree: Tree  # the result's
    seen: Tree | None = None  # the worktree's files as pmd last saw them
    carried: tuple[Commit, ...] = ()  # the results of the lanes that it continues, newest first
    bare: Tree | None = None  # the start's tree, less any work of those lanes
    landed: Landed | None = None
    is_released: bool = False  # its wave is gone, but it still speaks for work that it carried


def read_parts(git: Git, pattern: str) -> dict[str, dict[str, Ref]]:
    """The refs of each lane, by its mark and then by their part."""
    parts: dict[str, dict[str, Ref]] = defaultdict(dict)
    for ref in git.refs(pattern):
        mark, _, part = ref.name.removeprefix("refs/pmd/").partition("/")
        parts[mark][part] = ref
    return parts


def work_from(mark: str, parts: Mapping[str, Ref]) -> Work | None:
    start = parts.get(Part.START)
    result = parts.get(Part.RESULT, start)
    if not result or Part.OLD_BASE in parts or not (start or result.parents):
        return None

    start_commit = start.commit if start else result.parents[0]
    work = Work(mark, start_commit, result.commit, result.tree, is_released=not start)
    if seen := parts.get(Part.SEEN):
        work = work._replace(seen=seen.tree)
    if carried := parts.get(Part.CARRIED):
        work = work._replace(carried=carried.parents, bare=carried.tree)
    if landed := parts.get(Part.LANDED):
        work = work._replace(landed=Landed(landed.tree, *landed.parents[:3]))
    return work


def find_work(lane: Lane) -> Work | None:
    assert lane.site
    parts = read_parts(Git.of(lane.site.repo), f"refs/pmd/{lane.mark}")
    work = work_from(lane.mark, parts[lane.mark])
    return None if work and work.is_released else work


def has_landed(lane: Lane) -> bool:
    try:
        work = find_work(lane) if lane.site else None
    except GitError:  # its repository is gone
        return False
    return bool(work and work.landed)


def read_work(lane: Lane) -> Work:
    assert lane.site
    work = find_work(lane)
    if not work:
        remedy = f"its files are in {lane.site.path}" if os.path.isdir(lane.site.path) else "its worktree is gone too"
        raise Refusal(f"the commits of lane {lane.name} are not in {lane.site.repo}; {remedy}")
    return work


def commit_as_user(git: Git, tree: Tree, start: Commit, message: str, date: str | None = None) -> Commit:
    """A result, with the user as its author if git knows who that is."""
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), date) if date else {}
    try:
        return git.commit(tree, [start], message, dates)
    except GitError:
        return git.commit(tree, [start], message, pmd_identity(date or f"@{int(time.time())} +0000"))


def reparent(git: Git, commit: Commit, parent: Commit) -> Commit:
    """A result on another parent. It gets the same id each time."""
    tree, seconds, message = git.describe(commit, "%T %ct %B").split(" ", 2)
    return commit_as_user(git, Tree(tree), parent, message.strip(), f"@{seconds} +0000")


def default_message(lane: Lane) -> str:
    title = with_title(lane).title or lane.address
    return f"{title} ({one_line(lane.item, 200)})" if lane.item else title


def save_work(lane: Lane, work: Work, tree: Tree, seen: Tree, message: str | None = None) -> None:
    """Set a lane's result, and what its worktree holds. The result keeps its message unless there is a new one."""
    assert lane.site
    git = Git.of(lane.site.repo)
    refs = {ref_name(lane.mark, Part.SEEN): wrap(git, seen)}

    has_result = work.result != work.start
    if tree != work.tree or (message and has_result):
        earlier = git.describe(work.result, "%B").strip() if has_result else None
        commit = commit_as_user(git, tree, work.start, message or earlier or default_message(lane))
        refs[ref_name(lane.mark, Part.RESULT)] = commit
    git.update_refs(refs)


class GitHistory(NamedTuple):
    """What a lane did with its own repository."""

    message: str | None = None  # of its commits
    foundation: Tree | None = None  # the tree that it built on, if it moved away from its start
    only_reset: bool = False  # the reflog does not say whether a reset changed the files


MOVE = r"checkout:|reset:|.*\(start\): checkout"  # in the reflog; the last is a rebase


def read_arrivals(repository: LaneRepository, start: Commit) -> dict[Commit, str]:
    """For each commit that HEAD has been at: the reflog's words for how it came there first, or by a later merge."""
    arrivals = {start: ""}
    for line in read_text(f"{repository.folder}/logs/HEAD").split("\n")[:-1]:
        facts, _, action = line.partition("\t")
        old, new = map(Commit, facts.split()[:2])
        arrivals.setdefault(old, "")
        if new not in arrivals or action.startswith("merge "):
            arrivals[new] = action
    return arrivals


def read_git_history(repository: LaneRepository, start: Commit) -> GitHistory:
    """Find the commit under the lane's own ones. The reflog tells a commit that it moved to from one that it made."""
    git = repository.git
    if not repository.exists():
        return GitHistory()

    arrivals = read_arrivals(repository, start)
    moves = {commit: action for commit, action in arrivals.items() if re.match(MOVE, action)}

    head = git.head()
    if head == start:
        return GitHistory()

    line_of_commits = git.rev_list("--first-parent", head, f"^{start}") if head else []
    shared = git.merge_base(start, head) if head else None
    base = next((commit for commit in line_of_commits if commit in moves), shared)
    own = list(takewhile(lambda commit: commit != base, line_of_commits))
    message = own_message(git, own)

    only_amended = not moves and any("(amend)" in action for action in arrivals.values())
    if base == start or only_amended:
        return GitHistory(message)
    if not base:  # a branch with no history
        return GitHistory(message, repository.users.empty_tree())

    # A rebase also copies the commits under the start. Those copies are not the lane's work either.
    users = repository.users
    foundation = copy_tree(repository, base)
    rebased_start = merge(users, tree_of(users, shared or start), foundation, tree_of(users, start)).tree
    own_trees = [tree_of(git, commit) for commit in own]
    if rebased_start in own_trees and rebased_start != foundation:
        last_copy = len(own) - 1 - own_trees[::-1].index(rebased_start)
        return GitHistory(own_message(git, own[:last_copy]), rebased_start)

    only_reset = all(action.startswith("reset:") for action in moves.values())
    return GitHistory(message, foundation, only_reset)


def own_message(git: Git, commits: Sequence[Commit]) -> str | None:
    """The messages of the lane's commits, oldest first. A rebase may have copied pmd's own."""
    messages = [git.describe(commit, "%B").strip() for commit in reversed(commits[:20])]
    return joined("\n\n", (message for message in messages if message != SNAPSHOT_SUBJECT)) or None


def copy_tree(repository: LaneRepository, commit: Commit) -> Tree:
    """A commit's tree, in the user's repository. The lane may have fetched it."""
    tree = tree_of(repository.git, commit)
    if repository.users.lacks([tree]):
        prefix = f"{repository.source_folders[1]}/objects/pack/pack"
        repository.git.run("pack-objects", "--revs", "--local", "--quiet", prefix, feed=tree + "\n")
    return tree


def files_have_moved(git: Git, history: GitHistory, start: Commit, tree: Tree) -> bool:
    """Whether the lane's files went along to its foundation. A soft or mixed reset moves only HEAD.

    The reflog does not tell those from a hard one, so look at the files that a hard reset would have changed.
    """
    if not history.foundation:
        return False
    if not history.only_reset:
        return True

    at_stake = git.changes(history.foundation, tree_of(git, start)).keys()
    intact = at_stake - git.changes(tree_of(git, start), tree).keys()
    as_moved = at_stake - git.changes(history.foundation, tree).keys()
    return bool(as_moved) or not intact


def meant_files(worktree: Worktree) -> Iterator[str]:
    """What the lane wrote with `write` or `edit`, or added to git. That is its work even where git ignores it."""
    lane = worktree.lane
    for name in filter(is_text, read_progress(lane).written):
        path = os.path.realpath(os.path.join(lane.cwd, os.path.expanduser(name.removeprefix("@"))))
        yield path.removeprefix(worktree.path + "/")

    if os.path.lexists(f"{worktree.path}/.git"):
        with suppress(GitError):  # a lane that broke its repository has added nothing
            yield from worktree.repository.git.names("ls-files", "--cached", "--ignored", "--exclude-standard")


def summarise(names: Sequence[str]) -> list[str]:
    """Names for a message. Many files under one folder share a name."""
    by_top_folder: dict[str, list[str]] = defaultdict(list)
    for name in names:
        by_top_folder[name.partition("/")[0]].append(name)

    summary = []
    for group in by_top_folder.values():
        if len(group) > 3:
            summary.append(f"{os.path.commonpath(group)}/ ({len(group)} files)")
        else:
            summary += group
    return summary


def unmerged_refs(worktree: Worktree) -> list[str]:
    try:
        return worktree.repository.unmerged_refs()
    except GitError:  # the lane has broken its repository, which may hold commits
        return [".git/"]


def seal_after_pi(worktree: Worktree, work: Work, record: Record) -> Json:
    """Take each file that has changed in the folder, whole, as the lane's work. Gives the facts for its record."""
    assert work.seen
    lane = worktree.lane
    git = Git.of(worktree.repo)
    survey = worktree.survey(work.seen, meant_files(worktree))
    refs = unmerged_refs(worktree)

    changed = git.changes(work.seen, survey.tree)
    tree = git.take(work.tree, survey.tree, changed)
    prepared = [name for name in record.prepared if name not in changed]
    facts = {
        "prepared": prepared,
        "undone_by_check": [name for name in record.undone_by_check if name not in changed],
        "strays": [*summarise(survey.strays), *refs][:1000],
        "partial": survey.partial or bool(refs),
    }

    history = GitHistory()
    with suppress(GitError):  # the lane has broken its repository, so its files must speak for it
        history = read_git_history(worktree.repository, work.start)
    if not history.foundation or not files_have_moved(git, history, work.start, tree):
        save_work(lane, work, tree, survey.tree, history.message)
        return facts

    # The lane's own work goes onto its start, with markers if that conflicts. So does the folder, for the check.
    # A folder that the lane emptied at the other commit must not take along the files that only its start has there.
    by_file = git.setting("merge.directoryRenames=false")
    own = merge_keeping_both(by_file, history.foundation, tree_of(git, work.start), tree, lane.name)
    seen = git.take(own.tree, survey.tree, prepared)
    save_work(lane, work, own.tree, survey.tree, history.message)
    worktree.bring(survey.tree, seen)
    worktree.attach(work.start, read_work(lane).result, anew=True)
    git.update_refs({ref_name(lane.mark, Part.SEEN): wrap(git, seen)})
    return facts | {"moved": True, "conflicts": [*record.conflicts, *own.conflicts]}


def undone_files(git: Git, start: Tree, before: Tree, after: Tree) -> list[str]:
    """The files in which a check has undone all of the work, as `git clean` or `git checkout` would."""
    return sorted(git.changes(start, before).keys() - git.changes(start, after).keys())


def seal_passed_check(worktree: Worktree, work: Work, record: Record, seen: Tree) -> Json:
    """The result is what passed, so it takes the check's edits to tracked files."""
    assert work.seen
    git = Git.of(worktree.repo)
    changed = git.changes(work.seen, seen)
    tree = git.take(work.tree, seen, changed)
    save_work(worktree.lane, work, tree, seen)
    facts: Json = {"prepared": [name for name in record.prepared if name not in changed]}

    # It may have passed only thanks to files that will not land. Nor has it seen what was changed meanwhile.
    has_extra_files = record.strays or worktree.read_inventory().from_checks
    facts["green_trees"] = [] if has_extra_files or changed else [tree]

    if undone := undone_files(git, tree_of(git, work.start), work.tree, tree):
        facts |= {"undone_by_check": undone, "result_before_check": work.result}
    return facts


def seal_after_command(worktree: Worktree, work: Work, record: Record) -> Json:
    """Account for what --prepare or --check did. The files that they made are nobody's work."""
    assert work.seen
    git = Git.of(worktree.repo)
    seen = worktree.record_byproducts(work.seen, after_check=record.step_to_seal is Step.CHECK)

    if record.step_to_seal is Step.CHECK and record.checked:
        return seal_passed_check(worktree, work, record, seen)
    if record.step_to_seal is Step.CHECK:
        save_work(worktree.lane, work, work.tree, seen)
        return {}

    assert record.step_to_seal is Step.PREPARE
    restored = worktree.restore(seen, work.tree, git.changes(tree_of(git, work.start), work.tree))
    save_work(worktree.lane, work, work.tree, restored)
    return {"prepared": list(git.changes(work.seen, restored))}


def seal(lane: Lane) -> None:
    """Account for what the last step wrote in a lane's worktree. After a failure, this can be tried again."""
    worktree = Worktree(lane)
    if not worktree.is_held():
        raise Refusal(f"its worktree {worktree.path} is gone")

    with worktree.locked():
        record = read_record(lane)
        work = read_work(lane)
        facts: Json = {}
        if record.step_to_seal and work.seen:
            worktree.take_back(work.seen)
            how = seal_after_pi if record.step_to_seal is Step.PI else seal_after_command
            facts = how(worktree, work, record)
        if conflicts := facts.get("conflicts", record.conflicts):
            facts["unresolved"] = unresolved(Git.of(worktree.repo), read_work(lane).tree, conflicts)
        must_note(lane, step_to_seal=None, unsealed_since=0, **facts)  # the second is format 2's name for the first


def take_back_and_survey(lane: Lane, work: Work) -> Survey | None:
    """An ended lane's folder as it now stands, if it still has one. A loan that was cut off is taken back first."""
    worktree = Worktree(lane)
    if not work.seen or not worktree.is_held():
        return None
    with worktree.locked():
        worktree.take_back(work.seen)
        return worktree.survey(work.seen)


def hand_edits(lane: Lane, work: Work, survey: Survey | None) -> list[str]:
    """The files in a lane's folder that have been edited since its result."""
    assert lane.site
    return list(Git.of(lane.site.repo).changes(work.seen, survey.tree)) if survey and work.seen else []


def fill(worktree: Worktree, seen: Tree | None, tree: Tree, start: Commit, head: Commit) -> None:
    """Give a folder the files of a tree, a repository, and the ignored files that lanes get."""
    git = Git.of(worktree.repo)
    worktree.bring(seen, tree)
    worktree.reveal(name for name, change in git.changes(tree_of(git, start), tree).items() if not change.is_deleted)
    worktree.attach(start, head)

    copied = worktree.copy_extras()
    if copied:
        worktree.record_byproducts(tree, copied)


def set_up_worktree(lane: Lane) -> None:
    """Bring a lane's folder to its result so far: its start, with any work that it carries on. Make it if need be."""
    worktree = Worktree(lane)
    git = Git.of(worktree.repo)
    work = read_work(lane)
    survey = take_back_and_survey(lane, work)
    if not survey:
        worktree.create()

    with worktree.locked():
        tree = work.tree
        if survey and work.seen:  # it was handed on, and may have been edited while this lane waited
            merged = merge_keeping_both(git, work.seen, work.tree, survey.tree, lane.name)
            tree = merged.tree
            must_note(lane, conflicts=[*read_record(lane).conflicts, *merged.conflicts], prepared=[])

        # Earlier work is a commit there, so that `git reset --hard` or `git stash` does not take it away.
        head = work.start if work.tree == tree_of(git, work.start) else work.result
        fill(worktree, survey.tree if survey else None, tree, work.start, head)
        save_work(lane, work, tree, tree)


# ==== Delivery ========================================================================================================
# The checkout has a lane's work if merging its result would change nothing. Continuations make that harder.
# Say that lane A made the change a, and its continuation B adds the change b:
#
#                                          B's start     B's result         B's `bare`
#     a was unapplied when B began         files         files + a + b      files
#     a had been applied by then           files + a     files + a + b      files
#
# B `carries` the result of A either way, and is its *heir*. From `bare` to B's result is all the work of both.
# So if the checkout has that, it has A's work too, even where b has rewritten a.
# If a is applied only after B began, B's start would make a look like a conflict. `base_of` then gives files + a.


class Family:
    """The work of all lanes in a repository, to answer questions about a lane's relatives."""

    def __init__(self, git: Git) -> None:
        self.git = git

    @cached_property
    def works(self) -> dict[str, Work]:
        found = (work_from(mark, parts) for mark, parts in read_parts(self.git, "refs/pmd").items())
        return {work.mark: work for work in found if work}

    @cached_property
    def heirs(self) -> dict[Commit, list[Work]]:
        """For each result, the continuations that carry it."""
        heirs = defaultdict(list)
        for work in self.works.values():
            for result in work.carried:
                heirs[result].append(work)
        return heirs

    @cached_property
    def landed(self) -> dict[Commit, Landed]:
        """The results that `apply` has landed, by themselves or in a continuation."""
        landed: dict[Commit, Landed] = {}
        for work in self.works.values():
            if work.landed:
                landed |= dict.fromkeys([work.landed.result, *work.carried], work.landed)
        return landed


class Ledger:
    """Says whether a checkout has a lane's work. It believes the files; Part.LANDED only settles a conflict."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.git = Git.of(snapshot.repo)
        self.family = Family(self.git)
        self.ours = snapshot.tree  # each question about a lane may add files to it; see `include_omitted_files`
        self.known = snapshot.tracked.names | snapshot.untracked  # the names that `ours` has right
        self.pending_results: frozenset[Commit] = frozenset()  # that are in `ours`, but not yet in the checkout

    def after(self, work: Work, tree: Tree) -> Ledger:
        """The ledger as it will be once this work has landed."""
        import copy

        later = copy.copy(self)
        later.ours = tree
        later.pending_results = self.pending_results | {work.result, *work.carried}
        return later

    def include_omitted_files(self, work: Work) -> None:
        """Add to `ours` the files that a result changes, where a snapshot leaves them out."""
        repo = self.snapshot.repo
        names = self.git.changes(work.bare or tree_of(self.git, work.start), work.tree).keys()
        present = {name for name in names - self.known if is_file(f"{repo}/{name}")}

        # Where the file system ignores case, each spelling of a respelled file answers for both.
        spellings = Counter(name.casefold() for name in names)
        absent = {name for name in names if spellings[name.casefold()] > 1 and not is_spelled_so(f"{repo}/{name}")}

        self.known |= names
        self.ours = with_checkouts_files(self.git, self.ours, present - absent, absent)

    def once_landed(self, result: Commit) -> bool:
        return result in self.pending_results or result in self.family.landed

    def contains(self, base: Tree, tree: Tree, result: Commit) -> bool:
        """Whether the checkout has the change from `base` to a result's tree, as it is or reworded after it landed."""
        merged = merge(self.git, base, self.ours, tree)
        if not merged.conflicts:
            return merged.tree == self.ours

        missing_files = self.git.changes(self.ours, merged.tree).keys() - set(merged.conflicts)
        if missing_files or not self.once_landed(result):
            return False
        return not self.was_thrown_away(result, merged.conflicts)

    def was_thrown_away(self, result: Commit, conflicts: Sequence[str]) -> bool:
        """Whether these files are as they were before `apply` wrote conflict markers into them."""
        landed = self.family.landed.get(result)
        if result in self.pending_results or not (landed and landed.before and landed.after):
            return False

        before = tree_of(self.git, landed.before)
        written = self.git.changes(before, tree_of(self.git, landed.after)).keys()
        changed_since = self.git.changes(before, self.ours).keys()
        return written >= set(conflicts) and changed_since.isdisjoint(conflicts)

    def base_of(self, work: Work) -> Tree:
        """The base for merging a result: its start, with any earlier part of it that the checkout now has."""
        start = tree_of(self.git, work.start)
        own_earlier = [work.landed.result] if work.landed and work.landed.result != work.result else []
        for earlier in (*own_earlier, *work.carried):
            its_start = tree_of(self.git, Commit(f"{earlier}^"))
            its_tree = tree_of(self.git, earlier)
            if self.contains(its_start, its_tree, earlier):
                merged = merge(self.git, its_start, start, its_tree)
                if not merged.conflicts:
                    return merged.tree
        return start

    def has_work(self, work: Work) -> bool:
        """Whether the checkout has a lane's work, itself or as a continuation has carried it on."""
        self.include_omitted_files(work)
        if self.contains(self.base_of(work), work.tree, work.result):
            return True
        return any(map(self.has_all_carried_by, self.family.heirs.get(work.result, ())))

    def has_all_carried_by(self, heir: Work) -> bool:
        """A continuation that has erased all of its source's work does not speak for that."""
        self.include_omitted_files(heir)
        if not heir.bare or heir.bare == heir.tree:
            return False
        return self.contains(heir.bare, heir.tree, heir.result)

    def has_work_verbatim(self, work: Work) -> bool:
        """Whether the checkout has a lane's work just as the lane left it."""
        self.include_omitted_files(work)
        return merge(self.git, tree_of(self.git, work.start), self.ours, work.tree) == Merge(self.ours)


class Ledgers(dict[str, Ledger]):
    """A call's ledger for each checkout, so that each is read only once."""

    def of(self, lane: Lane) -> Ledger:
        assert lane.site
        repo = lane.site.repo
        if repo not in self:
            self[repo] = Ledger(take_snapshot(repo, os.path.dirname(lane.stem)))
        return self[repo]


class Opening(NamedTuple):
    """How a lane with a worktree begins."""

    refs: dict[Part, Commit]
    branch: str
    conflicts: Sequence[str] = ()
    changed_under_it: Sequence[str] = ()
    seen: Commit | None = None  # the source's folder, should the lane take that over


def open_continuation(lane: Lane, source: Lane, work: Work, ledger: Ledger) -> Opening:
    """A new snapshot, merged with whatever the checkout lacks of the source's work and of later edits in its folder."""
    assert source.site
    git = ledger.git
    record = read_record(source)
    survey = take_back_and_survey(source, work)
    theirs = git.take(work.tree, survey.tree, hand_edits(source, work, survey)) if survey else work.tree

    # On another branch, the source's own start serves. But a lane that `apply` turned down here must see these files.
    branch = git.branch()
    was_rejected_here = record.rejection and record.rejected_on == branch
    if source.site.branch not in ("", branch) and not was_rejected_here:
        branch = source.site.branch
        start = work.start
        opening = Merge(theirs)
    else:
        is_delivered = ledger.has_work(work)
        start = commit_snapshot(git, continuations_start(work, ledger, is_delivered))
        base = work.tree if is_delivered else ledger.base_of(work)
        opening = merge_keeping_both(git, base, tree_of(git, start), theirs, lane.name)

    conflicts = list(opening.conflicts)
    if unresolved(git, opening.tree, record.conflicts):
        conflicts = unique([*conflicts, *record.conflicts])
    changed = [name for name in git.changes(work.tree, opening.tree) if name not in conflicts]
    refs = continuations_refs(lane, work, git, start, opening.tree)
    return Opening(refs, branch, conflicts, changed, wrap(git, survey.tree) if survey else None)


def continuations_refs(lane: Lane, source: Work, git: Git, start: Commit, tree: Tree) -> dict[Part, Commit]:
    refs = {Part.START: start}
    start_tree = tree_of(git, start)
    source_has_result = source.result != source.start

    carried = unique([source.result, *source.carried]) if source_has_result else source.carried
    if carried:
        # A merge from the source's result back to its beginning takes its work out, if the new start has it.
        without = merge(git, source.tree, start_tree, source.bare or tree_of(git, source.start))
        refs[Part.CARRIED] = wrap(git, git.take(without.tree, start_tree, without.conflicts), *carried)

    if carried or tree != start_tree:
        keeps_message = lane.resumes and source_has_result
        message = git.describe(source.result, "%B").strip() if keeps_message else default_message(lane)
        refs[Part.RESULT] = commit_as_user(git, tree, start, message)
    return refs


def continuations_start(work: Work, ledger: Ledger, is_delivered: bool) -> Tree:
    """A snapshot, with the ignored files that are the source's. One that only has such a name may be a secret."""
    git = ledger.git
    changes = git.changes(work.bare or tree_of(git, work.start), work.tree)
    own = [name for name, change in changes.items() if is_delivered or not change.is_added]
    return git.take(ledger.snapshot.tree, ledger.ours, own)


# ==== Older formats ===================================================================================================
# Formats 1 and 2 kept a continuation's result on top of its source's, and a ref `base` at the last one that had been
# applied. An ended lane is upgraded when its work is first read. Its manifest stays as it is.


def upgrade_format_1(home: WorkDir) -> None:
    """Record each lane as format 2 would have. Its result is the shared folder as the next lane found it."""
    starts: dict[Lane, list[Commit]] = {}
    for wave in readable_waves(home, wave_names(list_folder(home.path)), Faults(), patient=True):
        if wave.manifest["formatVersion"] == 1:
            for lane, stored in zip(wave.lanes, wave.manifest["lanes"]):
                commits = dig(stored, "tree", "starts")
                if lane.site and commits and list_of("commits", HEX).accepts(commits):
                    starts[lane] = commits

    for lane, own in starts.items():
        path = Worktree(lane).path
        longest = max((commits for other, commits in starts.items() if Worktree(other).path == path), key=len)
        if not read_record(lane).start:
            with suppress(Refusal, OSError):  # git gc has pruned its start; `read_work` says where its files are
                record_format_1_lane(lane, own, longest[: len(own) + 1])


def record_format_1_lane(lane: Lane, starts: list[Commit], with_next: list[Commit]) -> None:
    worktree = Worktree(lane)
    git = Git.of(worktree.repo)
    is_last_tenant = with_next == starts
    if is_last_tenant and os.path.isdir(worktree.path) and not os.path.islink(worktree.path):
        worktree.sign_deed()

    commits = [with_next[0]]
    for commit in with_next[1:]:
        commits.append(wrap(git, tree_of(git, commit), commits[-1]))
    start = commits[len(starts) - 1]
    git.update_refs({ref_name(lane.mark, Part.OLD_BASE): starts[0], ref_name(lane.mark, Part.RESULT): commits[-1]})

    if is_last_tenant:
        shutil.copy2(Git.of(worktree.path).path_of("index"), worktree.index_file)
        note(lane, seen=tree_of(git, start), unsealed_since=read_record(lane).started_at or 1)
    note(lane, start=start)


def upgrade_format_2(wave: Wave, lane: Lane) -> None:
    worktree = Worktree(lane)
    git = Git.of(worktree.repo)
    parts = read_parts(git, f"refs/pmd/{lane.mark}")[lane.mark]
    if Part.OLD_BASE not in parts or Part.RESULT not in parts:
        return

    facts = read_facts(lane)
    old_result = parts[Part.RESULT].commit
    base = parts[Part.OLD_BASE].commit
    own_start = read_record(lane).start or base
    was_applied = base == old_result != own_start
    start = own_start if was_applied else Commit(git.run("merge-base", base, old_result))

    def upgraded(commit: Commit) -> Commit:
        """The same for a source and for the continuations that carry it."""
        seconds = git.describe(commit, "%ct")
        return git.commit(tree_of(git, commit), [start], "Work of a lane", pmd_identity(f"@{seconds} +0000"))

    chain_of_results = [upgraded(commit) for commit in git.rev_list(f"{start}..{old_result}")]
    is_sealed = old_result != own_start
    carried = chain_of_results[1:] if is_sealed else chain_of_results
    refs: dict[Part, Commit | None] = {Part.OLD_BASE: None, Part.START: start, Part.RESULT: None}
    if chain_of_results:
        refs[Part.RESULT] = chain_of_results[0]
    if carried:
        refs[Part.CARRIED] = wrap(git, tree_of(git, start), *carried)
    if was_applied:
        refs[Part.LANDED] = wrap(git, tree_of(git, start), chain_of_results[0])

    if HEX.accepts(facts.get("seen")):
        refs[Part.SEEN] = wrap(git, facts["seen"])
        upgrade_folder(wave, worktree, facts)
    git.update_refs({ref_name(lane.mark, part): commit for part, commit in refs.items()})


def upgrade_folder(wave: Wave, worktree: Worktree, facts: Json) -> None:
    """Format 2 had no inventory. It took a file for the lane's if it had changed after a time, or was in `made`."""
    lane = worktree.lane
    made = facts["made"] if NAMES.accepts(facts.get("made")) else []
    note(lane, strays=made)

    first_record = f"{first_folder(wave.manifest)}/{os.path.basename(lane.path(RECORD))}"
    if os.path.isfile(worktree.deed) and not read_own(worktree.deed):
        worktree.sign_deed(first_record)
    if not worktree.is_held():
        return

    since = number_at(facts, "unsealedSince") or number_at(facts, "endedAt") or NEVER
    with worktree.locked():
        worktree.git.run("read-tree", "--reset", facts["seen"])
        inventory = Inventory({}, {}, [], [])
        for name in worktree.others():
            path = f"{worktree.path}/{name}"
            if os.lstat(path).st_ctime < since and not name.startswith(tuple(made)):
                inventory.private[name] = stamp(path, by_content=False)
        worktree.write_inventory(inventory)


def upgrade(wave: Wave, lane: Lane) -> None:
    """Bring an ended lane's worktree and refs to today's format, if they are not there yet."""
    if wave.manifest["formatVersion"] == 1 and not read_record(lane).start:
        upgrade_format_1(wave.home)
    if wave.manifest["formatVersion"] < FORMAT:
        upgrade_format_2(wave, lane)


def seal_and_read_work(wave: Wave, lane: Lane) -> Work:
    """An ended lane's work. If it could not be sealed at the time, that is tried again."""
    upgrade(wave, lane)
    if read_record(lane).step_to_seal:
        try:
            seal(lane)
        except Refusal as refusal:
            remedy = f"; mend that, and run {wave.command('collect', lane.name)}" if Worktree(lane).is_held() else ""
            raise Refusal(f"the work of lane {lane.name} cannot be committed ({refusal}){remedy}") from refusal
    return read_work(lane)


# ==== Steps ===========================================================================================================

TICK = 0.1  # how often a watcher looks at the clock and for a kill request
MAX_LOG = 1 << 20  # bytes of stderr, or of a command's output, beyond which only the end is kept
LONGEST_REFRESH = 16  # of a login: ending pi meanwhile would lose the new token
EDITABLES = ("*.pth", "__editable__*", "*.dist-info/direct_url.json")  # where a Python environment names its sources


def login_lock() -> str:
    return os.path.realpath(f"{agent_dir()}/auth.json") + ".lock"


def refresh_time() -> float:
    return LONGEST_REFRESH if os.path.exists(login_lock()) else 0


def imports_checkout(venv: str, repo: str) -> bool:
    """Whether a Python environment, wherever it lies, has the checkout as an editable install."""
    import glob

    packages = f"{glob.escape(venv)}/lib/*/site-packages"
    installs = [path for pattern in EDITABLES for path in glob.glob(f"{packages}/{pattern}")]
    return any(os.fsencode(repo) in read_own(os.path.realpath(path)) for path in installs)


def moved_environment(site: Site) -> dict[str, str]:
    """The caller's environment, in which every way into the checkout leads to the worktree instead."""
    environment = without_git_location()
    moves = {site.repo: site.path}
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        venv = environment.get(name) and os.path.realpath(environment[name])
        if venv and imports_checkout(venv, site.repo):
            moves[venv] = f"{site.path}/.venv"
    mention = re.compile(r"""(^|[\s="',;]|file://|-[IL])""" + re.escape(site.repo) + r"(?![\w.-])")

    def redirect(entry: str) -> str:
        real = os.path.realpath(entry) if entry.startswith("/") else ""
        for old, new in moves.items():
            if is_inside(real, old):
                return new + real.removeprefix(old)
        return mention.sub(lambda found: found[1] + site.path, entry)

    for name, value in environment.items():
        if not name.startswith("PI_"):
            environment[name] = ":".join(map(redirect, re.split(":(?!//)", value)))

    # pi needs Node, even one that lives in the checkout. The programs beside that one stay hidden.
    node = which("node")
    if node and redirect(os.path.dirname(node)) != os.path.dirname(node):
        links = f"{site.path}/.git/pmd-bin"
        with suppress(FileExistsError):
            os.makedirs(links)
            os.symlink(node, f"{links}/node")
        environment["PATH"] = f"{links}:{environment['PATH']}"
    return environment


def lane_environment(lane: Lane, base: Commit | None) -> dict[str, str]:
    """The environment of pi, --prepare and --check. `base` is the commit that a worktree's changes start from.

    If a variable can change what a check tests, `CheckKey` must have it too.
    """
    environment = moved_environment(lane.site) if lane.site else dict(os.environ)
    for name in ("PMD_BASE", "PMD_ITEM"):
        environment.pop(name, None)

    environment |= dict.fromkeys(CHILD_FLAGS, "1")
    environment |= {MARKER: lane.mark, "PMD_INDEX": str(lane.number), "PWD": lane.cwd}
    if lane.item:
        environment["PMD_ITEM"] = lane.item
    if base:
        environment["PMD_BASE"] = base
    if lane.site:
        # Docker Compose would name its project after the folder, and so share the user's containers and volumes.
        environment["COMPOSE_PROJECT_NAME"] = f"pmd-{lane.name}-{zlib.crc32(os.fsencode(lane.site.path)):08x}"
    return environment


class Stopped(Exception):
    """The rest of a lane's steps are not to run."""

    def __init__(self, stop: Stop, fault: str | None = None, output: str = "") -> None:
        super().__init__(stop)
        self.stop = stop
        self.fault = fault
        self.output = output


class Limits:
    """Gives the reason, if there is one, for which the steps must stop."""

    def __init__(self, seconds: float, is_cancelled: Callable[[], bool]) -> None:
        self.deadline = time.time() + seconds
        self.is_cancelled = is_cancelled
        self.was_signalled = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self.hear_signal)

    def hear_signal(self, *_: object) -> None:
        self.was_signalled = True

    def reason(self) -> Stop | None:
        if self.was_signalled or self.is_cancelled():
            return Stop.KILLED
        if time.time() >= self.deadline:
            return Stop.DEADLINE
        return None

    def insist(self) -> None:
        reason = self.reason()
        if reason:
            raise Stopped(reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The deadline stands still meanwhile."""
        left = self.deadline - time.time()
        self.deadline = NEVER
        try:
            yield
        finally:
            self.deadline = time.time() + left


class Child:
    """The process of one step. It leads a session of its own, and signals go to its whole group, except for pi."""

    def __init__(self, pid: int, log: IO[bytes] | None = None) -> None:
        self.pid = pid
        self.log = log
        self.code: int | None = None  # until it has been reaped
        self.output: int | None = None  # a pipe that must be read while it runs
        self.fault: str | None = None  # why it cannot go on

    def send(self, number: signal.Signals) -> None:
        os.killpg(self.pid, number)

    def read_output(self) -> None:
        """Take what its pipe holds."""

    def is_idle(self) -> bool:
        """Whether its work is over, so that it should exit by itself."""
        return False

    def tend(self) -> None:
        """The chores of each tick."""
        if not self.log:
            return
        with suppress(OSError):
            size = os.fstat(self.log.fileno()).st_size
            if size > MAX_LOG:
                tail = os.pread(self.log.fileno(), BLOCK, size - BLOCK)
                self.log.truncate(0)
                self.log.write(tail)

    def close(self) -> None:
        if self.log:
            self.log.close()


def open_log(path: str) -> IO[bytes]:
    return open(open_own(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_TRUNC), "ab", buffering=0)


def spawn(argv: Sequence[str], cwd: str, env: Mapping[str, str], **options: Any) -> int:
    """Start a program in a session of its own. `Watcher` reaps it."""
    trace(argv)
    process = subprocess.Popen(argv, cwd=cwd, env=env, start_new_session=True, **options)
    process.returncode = 0  # or subprocess would reap it first
    return process.pid


class Watcher:
    """Runs one child at a time, and ends it when the limits say so."""

    LINGER = 3  # how long a child may take to exit by itself once it is idle

    def __init__(self, limits: Limits, kill_grace_ms: int) -> None:
        self.limits = limits
        self.kill_grace = kill_grace_ms / 1000
        self.child: Child | None = None
        self.reaps_all = False  # every orphan below this process becomes its child
        self.groups: list[int] = []  # of the commands, whose background jobs may outlive them
        self.lifeline: int | None = None  # the pipe to a dead man's switch

        # A child's death interrupts the sleep in `tick`.
        self.wakeup, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def adopt_orphans(self) -> None:
        self.reaps_all = become_subreaper()

    def tick(self, seconds: float) -> bool:
        """Sleep until the child speaks or dies, tend it, and say whether it did."""
        child = self.child
        sources = [self.wakeup]
        if child and child.output is not None:
            sources.append(child.output)

        ready = select.select(sources, [], [], seconds)[0]
        if self.wakeup in ready:
            os.read(self.wakeup, BLOCK)
            self.reap()
        if child and child.output in ready:
            child.read_output()
        if child:
            child.tend()
        return bool(ready)

    def reap(self) -> bool:
        """Collect the children that have died, and say whether any remain."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if self.child and pid == self.child.pid:
                self.child.code = os.waitstatus_to_exitcode(status)

    def watch(self, child: Child, shield: float = 0) -> None:
        """Wait for a child to end. If it had to be ended for a reason, which a shield delays, raise that."""
        self.child = child
        shielded_until = time.monotonic() + shield
        idle_until = NEVER
        reason = None
        while child.code is None and not child.fault:
            self.tick(TICK)
            now = time.monotonic()
            if child.code is None and now >= shielded_until:
                reason = self.limits.reason()

            idle_until = min(idle_until, now + self.LINGER) if child.is_idle() else NEVER
            if reason or now >= idle_until:
                break

        self.end_child()
        if child.fault:
            raise Stopped(Stop.FAULT, child.fault)
        if reason:
            raise Stopped(reason)

    def end_child(self) -> None:
        """Give a living child one SIGTERM, since a second would cut pi's shutdown short. SIGKILL follows the grace."""
        child = self.child
        if not child:
            return

        self.send(child, signal.SIGTERM)
        kill_at = time.monotonic() + self.kill_grace
        while child.code is None:
            self.tick(TICK)
            if time.monotonic() >= kill_at + refresh_time():
                self.send(child, signal.SIGKILL)

        for _ in range(64):  # all that its pipe can hold; a leftover might write to it for ever
            if not self.tick(0):
                break
        child.close()
        self.child = None

    @staticmethod
    def send(child: Child, number: signal.Signals) -> None:
        if child.code is None:  # an unreaped child's pid cannot be another's
            with suppress(ProcessLookupError, PermissionError):
                child.send(number)

    def run_program(self, lane: Lane, argv: Sequence[str], env: Mapping[str, str], feed: str = "") -> int:
        """Run a program in $PWD, with its output in the lane's OUTPUT file, and give its exit code."""
        import tempfile

        log = open_log(lane.path(OUTPUT))
        with tempfile.TemporaryFile() as stdin:
            stdin.write(feed.encode(errors="replace"))
            stdin.seek(0)
            child = Child(spawn(argv, env["PWD"], env, stdin=stdin, stdout=log, stderr=log), log)

        self.groups.append(child.pid)
        if self.lifeline is not None:
            with suppress(BrokenPipeError):
                os.write(self.lifeline, f"{child.pid}\n".encode())
        self.watch(child)
        return child.code or 0

    def run_command(self, lane: Lane, line: str, env: Mapping[str, str], failure: Stop, feed: str = "") -> None:
        """Run --prepare or --check, and raise `failure` unless it passes."""
        try:
            code = self.run_program(lane, [which("bash") or "sh", "-c", line], env, feed)
        except Stopped as stopped:
            raise Stopped(stopped.stop, output=end_of_output(lane)) from None
        if code:
            raise Stopped(failure, f"exited with {code}", end_of_output(lane))

    @contextmanager
    def dead_mans_switch(self, lane: Lane, action: Callable[[], object]) -> Iterator[None]:
        """If this process dies within the block, a fork ends the command that runs, and then takes an action.

        A user's command has no guard to end it. It is known by its group, since it may have cleared the lane's mark.
        """
        reader, self.lifeline = os.pipe()

        def await_death() -> None:
            with open(reader) as pipe:
                last_group = [int(line) for line in pipe][-1:]
            sweep(lane.mark, self.kill_grace, lambda process: process.group in last_group)
            action()

        pid = fork(lane, await_death, keep=[reader])
        os.close(reader)
        try:
            yield
        finally:
            with suppress(ChildProcessError):  # it has died and been reaped, so its pid may be another's
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            os.close(self.lifeline)
            self.lifeline = None

    def sweep(self, mark: str) -> int:
        """End all that the steps have left running, and count it."""
        if self.reaps_all and not self.reap():  # a subreaper without children has no descendants, marked or not
            return 0
        if self.reaps_all:
            return sweep(mark, self.kill_grace, lambda process: process.parent == os.getpid())

        # A group's number cannot be reused while it has members, and a new group would have its leader.
        groups = {group for group in self.groups if not start_time(group)}
        return sweep(mark, self.kill_grace, lambda process: process.group in groups)


def end_of_output(lane: Lane) -> str:
    """The end of what the lane's last command printed, without colours."""
    return re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", read_text(lane.path(OUTPUT), -4000))


# ==== Following =======================================================================================================


def pi_lives(lane: Lane, record: Record) -> bool:
    """pi holds a lock on its brief, which shows in any PID namespace. A wrapper around pi may have closed that."""
    return is_locked(lane.path(BRIEF)) or bool(record.lstart and start_time(record.pid or 0) == record.lstart)


def liveness(wave: Wave, lane: Lane) -> tuple[Record, bool]:
    """A lane's record, and whether it is alive. The lock is looked at first, so the record is at least as new."""
    is_supervised = is_locked(lane.path(LOCK))
    record = read_record(lane)
    if record.ended_at:
        return record, False
    if is_supervised:
        return record, True
    if not is_local(wave):  # that host's locks may not show here, so its deadline must speak for a lane
        return record, time.time() < (record.started_at or wave.owner.started_at) + lane.deadline_sec + 60
    return record, pi_lives(lane, record)


def is_alive(wave: Wave, lane: Lane) -> bool:
    return liveness(wave, lane)[1]


def leave_bill(wave: Wave, lane: Lane, progress: Progress) -> None:
    """Leave what a lane cost where the host extension will add it to the calling session's total."""
    usage = progress.usage
    session = wave.owner.session_id or ""
    if not any(usage) or not re.fullmatch(r"[\w-]+", session):
        return

    provider, _, model = progress.model.partition("/")
    cost = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "total": usage.cost}
    figures = camel_keys(usage._asdict()) | {"totalTokens": usage.tokens, "cost": cost}
    bill = {"kind": "subagent", "provider": provider, "model": model, "note": lane.address, "usage": figures}
    with suppress(Refusal):  # only the host extension makes that folder
        create(f"{state_dir()}/bills/{session}.{lane.mark}", [json.dumps(bill).encode()])


def close_lane(wave: Wave, lane: Lane, leftovers: int) -> None:
    """Record a lane's end, and retire its lock, which the caller holds."""
    note(lane, leftovers=leftovers, ended_at=time.time())
    if wave.owner.pid_space in ("", pid_space()):  # or its processes were out of sight, and are still to be swept
        with suppress(Refusal):
            remove(lane.path(LOCK))


def stand_in(wave: Wave, lane: Lane) -> None:
    """Take the last steps for a supervisor that died. Its pi ends by itself, unless it is stuck."""
    record = read_record(lane)
    grace = wave.kill_grace_ms / 1000
    was_told_to_end = os.path.lexists(lane.path(KILL)) and not record.ended_at and not record.stop
    if was_told_to_end and pi_lives(lane, record):
        note(lane, stop=Stop.KILLED)

    def is_pi(process: Process) -> bool:  # a forged record cannot hold the lock
        return process.pid == record.pid and is_locked(lane.path(BRIEF)) and start_time(process.pid) == record.lstart

    leftovers = sweep(lane.mark, grace + refresh_time(), is_pi, warned=record.pid)  # the guard has sent pi its SIGTERM
    if is_locked(lane.path(BRIEF), patience=grace + 1):
        return  # it is out of our sight, so its end is not ours to record

    if lane.site:
        with suppress(Refusal):  # collect tries again, and says why not
            seal_and_read_work(wave, lane)
    if not record.ended_at and not record.rechecked:
        leave_bill(wave, lane, read_progress(lane))
    close_lane(wave, lane, leftovers)


class Follower:
    """Derives one lane's status again and again, reading only what is new."""

    def __init__(self, wave: Wave, lane: Lane, verbatim: bool = False) -> None:
        self.wave = wave
        self.lane = lane
        self.scanner = Scanner(verbatim)
        self.has_started_stand_in = False

    def catch_up(self) -> Progress:
        return self.scanner.scan(read_blocks(self.lane.path(EVENTS), self.scanner.offset))

    def status(self) -> Status:
        now = time.time()
        age = None
        with refusing(f"read {self.lane.path('.*')}", "they must be plain files of yours"):
            # This comes first, since a lane that was dead then has written all of its events.
            record, alive = liveness(self.wave, self.lane)
            progress = self.catch_up()
            err_tail = read_text(self.lane.path(ERR), -1000).strip()
            lane = with_title(with_current_check(self.lane, record))
            if self.scanner.offset:
                with suppress(FileNotFoundError):
                    age = round(max(0, now - os.path.getmtime(lane.path(EVENTS))), 1)
        return Status(self.wave, lane, progress, record, alive, err_tail, age, now)

    def await_or_take_over(self, patience: float = 0) -> bool:
        """Wait a little for the lane to end and be swept, and say whether it has. A dead supervisor gets a stand-in."""
        path = self.lane.path(LOCK)
        if is_locked(path, patience):
            return False
        if not os.path.lexists(path):
            return True
        if not self.has_started_stand_in and is_local(self.wave):
            self.start_stand_in()
            return False

        if is_alive(self.wave, self.lane):
            time.sleep(patience)
            return False
        return True

    def start_stand_in(self) -> None:
        try:
            with open(self.lane.path(LOCK), "r+b", opener=open_own) as lock:
                self.has_started_stand_in = try_lock(lock, fcntl.LOCK_EX, TICK)
                if self.has_started_stand_in and os.fstat(lock.fileno()).st_nlink:
                    note(self.lane, orphaned=True)
                    fork(self.lane, partial(stand_in, self.wave, self.lane), keep=[lock.fileno()])
        except OSError:  # it has just ended, or its files are not ours to change
            self.has_started_stand_in = True

    def is_winding_up(self) -> bool:
        """Whether the lane's work is over, so that at most its sweep and its seal remain."""
        if not is_local(self.wave):
            return False
        if not is_locked(self.lane.path(LOCK)):
            return True
        record = read_record(self.lane)
        return bool(record.ended_at or record.orphaned)


def followers_of(wave: Wave, names: Sequence[str] = (), verbatim: bool = False) -> list[Follower]:
    return [Follower(wave, lane, verbatim) for lane in select_lanes(wave, names)]


def statuses_of(wave: Wave, followers: Iterable[Follower]) -> list[Status]:
    with holding(wave):
        return [follower.status() for follower in followers]


def ticks(followers: Sequence[Follower], seconds: float, interval: float, any_will_do: bool = False) -> Iterator[None]:
    """Yield now and every interval, until time is up or the lanes have ended. Dead supervisors get stand-ins."""
    end = time.monotonic() + seconds
    next_tick = 0.0
    pending = list(followers)
    while True:
        pending = [follower for follower in pending if not follower.await_or_take_over()]
        now = time.monotonic()
        if not pending or now >= end or (any_will_do and len(pending) < len(followers)):
            return
        if now >= next_tick:
            next_tick = now + interval
            yield

        # Watching one lock is enough, unless any lane will do. Then the others are looked at often.
        pause = 0.02 + len(pending) / 2000 if any_will_do else 1
        pending[0].await_or_take_over(max(0.001, min(pause, next_tick - now, end - now)))


def await_sweep(followers: Sequence[Follower]) -> None:
    """Wait for lanes that have ended or were told to, for as long as that can take."""
    grace = max((follower.wave.kill_grace_ms for follower in followers), default=0) / 1000
    patience = 2 * grace + LONGEST_REFRESH + 10
    for _ in ticks(followers, patience, patience):
        pass


def await_winding_up(followers: Sequence[Follower]) -> None:
    """Let each lane whose work is over, or whose supervisor has died, reach its end."""
    await_sweep([follower for follower in followers if follower.is_winding_up()])


def successor_of(wave: Wave, record: Record) -> Wave | None:
    """The wave in which `resume` carried a lane on, unless that has been released."""
    if not record.successor:
        return None
    try:
        later = read_wave(wave.home, record.successor)
    except NoSuchWave:
        return None
    return later if later.id == record.successor_id else None


def predecessor_of(wave: Wave, lane: Lane) -> tuple[Wave, Lane] | None:
    """The lane that `resume` made this one for, unless that has been released."""
    if not lane.resumes:
        return None
    wave_name, _, lane_name = lane.resumes.partition("/")
    try:
        earlier_wave = read_wave(wave.home, wave_name)
        [earlier] = select_lanes(earlier_wave, [lane_name])
    except Refusal:
        return None

    leads_here = read_record(earlier).successor_id == wave.id and earlier_wave.owner.started_at < wave.owner.started_at
    return (earlier_wave, earlier) if leads_here else None


def first_wave_of(wave: Wave) -> Wave:
    """The oldest wave from which `resume` leads to all of this one's lanes."""
    lane = wave.lanes[0]
    names = {each.name for each in wave.lanes}
    first = wave
    while found := predecessor_of(wave, lane):
        wave, lane = found
        if names <= {each.name for each in wave.lanes}:
            first = wave
    return first


class Lineage:
    """Follows lanes to the newest wave in which `resume` has carried each on, and keeps those waves locked."""

    def __init__(self, locks: ExitStack) -> None:
        self.locks = locks
        self.waves: dict[str, Wave] = {}  # by id

    def lock(self, wave: Wave) -> None:
        await_winding_up(followers_of(wave))
        self.locks.enter_context(editing(wave))
        self.waves[wave.id] = wave

    def follow(self, wave: Wave, lane: Lane) -> list[Follower]:
        """A lane and its successors, oldest first."""
        row = {wave.id: Follower(wave, lane)}  # by wave, since a forged record could lead in a circle
        while True:
            record = read_record(lane)
            later = self.waves.get(record.successor_id) if record.successor else None
            later = later or successor_of(wave, record)
            if not later or later.id in row:
                return list(row.values())

            if later.id not in self.waves:
                self.lock(later)
            [lane] = select_lanes(later, [lane.name])
            row[later.id] = Follower(later, lane)


@contextmanager
def rows_of_lanes(wave: Wave, names: Sequence[str]) -> Iterator[list[list[Follower]]]:
    """Each of these lanes with its successors. No other call changes them meanwhile."""
    with ExitStack() as locks:
        lineage = Lineage(locks)
        lineage.lock(wave)
        yield [lineage.follow(wave, lane) for lane in select_lanes(wave, names)]


@contextmanager
def newest_lanes(wave: Wave, names: Sequence[str]) -> Iterator[list[Status]]:
    with rows_of_lanes(wave, names) as rows:
        yield [row[-1].status() for row in rows]


# ==== Supervisor ======================================================================================================

TOOL_UPDATE_GAP = 10  # seconds between the tool_execution_update lines that are kept
LONGEST_SEAL = 300  # for which neither the deadline nor a kill interrupts a seal
HEAD_START = 0.03  # for the caller to take in a dispatch's result before booting lanes fill every core
STALL = 3  # for which a slot may stay free before lanes pass the one at the front, which must be suspended

# A booting pi waits only 0.2 s for the locks on its settings, which a starved pi can hold for longer.
BOOTS_AT_ONCE = 4 * (os.cpu_count() or 1)
LONGEST_BOOT = 30  # that holds up the next one
MOST_STANDBYS = 4  # pis that are booted ahead of their slot
LOCKED_OUT = rb"settings\.json: Lock file is already being held|code: 'ELOCKED'"
REBOOT_PAUSES = (0, 0.25, 0.5, 1, 2, 4, 8)  # together they outlast a stale lock, which pi breaks after 10 s


def is_spent(wave: Wave) -> bool:
    """Whether the costs that the guards have entered use up the budget."""
    if not wave.budget:
        return False
    costs = re.findall(rb"-?\d[\d.]*(?:e-?\d+)?", read_own(wave.file(SPENT)))
    return sum(map(float, costs)) >= wave.budget


def pi_argv(wave: Wave, lane: Lane, setup_flags: Sequence[str]) -> list[str]:
    argv = [wave.pi_bin, "--mode", "json", "--session", lane.path(SESSION), "-ns", "-e", wave.file(GUARD_FILE)]
    argv += ["--tools", lane.tools] if lane.tools else ["--no-tools"]
    if lane.model:
        argv += ["--model", lane.model]
    if lane.thinking:
        argv += ["--thinking", lane.thinking]
    if lane.no_extensions:
        argv.append("-ne")
    if not lane.mcp:
        argv.append("--no-mcp")
    return [*argv, *setup_flags, "@" + lane.path(BRIEF)]


def trust_flags(trusted: bool | None) -> list[str]:
    if trusted is None:
        return []
    return ["--approve" if trusted else "--no-approve"]


def pi_settings(folder: str) -> Json:
    return parse_line(read_own(os.path.realpath(f"{folder}/settings.json")).removeprefix(b"\xef\xbb\xbf"))


def has_user_extensions() -> bool:
    settings = pi_settings(agent_dir())
    files = set(list_folder(f"{agent_dir()}/extensions")) - {"pmd.js"}
    return bool(files or settings.get("extensions") or settings.get("packages"))


def stranded_sources(lane: Lane) -> list[str]:
    """The extensions and packages that the project's settings name by a path that leads nowhere from the worktree."""
    settings = pi_settings(f"{lane.origin}/.pi")
    entries = [
        entry for key in ("extensions", "packages") if LANES.accepts(settings.get(key)) for entry in settings[key]
    ]
    stranded = []
    for entry in entries:
        source = text_at(entry, "source") or entry
        if is_text(source):
            in_checkout = os.path.normpath(os.path.join(lane.origin, ".pi", source))
            in_worktree = os.path.normpath(os.path.join(lane.cwd, ".pi", source))
            if os.path.exists(in_checkout) and not os.path.exists(in_worktree):
                stranded.append(in_checkout)
    return stranded


def setup_flags(wave: Wave, lane: Lane, watcher: Watcher) -> list[str]:
    """The flags that make pi load of the project's setup what it would load in the checkout."""
    if not lane.site:
        return trust_flags(lane.trusted)

    trusted = saved_trust(lane.origin) if lane.trusted is None else lane.trusted  # pi has none saved for a worktree
    if lane.no_extensions or not has_setup(lane.origin):
        return trust_flags(trusted)

    # Only pi can tell what an extension decides about trust, and which of a package's extensions are enabled.
    extension_may_decide = lane.trusted is None and has_user_extensions()
    stranded = stranded_sources(lane)
    if not extension_may_decide and not (trusted and stranded):
        return trust_flags(trusted)

    setup = probe_setup(wave, lane, watcher)
    flags = trust_flags(setup["trusted"])
    for path in setup["extensions"]:
        if any(is_inside(path, source) for source in stranded):
            flags += ["-e", path]
    return flags


def probe_setup(wave: Wave, lane: Lane, watcher: Watcher) -> Json:
    """Ask a pi in the checkout whether it trusts the project, and which extensions it loads."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="pmd-") as folder:
        create(f"{folder}/probe.mjs", [SETUP_PROBE.encode()])
        argv = [wave.pi_bin, "--mode", "json", "--no-session", "-ns", "--no-mcp", "-e", f"{folder}/probe.mjs"]
        in_checkout = lane._replace(site=None, cwd=lane.origin)
        watcher.run_program(lane, [*argv, *trust_flags(lane.trusted)], lane_environment(in_checkout, None))

    for event in map(parse_line, read_own(lane.path(OUTPUT)).split(b"\n")):
        if event.get("type") == "pmd-setup":
            return event
    raise Refusal(f"pi does not start in {lane.origin}: {one_line(end_of_output(lane), 300)}")


def news_for(record: Record) -> str | None:
    """What a continuation must know of its files. It follows the brief."""
    news = []
    if record.changed_under_it:
        news.append(f"These files have changed since you last saw them: {listing(record.changed_under_it, 40)}.")
    if record.prepare_failure:
        news.append(f"The command that prepares your folder failed, and must work. It ended:\n{record.prepare_failure}")
    if record.conflicts:
        news.append(
            f"Your earlier work conflicts with the checkout in: {listing(record.conflicts, 40)}. Resolve that first. "
            "Remove the conflict markers, and keep what both sides meant. Where NAME~LANE lies beside NAME, "
            "it is your version: merge it into NAME, and delete it."
        )
    return joined("\n", news) or None


def guard_settings(wave: Wave, lane: Lane, record: Record) -> Json:
    """The comment at the top of GUARD explains these."""
    instructions = [UNATTENDED, ROLE_INSTRUCTIONS.get(lane.role or "")]
    outer_rules = []
    if lane.site:
        instructions.append(APART.format(repo=lane.site.repo))
        for folder in parents(lane.site.repo):
            outer_rules += [f"{folder}/{name}" for name in RULE_FILES if os.path.isfile(f"{folder}/{name}")][:1]

    return {
        "brief": lane.path(BRIEF),
        "sharedBytes": lane.shared_bytes,
        "instructions": joined(" ", instructions),
        "note": news_for(record),
        "cacheKey": f"pmd-{wave.id}",
        "tools": [(tool, tool_pattern(tool)) for tool in split_tools(lane.tools)],
        "model": lane.model,
        "provenModel": lane.proven_model,
        "deadlineSec": lane.deadline_sec,
        "graceSec": lane.checkpoint_grace_sec,
        "maxTurns": lane.max_turns,
        "maxCost": lane.max_cost,
        "budget": wave.budget,
        "blocked": BLOCKED,
        "tree": lane.site and {"repo": lane.site.repo, "path": lane.site.path},
        "outerRules": outer_rules,
        "agentDir": agent_dir(),
        "supervisor": os.getpid(),
        "killGraceMs": wave.kill_grace_ms,
        "record": lane.path(RECORD),
        "err": lane.path(ERR),
        "spent": wave.file(SPENT),
        "loginLock": login_lock(),
    }


class Relay:
    """Copies pi's events to disk and into a Progress. Of a chatty tool's updates, it keeps one now and then."""

    def __init__(self, path: str) -> None:
        self.descriptor = open_own(path, os.O_WRONLY | os.O_APPEND)
        self.scanner = Scanner()
        self.held = b""  # the start of a line that is still too short to judge
        self.keeping: bool | None = None  # for the line in progress
        self.next_update = 0.0

    def keeps(self, start_of_line: bytes) -> bool:
        if not start_of_line.startswith(TOOL_UPDATE):
            return True
        if time.monotonic() < self.next_update:
            return False
        self.next_update = time.monotonic() + TOOL_UPDATE_GAP
        return True

    def feed(self, chunk: bytes) -> None:
        pieces = io.BytesIO(self.held + chunk)
        self.held = b""
        kept = []
        for piece in pieces:
            if self.keeping is None and TOOL_UPDATE.startswith(piece):
                self.held = piece
                break
            if self.keeping is None:
                self.keeping = self.keeps(piece)
            if self.keeping:
                kept.append(piece)
            if piece.endswith(b"\n"):
                self.keeping = None

        block = b"".join(kept)
        with open(self.descriptor, "ab", closefd=False) as file:
            file.write(block)
        self.scanner.scan([block])


class Pi(Child):
    """A lane's pi. It is started in three moves, so that it can have its pid, and then boot, ahead of its slot.

    1. It is spawned behind a gate, which is a shell that waits for a line.
    2. `boot` opens the gate. pi boots, reads a second line, and waits for more.
    3. `start_work` closes its stdin, and pi starts to work.
    """

    GATE = ("sh", "-c", 'read -r _ && exec "$@"', "sh")

    def __init__(self, wave: Wave, lane: Lane, flags: Sequence[str], relay: Relay) -> None:
        record = read_record(lane)
        environment = lane_environment(lane, record.start)
        environment["PMD_GUARD"] = json.dumps(guard_settings(wave, lane, record))

        # dash is quicker than bash, but drops the variables whose names it cannot spell.
        has_odd_names = not all(name.isascii() and name.isidentifier() for name in environment)
        shell = (has_odd_names and which("bash")) or "/bin/sh"

        stdin, feed = os.pipe()
        output, stdout = os.pipe()
        log = open_log(lane.path(ERR))
        with open(lane.path(BRIEF), "r+b", opener=open_own) as witness, open(stdout, "wb"):
            try_lock(witness, fcntl.LOCK_EX, TICK)  # pi inherits this lock; see `pi_lives`
            streams = {"stdin": stdin, "stdout": stdout, "stderr": log, "pass_fds": [witness.fileno()]}
            argv = [*self.GATE, *pi_argv(wave, lane, flags)]
            super().__init__(spawn(argv, lane.cwd, environment, executable=shell, **streams), log)

        self.output = output
        self.stdin = stdin  # our copy, to see whether pi has read from it
        self.feed = open(feed, "wb", buffering=0)  # noqa: SIM115 - `start_work` closes it
        self.relay = relay
        self.progress = relay.scanner.progress
        self.needs_guard = bool(lane.max_turns or lane.max_cost or lane.site or wave.budget)
        self.on_booted: Callable[[], None] | None = None
        self.boot_ends_at = NEVER

    def boot(self, on_booted: Callable[[], None]) -> None:
        self.feed.write(b"\n\n")
        self.on_booted = on_booted
        self.boot_ends_at = time.monotonic() + LONGEST_BOOT

    def start_work(self) -> None:
        self.feed.close()

    def send(self, number: signal.Signals) -> None:
        os.kill(self.pid, number)  # a wrapper such as `timeout` would pass on a second signal

    def read_output(self) -> None:
        assert self.output is not None
        chunk = os.read(self.output, 1 << 16)
        if not chunk:
            os.close(self.output)
            self.output = None
        elif not self.fault:
            self.take_events(chunk)

    def take_events(self, chunk: bytes) -> None:
        try:
            self.relay.feed(chunk)
        except OSError as error:
            self.fault = f"cannot write the lane's events: {error.strerror}"
        if self.needs_guard and self.progress.briefed and not self.progress.guard:
            self.fault = "pi started without pmd's guard, so its limits would not hold"

    def is_idle(self) -> bool:
        return bool(self.progress.guard.get("refused")) or self.progress.doing is Doing.SHUTTING_DOWN

    def tend(self) -> None:
        super().tend()
        if not self.on_booted:
            return
        has_read_its_line = not select.select([self.stdin], [], [], 0)[0]
        if has_read_its_line or self.progress.started or self.code is not None or time.monotonic() > self.boot_ends_at:
            self.on_booted()
            self.on_booted = None

    def close(self) -> None:
        super().close()
        self.feed.close()
        os.close(self.stdin)
        if self.output is not None:
            os.close(self.output)


class Supervisor:
    """Takes one lane's steps, in a fork of the dispatcher. A step that cannot go on raises `Stopped`.

    It stands in the work directory, and so finds its files even after the project has been moved.
    """

    CALLS_THE_MODEL = True

    def __init__(self, wave: Wave, lane: Lane, tether: int | None) -> None:
        os.chdir(wave.home.path)
        self.wave = wave
        self.lane = lane
        self.tether = tether  # the pid of a dispatcher whose end cancels the lane
        self.queues = Queues(wave, lane.number)
        self.limits = Limits(lane.deadline_sec, self.is_cancelled)
        self.watcher = Watcher(self.limits, wave.kill_grace_ms)
        self.relay = Relay(lane.path(EVENTS))
        self.pi: Pi | None = None  # one that has been spawned, and has not run yet
        self.was_stopped = False

    @property
    def progress(self) -> Progress:
        return self.relay.scanner.progress

    @property
    def jobs(self) -> int:
        return self.wave.jobs or MAX_LANES

    def follow_move(self) -> None:
        with suppress(FileNotFoundError):
            if os.getcwd() != self.wave.home.path:
                home = self.wave.home._replace(path=os.getcwd())
                self.wave = parse_manifest(self.wave.manifest, home, self.wave.name)
                self.lane = self.wave.lanes[self.lane.number - 1]._replace(check=self.lane.check)

    def is_cancelled(self) -> bool:
        self.follow_move()
        is_deleted = not os.fstat(self.queues.descriptor).st_nlink
        caller_has_gone = self.tether not in (None, os.getppid())
        return is_deleted or caller_has_gone or os.path.lexists(self.lane.path(KILL))

    def run(self, in_line: Callable[[], None]) -> None:
        """The lane's life. `in_line` tells the dispatcher that it has its places in the queues."""
        self.attempt(self.line_up)
        in_line()
        if not self.was_stopped:
            self.attempt(self.take_steps)

        is_spared = self.lane.keep_background and self.progress.gave_final_answer and not self.was_stopped
        leftovers = 0 if is_spared else self.watcher.sweep(self.lane.mark)
        self.attempt(self.seal)  # after the sweep, so that nothing writes meanwhile
        if self.CALLS_THE_MODEL:
            leave_bill(self.wave, self.lane, self.progress)
        close_lane(self.wave, self.lane, leftovers)

    def attempt(self, steps: Callable[[], None]) -> None:
        """Take some steps. If they are cut short, record why. Only the first stop counts."""
        try:
            steps()
        except Stopped as error:
            stopped = error
        except (OSError, Refusal) as error:
            stopped = Stopped(Stop.FAULT, str(error))
        else:
            return

        self.follow_move()
        facts = {"fault": stopped.fault, "output": stopped.output or None}
        if not self.was_stopped:
            facts["stop"] = stopped.stop
        note(self.lane, **without_nulls(facts))
        self.was_stopped = True
        self.watcher.end_child()

    def line_up(self) -> None:
        self.queues.join(Queue.STANDBY)
        self.queues.join(Queue.WORK)
        if self.lane.is_plain:  # any other lines up to boot later, or it would hold up those behind it
            self.queues.join(Queue.BOOT)
        if self.wave.spawns_at_once(self.lane):
            self.spawn_pi(trust_flags(self.lane.trusted))

    def take_steps(self) -> None:
        self.await_slot(Queue.STANDBY, self.jobs + min(self.jobs, MOST_STANDBYS))
        self.watcher.adopt_orphans()
        if not self.lane.is_plain:  # a plain lane boots first, and waits for this slot then
            self.await_slot(Queue.WORK, self.jobs)
        self.set_up()
        is_prepared = self.prepare_for_pi()
        self.run_pi()
        if self.progress.gave_final_answer:
            self.take_last_steps(is_prepared)

    def take_last_steps(self, is_prepared: bool) -> None:
        """The steps that follow a whole answer. `pmd check` takes these again; see FACTS_OF_LAST_STEPS."""
        if self.lane.check:
            if not is_prepared:
                self.prepare_for_check()
            self.check()

    # ---- The steps

    def begin(self, step: Step, **facts: object) -> None:
        """Record the start of a step. Only a seal goes ahead when the lane must stop."""
        reason = self.limits.reason()
        if reason and step is not Step.SEAL:
            raise Stopped(reason)
        started_at = self.limits.deadline - self.lane.deadline_sec
        must_note(self.lane, step=step, step_at=time.time(), started_at=started_at, **facts)

    def begin_writing(self, step: Step) -> None:
        """Begin a step after which a worktree must be sealed. What another step wrote is sealed first."""
        if read_record(self.lane).step_to_seal is not step:
            self.seal()
        self.begin(step, step_to_seal=step if self.lane.site else None)

    def await_slot(self, queue: Queue, slots: int) -> None:
        self.begin(Step.QUEUE)
        with self.limits.paused():
            self.queues.join(queue)
            self.await_front(queue, slots)

            # A boot that outlasts this belongs to a supervisor that is suspended.
            give_up_at = time.monotonic() + 2 * LONGEST_BOOT if queue is Queue.BOOT else NEVER
            while not self.queues.lock_slot(queue, slots) and time.monotonic() < give_up_at:
                self.pause(0.02 + min(slots, len(self.wave.lanes)) / 5000)
            self.queues.leave_line(queue)

        if self.CALLS_THE_MODEL and is_spent(self.wave):
            raise Stopped(Stop.BUDGET)

    def await_front(self, queue: Queue, slots: int) -> None:
        patience = max(TICK, len(self.wave.lanes) / 500)
        busy_at = time.monotonic()
        while not within(patience, lambda: self.queues.await_front(queue)):
            self.pause(0.001)
            if not self.queues.has_free_slot(queue, slots):
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + STALL + 2 * patience:
                return

    def pause(self, seconds: float) -> None:
        self.watcher.tick(seconds)
        self.limits.insist()

    def in_fork(self, action: Callable[[Lane], None], shield: float = 0) -> None:
        """Work on the worktree in a fork, so that this can be ended like any other step."""
        os.environ[MARKER] = self.lane.mark  # so that the sweep finds git
        child = Child(fork(self.lane, partial(action, self.lane)))
        self.watcher.watch(child, shield)
        if child.code:
            raise Stopped(Stop.FAULT)  # the fork has noted why

    def run_command(self, line: str, failure: Stop, feed: str = "") -> None:
        environment = lane_environment(self.lane, read_record(self.lane).start)
        take_over = partial(Follower(self.wave, self.lane).await_or_take_over, patience=1)
        with self.watcher.dead_mans_switch(self.lane, take_over):
            self.watcher.run_command(self.lane, line, environment, failure, feed)

    def set_up(self) -> None:
        if self.lane.site:
            self.begin(Step.WORKTREE)
            self.in_fork(set_up_worktree)

    def prepare(self) -> Stopped | None:
        """Run --prepare, and give its failure."""
        if not self.lane.prepare:
            return None

        failure = None
        self.begin_writing(Step.PREPARE)
        try:
            self.run_command(self.lane.prepare, Stop.PREPARE)
        except Stopped as stopped:
            if stopped.stop is not Stop.PREPARE:
                raise
            failure = stopped
        self.seal()
        return failure

    def prepare_for_pi(self) -> bool:
        """Earlier work can be why --prepare fails, as with a conflict in a lock file. Then the lane must mend that."""
        failure = self.prepare()
        if not failure:
            return True
        if not read_record(self.lane).carries_work:
            raise failure
        must_note(self.lane, prepare_failure=f"$ {one_line(self.lane.prepare or '', 500)}\n{failure.output}")
        return False

    def prepare_for_check(self) -> None:
        failure = self.prepare()
        if failure:
            raise Stopped(Stop.CHECK, f"could not run, since --prepare {failure.fault}", failure.output)

    def seal(self) -> None:
        self.follow_move()
        if self.lane.site and read_record(self.lane).step_to_seal:
            self.begin(Step.SEAL)
            self.in_fork(seal, LONGEST_SEAL)

    def check(self) -> None:
        assert self.lane.check
        self.begin_writing(Step.CHECK)
        self.run_command(self.lane.check, Stop.CHECK, read_progress(self.lane, verbatim=True).answer)
        must_note(self.lane, checked=True)

    def spawn_pi(self, flags: Sequence[str]) -> Pi:
        self.pi = Pi(self.wave, self.lane, flags, self.relay)
        self.watcher.child = self.pi
        must_note(self.lane, pid=self.pi.pid, lstart="")
        return self.pi

    def run_pi(self) -> None:
        """Run pi. One that cannot lock its settings while it boots has not seen its brief, and is booted again."""
        flags = setup_flags(self.wave, self.lane, self.watcher)
        history_size = os.path.getsize(self.lane.path(SESSION))
        for attempt, pause in enumerate(REBOOT_PAUSES):
            retry_at = time.monotonic() + pause
            while time.monotonic() < retry_at:
                self.pause(TICK)

            pi = self.boot_pi(flags)
            if self.lane.is_plain and attempt == 0:
                self.await_slot(Queue.WORK, self.jobs)
            self.begin_writing(Step.PI)
            pi.start_work()
            self.watcher.watch(pi)
            note(self.lane, code=pi.code)

            progress = self.progress
            if progress.briefed or progress.turns or not re.search(LOCKED_OUT, read_own(self.lane.path(ERR))):
                return
            os.truncate(self.lane.path(SESSION), history_size)  # pi would resume it with the model of the failed boot
            self.relay.scanner = Scanner()

        raise Refusal(f"pi's settings stay locked; remove the *.json.lock folder in {agent_dir()} or .pi")

    def boot_pi(self, flags: Sequence[str]) -> Pi:
        self.await_slot(Queue.BOOT, min(BOOTS_AT_ONCE, self.jobs))
        pi = self.pi or self.spawn_pi(flags)
        self.pi = None
        pi.boot(on_booted=partial(self.queues.leave, Queue.BOOT))
        note(self.lane, lstart=start_time(pi.pid))
        return pi


class Rechecker(Supervisor):
    """Takes an ended lane's steps again, without pi, on its folder as it now stands."""

    CALLS_THE_MODEL = False

    def line_up(self) -> None:
        self.queues.join(Queue.WORK)

    def take_steps(self) -> None:
        self.relay.scanner.scan(read_blocks(self.lane.path(EVENTS)))
        self.watcher.adopt_orphans()
        self.await_slot(Queue.WORK, self.jobs)
        self.seal()
        if self.progress.gave_final_answer:
            self.set_up()
            self.take_last_steps(is_prepared=False)


def start_supervisors(
    kind: type[Supervisor], wave: Wave, lanes: Sequence[Lane], tether: int | None = None, head_start: float = 0
) -> None:
    """Fork a supervisor for each lane, and wait until all are in line. The caller holds the manifest's lock."""
    import subprocess  # noqa: F401 - once here, or else each fork would load its own copy

    confirmed, in_line = os.pipe()

    def report_in_line() -> None:
        os.close(in_line)
        time.sleep(head_start)

    def supervise(lane: Lane) -> None:
        lock = open_own(lane.path(LOCK), os.O_RDWR)
        fcntl.flock(lock, fcntl.LOCK_EX)
        kind(wave, lane, tether).run(report_in_line)
        os.close(lock)  # waiters wake now, and not after this process has been torn down

    # No lane goes ahead before all have their places.
    queues = Queues(wave, place=0)
    queues.join(Queue.STANDBY)
    queues.join(Queue.WORK)

    gc.freeze()  # or the collector would write to, and so copy, the pages that the forks share
    for lane in lanes:
        try:
            fork(lane, partial(supervise, lane), keep=[in_line])
        except OSError as error:
            note(lane, fault=f"cannot fork: {error.strerror}")

    os.close(in_line)
    os.read(confirmed, 1)  # returns when every supervisor has closed its copy of `in_line`
    os.close(confirmed)
    os.close(queues.descriptor)


# ==== Dispatching =====================================================================================================

MAX_BRIEFS = 100 * 2**20  # characters in all of a wave's briefs
IGNORE_FILES = {".gitignore": b"*\n", ".ignore": b"/*.*\n"}  # outside a repository, pi's grep heeds only .ignore
MAX_ITEM = 4096  # characters
LOOKS_LIKE_A_PATH = r"(?i)@|(\.{0,2}|~)/\S+|[^\s:]+\.(md|markdown|txt|rst)"


class Source(NamedTuple):
    """The ended lane that a new one continues."""

    wave: Wave
    lane: Lane
    record: Record


class Request(NamedTuple):
    """A lane as the caller asks for it."""

    name: str
    settings: Settings
    brief: str | None = None
    brief_path: str | None = None
    item: str | None = None  # to follow the brief
    source: Source | None = None


class Order(NamedTuple):
    """A lane that has been checked, with what it takes to start it."""

    lane: Lane
    brief: str
    session: str | None  # the file with the conversation that it continues
    source: Source | None

    @property
    def carries_work(self) -> bool:
        """Whether its worktree begins with its source's work."""
        earlier = self.source and self.source.lane.site
        return bool(earlier and self.lane.site and earlier.repo == self.lane.site.repo)


class Plan(NamedTuple):
    wave: Wave
    orders: list[Order]


# ---- Checking what the caller asks for


def brief_request(name: str, argument: str, settings: Settings) -> Request:
    """A brief on the command line is text, @file or @-."""
    if argument.startswith("@") and argument != "@":
        return Request(name, settings, brief_path=argument[1:])
    return Request(name, settings, brief=argument)


def read_brief(request: Request) -> str:
    if request.brief_path is not None and request.brief is None:
        text = read_input(request.brief_path)
    elif request.brief is not None and request.brief_path is None:
        text = decode_input(request.brief.encode(errors="surrogatepass"), "the brief")
        if len(text) < 4096 and (re.fullmatch(LOOKS_LIKE_A_PATH, text) or os.path.isfile(text)):
            raise Refusal(f"the brief {text!r} is a path; write @{text.lstrip('@') or 'FILE'} (in a spec: briefPath)")
    else:
        raise Refusal("give exactly one of brief and briefPath")

    if not text.strip():
        raise Refusal("the brief is blank; say what the lane should do")
    return text


def require_few_lanes(number: int) -> None:
    if number > MAX_LANES:
        raise Refusal(f"a wave has at most {MAX_LANES:,} lanes, not {number:,}; split the work into several")


def read_items(words: Sequence[str], brief: str) -> list[str]:
    """The items of --each: those on the command line, or else the lines of stdin."""
    if not words and brief != "@-" and not os.isatty(0):
        words = [line.rstrip() for line in re.split("[\r\n]", read_input("-"))]

    items = [word for word in words if word.strip()]
    require_few_lanes(len(items))
    if not items:
        raise Refusal("--each has no items; give them after the brief, or one on each line of stdin")
    for item in items:
        decode_input(item.encode(errors="surrogatepass"), f"the item {one_line(item, 40)!r}")
        if len(item) > MAX_ITEM:
            raise Refusal(f"the item {one_line(item, 40)!r} is over {MAX_ITEM:,} characters; name a file that holds it")
    return items


def is_address(source: str) -> bool:
    """Whether a value of --from names a lane, and not a session file."""
    return bool(re.fullmatch(f"{KEBAB}/{KEBAB}", source)) and not os.path.isfile(source)


def hold_sources(requests: Sequence[Request], home: WorkDir, locks: ExitStack) -> list[Request]:
    """Find the lanes that --from names. No other call can change their waves until the locks are let go."""
    values = unique(request.settings.get("from_") for request in requests)
    addresses = [value for value in values if value and is_address(value)]
    names = unique(address.partition("/")[0] for address in addresses)
    waves = {name: read_wave(home_of(name, home), name) for name in names}

    lineage = Lineage(locks)
    for wave in sorted(waves.values(), key=lambda wave: wave.owner.started_at):  # as `resume` does, against deadlock
        lineage.lock(wave)

    sources = {}
    for address in addresses:
        wave_name, _, lane_name = address.partition("/")
        [lane] = select_lanes(waves[wave_name], [lane_name])
        record, alive = liveness(waves[wave_name], lane)
        if alive:
            raise Refusal(f"--from {address} is still running; wait for it, or kill it first")
        sources[address] = Source(waves[wave_name], with_current_check(lane, record), record)
    return [request._replace(source=sources.get(request.settings.get("from_"))) for request in requests]


def find_session(request: Request) -> str | None:
    """The session file with which a lane starts."""
    if not request.settings.get("from_"):
        return None
    if request.source:
        path = request.source.lane.path(SESSION)
    else:
        path = os.path.realpath(os.path.expanduser(request.settings["from_"]))
        if is_locked(path.removesuffix(SESSION) + LOCK):
            raise Refusal(f"--from {path} is still running; wait for it, or kill it first")

    remedy = "--from takes WAVE/LANE or a pi session file"
    with refusing(f"read {path}", remedy), open(path, "rb", opener=open_own) as file:
        if parse_line(file.readline(BLOCK)).get("type") != "session":
            raise Refusal(f"{path} holds no session; {remedy}")
    return path


def settings_from(source: Source, overrides: Settings) -> Settings:
    """Nothing carries over from a wave that this user did not dispatch, except to stay out of the checkout."""
    if is_mine(source.wave):
        return inherited_settings(source.lane, overrides)
    return {"worktree": bool(source.lane.site)} | overrides


def find_repository(lane: Lane, source: Source | None) -> tuple[str, str]:
    """The checkout for a lane's worktree, and the lane's folder in it. A source may have made that folder."""
    site = source and source.lane.site
    if source and site and lane.cwd == source.lane.origin and os.path.lexists(f"{site.repo}/.git"):
        return site.repo, lane.cwd.removeprefix(site.repo)
    require_folder(lane.cwd)
    return locate(lane.cwd)


def require_folder(path: str) -> None:
    if not os.path.isdir(path):
        raise Refusal(f"{path} is not a folder; give one with --cwd")


def place_lane(lane: Lane, source: Source | None, config: Config) -> Lane:
    """Settle a lane's folder, its worktree if it is to have one, and the project's setup."""
    cwd = os.path.realpath(os.path.expanduser(lane.cwd))
    if source and source.lane.site and is_inside(cwd, source.lane.site.path):
        cwd = source.lane._replace(cwd=cwd).origin
    lane = lane._replace(cwd=cwd)

    if lane.worktree:
        repo, prefix = find_repository(lane, source)
        if is_inside(config.worktree_dir, repo):
            raise Refusal(f"{config.worktree_dir} is in the repository; set worktreeDir in {agent_dir()}/{CONFIG_FILE}")
        wave_id = lane.mark.partition("-")[0]
        path = f"{config.worktree_dir}/{lane.wave}-{wave_id}/{lane.name}/{os.path.basename(repo) or 'root'}"
        lane = lane._replace(site=Site(repo, path), cwd=os.path.normpath(f"{path}/{prefix}"))
    else:
        require_folder(cwd)
    return lane._replace(trusted=decide_trust(lane.origin, lane.approve))


def plan_order(request: Request, number: int, wave: Wave, config: Config) -> Order:
    faults = Faults()
    brief = ""
    history = None
    with faults.gather():
        require("its name", request.name, NAME)
    with faults.gather():
        brief = read_brief(request)
    with faults.gather():
        history = find_session(request)

    settings = settings_from(request.source, request.settings) if request.source else request.settings
    settings = {"title": title_of(brief)} | settings
    if request.item:
        settings["item"] = request.item
        brief = f"{brief.rstrip()}\n\n{request.item}"

    with faults.gather():
        lane = wave.enrol(plan_lane(request.name, settings, config, os.environ), number)
        faults.extend(lane_faults(lane))
        lane = place_lane(lane, request.source, config)
    faults.refuse()
    return Order(lane, brief, history, request.source)


def plan_orders(requests: Sequence[Request], wave: Wave, config: Config, faults: Faults) -> list[Order]:
    """Lanes that have the same fault share its message."""
    orders = []
    lanes_with: dict[str, list[str]] = defaultdict(list)
    room = MAX_BRIEFS
    for number, request in enumerate(requests, 1):
        try:
            orders.append(plan_order(request, number, wave, config))
            room -= len(orders[-1].brief)
        except Refusal as refusal:
            for fault in refusal.args:
                lanes_with[fault].append(request.name)
        if room < 0:
            raise Refusal("the briefs are over 100 MB in all; let the lanes read the bulk from files")
    faults += (f"lane {listing(names, 3)}: {fault}" for fault, names in lanes_with.items())

    if len(orders) < 2:
        return orders
    shared = len(common_start([order.brief for order in orders]).encode())
    return [order._replace(lane=order.lane._replace(shared_bytes=shared)) for order in orders]


def common_start(texts: Sequence[str]) -> str:
    """What all of the texts begin with. The first and the last in sorted order differ soonest."""
    first = min(texts)
    last = max(texts)
    for index, character in enumerate(first):
        if character != last[index]:
            return first[:index]
    return first


def free_name(name: str, folder: str) -> str:
    """The next name in a row such as w, w-2, w-3."""
    files = list_folder(folder)
    first = re.sub(r"-\d+$", "", name)
    stem = first if first + MANIFEST in files else name
    stem = stem[:58].rstrip("-")

    number = 2
    while any(file.startswith((f"{stem}-{number}-", f"{stem}-{number}.")) for file in files):
        number += 1
    return f"{stem}-{number}"


def clashes(wave: Wave) -> Iterator[str]:
    for name, times in Counter(lane.name for lane in wave.lanes).items():
        if times > 1:
            yield f"lane {name} is given twice; rename one"

    paths = [wave.file(suffix) for suffix in WAVE_FILES]
    paths += [lane.path(suffix) for lane in wave.lanes for suffix in (*LANE_FILES, ARTIFACT, PATCH)]
    if os.path.lexists(wave.file(MANIFEST)):
        free = free_name(wave.name, wave.home.path)
        yield f"wave {wave.name} is in use; choose a free name such as {free}"
    elif taken := list(filter(os.path.lexists, paths)):
        yield f"{listing(taken, 3)} would be overwritten; rename the wave or lane, or move them"


def require_room_for_processes(wave: Wave) -> None:
    """Refuse a wave that would run into the user's limit on processes, which is low on a Mac."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    each_at_work = 16 if LINUX else 4  # pi and its tools; Linux counts threads too
    at_work = min(len(wave.lanes), (wave.jobs or MAX_LANES) + MOST_STANDBYS)
    needed = len(wave.lanes) + at_work * each_at_work
    if limit == resource.RLIM_INFINITY or needed * 10 < limit:
        return

    with_threads = ["-L"] if LINUX else []
    free = limit - len(ps("lstart", *with_threads, "-U", str(os.getuid())))
    if needed > free:
        jobs = (free - len(wave.lanes)) // each_at_work - MOST_STANDBYS
        remedy = f"give --jobs {jobs}" if jobs > 0 else "raise that limit, or run fewer lanes"
        raise Refusal(f"this wave needs about {needed} processes, but `ulimit -u` leaves you {max(0, free)}; {remedy}")


def plan_wave(name: str, requests: Sequence[Request], pace: Settings, call: Call) -> Plan:
    """Check everything, and create nothing. The refusal has the faults that the call has found so far, too."""
    faults = call.faults
    for flag in CHILD_FLAGS:
        if os.environ.get(flag):
            raise Refusal(f"a lane cannot start lanes ({flag} is set); do the work yourself")
    require_few_lanes(len(requests))
    if sum(request.brief_path == "-" for request in requests) > 1:
        raise Refusal(*faults, "only one brief can come from stdin; give the others as @file")

    with faults.gather():
        require("the wave's name", name, NAME)
    if not requests and not faults:
        faults.append("the wave has no lanes; give at least one NAME=BRIEF")
    pi_bin = which(call.config.pi_bin) or ""
    if not pi_bin:
        faults.append(f"{call.config.pi_bin} is not on PATH or is not executable; install pi, or name it with --pi-bin")

    if pace.get("budget"):
        pace = {"jobs": JOBS_ON_A_BUDGET} | pace
    wave = Wave(name, call.home, find_owner(), os.urandom(8).hex(), pi_bin, call.config.kill_grace_ms, **pace)
    orders = plan_orders(requests, wave, call.config, faults)
    wave = wave._replace(lanes=tuple(order.lane for order in orders))
    if NAME.accepts(name):
        faults += clashes(wave)
    faults.refuse()

    require_room_for_processes(wave)
    return Plan(wave, orders)


# ---- Creating and starting it


def open_worktrees(orders: Sequence[Order]) -> tuple[dict[str, Opening], list[str]]:
    """How each lane that has a worktree begins, by its name; and what to tell the caller about that."""
    ledgers = Ledgers()
    fresh: dict[str, Opening] = {}  # by repository
    openings = {}
    notices: list[str] = []
    for order in orders:
        lane = order.lane
        if not lane.site:
            continue

        ledger = ledgers.of(lane)
        if order.source and order.carries_work:
            work = seal_and_read_work(order.source.wave, order.source.lane)
            openings[lane.name] = open_continuation(lane, order.source.lane, work, ledger)
            continue

        if lane.site.repo not in fresh:
            start = commit_snapshot(ledger.git, ledger.snapshot.tree)
            fresh[lane.site.repo] = Opening({Part.START: start}, ledger.git.branch())
            notices += lacking(ledger.snapshot, os.path.dirname(lane.stem), bool(lane.prepare))
        openings[lane.name] = fresh[lane.site.repo]
    return openings, notices


def take_over_folder(lane: Lane, source: Lane, undo: ExitStack) -> Lane | None:
    """The lane in its source's folder, which has the dependencies and the paths that it knows, if that is free."""
    earlier = Worktree(source)
    if not earlier.is_held() or os.path.isfile(f"{earlier.path}/.git"):  # format 1's lie in the work directory
        return None

    later = Worktree(lane.at(earlier.path))
    os.rename(earlier.deed, later.deed)
    undo.callback(earlier.sign_deed)
    undo.callback(os.rename, later.deed, earlier.deed)
    later.sign_deed()
    return later.lane


def copy_session(path: str, cwd: str) -> Iterator[bytes]:
    """A session, to run in another folder. Its last line may be torn."""
    with open(path, "rb") as file:
        header = parse_line(file.readline()) | {"cwd": cwd}
        last = json.dumps(header).encode() + b"\n"
        yield last
        for last in iter(partial(file.read, BLOCK), b""):
            yield last
    if not last.endswith(b"\n"):
        yield b"\n"


def create_lane(order: Order, opening: Opening | None, undo: ExitStack) -> tuple[Lane, dict[Part, Commit]]:
    """Write a lane's files, and give the lane as it now is, with its refs."""
    lane = order.lane
    facts: Json = {"step": Step.QUEUE, "step_at": time.time()}
    refs = {}
    if opening and lane.site:
        lane = lane._replace(site=lane.site._replace(branch=opening.branch))
        refs = dict(opening.refs)
        facts |= {"start": refs[Part.START], "carries_work": Part.RESULT in refs, "conflicts": opening.conflicts}
        facts["changed_under_it"] = opening.changed_under_it[:MAX_LANES]

        if opening.seen and order.source:
            in_old_folder = take_over_folder(lane, order.source.lane, undo)
            if in_old_folder:
                lane = in_old_folder
                refs[Part.SEEN] = opening.seen

    contents: dict[str, Iterable[bytes]] = {
        BRIEF: [order.brief.encode()],
        SESSION: copy_session(order.session, lane.cwd) if order.session else [],
        RECORD: [json.dumps(camel_keys(facts)).encode() + b"\n"],
        EVENTS: [],
        ERR: [],
        LOCK: [],
    }
    for suffix, pieces in contents.items():
        create(lane.path(suffix), pieces)
        undo.callback(remove, lane.path(suffix))
    return lane, refs


def make_work_dir(folder: str) -> None:
    """A folder that is the default, or that pmd makes, hides itself from git and from pi's grep."""
    with refusing(f"create {folder}", "choose another --work-dir"):
        must_hide = not os.path.isdir(folder) or folder.endswith("/" + DEFAULT_WORK_DIR)
        os.makedirs(folder, 0o700, exist_ok=True)
    if must_hide:
        hide_work_dir(folder)


def hide_work_dir(folder: str) -> None:
    for name, pattern in IGNORE_FILES.items():
        with suppress(Refusal):  # it exists, or the manifest is about to fail in the same way
            create(f"{folder}/{name}", [pattern])


@contextmanager
def claim(wave: Wave) -> Iterator[IO[bytes]]:
    """Win a wave's name, by making its manifest. Readers wait for the end of the block."""
    path = wave.file(MANIFEST)
    taken = Refusal(f"wave {wave.name} was claimed by another call; choose another name")
    with refusing(f"write {path}"), ExitStack() as closing:
        try:
            file = open_on(closing, path, "xb")
        except FileExistsError:
            raise taken from None

        fcntl.flock(file, fcntl.LOCK_EX)
        if not os.fstat(file.fileno()).st_nlink:  # a release took it for an abandoned claim
            raise taken
        yield file


def save_manifest(file: IO[bytes], wave: Wave) -> Wave:
    manifest = manifest_of(wave)
    file.seek(0)
    file.truncate(file.write(json.dumps(manifest, indent=1).encode() + b"\n"))
    return wave._replace(manifest=manifest)


def create_wave(manifest: IO[bytes], plan: Plan, openings: Mapping[str, Opening]) -> Wave:
    """Create all of a wave's files and refs, or none."""
    with ExitStack() as undo:
        undo.callback(remove, plan.wave.file(MANIFEST))
        wave = save_manifest(manifest, plan.wave)  # first, so that `release` finds what a dispatch leaves if it dies
        for suffix, content in ((GUARD_FILE, GUARD), (QUEUES, ""), (SPENT, "")):
            create(wave.file(suffix), [content.encode()])
            undo.callback(remove, wave.file(suffix))

        lanes = []
        refs: dict[str, dict[str, Commit]] = defaultdict(dict)  # by repository
        for order in plan.orders:
            lane, parts = create_lane(order, openings.get(order.lane.name), undo)
            lanes.append(lane)
            if lane.site:
                refs[lane.site.repo] |= {ref_name(lane.mark, part): commit for part, commit in parts.items()}

        if refs:
            wave = save_manifest(manifest, wave._replace(lanes=tuple(lanes)))
        for repo, commits in refs.items():
            Git.of(repo).update_refs(commits)
        undo.pop_all()
    return wave


def dispatch(plan: Plan, caller_stays: bool, tether: int | None = None) -> Wave:
    """Create a planned wave, and start its lanes."""
    openings, notices = open_worktrees(plan.orders)
    make_work_dir(plan.wave.home.path)

    fills_every_core = len(plan.orders) >= (os.cpu_count() or 1)
    head_start = HEAD_START if fills_every_core and not caller_stays else 0
    with claim(plan.wave) as manifest:
        wave = create_wave(manifest, plan, openings)
        start_supervisors(Supervisor, wave, wave.lanes, tether, head_start)

    for order in plan.orders:
        if order.source and not order.lane.resumes:
            note(order.source.lane, continued=True)
            if not is_mine(order.source.wave):
                notices.append(f"{not_mine(order.source.wave)}, so its settings do not carry over")
    warn(*unique(notices))
    return wave


# ---- Resuming


def resumed_brief(status: Status) -> str | None:
    """What a lane is told when it is carried on, or None if the model never answered its first brief."""
    lane = status.lane
    record = status.record
    if record.rejection is Rejection.CONFLICT:
        return (
            "Your work could not be merged: it conflicts with changes that the checkout has had since. "
            "Your folder now has those too. Resolve any conflicts, so that both changes work."
        )
    if record.rejection is Rejection.RED_CHECK:
        return (
            "A check failed when your work was merged with the checkout as it now stands. "
            f"Your folder now has those merged files. Mend that.\n{record.rejection_detail}"
        )
    if record.stop is Stop.CHECK:
        return f"The check `{lane.check}` {record.fault}. Mend that. Its output ended:\n{record.output}"
    progress = read_progress(lane, verbatim=True)
    unfinished = "".join(progress.fragments)  # no session holds this
    if not (progress.turns or progress.text or unfinished):
        return None

    brief = "Continue the task from where you stopped."
    if unfinished:
        brief += f" You were interrupted while you wrote this:\n\n{unfinished}"
    return brief


def resumption(status: Status, flags: Settings) -> Request:
    """A lane that carries an ended one on, or that starts it over."""
    lane = status.lane
    source = Source(status.wave, lane, status.record)
    settings = flags | {"resumes": lane.address, "title": lane.title}
    brief = resumed_brief(status)
    if brief:
        return Request(lane.name, settings | {"from_": lane.address}, brief=brief, source=source)

    if os.path.islink(lane.path(BRIEF)):
        raise Refusal(f"{lane.path(BRIEF)} is a link; it must be a plain file")
    if lane.from_:  # it has a history from its own source
        settings["from_"] = lane.address
    return Request(lane.name, settings, brief_path=lane.path(BRIEF), source=source)


def require_own_settings(status: Status, flags: Settings, config: Config) -> None:
    """Refuse to resume a lane of someone else's wave, unless the caller gives each of its settings anew."""
    wave = status.wave
    if is_mine(wave):
        return

    lane = status.lane._replace(cwd=status.lane.origin, from_=None)
    given = {"cwd": os.getcwd(), "worktree": lane.worktree, "deadline_sec": lane.deadline_sec, "tools": lane.tools}
    usual = plan_lane(lane.name, given, config, {})._replace(deadline_sec=config.deadline_sec, tools=DEFAULT_TOOLS)
    differing = [option for option in LANE_OPTIONS if getattr(lane, option.field) != getattr(usual, option.field)]
    differing += [option for option in PACE_OPTIONS if getattr(wave, option.field)]

    missing = [option.flag for option in differing if option.field not in flags]
    if missing:
        cause = f"{not_mine(wave)}, so its settings do not carry over"
        raise Refusal(f"{cause}; read its brief, and give {listing(missing, 20)} yourself")


def lanes_to_resume(statuses: Sequence[Status], are_named: bool) -> list[Status]:
    running = [status for status in statuses if status.alive]
    chosen = [status for status in statuses if are_named or (status.needs_resume and not status.record.successor)]
    if running and (are_named or not chosen):
        names = listing([status.lane.name for status in running])
        raise Refusal(f"still running: {names}; run {running[0].wave.command('wait')}")
    if not chosen:
        waves = listing(unique(status.wave.name for status in statuses))
        raise Refusal(f"no lane of {waves} is unfinished; to go on with one all the same, name it")
    return chosen


# ==== Collecting ======================================================================================================

LARGEST_IN_PATCH = 50 * 2**20  # bytes of one file; git needs twice as much memory to put it into a patch


def is_as_written(path: str) -> bool:
    """Whether an artifact or a patch is as pmd wrote it."""
    return not os.path.islink(path) and checksum(path) == read_text(path + RECEIPT)


def has_started(record: Record) -> bool:
    return bool(record.pid or record.stop)


def is_uncollected(lane: Lane, record: Record) -> bool:
    """A lane that was resumed lives on in its successor's history."""
    return has_started(record) and not record.successor and not os.path.lexists(lane.path(ARTIFACT + RECEIPT))


@contextmanager
def writing_with_receipt(lane: Lane, suffix: str) -> Iterator[IO[bytes]]:
    """Write an artifact or a patch, and then its receipt. A file that the user has edited stays."""
    path = lane.path(suffix)
    draft = lane.path(DRAFT)
    remove(draft)
    with refusing(f"write {path}"), ExitStack() as cleanup:
        cleanup.callback(remove, draft)
        with open(draft, "xb", opener=open_own) as file:
            yield file

        receipt = checksum(draft)
        is_same = os.path.isfile(path) and not os.path.islink(path) and checksum(path) == receipt
        if os.path.lexists(path) and not is_same and not is_as_written(path):
            raise Refusal(f"{path} holds text that pmd did not write; move it, and collect again")
        if not is_same:
            os.replace(draft, path)
        if not is_as_written(path):
            replace(path + RECEIPT, receipt, draft)


def large_files(git: Git, changes: Mapping[str, Difference]) -> list[str]:
    feed = "".join(f"{change.old_id}\n{change.new_id}\n" for change in changes.values())
    answers = git.run("cat-file", "--batch-check=%(objectsize)", feed=feed).split("\n")
    is_large = [answer.isdigit() and int(answer) > LARGEST_IN_PATCH for answer in answers]
    return [name for name, old, new in zip(changes, is_large[::2], is_large[1::2]) if old or new]


def patch_by_id(name: str, change: Difference) -> str:
    """The patch that adds or deletes a large file. Git would read the whole file to print these lines."""
    quoted = re.sub(rb"[^\w ./-]", lambda match: b"\\%03o" % ord(match[0]), os.fsencode(name)).decode()
    mode = f"new file mode {change.new_mode}" if change.is_added else f"deleted file mode {change.old_mode}"
    lines = [
        f'diff --git "a/{quoted}" "b/{quoted}"',
        mode,
        f"index {change.old_id}..{change.new_id}",
        "Binary files differ",
    ]
    return "\n".join(lines) + "\n"


def write_patch(lane: Lane, git: Git, base: Tree, tree: Tree) -> list[str]:
    """Write a lane's patch, and give the files that it names only by their ids. `git apply` finds those by id."""
    changes = git.changes(base, tree)
    large = large_files(git, changes) if changes else []
    without_large = git.take(tree, base, large)

    # As plumbing, diff-tree ignores the user's settings, such as colour and prefixes.
    with writing_with_receipt(lane, PATCH) as file:
        if without_large != base:
            git.run("diff-tree", "-r", "--patch", "--full-index", "--binary", base, without_large, into=file)
        if large:
            git.run("diff-tree", "-r", "--patch", "--full-index", "--diff-filter=ad", without_large, tree, into=file)
        for name in large:
            if changes[name].is_added or changes[name].is_deleted:
                file.write(patch_by_id(name, changes[name]).encode())
    return large


def undone_note(record: Record) -> str | None:
    if not record.undone_by_check:
        return None
    names = listing(record.undone_by_check)
    return f"its check undid its work on {names}, which is now only in the commit {record.result_before_check}"


def change_notes(record: Record, large: Sequence[str], carries: bool) -> Iterator[str]:
    if record.strays:
        yield f"will not be merged: {listing(record.strays)}"
    if undone := undone_note(record):
        yield undone
    if record.moved:
        yield "it moved to another commit; only its own work is in the result"
    if record.prepared:
        yield f"changed only by --prepare, so not in the result: {listing(record.prepared)}"
    if carries:
        yield "it includes the work of the lane that it continues"
    if large:
        yield f"the patch names {listing(large)} by id only, so it applies only in this repository"


def collect_change(wave: Wave, lane: Lane, ledgers: Ledgers) -> Change:
    work = seal_and_read_work(wave, lane)
    record = read_record(lane)
    ledger = ledgers.of(lane)
    git = ledger.git.setting(f"core.bigFileThreshold={LARGEST_IN_PATCH}")
    delivered = ledger.has_work(work)

    # Work that a continuation carries is left out once the checkout has it, so that the patch still applies.
    start = tree_of(ledger.git, work.start)
    base = start
    if work.carried:
        base = work.landed.base if work.landed else ledger.base_of(work)
    commit = work.result if base == start else reparent(git, work.result, wrap(git, base, work.start))

    large = write_patch(lane, git, base, work.tree)
    renames = "--find-renames=100%" if large else "--find-renames"  # git reads files whole to see if they are alike
    stat = ("diff-tree", "-r", renames, base, work.tree)
    files = list(ledger.git.changes(base, work.tree))
    lines = re.findall(r"(?m)^(\d+)\t(\d+)\t", git.run(*stat, "--numstat")) if files else []
    diffstat = git.run(*stat, "--stat=80", "--stat-count=20") if files else ""

    carries = bool(work.carried) and base == start == work.bare
    worktree = Worktree(lane)
    return Change(
        commit=commit if files else None,
        patch=lane.path(PATCH),
        files=files,
        added=sum(int(added) for added, _ in lines),
        removed=sum(int(removed) for _, removed in lines),
        diffstat=diffstat,
        delivered=delivered,
        worktree=worktree.path if worktree.is_held() else None,
        notes=list(change_notes(record, large, carries)),
    )


def texts_of(status: Status) -> tuple[str, list[str]]:
    """A lane's artifact, and the long reports before it that its caller should see too."""
    progress = status.progress
    if status.suspect:
        artifact = checkpoint(status, read_text(status.lane.path(BRIEF)))
        return artifact, [report for report in progress.reports if report != progress.text]

    answer = progress.answer
    return answer, [report for report in progress.reports if len(report) > min(len(answer), 1000)]


def collect_lane(follower: Follower, ledgers: Ledgers, with_text: bool) -> Collected:
    status = follower.status()
    lane = status.lane
    if status.alive:
        return Collected(status, faults=["still running"])

    faults = Faults()
    change = None
    if lane.site:
        with faults.gather():
            change = collect_change(follower.wave, lane, ledgers)
        status = follower.status()  # a seal may have mended it
    if not has_started(status.record):
        return Collected(status, faults=[status.verdict.error or ""], change=change)

    text, earlier = texts_of(status)
    data = text.encode(errors="replace")  # a model can emit half of a surrogate pair
    artifact = None
    with faults.gather():
        with writing_with_receipt(lane, ARTIFACT) as file:
            file.write(data)
        artifact = lane.path(ARTIFACT)

    if not with_text:
        return Collected(status, artifact, faults, change)
    return Collected(status, artifact, faults, change, data.decode(), "\n\n".join(earlier))


def collect(wave: Wave, followers: Sequence[Follower], with_text: bool) -> list[Collected]:
    await_winding_up(followers)
    ledgers = Ledgers()
    with editing(wave):
        return [collect_lane(follower, ledgers, with_text) for follower in followers]


def is_unapplied(status: Status, ledgers: Ledgers) -> bool:
    """Whether a lane has work that the checkout lacks, once that is sealed. When pmd cannot tell, it has."""
    lane = status.lane
    if not lane.site:
        return False
    if status.record.step_to_seal and os.path.lexists(lane.path(LOCK)):  # its leftovers may still be writing
        return True
    try:
        return not ledgers.of(lane).has_work(seal_and_read_work(status.wave, lane))
    except Refusal:
        return True


def is_abandoned(status: Status) -> bool:
    """Whether a lane has more to do, and nobody has carried it on."""
    return status.needs_resume and not status.record.continued


def find_chores(statuses: Sequence[Status], ledgers: Ledgers) -> Chores:
    ended = [status for status in statuses if not status.alive]
    newest = [status for status in ended if not successor_of(status.wave, status.record) or has_landed(status.lane)]
    return Chores(
        unfinished=[status.lane.name for status in ended if is_abandoned(status)],
        uncollected=[status.lane.name for status in ended if is_uncollected(status.lane, status.record)],
        unapplied=[status.lane.name for status in newest if is_unapplied(status, ledgers)],
    )


@cache
def current_branch(repo: str) -> str | None:
    """None if that cannot be told."""
    try:
        return Git.of(repo).branch()
    except GitError:
        return None


def other_branch(lanes: Iterable[Lane]) -> str | None:
    """The branch that these lanes worked for, if the checkout is no longer on it."""
    sites = [lane.site for lane in lanes if lane.site and lane.site.branch]
    return next((site.branch for site in sites if site.branch != current_branch(site.repo)), None)


# ---- `check`


def require_own_commands(status: Status, remedy: str, check_is_given: bool = False) -> None:
    """A command from a wave that this user did not dispatch is never run."""
    lane = status.lane
    commands = {field for field in COMMAND_FIELDS if getattr(lane, field)}
    if check_is_given or has_corrected_check(lane, status.record):
        commands.discard("check")
    if commands and not is_mine(status.wave):
        raise Refusal(f"{not_mine(status.wave)}, so pmd will not run its commands; {remedy}")


def require_checkable(status: Status, settings: Settings) -> None:
    wave = status.wave
    lane = status.lane
    remedy = "run them yourself" if lane.prepare else "give your own with --check"
    require_own_commands(status, remedy, check_is_given="check" in settings)
    if not is_mine(wave) and not lane.site and lane.cwd != os.getcwd():
        raise Refusal(f"{not_mine(wave)}; to check the folder {lane.cwd}, run this there")

    if lane.site:
        seal_and_read_work(wave, lane)
        if not Worktree(lane).is_held() and os.path.lexists(lane.site.path):
            raise Refusal(f"a continuation has taken over the folder of {lane.address}; check that lane instead")


def reopen(status: Status, settings: Settings) -> Lane:
    """Make an ended lane ready for a Rechecker."""
    lane = status.lane
    facts: Json = {"step": Step.QUEUE, "step_at": time.time(), "ended_at": None, "rechecked": True, "orphaned": False}
    facts |= {"rejection": None, "passed_over": False, "undone": False}
    if status.progress.gave_final_answer:
        facts |= {field: getattr(Record(), field) for field in FACTS_OF_LAST_STEPS}
    if lane.site and Worktree(lane).is_held():
        facts["step_to_seal"] = Step.PI  # what has been edited there counts as the lane's work
    if "check" in settings:
        lane = lane._replace(check=settings["check"])
        facts |= {"check": lane.check, "check_signature": sign([lane.mark, lane.check]), "green_trees": ()}

    remove(lane.path(KILL))
    remove(lane.path(LOCK))
    create(lane.path(LOCK))
    must_note(lane, **facts)
    return lane


def by_wave(statuses: Iterable[Status]) -> list[list[Status]]:
    groups = defaultdict(list)
    for status in statuses:
        groups[status.wave.id].append(status)
    return list(groups.values())


def recheck(statuses: Sequence[Status], settings: Settings) -> None:
    """Start a Rechecker for each of these ended lanes."""
    faults = Faults()
    for status in statuses:
        with faults.gather():
            require_checkable(status, settings)
    faults.refuse()

    for group in by_wave(statuses):
        wave = group[0].wave
        with holding(wave, fcntl.LOCK_EX):
            start_supervisors(Rechecker, wave, [reopen(status, settings) for status in group])


# ==== Landing =========================================================================================================


class InTheWay(Exception):
    """A file of the user's that `apply` must not replace."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(name, why)
        self.name = name
        self.why = why


Fingerprint = list[int]
BELONGS_TO_USER = "is an untracked or ignored file of yours; move it away"
CHANGED_MEANWHILE = "changed while it was being merged; apply again"


def fingerprint(path: str) -> Fingerprint | None:
    """This changes when a file is written or replaced, but not when it is renamed."""
    try:
        stat = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns]


def force_to_disk(path: str) -> None:
    with open(path, "rb", opener=open_own) as file:
        os.fsync(file)


def same_content(first: str, second: str) -> bool:
    import filecmp

    if os.path.islink(first) or os.path.islink(second):
        return os.path.islink(first) and os.path.islink(second) and os.readlink(first) == os.readlink(second)
    return filecmp.cmp(first, second, shallow=False)


class Stage:
    """Swaps files in the checkout, all or none.

    A file of the user's is never overwritten: it is moved aside, and only then compared with what the merge took it
    for. A journal lets the next call undo a swap that was cut off.
    """

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.git = Git.of(repo)
        self.folder = f"{repo}/.pmd-apply"  # in the checkout, so that a rename reaches every file
        self.journal = self.git.path_of(JOURNAL)

    def place(self, name: str) -> str:
        return f"{self.repo}/{name}"

    def expected(self, name: str) -> str:
        """The file as the merge took it."""
        return f"{self.folder}/expected/{name}"

    def old(self, name: str) -> str:
        """The user's file, once it has been moved aside."""
        return f"{self.folder}/old/{name}"

    def new(self, name: str) -> str:
        return f"{self.folder}/new/{name}"

    def swap(self, ours: Tree, merged: Tree) -> None:
        """Turn the checkout's files from one tree's into another's, or raise InTheWay and change nothing."""
        changes = self.git.changes(ours, merged)
        with refusing(f"write {self.folder}"), ExitStack() as cleanup:
            os.mkdir(self.folder)
            cleanup.callback(self.roll_back_and_remove)
            create(f"{self.folder}/.gitignore", [b"*\n"])
            self.write_out(ours, "expected", [name for name in changes if not changes[name].is_added])
            self.write_out(merged, "new", [name for name in changes if not changes[name].is_deleted])

            names = sorted(changes, key=lambda name: not changes[name].is_deleted)  # removals make room for new files
            before = {name: self.inspect(name, changes[name], merged) for name in names if not changes[name].is_added}
            entries = [json.dumps({"name": name, "landed": fingerprint(self.new(name))}) + "\n" for name in names]
            create(self.journal, [entry.encode() for entry in entries])
            self.prepare_for_power_cut(ours, before)

            for name in names:
                self.swap_file(name, changes[name])
            for name in before:
                if fingerprint(self.old(name)) != before[name]:
                    raise InTheWay(name, CHANGED_MEANWHILE)
            remove(self.journal)  # from here on, nothing is rolled back

        for name in names:
            if changes[name].is_deleted:
                self.prune(name)

    def prepare_for_power_cut(self, ours: Tree, replaced: Iterable[str]) -> None:
        """Renames can reach the disk before contents do. Only uncommitted work has no other copy, so only it waits."""
        force_to_disk(self.journal)

        head = self.git.head()
        committed = tree_of(self.git, head) if head else self.git.empty_tree()
        uncommitted = self.git.changes(committed, ours)
        for name in replaced:
            path = self.new(name)
            if name in uncommitted and os.path.isfile(path) and not os.path.islink(path):
                force_to_disk(path)

    def write_out(self, tree: Tree, side: str, names: Sequence[str]) -> None:
        """Write files into the stage, as git would check them out."""
        if not names:
            return
        with self.git.scratch() as git:
            git.run("read-tree", tree)

            # Git prefers the attributes in its folder to those in the tree, and the stage has none.
            changes_attributes = any(os.path.basename(name) == ".gitattributes" for name in names)
            writer = git._replace(folder=self.folder) if changes_attributes else git
            writer.run("checkout-index", f"--prefix={self.folder}/{side}/", "-z", "--stdin", feed=nul_ended(names))

    def inspect(self, name: str, change: Difference, merged: Tree) -> Fingerprint | None:
        """Make sure that a file is what the merge took it for, and pass its line ends and permissions on."""
        path = self.place(name)
        seen = fingerprint(path)
        if not is_file(path):
            raise InTheWay(name, CHANGED_MEANWHILE)

        is_edit = not (change.is_deleted or os.path.islink(path) or os.path.islink(self.new(name)))
        if not same_content(path, self.expected(name)):
            line_ends = self.find_line_ends(name, change)
            if is_edit and not self.pins_line_ends(merged, name):
                converted = read_own(self.new(name)).replace(*line_ends)
                with open(self.new(name), "wb") as file:
                    file.write(converted)

        if is_edit:
            self.keep_permissions(name)
        return seen

    def keep_permissions(self, name: str) -> None:
        """Give a new file the permissions of the user's, except for execute bits that the merge has changed."""
        users = os.stat(self.place(name)).st_mode
        expected = os.stat(self.expected(name)).st_mode
        new = os.stat(self.new(name)).st_mode

        changed_bits = (expected ^ new) & 0o111
        os.chmod(self.new(name), (users & ~changed_bits) | (new & changed_bits))

    def pins_line_ends(self, tree: Tree, name: str) -> bool:
        with self.git.scratch() as git:
            git.run("read-tree", tree)
            return git.run("check-attr", "--cached", "eol", "--", name).endswith((": lf", ": crlf"))

    def find_line_ends(self, name: str, change: Difference) -> tuple[bytes, bytes]:
        """The replacement that turns git's form of a file into the user's. Any other difference is theirs to keep."""
        path = self.place(name)
        if os.path.islink(path) or os.path.islink(self.expected(name)):
            raise InTheWay(name, CHANGED_MEANWHILE)

        for line_ends in ((b"\n", b"\r\n"), (b"\r\n", b"\n")):
            if read_own(self.expected(name)).replace(*line_ends) == read_own(path):
                return line_ends
        if self.git.run("hash-object", "--", name) != change.old_id:
            raise InTheWay(name, CHANGED_MEANWHILE)
        raise InTheWay(
            name, "holds something that a git filter or mixed line ends hide; move it away, and `git restore` it"
        )

    def swap_file(self, name: str, change: Difference) -> None:
        path = self.place(name)
        if not is_direct(path):
            raise InTheWay(name, "lies behind a link of yours; move that away")
        try:
            if not change.is_added:
                move(path, self.old(name))
            if not change.is_deleted:
                move(self.new(name), path)
        except PermissionError:
            raise InTheWay(name, "lies in a folder that cannot be written; chmod that") from None
        except FileNotFoundError:
            raise InTheWay(name, CHANGED_MEANWHILE) from None
        except OSError:
            raise InTheWay(name, BELONGS_TO_USER if change.is_added else CHANGED_MEANWHILE) from None

    def prune(self, name: str) -> None:
        """Remove the folders that a file has left empty, but not the one that the caller's shell is in."""
        with suppress(OSError):
            for folder in reversed(parents(name)):
                if is_inside(os.getcwd(), self.place(folder)):
                    return
                os.rmdir(self.place(folder))

    def roll_back_and_remove(self) -> None:
        """Undo what the journal lists, and delete the stage."""
        for line in reversed(read_own(self.journal).splitlines()):
            entry = parse_line(line)
            if entry:
                self.put_back(entry["name"], entry["landed"])
        remove(self.journal)
        remove_folder(self.folder)

    def put_back(self, name: str, landed: Fingerprint | None) -> None:
        path = self.place(name)
        has_old = is_file(self.old(name))
        is_as_landed = landed is not None and is_direct(path) and fingerprint(path) == landed
        if is_as_landed and os.path.isdir(self.folder):  # without the stage, it is the only copy
            os.unlink(path)
        if landed and not has_old:
            self.prune(name)

        if has_old:
            try:
                move(self.old(name), path)
            except OSError:  # the user has written there since, and this may be the only copy
                move(self.old(name), f"{path}~pmd")


# ==== Applying ========================================================================================================


class Fate(Enum):
    """What `apply` did with a lane."""

    APPLIED = auto()
    PRESENT = auto()  # the checkout had its work already
    EMPTY = auto()
    UNDONE = auto()
    SKIPPED = auto()  # it is running or suspect, so it was not tried
    HELD_BACK = auto()  # for the reason in its message
    CONFLICT = auto()
    BLOCKED = auto()  # by a file of the user's
    RED_CHECK = auto()


class ApplyResult(NamedTuple):
    status: Status
    fate: Fate
    message: str
    conflicts: Sequence[str] = ()
    blocked: Sequence[str] = ()
    check: str = ""  # the command that failed
    check_output: str | None = None

    @property
    def is_applied(self) -> bool:
        return self.fate in (Fate.APPLIED, Fate.PRESENT, Fate.EMPTY)

    @property
    def is_clean(self) -> bool:
        return (self.is_applied or self.fate is Fate.UNDONE) and not self.conflicts


class Manner(NamedTuple):
    """How the caller wants lanes applied."""

    are_named: bool
    allow_conflicts: bool
    no_check: bool
    undo: bool

    @property
    def runs_checks(self) -> bool:
        return not (self.no_check or self.allow_conflicts or self.undo)


class Candidate(NamedTuple):
    status: Status
    work: Work


class MergeStep(NamedTuple):
    """One lane's part of what is to land."""

    candidate: Candidate
    base: Tree
    before: Tree  # the checkout, with the lanes before this one
    after: Tree
    conflicts: Sequence[str]


# ---- Which lanes are tried


def skip(status: Status) -> ApplyResult:
    if status.alive:
        return ApplyResult(status, Fate.SKIPPED, "skipped: it is still running")

    message = f"skipped: it ended as {status.outcome}"
    if status.outcome is Outcome.CHECK_FAILED:
        resume = status.wave.command("resume", status.lane.name, "--wait")
        message = f"skipped: it failed its check, so release will drop its work. To have it mend that: {resume}"
    return ApplyResult(status, Fate.SKIPPED, message)


def let_release_drop(result: ApplyResult) -> None:
    """Once `skip` has warned of it, the work of a lane that failed its check needs no --force."""
    if result.fate is Fate.SKIPPED and result.status.outcome is Outcome.CHECK_FAILED:
        note(result.status.lane, passed_over=True)


def objection_to_edits(candidate: Candidate) -> str | None:
    """A caller who has edited a lane's worktree expects those edits to be applied, but the result lacks them."""
    status, work = candidate
    edits = hand_edits(status.lane, work, take_back_and_survey(status.lane, work))
    if not edits:
        return None
    check = status.wave.command("check", status.lane.name)
    return f"its worktree was edited after it ended: {listing(edits)}. To take that in: {check}"


def objection_unless_named(candidate: Candidate, ledger: Ledger) -> str | None:
    status, work = candidate
    record = read_record(status.lane)
    by_name = status.wave.command("apply", status.lane.name)
    if record.undone or ledger.once_landed(work.result):
        return f"it was applied and then undone. To apply it again: {by_name}"
    if record.partial:
        return f"part of its work cannot be merged: {listing(record.strays)}. To apply the rest: {by_name}"
    return None


def is_present(candidate: Candidate, ledger: Ledger, manner: Manner) -> bool:
    """Whether the checkout has the work in a form that a merge would not show: reworded, or through a continuation."""
    status, work = candidate
    if manner.are_named and not successor_of(status.wave, status.record):  # a named lane is always merged anew
        return False
    has_history = ledger.once_landed(work.result) or work.result in ledger.family.heirs
    return has_history and ledger.has_work(work)


def choose(status: Status, ledger: Ledger, manner: Manner) -> Candidate | ApplyResult:
    """A lane that is to be merged, or else why it is not."""
    is_unwanted = status.suspect and not status.only_left_conflicts and not manner.are_named
    if status.alive or (is_unwanted and not status.record.successor):
        return skip(status)

    candidate = Candidate(status, seal_and_read_work(status.wave, status.lane))
    ledger.include_omitted_files(candidate.work)
    present = is_present(candidate, ledger, manner)
    if is_unwanted and not present:
        return skip(status)

    objection = None if manner.no_check else objection_to_edits(candidate)
    if not objection and not present and not manner.are_named:
        objection = objection_unless_named(candidate, ledger)
    if objection:
        return ApplyResult(status, Fate.HELD_BACK, f"left out: {objection}")
    if present:
        return ApplyResult(status, Fate.PRESENT, "already in your checkout")
    return candidate


def choose_for_undo(status: Status, ledger: Ledger, manner: Manner) -> Candidate | ApplyResult:
    if status.alive:
        return skip(status)
    work = seal_and_read_work(status.wave, status.lane)
    if not work.landed and not manner.are_named:
        return ApplyResult(status, Fate.SKIPPED, "skipped: it was not applied")
    ledger.include_omitted_files(work)
    return Candidate(status, work)


def could_not_apply(status: Status, refusal: Refusal) -> ApplyResult:
    return ApplyResult(status, Fate.HELD_BACK, f"not applied: {refusal}")


def choose_among(
    statuses: Sequence[Status], ledger: Ledger, manner: Manner
) -> tuple[list[Candidate], list[ApplyResult]]:
    """The lanes that are to be merged, in that order, and what became of the others."""
    how = choose_for_undo if manner.undo else choose
    candidates = []
    settled = []
    for status in statuses:
        try:
            chosen = how(status, ledger, manner)
        except Refusal as refusal:
            chosen = could_not_apply(status, refusal)
        if isinstance(chosen, Candidate):
            candidates.append(chosen)
        else:
            settled.append(chosen)

    if manner.undo:
        candidates.reverse()
    return candidates, settled


# ---- Merging them


def untracked_in_the_way(ledger: Ledger, base: Tree, merged: Merge) -> list[str]:
    """The files that a merge with conflicts would mark or move, although neither git nor the lane's start has them."""
    if not merged.conflicts:
        return []
    git = ledger.git
    added_since = {name for name, change in git.changes(base, ledger.ours).items() if change.is_added}
    moved = [name for name, change in git.changes(ledger.ours, merged.tree).items() if change.is_deleted]
    at_risk = added_since.intersection([*merged.conflicts, *moved])
    return sorted(at_risk - ledger.snapshot.tracked.names)


def conflict_result(status: Status, conflicts: Sequence[str], blocked: Sequence[str], manner: Manner) -> ApplyResult:
    wave = status.wave
    name = status.lane.name
    message = f"left out: it conflicts in {listing(conflicts, 40)}"
    if blocked:
        message += f". Untracked files are never overwritten: {listing(blocked, 40)}"
    else:
        undo = ["--undo"] if manner.undo else []
        message += f". To write markers: {wave.command('apply', name, *undo, '--allow-conflicts')}"
    return ApplyResult(status, Fate.CONFLICT, message, unique([*conflicts, *blocked]), blocked)


def reversal(work: Work, ledger: Ledger) -> tuple[Tree, Tree]:
    """The base and the other side of the merge that takes work out. What the checkout had anyway stays."""
    landed = work.landed
    if landed and landed.before and landed.after:
        return tree_of(ledger.git, landed.after), tree_of(ledger.git, landed.before)
    if landed:
        return tree_of(ledger.git, landed.result), landed.base
    return work.tree, ledger.base_of(work)


def merge_lane(candidate: Candidate, ledger: Ledger, manner: Manner) -> MergeStep | ApplyResult:
    status, work = candidate
    git = ledger.git
    if manner.undo:
        base, theirs = reversal(work, ledger)
        left_by_lane = []
    else:
        base = ledger.base_of(work)
        theirs = work.tree
        left_by_lane = unresolved(git, work.tree, read_record(status.lane).conflicts)

    how = merge_keeping_both if manner.allow_conflicts else merge
    merged = how(git, base, ledger.ours, theirs, status.lane.name)
    conflicts = unique([*merged.conflicts, *left_by_lane])
    blocked = untracked_in_the_way(ledger, base, merged)
    omitted = [name for name in blocked if name not in ledger.snapshot.untracked and is_file(f"{git.folder}/{name}")]
    if omitted:  # no snapshot has these, so the lane could never be shown the conflict
        return ApplyResult(status, Fate.BLOCKED, f"left out: {listing(omitted)} {BELONGS_TO_USER}", omitted, omitted)
    if blocked or (conflicts and not manner.allow_conflicts):
        return conflict_result(status, conflicts, blocked, manner)
    return MergeStep(candidate, base, ledger.ours, merged.tree, conflicts)


def merge_in_order(
    candidates: Sequence[Candidate], ledger: Ledger, manner: Manner
) -> tuple[list[MergeStep], list[ApplyResult]]:
    """Merge each lane on top of those before it. Gives those that merged, and those that did not."""
    steps = []
    refused = []
    for candidate in candidates:
        step = merge_lane(candidate, ledger, manner)
        if isinstance(step, ApplyResult):
            refused.append(step)
        else:
            steps.append(step)
            ledger = ledger.after(candidate.work, step.after)
    return steps, refused


# ---- Checking the merge
# A *trial* is one run of --prepare and --check on merged files, in a worktree.


def trial_lane(lane: Lane) -> Lane:
    """The lane that runs a check for `apply`. Its own mark keeps its sweep away from what the lane was to keep."""
    return lane._replace(mark=f"{lane.mark}.apply")


def spare_worktree(lane: Lane) -> Worktree:
    """A throwaway folder, for a lane that cannot lend its own."""
    return Worktree(trial_lane(lane).at(f"{Worktree(lane).path}-{lane.mark[:8]}-apply"))


def ready_to_lend(worktree: Worktree, work: Work) -> bool:
    """Take back any earlier loan of a lane's folder, and say whether a trial can use the folder as it is."""
    if not work.seen or not worktree.is_held() or not worktree.repository.exists() or worktree.lane.keep_background:
        return False
    survey = take_back_and_survey(worktree.lane, work)
    return bool(survey and survey.tree == work.seen and not survey.partial)


def end_trial(lane: Lane, work: Work) -> None:
    """Leave nothing of a trial. This also mends one that was cut off."""
    take_back_and_survey(lane, work)
    spare_worktree(lane).remove()
    remove_empty_parents(lane)


def remove_empty_parents(lane: Lane) -> None:
    """Remove the lane's and the wave's folders around a worktree, unless they hold another."""
    lanes_folder = os.path.dirname(Worktree(lane).path)
    waves_folder = os.path.dirname(lanes_folder)
    with suppress(OSError):
        os.rmdir(lanes_folder)
        os.rmdir(waves_folder)


@contextmanager
def trial_folder(candidate: Candidate, start: Commit, tree: Tree, borrow: bool) -> Iterator[Worktree]:
    """A folder with a tree's files and its HEAD at `start`: the lane's own, with its dependencies, or a new one."""
    lane = candidate.status.lane
    work = candidate.work
    with ExitStack() as stack:
        stack.callback(end_trial, lane, work)
        if borrow and work.seen:
            worktree = Worktree(lane)
            stack.enter_context(worktree.locked())
            worktree.lend(work.seen, start, tree)
        else:
            worktree = spare_worktree(lane)
            worktree.create()
            fill(worktree, None, tree, start, start)
        yield worktree


class TrialResult(NamedTuple):
    before: Tree  # the folder's tracked files when the check began
    after: Tree  # and when it had ended
    stop: str | None = None  # a Stop, unless the check passed
    output: str = ""


def run_trial(candidate: Candidate, start: Commit, tree: Tree, borrow: bool, caller: int) -> TrialResult:
    """Take a lane's steps without pi, on the merged files. This runs in a fork, and stops if the caller goes."""
    status = candidate.status
    limits = Limits(status.lane.deadline_sec, lambda: os.getppid() != caller)
    watcher = Watcher(limits, status.wave.kill_grace_ms)
    watcher.adopt_orphans()

    with trial_folder(candidate, start, tree, borrow) as worktree:
        lane = trial_lane(status.lane).at(worktree.path)
        assert lane.check
        environment = lane_environment(lane, start)
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # Python misses an edit of equal size within the same second

        before = tree
        stop = None
        output = ""
        try:
            with watcher.dead_mans_switch(lane, partial(end_trial, status.lane, candidate.work)):
                if lane.prepare:
                    watcher.run_command(lane, lane.prepare, environment, Stop.PREPARE)
                    work_files = worktree.git.changes(tree_of(worktree.git, start), tree)
                    before = worktree.restore(worktree.tracked_tree(tree), tree, work_files)
                answer = read_progress(lane, verbatim=True).answer
                watcher.run_command(lane, lane.check, environment, Stop.CHECK, answer)
        except Stopped as stopped:
            stop = stopped.stop
            output = stopped.output
        finally:
            watcher.sweep(lane.mark)
        return TrialResult(before, worktree.tracked_tree(before), stop, output)


def with_remark(output: str, remark: str) -> str:
    return f"{output.rstrip()}\n[{remark}]".lstrip("\n")


def explained_output(lane: Lane, result: TrialResult, in_new_folder: bool) -> str:
    """The output of a trial that failed, with any cause that it does not show."""
    if result.stop == Stop.DEADLINE:
        return with_remark(result.output, f"ended by the deadline of {lane.deadline_sec} s")
    if result.stop == Stop.PREPARE:
        return with_remark(result.output, f"that was --prepare: {lane.prepare}")
    if in_new_folder and not lane.prepare:
        return with_remark(result.output, "that ran in a new copy, where only --prepare could install dependencies")
    return result.output


class CheckKey(NamedTuple):
    """Lanes with the same key share one trial, which has the answer and the PMD_INDEX of one of them."""

    check: str
    prepare: str | None
    folder: str
    item: str | None


def files_that_read_item(commands: str, folder: str, repo: str) -> Iterator[str]:
    """The files with PMD_ITEM in them: scripts that the commands name, and any in the checkout but prose and pmd."""
    for word in re.findall(r"[\w./~@+-]+", commands):
        path = os.path.join(folder, os.path.expanduser(word))
        script = path if os.path.isfile(path) else which(word)
        with suppress(OSError):
            if script and b"PMD_ITEM" in next(read_blocks(os.path.realpath(script)), b""):
                yield script

    exclusions = [f":(exclude,glob)**/{name}" for name in ("*.md", "pmd", "pmd.py")]
    yield from Git.of(repo).ask("grep", "--untracked", "--no-color", "-IlF", "PMD_ITEM", "--", *exclusions).splitlines()


@cache
def may_read_item(commands: str, folder: str, repo: str) -> bool:
    """Where the commands do not show it themselves, the caller is told why."""
    if "PMD_ITEM" in commands:
        return True
    reader = next(files_that_read_item(commands, folder, repo), None)
    if reader:
        warn(f"{reader} mentions PMD_ITEM, so the check runs for each item")
    return bool(reader)


def check_key(candidate: Candidate) -> CheckKey | None:
    lane = candidate.status.lane
    if not lane.check:
        return None
    is_own = lane.item and may_read_item(f"{lane.check} {lane.prepare}", lane.origin, Worktree(lane).repo)
    return CheckKey(lane.check, lane.prepare, lane.origin, lane.item if is_own else None)


class Examiner:
    """Runs the checks of a call's lanes on merged trees, and keeps each verdict for the rest of the call."""

    MOST_ROUNDS = 3  # some checks never stop changing files, such as one that writes the time

    def __init__(self, ledger: Ledger, present: Sequence[Candidate]) -> None:
        self.ledger = ledger
        self.present = present  # lanes whose work the checkout has already; their checks must stay green
        self.tried: set[tuple[CheckKey, Tree]] = set()
        self.failures: dict[tuple[CheckKey, Tree], str] = {}  # the output of each of those that failed
        self.fixes: dict[Tree, dict[str, Difference]] = defaultdict(dict)  # what passing checks changed

    def pass_checks(self, merged: Sequence[MergeStep]) -> Sequence[MergeStep] | ApplyResult:
        """The steps with what passing checks have changed, or else the lane that is to blame for a failure.

        No check has seen what a check has changed. So they all run again on the changed files.
        """
        passed = merged
        steps = merged
        for _ in range(self.MOST_ROUNDS):
            culprit = self.find_culprit(steps)
            if culprit:
                return self.mention_fixes(culprit, merged[-1].after, steps[-1].after)
            passed = steps
            if not self.fixes[passed[-1].after]:
                break
            steps = self.with_fixes(passed)
        return passed

    def mention_fixes(self, culprit: ApplyResult, merged: Tree, fixed: Tree) -> ApplyResult:
        """Without this, the lane could not reproduce the failure."""
        names = self.ledger.git.changes(merged, fixed)
        if not names:
            return culprit
        remark = f"that was after a passing check had changed {listing(names)}"
        return culprit._replace(check_output=with_remark(culprit.check_output or "", remark))

    def find_culprit(self, steps: Sequence[MergeStep]) -> ApplyResult | None:
        """The first lane that turns a check red, unless all pass on the whole merge."""
        changing = [step for step in steps if step.after != step.before]
        if not changing:
            return None

        standing = [*self.present, *(step.candidate for step in steps if step.after == step.before)]
        lanes = [*standing, *(step.candidate for step in changing)]
        for key in unique(filter(None, map(check_key, lanes))):
            if self.passes(key, lanes, changing[-1].after):
                continue
            for index in self.steps_to_try(key, standing, changing):
                step = changing[index]
                if not self.passes(key, lanes[: len(standing) + index + 1], step.after):
                    output = self.failures[key, step.after]
                    message = f"left out: with it merged, `{one_line(key.check, 80)}` fails"
                    culprit = step.candidate.status
                    return ApplyResult(culprit, Fate.RED_CHECK, message, check=key.check, check_output=output)
        return None

    def steps_to_try(self, key: CheckKey, standing: Sequence[Candidate], changing: Sequence[MergeStep]) -> range:
        """The steps that may have turned a check red: all if it was green, or else those from its own lane on.

        None is to blame for a check that was red before, and that only lanes which have landed have.
        """
        if key in map(check_key, standing) and self.passes(key, standing, self.ledger.ours):
            return range(len(changing))
        own = [index for index, step in enumerate(changing) if check_key(step.candidate) == key]
        return range(own[0], len(changing)) if own else range(0)

    def passes(self, key: CheckKey, lanes: Sequence[Candidate], tree: Tree) -> bool:
        """Run a check on a tree that has the work of these lanes, unless it has run there before."""
        owners = [candidate for candidate in lanes if check_key(candidate) == key]
        if any(tree in owner.status.record.green_trees for owner in owners):
            return True

        if (key, tree) not in self.tried:
            self.tried.add((key, tree))
            with_folders = [owner for owner in owners if Worktree(owner.status.lane).is_held()]
            self.announce(key, lanes)
            self.examine(key, (with_folders or owners)[-1], tree)
        return (key, tree) not in self.failures

    @staticmethod
    def announce(key: CheckKey, lanes: Sequence[Candidate]) -> None:
        if key.item:
            warn(f"checking the merged files for {one_line(key.item, 100)}")
        else:
            merged = listing([candidate.status.lane.name for candidate in lanes], 4)
            warn(f"running `{one_line(key.check, 100)}` on a copy of your files, merged with: {merged}")

    def examine(self, key: CheckKey, host: Candidate, tree: Tree) -> None:
        """Run a trial as one lane would, and keep its failure or its fixes."""
        lane = host.status.lane
        borrow = ready_to_lend(Worktree(lane), host.work)
        has_parked_files = borrow and Worktree(lane).read_inventory().from_checks
        result = self.run_in_fork(host, tree, borrow)
        if borrow:
            self.tell_of_reset(lane, result, tree)
        if borrow and result.stop == Stop.PREPARE:  # it may work only in a new folder
            result = self.run_in_fork(host, tree, borrow=False)
        elif has_parked_files and result.stop == Stop.CHECK:  # an incremental build may not make those again
            afresh = self.run_in_fork(host, tree, borrow=False)
            if afresh.stop in (None, Stop.KILLED):
                result = afresh

        if result.stop == Stop.KILLED:
            raise Refusal("its check was interrupted; apply again")
        if result.stop:
            self.failures[key, tree] = explained_output(lane, result, in_new_folder=not borrow)
            return

        fixes = self.fixes_in(result, tree)
        self.fixes[tree] |= fixes
        git = self.ledger.git
        if undone := undone_files(git, self.ledger.ours, tree, git.with_files(tree, fixes)):
            warn(f"the check has undone the lanes' work on {listing(undone)}, so that will not be applied")
        if not fixes:
            note(lane, green_trees=[*read_record(lane).green_trees[-9:], tree])

    def run_in_fork(self, host: Candidate, tree: Tree, borrow: bool) -> TrialResult:
        start = commit_snapshot(self.ledger.git, self.ledger.snapshot.tree)
        caller = os.getpid()
        answer = run_unbroken(host.status.lane, lambda: run_trial(host, start, tree, borrow, caller)._asdict())
        return TrialResult(**answer)

    def fixes_in(self, result: TrialResult, tree: Tree) -> dict[str, Difference]:
        """What a passing check, such as a formatter, changed in the files that are to land."""
        if result.stop:
            return {}
        git = self.ledger.git
        incoming = git.changes(self.ledger.ours, tree)
        return {name: change for name, change in git.changes(result.before, result.after).items() if name in incoming}

    def tell_of_reset(self, lane: Lane, result: TrialResult, tree: Tree) -> None:
        """An edit in a folder while it is lent looks like the check's, and is undone with the loan."""
        git = self.ledger.git
        undone = git.changes(result.before, result.after).keys() - self.fixes_in(result, tree).keys()
        if undone and result.stop != Stop.PREPARE:
            commit = wrap(git, result.after, wrap(git, result.before))
            names = listing(sorted(undone))
            warn(f"{names} changed in {Worktree(lane).path} during the check; that is only in the commit {commit}")

    def with_fixes(self, steps: Sequence[MergeStep]) -> list[MergeStep]:
        """Add what passing checks changed in the incoming files, each with the last lane that changed that file."""
        git = self.ledger.git
        pending = dict(self.fixes[steps[-1].after])
        fixed = []
        for step in reversed(steps):
            after = git.with_files(step.after, pending)
            for name in git.changes(step.before, step.after):
                pending.pop(name, None)
            fixed.append(step._replace(before=git.with_files(step.before, pending), after=after))
        return fixed[::-1]


# ---- Landing it


def commit_landing(git: Git, step: MergeStep) -> Commit:
    """The commit for Part.LANDED. If the lane has landed before, this covers both times."""
    work = step.candidate.work
    earlier = work.landed
    before = step.before
    if earlier and earlier.before and earlier.after:
        without = merge(git, tree_of(git, earlier.after), before, tree_of(git, earlier.before))
        before = git.take(without.tree, before, without.conflicts)

    # Only the files that changed are kept, since the checkout's trees may hold ignored files.
    changed = git.changes(before, step.after)
    start = tree_of(git, work.start)
    old_files = wrap(git, git.take(start, before, changed))
    new_files = wrap(git, git.take(start, step.after, changed), old_files)
    return wrap(git, earlier.base if earlier else step.base, work.result, old_files, new_files)


def record_landing(git: Git, steps: Sequence[MergeStep], undo: bool) -> None:
    refs: dict[str, Commit | None] = {}
    for step in steps:
        work = step.candidate.work
        if undo:
            refs[ref_name(work.mark, Part.LANDED)] = None
        elif work.result != work.start:
            refs[ref_name(work.mark, Part.LANDED)] = commit_landing(git, step)
        was_undone = undo and bool(work.landed or step.after != step.before)
        note(step.candidate.status.lane, undone=was_undone, rejection=None, passed_over=False)
    git.update_refs(refs)


def land(ledger: Ledger, steps: Sequence[MergeStep], undo: bool) -> Json:
    """Swap the files, and record that. Gives the file that is in the way, or why the record is missing."""
    try:
        if steps[-1].after != steps[0].before:
            Stage(ledger.git.folder).swap(steps[0].before, steps[-1].after)
    except InTheWay as obstacle:
        return {"name": obstacle.name, "why": obstacle.why}

    try:
        record_landing(ledger.git, steps, undo)
    except Refusal as refusal:
        return {"unrecorded": str(refusal)}
    return {}


def land_or_blame(ledger: Ledger, steps: Sequence[MergeStep], manner: Manner, lock: int) -> ApplyResult | None:
    """Land all of these steps, or give the lane that a file of the user's is in the way of."""
    reply = run_unbroken(steps[0].candidate.status.lane, partial(land, ledger, steps, manner.undo), keep=[lock])
    if "unrecorded" in reply:
        warn(f"your files have been changed, but --undo will need the lanes' names, since {reply['unrecorded']}")
    if "name" not in reply:
        return None

    name = reply["name"]
    step = next(step for step in steps if name in ledger.git.changes(step.before, step.after))
    return ApplyResult(step.candidate.status, Fate.BLOCKED, f"left out: {name} {reply['why']}", [name], [name])


def result_of_step(step: MergeStep, ledger: Ledger, manner: Manner) -> ApplyResult:
    status, work = step.candidate
    if step.conflicts:
        fate, verb = (Fate.UNDONE, "undone") if manner.undo else (Fate.APPLIED, "applied")
        message = f"{verb}; resolve the conflicts in {listing(step.conflicts, 40)}"
        return ApplyResult(status, fate, message, step.conflicts)
    if manner.undo:
        message = "undone" if step.after != step.before else "there was nothing to take out"
        return ApplyResult(status, Fate.UNDONE, message)

    record = read_record(status.lane)
    remark = f"; not merged: {listing(record.strays)}" if record.strays else ""
    if undone := undone_note(record):
        remark += f"; {undone}"
    if step.after != step.before:
        passed = "; the check passed" if status.lane.check and manner.runs_checks else ""
        return ApplyResult(status, Fate.APPLIED, f"applied{passed}{remark}")
    if work.tree == tree_of(ledger.git, work.start):
        return ApplyResult(status, Fate.EMPTY, "it changed nothing" + remark)
    return ApplyResult(status, Fate.PRESENT, "already in your checkout" + remark)


def check_and_land(steps: Sequence[MergeStep], examiner: Examiner, manner: Manner, lock: int) -> ApplyResult | None:
    """Land all of these steps, or give the lane that is to blame that none has landed."""
    checked = examiner.pass_checks(steps) if manner.runs_checks else steps
    if isinstance(checked, ApplyResult):
        return checked
    return land_or_blame(examiner.ledger, checked, manner, lock)


def land_what_passes(
    candidates: Sequence[Candidate], examiner: Examiner, manner: Manner, lock: int
) -> list[ApplyResult]:
    """Merge, check and land the lanes together. Each time that one is to blame for a failure, do so without it."""
    ledger = examiner.ledger
    culprits: list[ApplyResult] = []
    while True:
        steps, refused = merge_in_order(candidates, ledger, manner)
        culprit = check_and_land(steps, examiner, manner, lock) if steps else None
        if not culprit:
            return [*(result_of_step(step, ledger, manner) for step in steps), *refused, *culprits]

        culprits.append(culprit)
        candidates = [candidate for candidate in candidates if candidate.status is not culprit.status]


def record_rejection(result: ApplyResult, branch: str) -> None:
    """Tell `resume` of a lane that can mend what kept it out."""
    rejection = {Fate.CONFLICT: Rejection.CONFLICT, Fate.RED_CHECK: Rejection.RED_CHECK}.get(result.fate)
    if rejection:
        detail = f"$ {result.check}\n{result.check_output}" if result.check else ""
        note(result.status.lane, rejection=rejection, rejection_detail=detail, rejected_on=branch)


def parts_to_apply(row: Sequence[Follower]) -> list[Status]:
    """The newest of a row of resumed lanes. It has all the work, except what had landed before it started."""
    parts = [follower for follower in row[:-1] if has_landed(follower.lane)] + [row[-1]]
    return [follower.status() for follower in parts if follower.lane.site]


def apply_to_checkout(repo: str, statuses: Sequence[Status], manner: Manner) -> list[ApplyResult]:
    with locked_repository(repo) as lock:
        Stage(repo).roll_back_and_remove()
        ledger = Ledgers().of(statuses[0].lane)

        candidates, settled = choose_among(statuses, ledger, manner)

        present = [result.status for result in settled if result.fate is Fate.PRESENT]
        examiner = Examiner(ledger, [Candidate(status, read_work(status.lane)) for status in present])
        try:
            tried = land_what_passes(candidates, examiner, manner, lock)
        except Refusal as refusal:
            tried = [could_not_apply(candidate.status, refusal) for candidate in candidates]

    if manner.undo:
        return settled + tried

    for result in settled:
        let_release_drop(result)
    works = {candidate.status.lane.mark: candidate.work for candidate in candidates}
    for result in tried:
        if not ledger.once_landed(works[result.status.lane.mark].result):  # or the user has reworded it on purpose
            record_rejection(result, current_branch(repo) or "")
    return settled + tried


def apply(statuses: Sequence[Status], manner: Manner) -> list[ApplyResult]:
    """Apply lanes that have worktrees, and give what became of each, in their order."""
    by_repo: dict[str, list[Status]] = defaultdict(list)
    for status in statuses:
        by_repo[Worktree(status.lane).repo].append(status)
        if manner.runs_checks and status.lane.check:
            require_own_commands(status, "to apply it unchecked, give --no-check")

    results = [result for repo, group in by_repo.items() for result in apply_to_checkout(repo, group, manner)]
    result_of = {result.status.lane.mark: result for result in results}
    in_order = [result_of[status.lane.mark] for status in statuses]

    # An earlier part of a resumed lane is mentioned only if something had to be done about it.
    return [
        each
        for each in in_order
        if each.fate is not Fate.PRESENT or not successor_of(each.status.wave, each.status.record)
    ]


# ---- Its report


def apply_json(wave: Wave, result: ApplyResult) -> Json:
    lane = result.status.lane
    optional = {
        "wave": lane.wave if lane.wave != wave.name else None,
        "item": lane.item,
        "undone": True if result.fate is Fate.UNDONE else None,
        "conflicts": result.conflicts or None,
        "blocked": result.blocked or None,
        "checkOutput": result.check_output,
        "error": result.message if result.fate is Fate.HELD_BACK else None,
    }
    return {"name": lane.name, "applied": result.is_applied, **without_nulls(optional)}


def apply_line(result: ApplyResult) -> str:
    status = result.status
    is_earlier_part = successor_of(status.wave, status.record)
    name = status.lane.address if is_earlier_part else status.lane.name
    return f"{name}: {result.message}"


def apply_lines(wave: Wave, results: Sequence[ApplyResult], manner: Manner) -> list[str]:
    parts: list[str | Quote] = []
    for result in results:
        parts.append(apply_line(result))
        if result.check_output:
            parts.append(Quote(last_lines(result.check_output), "--json"))

    rejected = [result.status for result in results if read_record(result.status.lane).rejection]
    if rejected and not manner.undo:
        names = [status.lane.name for status in rejected] if manner.are_named else []
        those = listing([status.lane.name for status in rejected], 4)
        parts.append(f"To send back {those}: {wave.command('resume', *names, '--wait')}")
    if any(result.fate is Fate.RED_CHECK for result in results):
        parts.append("If the check fails for reasons of your own, --no-check applies without it.")

    done = sum(result.is_applied or result.fate is Fate.UNDONE for result in results)
    verb = "undone" if manner.undo else "applied"
    conclusion = f"{wave.name}: {done} of {count(len(results), 'lane')} {verb}"
    if empty := sum(result.fate is Fate.EMPTY for result in results):
        conclusion += f", but {empty} of those changed nothing"
    parts.append(conclusion)
    return fit_quotes(parts)


def apply_code(results: Sequence[ApplyResult]) -> Exit:
    if any(result.status.alive for result in results):
        return Exit.RUNNING
    tried = [result for result in results if result.fate is not Fate.SKIPPED]
    return Exit.DONE if tried and all(result.is_clean for result in tried) else Exit.SUSPECT


# ==== Releasing =======================================================================================================


class WouldLose(Refusal):
    """A refusal to release that --force overrides."""


class Dropped(NamedTuple):
    """A result that the checkout does not hold unchanged, and whose ref has been deleted."""

    lane: str
    commit: Commit
    was_delivered: bool  # the checkout has it in a later form


class Release(NamedTuple):
    wave: str
    kept: Sequence[str] = ()  # artifacts and patches that the user has edited
    dropped: Sequence[Dropped] = ()
    reasons: Sequence[str] = ()  # why it was not released


def way_to_deliver(status: Status) -> str:
    """The next step for a lane whose work the checkout lacks."""
    wave = status.wave
    lane = status.lane
    branch = other_branch([lane])
    if branch and Git.of(Worktree(lane).repo).has_branch(branch):
        return f"it is for another branch, so first run {shlex.join(['git', 'switch', branch])}"

    successor = successor_of(wave, status.record)
    if successor and not has_landed(lane):
        return f"it was resumed, so finish the wave {successor.name} first"

    verb = "resume" if is_abandoned(status) else "apply"
    return f"run {wave.command(verb, lane.name)}"


def losses(status: Status, ledgers: Ledgers, is_named: bool) -> Iterator[str]:
    """What would be lost with a lane's worktree and refs."""
    wave = status.wave
    lane = status.lane
    worktree = Worktree(lane)
    upgrade(wave, lane)
    if not find_work(lane) and not worktree.is_held() and os.path.lexists(lane.path(RELEASING)):
        return

    work = seal_and_read_work(wave, lane)
    may_drop = is_named and status.record.passed_over
    if not may_drop and not ledgers.of(lane).has_work(work):
        yield f"lane {lane.name} has unapplied work; {way_to_deliver(status)}"

    survey = take_back_and_survey(lane, work)
    edits = hand_edits(lane, work, survey)
    if edits:
        remedy = f"to take that in, run {wave.command('check', lane.name)}"
        yield f"{worktree.path} was edited after its lane ended: {listing(edits)}; {remedy}"

    strays = [*summarise(survey.strays), *unmerged_refs(worktree)] if survey else []
    if strays:
        remedy = f"move what you want of that out of {worktree.path}"
        yield f"lane {lane.name} has work that will not be merged: {listing(strays, 40)}; {remedy}"


def reasons_to_keep(wave: Wave, statuses: Sequence[Status], ledgers: Ledgers, is_named: bool) -> Iterator[str]:
    if not is_local(wave):
        yield f"wave {wave.name} belongs to the host {wave.owner.host}"
    elif is_someone_elses(wave.owner):
        yield f"wave {wave.name} belongs to another pi session, still alive as pid {wave.owner.pid}"

    if names := [status.lane.name for status in statuses if status.alive]:
        yield f"pi may still run for {listing(names)}, out of sight from here"
    if names := [status.lane.name for status in statuses if is_uncollected(status.lane, status.record)]:
        yield f"not collected yet: {listing(names)}; run {wave.command('collect', '--print')}"

    for status in statuses:
        try:
            if status.lane.site and not status.alive:
                yield from losses(status, ledgers, is_named)
        except Refusal as refusal:
            yield from refusal.args


def drop_refs(work: Work, ledger: Ledger) -> None:
    """Delete a lane's refs. One that was delivered keeps some, for as long as it can speak for a living relative."""
    git = ledger.git
    parts: Iterable[Part] = Part
    has_relatives = work.carried or work.result in ledger.family.heirs
    if has_relatives and (work.landed or ledger.has_all_carried_by(work)):
        parts = (Part.START, Part.SEEN, Part.HEAD)
    git.update_refs(dict.fromkeys(ref_name(work.mark, part) for part in parts))
    if not has_relatives:
        return

    works = Family(git).works.values()
    living = {result for each in works if not each.is_released for result in (each.result, *each.carried)}
    needless = [each for each in works if each.is_released and living.isdisjoint([each.result, *each.carried])]
    git.update_refs(dict.fromkeys(ref_name(each.mark, part) for each in needless for part in Part))


def remove_work(wave: Wave, lane: Lane, ledgers: Ledgers) -> Dropped | None:
    """Delete a lane's worktree and refs. Gives its result, if the checkout does not hold that unchanged."""
    worktree = Worktree(lane)
    work = None
    with suppress(Refusal):  # only --force gets here with work that cannot be read
        upgrade(wave, lane)
        work = find_work(lane)

    replace(lane.path(RELEASING), "", lane.path(DRAFT))
    is_linked = worktree.has_deed() and os.path.isfile(f"{worktree.path}/.git")  # as in format 1
    worktree.remove()
    spare_worktree(lane).remove()
    remove_empty_parents(lane)
    if not os.path.lexists(f"{worktree.repo}/.git"):
        return None

    git = Git.of(worktree.repo)
    if is_linked:
        git.attempt("worktree", "remove", "--force", "--force", worktree.path)
    if not work:
        git.update_refs(dict.fromkeys(ref_name(lane.mark, part) for part in Part))
        return None

    ledger = ledgers.of(lane)
    dropped = None if ledger.has_work_verbatim(work) else Dropped(lane.name, work.result, ledger.has_work(work))
    drop_refs(work, ledger)
    return dropped


def tell_predecessor(status: Status, work_is_dropped: bool) -> None:
    """Where a lane that `resume` made goes, the one before it leads to the one after it, or is the newest again."""
    found = predecessor_of(status.wave, status.lane)
    if not found:
        return

    _, earlier = found
    record = status.record
    if record.successor:
        note(earlier, successor=record.successor, successor_id=record.successor_id)
    elif status.needs_resume or work_is_dropped:
        note(earlier, successor=None, continued=False)


def delete_wave(wave: Wave, statuses: Sequence[Status], ledgers: Ledgers) -> Release:
    """The manifest goes last, so that a release which is cut off can be run again."""
    for status in statuses:
        if status.lane.resumes:
            tell_predecessor(status, is_unapplied(status, ledgers))
    removed = [remove_work(wave, lane, ledgers) for lane in wave.lanes if lane.site]

    collected = [lane.path(suffix) for lane in wave.lanes for suffix in (ARTIFACT, PATCH)]
    own = [lane.path(suffix) for suffix in LANE_FILES for lane in wave.lanes]
    with holding(wave, fcntl.LOCK_EX):
        for path in [*filter(is_as_written, collected), *own, *map(wave.file, WAVE_FILES)]:
            remove(path)
    return Release(wave.name, list(filter(os.path.lexists, collected)), list(filter(None, removed)))


def release(home: WorkDir, name: str, ledgers: Ledgers, force: bool, is_named: bool) -> Release:
    with locked_manifest(home, name, fcntl.LOCK_EX) as data:
        if is_abandoned_claim(home, name, data):
            remove(f"{home.path}/{name}{MANIFEST}")
            return Release(name)

    wave = load_manifest(data, home, name)
    followers = followers_of(wave)
    await_winding_up(followers)
    with editing(wave):
        if running := [lane.name for lane in wave.lanes if is_locked(lane.path(LOCK))]:
            raise Refusal(f"still running: {listing(running)}; run {wave.command('wait')} or {wave.command('kill')}")

        statuses = []
        for follower in followers:
            try:
                statuses.append(follower.status())
            except Refusal:
                if not force:  # which also takes a wave whose files cannot be read
                    raise

        reasons = [] if force else list(reasons_to_keep(wave, statuses, ledgers, is_named))
        abandoned = [status.lane.name for status in statuses if is_abandoned(status)]
        if abandoned and not is_named:
            give_up = wave.command("release", "--force") if reasons else wave.command("release")
            remedies = f"run {wave.command('resume', '--wait')}, or give up with {give_up}"
            reasons.insert(0, f"unfinished: {listing(abandoned)}; {remedies}")
        if len(reasons) > 20:
            reasons[20:] = [f"and {len(reasons) - 20} more such reasons"]
        if reasons:
            raise WouldLose(*reasons)
        return delete_wave(wave, statuses, ledgers)


def remove_empty_work_dir(folder: str) -> None:
    """Remove the default work directory once it holds only the files with which it hides itself."""
    is_empty = set(list_folder(folder)) == IGNORE_FILES.keys()
    if not is_empty or not folder.endswith("/" + DEFAULT_WORK_DIR):
        return
    if any(read_own(f"{folder}/{name}") != patterns for name, patterns in IGNORE_FILES.items()):
        return

    for name in IGNORE_FILES:
        remove(f"{folder}/{name}")
    try:
        os.rmdir(folder)
    except FileNotFoundError:  # another release came first
        pass
    except OSError:  # a dispatch has come in between
        hide_work_dir(folder)


def release_json(result: Release) -> Json:
    if result.reasons:
        return {"wave": result.wave, "released": False, "reasons": result.reasons}
    commits = {"commits": {each.lane: each.commit for each in result.dropped}} if result.dropped else {}
    return {"wave": result.wave, "released": True, "kept": result.kept, **commits}


def release_lines(home: WorkDir, results: Sequence[Release], are_named: bool) -> Iterator[str]:
    for result in results:
        for path in result.kept:
            yield f"kept {home.nearby(path)}, which you wrote"
        for dropped in result.dropped:
            address = f"{result.wave}/{dropped.lane}"
            if dropped.was_delivered:
                yield f"{address} is in your checkout, in a later form. To see the first: git show {dropped.commit}"
            else:
                yield f"dropped the work of {address}. Until git gc prunes it: git cherry-pick {dropped.commit}"
        if are_named and not result.reasons:
            yield f"{result.wave}: released"
        elif not are_named and result.reasons:
            yield f"{result.wave} stays:"
            yield from (f"  {reason}" for reason in result.reasons)

    if not are_named:
        released = [result.wave for result in results if not result.reasons]
        yield joined(": ", [f"{len(released)} of {count(len(results), 'wave')} released", listing(released, 5)])


# ==== Terminal ========================================================================================================

MAX_PROGRESS_LINES = 50  # of a delegate, where a model reads them


class Colour(IntEnum):
    RED = 31
    GREEN = 32
    YELLOW = 33
    CYAN = 36


def colour_of(status: Status) -> Colour:
    if status.alive:
        return Colour.CYAN
    if status.verdict.state is State.FAILED:
        return Colour.RED
    return Colour.YELLOW if status.suspect else Colour.GREEN


def cut_to_width(text: str, columns: int) -> str:
    from unicodedata import east_asian_width

    widths = (2 if east_asian_width(character) in "WF" else 1 for character in text[:-1])
    for index, used in enumerate(accumulate(widths)):
        if used >= columns - 1:
            return text[:index] + "…"
    return text


class Screen:
    """Prints status lines. On a terminal they fit it, and each frame replaces the one before."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.is_live = stream.isatty() and os.environ.get("TERM") != "dumb"
        self.height = 0  # of the frame that is to be replaced

    @property
    def is_narrow(self) -> bool:
        """Whether a lane's figures would push what it is doing off the screen."""
        return self.is_live and 0 < os.get_terminal_size(self.stream.fileno()).columns < 80

    def draw(self, lines: Sequence[Line], lasting: bool = False) -> None:
        if not self.is_live:
            write(self.stream, "".join(line.text + "\n" for line in lines))
            return

        columns, rows = os.get_terminal_size(self.stream.fileno())
        if not lasting:  # the cursor cannot go back to what has scrolled away
            lines = lines[-max(1, (rows or 24) - 1) :]
        erase = f"\x1b[{self.height}A\r\x1b[J" if self.height else ""
        self.height = 0 if lasting else len(lines)
        self.stream.write(erase + "".join(self.render(line, columns or 80) + "\n" for line in lines))
        self.stream.flush()

    @staticmethod
    def render(line: Line, columns: int) -> str:
        text = cut_to_width(printable(line.text), columns)
        if not line.status or os.environ.get("NO_COLOR"):
            return text
        word = status_word(line.status)
        return text.replace(f"  {word}", f"  \x1b[{colour_of(line.status).value}m{word}\x1b[0m", 1)


class Commentary:
    """A delegate's progress on stderr: all of it on a terminal, and a few lines for a model."""

    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self.narrator = Narrator()
        self.is_live = sys.stderr.isatty()
        self.started_at = time.monotonic()
        self.spoke_at = self.started_at
        self.patience = 5  # seconds of silence before it says what the lane is doing
        self.lines = 0
        follower.scanner.listener = self.hear

    def hear(self, event: Json) -> None:
        if event.get("type") == "tool_execution_start":
            self.announce(str(tool_call_of(event)))
        elif self.is_live and dig(event, "message", "role") not in ("user", "custom"):
            self.say(self.narrator.tell(event))

    def update(self) -> None:
        self.follower.catch_up()
        if time.monotonic() > self.spoke_at + self.patience:
            self.announce(activity(self.follower.status()) or "finishing")
            if not self.is_live:
                self.patience *= 2

    def announce(self, text: str) -> None:
        if not self.is_live:
            self.lines += 1
        if self.lines == MAX_PROGRESS_LINES:
            text = "further progress is in the log"
        if self.lines <= MAX_PROGRESS_LINES:
            self.say(self.narrator.line(f"[{duration(time.monotonic() - self.started_at)}] {text}"))

    def say(self, text: str) -> None:
        if text:
            self.spoke_at = time.monotonic()
            write(sys.stderr, text)


# ==== Commands ========================================================================================================
# The docstring of each `run_` function is its command's help.

USUAL_WAIT = 300  # seconds; a user cannot speak to pi while its command runs
OLDEST_PI = (1, 4, 0)


def answer(call: Call, data: Json, lines: Iterable[str]) -> None:
    """Print a command's result, as JSON or as text."""
    if call.args.json:
        lines = [json.dumps(data)]
    write(sys.stdout, "".join(line + "\n" for line in lines))


def named_lanes(call: Call) -> tuple[Wave, list[str]]:
    """The wave and the lanes that the call's words name, as WAVE LANE... or as WAVE/LANE."""
    first, *rest = call.args.words
    name, *lanes = first.split("/")
    wave = read_wave(home_of(name, call.home), name)
    return wave, [word.removeprefix(f"{name}/") for word in (*lanes, *rest)]


def wait_for(call: Call, wave: Wave, followers: Sequence[Follower], seconds: float) -> None:
    """Wait for lanes to end. On a terminal, show them meanwhile."""
    screen = Screen(sys.stderr)
    for _ in ticks(followers, seconds, call.config.poll_ms / 1000, call.args.any):
        statuses = [follower.status() for follower in followers]  # also off a terminal, to leave little to scan
        if screen.is_live:
            screen.draw(status_lines(wave, statuses, screen.is_narrow))
    screen.draw([])


def show_status(call: Call, wave: Wave, statuses: Sequence[Status], screen: Screen, lasting: bool = True) -> None:
    branch = other_branch(wave.lanes)
    if call.args.json:
        answer(call, status_json(wave, statuses) | without_nulls({"branch": branch}), ())
    else:
        screen.draw(status_lines(wave, statuses, screen.is_narrow, branch), lasting)


def report(call: Call, wave: Wave, results: Sequence[Collected]) -> Exit:
    lines = []
    if not call.args.json:
        totals = totals_line(wave, [result.status for result in results], other_branch(wave.lanes))
        lines = collect_lines(wave, results, first_wave_of(wave), totals)
    answer(call, collect_json(wave, results), lines)
    return collect_code(results)


def wait_and_collect(call: Call, wave: Wave, names: Sequence[str], seconds: float | None) -> list[Collected]:
    followers = followers_of(wave, names, verbatim=True)
    wait_for(call, wave, followers, seconds or 0)
    return collect(wave, followers, with_text=bool(seconds) or call.args.print)


# ---- Starting lanes


def report_start(call: Call, wave: Wave) -> Exit:
    pace = f", {wave.jobs} at a time" if (wave.jobs or NEVER) < len(wave.lanes) else ""
    if call.args.wait:
        warn(f"{count(len(wave.lanes), 'lane')} started{pace}. Lanes outlive this call. Stop: {wave.command('kill')}")
        return report(call, wave, wait_and_collect(call, wave, (), call.args.wait))

    lanes = []
    failures = []
    for lane in wave.lanes:
        record = read_record(lane)
        fields = {"pid": record.pid, "deadlineSec": lane.deadline_sec, **lane_paths(lane)}
        if not record.pid and wave.spawns_at_once(lane):
            fields["spawnError"] = record.fault or breakdown(Status(wave, lane, Progress(), record))
            failures.append(f"{lane.name}: failed to spawn: {fields['spawnError']}")
        lanes.append(lane_json(lane, fields))

    last = f"{wave.name}: {count(len(lanes) - len(failures), 'lane')} started{pace}. Next: {wave.command('wait')}"
    with suppress(OSError):  # the lanes run all the same
        answer(call, {"wave": wave.name, "manifestPath": wave.file(MANIFEST), "lanes": lanes}, [*failures, last])
    return Exit.SUSPECT if failures else Exit.DONE


def start_wave(call: Call, name: str, requests: Sequence[Request], pace: Settings, tether: int | None = None) -> Wave:
    with ExitStack() as locks:
        try:
            requests = hold_sources(requests, call.home, locks)
        except Refusal as refusal:
            raise Refusal(*call.faults, *refusal.args) from refusal
        plan = plan_wave(name, requests, pace, call)
        return dispatch(plan, caller_stays=bool(call.args.wait or tether), tether=tether)


def requests_from_words(call: Call) -> list[Request]:
    """The lanes of NAME=BRIEF..., or of --each BRIEF ITEM..."""
    args = call.args
    if args.each is not None:
        items = read_items(args.words[1:], args.each)
        brief = read_brief(brief_request("", args.each, {}))
        return [Request(name, args.settings, brief, item=item) for name, item in zip(names_for(items), items)]

    requests = []
    for word in args.words[1:]:
        name, equals, brief = word.partition("=")
        if equals:
            requests.append(brief_request(name, brief, args.settings))
        else:
            call.faults.append(
                f"{one_line(word, 40)!r} is not NAME=BRIEF; name each lane, and quote a brief with spaces"
            )
    return requests


def requests_from_spec(call: Call, entries: Sequence[Any]) -> list[Request]:
    require_few_lanes(len(entries))
    requests = []
    for number, entry in enumerate(entries, 1):
        with call.faults.gather():
            values = without_nulls(entry) if OBJECT.accepts(entry) else entry
            fields = users_fields(f"{call.args.spec}: lane {number}", values, SPEC_LANE_RULES)
            name = fields.pop("name", "")
            brief = fields.pop("brief", None)
            brief_path = fields.pop("brief_path", None)
            requests.append(Request(name, call.args.settings | fields, brief, brief_path))
    return requests


def run_dispatch(call: Call) -> Exit:
    """Start a wave of lanes, and return at once.

    A BRIEF is a lane's task: text, @file, or @- for stdin. Names are lower-case kebab-case.
    Flags apply to every lane. A spec can give each lane its own, under the keys in brackets:
    {"wave", "workDir"?, "jobs"?, "budget"?, "lanes": [{"name", "brief" or "briefPath", ...}]}
    """
    args = call.args
    if bool(args.spec) == bool(args.words) or (args.spec and args.each is not None):
        raise Refusal(*call.faults, "give one of WAVE NAME=BRIEF..., WAVE --each BRIEF ITEM... and --spec FILE")
    if not args.spec:
        return report_start(call, start_wave(call, args.words[0], requests_from_words(call), args.pace))

    spec = users_fields(args.spec, read_json(args.spec, required=True), SPEC_RULES)
    requests = requests_from_spec(call, spec.pop("lanes", []))
    name = spec.pop("wave", "")
    if "work_dir" in spec:
        config = call.config._replace(work_dir=spec.pop("work_dir"))
        call = call._replace(config=config, home=find_work_dir(config, is_named=True, faults=call.faults))
    return report_start(call, start_wave(call, name, requests, args.pace | spec))


def run_resume(call: Call) -> Exit:
    """Carry on the unfinished lanes, or those named, as a new wave.

    A lane is unfinished if it has not completed, or if apply left it out for a conflict or a failed check.
    It keeps its history, its work and its settings, and the wave gets a fresh budget of the same size.
    Flags override the settings, and the value `none` lifts a limit or a command.
    """
    args = call.args
    wave, names = named_lanes(call)
    with newest_lanes(wave, names) as statuses:
        chosen = lanes_to_resume(statuses, are_named=bool(names))
        for status in chosen:
            require_own_settings(status, args.settings | args.pace, call.config)

        latest = max((status.wave for status in chosen), key=lambda each: each.owner.started_at)
        pace = {}
        if is_mine(latest):
            call = call._replace(config=call.config._replace(pi_bin=args.pi_bin or latest.pi_bin))
            if latest.jobs or latest.budget:
                pace = {"jobs": latest.jobs, "budget": latest.budget}

        call = call._replace(home=wave.home)
        requests = [resumption(status, args.settings) for status in chosen]
        plan = plan_wave(free_name(wave.name, wave.home.path), requests, pace | args.pace, call)
        successor = dispatch(plan, caller_stays=bool(args.wait))
        for status in chosen:
            note(status.lane, continued=True, successor=successor.name, successor_id=successor.id)
    return report_start(call, successor)


def has_reader_left() -> bool:
    """Whether nobody reads our output any more. On macOS, only the next line of progress finds that out."""
    if not LINUX:
        return False
    poller = select.poll()
    poller.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


def run_delegate(call: Call) -> Exit:
    """Run one lane, wait for it, and print its report.

    The lane ends if this call does. A mechanic is for exact steps, and an engineer for open tasks.
    --tools is required, and "" means none. Each role's model and limits come from task-dispatcher.json.
    """
    args = call.args
    if len(args.words) != 2 or args.words[0] not in ROLES:
        raise Refusal("give a role, mechanic for exact steps or engineer for open tasks, and then one quoted brief")
    if "tools" not in args.settings:
        call.faults.append('--tools is required: name the fewest that will do, or "" for none')

    caller = os.getppid()
    role, brief = args.words
    request = brief_request("worker", brief, load_role(role, args.settings))
    wave = start_wave(call, f"{role}-{os.urandom(3).hex()}", [request], {}, tether=os.getpid())

    followers = followers_of(wave, verbatim=True)
    commentary = Commentary(followers[0])
    commentary.announce(f"started as wave {wave.name}")
    for _ in ticks(followers, NEVER, TICK):
        commentary.update()
        if os.getppid() != caller or has_reader_left():
            raise BrokenPipeError  # nobody waits for the report, and our exit ends the lane

    results = collect(wave, followers, with_text=True)
    summary, conclusion = delegate_summary(results[0].status)
    answer(call, collect_json(wave, results) | summary, collect_lines(wave, results, wave, conclusion))
    return collect_code(results)


# ---- Watching them


def show_overview(call: Call, screen: Screen, lasting: bool) -> None:
    faults = Faults()
    waves = []
    for wave in readable_waves(call.home, wave_names(list_folder(call.home.path)), faults):
        with faults.gather():
            waves.append((wave, [follower.status() for follower in followers_of(wave)]))
    waves.sort(key=lambda pair: pair[0].owner.started_at)

    ledgers = Ledgers()
    current_branch.cache_clear()  # --watch may outlast a switch of branches
    summaries = [Summary(wave, each, find_chores(each, ledgers), other_branch(wave.lanes)) for wave, each in waves]
    if call.args.json:
        answer(call, without_nulls({"waves": list(map(summary_json, summaries)), "errors": faults or None}), ())
    else:
        screen.draw(list(map(Line, overview_lines(call.home, summaries))), lasting)
    if lasting:
        warn(*faults)


def waves_with(home: WorkDir, files: Iterable[str], patient: bool = False) -> Iterator[Wave]:
    """The waves to which these lane files may belong. Among thousands, it is slow to read the rest."""
    prefixes = {file[: dash.start()] for file in files for dash in re.finditer("-", file)}
    names = [name for name in wave_names(list_folder(home.path)) if name in prefixes]
    return readable_waves(home, names, Faults(), patient)


def status_line(call: Call) -> str:
    """One line on the waves that still run, or nothing."""
    if call.args.words:
        groups = [followers_of(*named_lanes(call))]
    else:
        locks = [file for file in list_folder(call.home.path) if file.endswith(LOCK)]
        groups = [followers_of(wave) for wave in waves_with(call.home, locks)]

    states = []
    for followers in groups:
        ended = [follower for follower in followers if not is_alive(follower.wave, follower.lane)]
        if len(ended) < len(followers):
            states += [State.RUNNING] * (len(followers) - len(ended))
            states += [follower.status().verdict.state for follower in ended]
    return f"lanes: {tally(states)}" if states else ""


def notice_for(wave: Wave) -> str | None:
    """What to tell the session that dispatched a wave, if that has ended and has not been collected."""
    statuses = [follower.status() for follower in followers_of(wave)]
    unread = [status for status in statuses if is_uncollected(status.lane, status.record)]
    wanted = [status for status in unread if not (status.lane.role and status.outcome is Outcome.ABORTED)]
    if exit_code(statuses) is Exit.RUNNING or not wanted:
        return None
    return f"A wave has ended. {totals_line(wave, statuses)}. Next: {wave.command('collect', '--print')}"


def host_view(call: Call) -> Json:
    """What the host extension shows: its footer, and a notice of each wave that waits for its session."""
    folder = call.home.path
    view: Json = {"workDir": folder}
    if os.path.isdir(folder):
        view["changedAt"] = str(os.stat(folder).st_mtime_ns)
    time.sleep(0.02)  # the extension asks again only when that time has moved, so all of its clock tick must be seen

    files = set(list_folder(folder))
    records = [file for file in files if file.endswith(RECORD)]
    unread = [file for file in records if file.removesuffix(RECORD) + ARTIFACT + RECEIPT not in files]
    sessions = session_lineage()
    notices = []
    for wave in waves_with(call.home, unread, patient=True):
        is_to_be_told = wave.owner.session_id in sessions and not os.path.lexists(wave.file(TOLD))
        if is_to_be_told and (text := notice_for(wave)):
            notices.append({"mark": wave.file(TOLD), "text": text})
    return view | {"line": status_line(call), "sessions": sessions, "notices": notices}


def watch_wave(call: Call, screen: Screen) -> None:
    wave, names = named_lanes(call)
    followers = followers_of(wave, names)
    while True:
        statuses = statuses_of(wave, followers)
        is_last = not call.args.watch or exit_code(statuses) is not Exit.RUNNING
        show_status(call, wave, statuses, screen, lasting=is_last)
        if is_last:
            return
        time.sleep(call.config.poll_ms / 1000)


def run_status(call: Call) -> Exit:
    """Show a wave's lanes, or what is left to do in all waves."""
    args = call.args
    screen = Screen(sys.stdout)
    if args.line and args.watch:
        raise Refusal("give --line or --watch, not both")

    if args.host:
        write(sys.stdout, json.dumps(host_view(call)))
    elif args.line:
        line = status_line(call)
        answer(call, {"line": line}, [line] if line else [])
    elif args.words:
        watch_wave(call, screen)
    else:
        while args.watch:
            show_overview(call, screen, lasting=False)
            time.sleep(call.config.poll_ms / 1000)
        show_overview(call, screen, lasting=True)
    return Exit.DONE


def run_wait(call: Call) -> Exit:
    """Show the status once the lanes have ended."""
    wave, names = named_lanes(call)
    followers = followers_of(wave, names)
    wait_for(call, wave, followers, call.args.wait or USUAL_WAIT)

    statuses = statuses_of(wave, followers)
    show_status(call, wave, statuses, Screen(sys.stdout))
    if call.args.any:
        statuses = [status for status in statuses if not status.alive]
    return exit_code(statuses)


def run_log(call: Call) -> Exit:
    """Print a lane's transcript."""
    wave, names = named_lanes(call)
    followers = followers_of(wave, names, verbatim=True)
    follower = followers[0]
    if len(followers) > 1:
        raise Refusal(f"name one lane of {wave.name}, as in: {wave.command('log', follower.lane.name)}")

    narrator = Narrator()
    follower.scanner.listener = lambda event: write(sys.stdout, narrator.tell(event))
    if call.args.follow:
        for _ in ticks(followers, NEVER, TICK):
            follower.catch_up()
    follower.catch_up()  # before the lock, which a pager would otherwise keep from everyone else

    row = status_lines(wave, statuses_of(wave, followers))[0]
    write(sys.stdout, narrator.line(row.text))
    return Exit.DONE


def run_kill(call: Call) -> Exit:
    """End lanes, and all that they started.

    Each gets one SIGTERM, and SIGKILL after killGraceMs. Their work can still be collected or resumed.
    A lane that is committing its work finishes that first, and exit 3 means that it has not ended yet.
    What --keep-background has spared is yours to end.
    """
    wave, names = named_lanes(call)
    followers = followers_of(wave, names)
    with holding(wave), refusing(f"write in {wave.home.path}"):
        for follower in reversed(followers):  # or one that waits would take the slot of one that is killed
            if is_alive(wave, follower.lane):
                os.close(open_own(follower.lane.path(KILL), os.O_WRONLY | os.O_CREAT))
    await_sweep(followers)

    statuses = statuses_of(wave, followers)
    show_status(call, wave, statuses, Screen(sys.stdout))
    return Exit.RUNNING if exit_code(statuses) is Exit.RUNNING else Exit.DONE


# ---- Finishing a job


def run_collect(call: Call) -> Exit:
    """Write each ended lane's answer and patch to files.

    A lane that has not completed gets a checkpoint in place of an answer: why it stopped, and what it had done.
    """
    wave, names = named_lanes(call)
    return report(call, wave, wait_and_collect(call, wave, names, call.args.wait))


def run_check(call: Call) -> Exit:
    """Take in edits to lanes' worktrees, and run their checks again.

    No model is called. Before a check, --prepare runs again too. The report is that of collect.
    """
    wave, names = named_lanes(call)
    with newest_lanes(wave, names) as statuses:
        recheck([status for status in statuses if not status.alive], call.args.settings)

    results = []
    for group in by_wave(statuses):
        followers = followers_of(group[0].wave, [status.lane.name for status in group], verbatim=True)
        rechecked = [follower for follower, status in zip(followers, group) if not status.alive]
        wait_for(call, group[0].wave, rechecked, call.args.wait or USUAL_WAIT)
        results += collect(group[0].wave, followers, with_text=call.args.print)
    return report(call, wave, results)


def run_apply(call: Call) -> Exit:
    """Merge the completed lanes, or those named, into your checkout.

    The lanes' checks first run on the merged files, away from your checkout. A lane that conflicts,
    or makes a check fail, changes nothing; resume sends it back. Your index and HEAD stay as they are.
    Lanes that have not completed are skipped. That is no error, unless there is no other lane to apply.
    """
    args = call.args
    wave, names = named_lanes(call)
    manner = Manner(bool(names), args.allow_conflicts, args.no_check, args.undo)
    with rows_of_lanes(wave, names) as rows:
        statuses = [status for row in rows for status in parts_to_apply(row)]
        if not statuses:
            raise Refusal(
                f"wave {wave.name} was dispatched without --worktree, so any edits are in your checkout already"
            )

        branch = other_branch(status.lane for status in statuses)
        if branch and not args.undo:
            here = current_branch(Worktree(statuses[0].lane).repo) or "a detached HEAD"
            warn(f"this work was done for the branch {branch}, but is being merged into {here}; --undo takes it out")
        results = apply(statuses, manner)

    tried = [result for result in results if result.fate is not Fate.SKIPPED]
    if args.json:
        warn(*(apply_line(result) for result in results if result.fate is Fate.SKIPPED))
    data = {"wave": wave.name, "lanes": [apply_json(wave, result) for result in tried]}
    answer(call, data, apply_lines(wave, results, manner))
    return apply_code(results)


def release_each(call: Call, homes: Mapping[str, WorkDir]) -> Iterator[Release]:
    are_named = bool(call.args.words)
    ledgers = Ledgers()
    for name, home in homes.items():
        try:
            yield release(home, name, ledgers, call.args.force, are_named)
        except WouldLose as refusal:
            way_out = [f"to lose all of that: {home.command('release', name, '--force')}"] if are_named else []
            yield Release(name, reasons=[*refusal.args, *way_out])
        except Refusal as refusal:
            yield Release(name, reasons=refusal.args)


def run_release(call: Call) -> Exit:
    """Delete ended waves, with their files, worktrees and refs.

    Without --force, it keeps a wave that has unread answers, or work that your checkout lacks.
    The exception is a lane that failed its check, once apply has warned that its work will be dropped.
    """
    args = call.args
    if args.all == bool(args.words) or (args.force and args.all):
        raise Refusal("give either the waves to release, or --all without --force")

    homes = {name: home_of(name, call.home) for name in args.words}
    for name, home in homes.items():
        with locked_manifest(home, name):
            pass  # all must exist, so that `release WAVE LANE` deletes nothing
    if args.all:
        homes = dict.fromkeys(wave_names(list_folder(call.home.path)), call.home)

    results = list(release_each(call, homes))
    for home in set(homes.values()):
        remove_empty_work_dir(home.path)

    lines = release_lines(call.home, results, are_named=not args.all)
    if len(homes) == 1 and not args.all:
        Faults(results[0].reasons).refuse()
        answer(call, release_json(results[0]), lines)
        return Exit.DONE

    faults = [] if args.all else [f"{result.wave}: {reason}" for result in results for reason in result.reasons]
    warn(*faults)
    answer(call, without_nulls({"waves": list(map(release_json, results)), "error": "\n".join(faults) or None}), lines)
    return Exit.REFUSED if faults else Exit.DONE


# ---- Setting pmd up


def launcher(source: str) -> str:
    """The launcher for a pmd.py, whose path may start from the launcher's folder."""
    in_venv = sys.prefix != sys.base_prefix
    python = os.path.realpath(sys.executable) if in_venv else sys.executable  # a venv may go
    shebang = f"#!{python} -IS" if re.fullmatch(r"\S{1,120}", python) else "#!/usr/bin/env python3"
    return shebang + LAUNCHER.replace("__SOURCE__", ascii(source))


def launcher_path() -> str:
    return f"{agent_dir()}/bin/pmd"  # pi puts this folder first on its bash tool's PATH


def host_files() -> dict[str, str]:
    settings = {"bin": os.path.dirname(launcher_path()), "bills": f"{state_dir()}/bills", "setup": PI_SETUP}
    return {
        f"{agent_dir()}/skills/pmd/SKILL.md": SKILL,
        f"{agent_dir()}/extensions/pmd.js": HOST_EXTENSION.replace("__SETTINGS__", json.dumps(settings)),
        launcher_path(): launcher(os.path.abspath(__file__)),
    }


def installed(path: str) -> str:
    """The text of a file, if setup wrote it."""
    text = os.fsdecode(read_own(os.path.realpath(path)))
    return text if SETUP_MARK in text else ""


def install(files: Mapping[str, str]) -> None:
    foreign = [path for path in files if os.path.lexists(path) and not installed(path)]
    Faults(f"{path} was not written by pmd; move it, and run again" for path in foreign).refuse()

    for path, text in files.items():
        target = os.path.realpath(path)  # a link stays a link
        with refusing(f"write {path}"):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            replace(target, text)
            os.chmod(target, 0o755 if path == launcher_path() else 0o644)


def run_setup(call: Call) -> Exit:
    """Teach pi about pmd, with a skill, an extension and a launcher."""
    files = host_files()
    if call.args.remove:
        verb = "removed"
        paths = list(filter(installed, files))
        for path in paths:
            remove(path)
            with suppress(OSError):  # it holds other files
                os.rmdir(os.path.dirname(path))
    else:
        verb = "installed"
        paths = list(files)
        install(files)

    answer(call, {verb: paths}, [*(f"{verb} {path}" for path in paths), "In a running pi, type /reload."])
    return Exit.DONE


class Finding(NamedTuple):
    name: str
    detail: str
    remedy: str | None = None  # only for a fault


def examine_pi(pi_bin: str) -> Iterator[Finding]:
    install_it = "npm install -g @earendil-works/pi-coding-agent (needs Node 22.19+), or set --pi-bin"
    path = which(pi_bin)
    if not path:
        yield Finding("pi", f"{pi_bin} is not on PATH", install_it)
        return

    ran = run([path, "--version"], timeout=60)
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", ran.output.decode(errors="replace") + ran.complaint)
    if ran.code or not version:
        yield Finding("pi", f"{path} --version fails: {one_line(ran.complaint, 200)}", install_it)
    elif tuple(map(int, version.groups())) < OLDEST_PI:
        yield Finding("pi", f"{version[0]} at {path} is older than 1.4.0", install_it)
    else:
        yield Finding("pi", f"{version[0]} at {path}")
        yield examine_models(path)


def examine_models(pi_path: str) -> Finding:
    listed = run([pi_path, "--list-models"], timeout=60).output.decode(errors="replace")
    table = re.search(r"(?ms)^provider +model[^\n]*\n(.+)", listed)
    if not table:
        return Finding("model", "pi has no model that it can use", "run /login in pi, or add a provider to models.json")
    return Finding("model", f"pi can use {count(len(table[1].splitlines()), 'model')}")


def examine_programs() -> Iterator[Finding]:
    version = ".".join(map(str, git_version()))
    if version and git_version() < OLDEST_GIT:
        yield Finding("git", version, "install git {}.{} or newer".format(*OLDEST_GIT))
    else:
        yield Finding("git", version or "missing; only --worktree needs it")

    if start_time(os.getpid()):
        yield Finding("ps", "gives start times")
    else:
        yield Finding("ps", "ps -o lstart= does not answer", "install procps")

    for names, tool, package in ((["rg"], "grep", "ripgrep"), (["fd", "fdfind"], "find", "fd (Debian: fd-find)")):
        paths = [path for path in map(which, [f"{agent_dir()}/bin/{names[0]}", *names]) if path]
        if paths:
            yield Finding(names[0], paths[0])
        else:
            yield Finding(names[0], f"missing, so pi's {tool} tool fails offline", f"install {package}")


def examine_setup(home: WorkDir) -> Iterator[Finding]:
    files = host_files()
    if not any(map(installed, files)):
        return

    # The launcher's first line may name another Python, as long as that one runs.
    stale = [path for path, text in files.items() if installed(path).partition("\n")[2] != text.partition("\n")[2]]
    if not stale and run([launcher_path(), "--version"]).code:
        stale = [launcher_path()]
    if stale:
        yield Finding("setup", f"stale: {listing(stale)}", f"run {home._replace(is_named=False).command('setup')}")
    else:
        yield Finding("setup", "up to date")


def finding_cells(finding: Finding) -> list[str]:
    if finding.remedy:
        return ["FAULT", finding.name, f"{finding.detail}. Remedy: {finding.remedy}"]
    return ["ok", finding.name, finding.detail]


def run_doctor(call: Call) -> Exit:
    """Check pi, its models, git, ps, rg, fd and the setup, and show each setting."""
    with call.faults.gather():
        load_role("mechanic", {})
    findings = [*examine_pi(call.config.pi_bin), *examine_programs(), *examine_setup(call.home)]
    findings += [Finding("config", fault, "edit or delete the file") for fault in call.faults]
    faults = sum(bool(finding.remedy) for finding in findings)

    settings = {}
    for source, layer in config_layers(call.args.config_flags, Faults()).items():
        for field, value in layer.items():
            settings[camel(field)] = {"value": value, "source": source}

    checks = [finding._asdict() | {"ok": not finding.remedy} for finding in findings]
    lines = aligned([[key, str(setting["value"]), setting["source"]] for key, setting in settings.items()])
    lines += aligned(list(map(finding_cells, findings)))
    answer(call, {"ok": not faults, "checks": checks, "settings": settings}, [*lines, count(faults, "fault")])
    return Exit.SUSPECT if faults else Exit.DONE


# ==== Command line ====================================================================================================

WAIT_TIME = whole(1, 3600, parse_time)._replace(wants="a time from 1s to 1h, such as 90s or 10m")
JSON_OPTION = switch("--json", "json", "print the result as JSON")
WORK_DIR_OPTION = Option("--work-dir", "DIR", "work_dir", TEXT, "where waves live (default: .pi/work in the project)")
PI_BIN_OPTION = Option("--pi-bin", "BIN", "pi_bin", TEXT, "the pi to run (default: pi)")
WAIT_OPTION = Option("--wait", "[TIME]", "wait", WAIT_TIME, "wait up to TIME (default: 5m), and print the answers")


class Command(NamedTuple):
    run: Callable[[Call], Exit]
    usage: str
    example: str
    options: Sequence[Option] = ()
    groups: Mapping[str, Sequence[Option]] = {}  # more options, under their titles
    general: Sequence[Option] = (WORK_DIR_OPTION, JSON_OPTION)
    reports_faults: bool = False  # those of its flags and config, together with its own


SOME_LANES = "WAVE [LANE...]"
WAVE_GROUPS = {**LANE_OPTION_GROUPS, "limits for the wave": PACE_OPTIONS}
WITH_PI = (PI_BIN_OPTION, WORK_DIR_OPTION, JSON_OPTION)

COMMANDS = {
    "dispatch": Command(
        run_dispatch,
        "(WAVE NAME=BRIEF... | WAVE --each BRIEF [ITEM...] | --spec FILE)",
        "fix a='Mend the login' b=@b.md --tools read,edit,write,bash --worktree --check 'npm test' --wait",
        [
            Option(
                "--each", "BRIEF", "each", STRING, "a lane for each ITEM, or each line of stdin; it follows the brief"
            ),
            Option("--spec", "FILE", "spec", TEXT, "read the wave as JSON; - is stdin"),
            WAIT_OPTION,
        ],
        WAVE_GROUPS,
        WITH_PI,
        reports_faults=True,
    ),
    "status": Command(
        run_status,
        f"[{SOME_LANES}]",
        "survey --watch",
        [
            switch("--line", "line", "print one line for a prompt, or nothing if no lane runs"),
            switch("--watch", "watch", "redraw until WAVE has ended, or until Ctrl-C"),
            switch("--host", "host", argparse.SUPPRESS),
        ],
    ),
    "wait": Command(
        run_wait,
        SOME_LANES,
        "survey api db --any --wait-sec 60",
        [
            Option("--wait-sec --wait", "TIME", "wait", WAIT_TIME, "at most this long, up to an hour (default: 5m)"),
            switch("--any", "any", "return once one of the lanes has ended"),
        ],
    ),
    "log": Command(
        run_log,
        "WAVE LANE",
        "survey api --follow",
        [switch("--follow", "follow", "go on until the lane ends")],
        general=[WORK_DIR_OPTION],
    ),
    "kill": Command(run_kill, SOME_LANES, "survey db"),
    "collect": Command(
        run_collect, SOME_LANES, "survey --print", [switch("--print", "print", "print the answers too"), WAIT_OPTION]
    ),
    "check": Command(
        run_check,
        SOME_LANES,
        "fix a --check 'npm test'",
        [
            liftable(Option("--check", "CMD", "check", TEXT, "the lanes' check from now on")),
            Option("--wait", "[TIME]", "wait", WAIT_TIME, "wait for the checks up to TIME (default: 5m)"),
            switch("--print", "print", "print the answers too"),
        ],
    ),
    "apply": Command(
        run_apply,
        SOME_LANES,
        "fix",
        [
            switch("--undo", "undo", "take the lanes' work out of your checkout again"),
            switch("--no-check", "no_check", "do not check the merge, and ignore later edits in the worktrees"),
            switch("--allow-conflicts", "allow_conflicts", "apply conflicting lanes too, with markers and unchecked"),
        ],
    ),
    "resume": Command(
        run_resume,
        SOME_LANES,
        "fix --jobs 2 --max-turns none --wait",
        [WAIT_OPTION],
        {title: [each for each in group if each.field != "from_"] for title, group in WAVE_GROUPS.items()},
        WITH_PI,
        reports_faults=True,
    ),
    "release": Command(
        run_release,
        "(WAVE... | --all)",
        "survey fix",
        [
            switch("--all", "all", "every wave that is finished and needs no --force; the rest are listed"),
            switch("--force", "force", "even if it is unread, unapplied or someone else's"),
        ],
    ),
    "delegate": Command(
        run_delegate,
        "mechanic|engineer BRIEF",
        "mechanic 'Rename a to b' --tools read,grep,edit",
        groups=LANE_OPTION_GROUPS,
        general=WITH_PI,
        reports_faults=True,
    ),
    "doctor": Command(run_doctor, "", "", general=WITH_PI, reports_faults=True),
    "setup": Command(
        run_setup,
        "",
        "",
        [switch("--remove", "remove", "take them out again")],
        general=[JSON_OPTION],
        reports_faults=True,
    ),
}

# What people and models call things that have another name here.
SYNONYMS = {
    **dict.fromkeys(("run", "start"), "dispatch"),
    **dict.fromkeys(("list", "ls"), "status"),
    **dict.fromkeys(("stop", "cancel"), "kill"),
    **dict.fromkeys(("continue", "retry"), "resume"),
    **dict.fromkeys(("rm", "clean"), "release"),
    **dict.fromkeys(("-j", "--parallel", "--concurrency"), "--jobs"),
    "merge": "apply",
    "--timeout": "--deadline",
    "-f": "--force",
}

ABOUT = """\
Run pi sub-agents as detached, bounded processes.
A lane is one pi working on one task, and a wave is the lanes of one dispatch."""
EXIT_CODES = """\
exit codes:
  0  done
  1  a lane has not completed, or could not be applied
  2  refused; stderr has the reason and the remedy
  3  a lane is still running"""


def own_command(*words: str) -> str:
    return shlex.join([*own_program(), *words])


class Parser(argparse.ArgumentParser):
    """The parser of one command, or with no words that of pmd itself."""

    def __init__(self, words: Sequence[str], usage: str, about: str, example: str) -> None:
        self.words = words
        self.flags: list[str] = []
        program = " ".join([os.path.basename(sys.argv[0]), *words])
        super().__init__(
            prog=program,
            usage=joined(" ", ["%(prog)s", usage, "[options]"]),
            description=about,
            epilog=f"examples:\n  {program} {example}",
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=110, max_help_position=26),
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see {own_command(*self.words, '--help')}")

    def add_options(self, title: str, options: Iterable[Option], with_keys: bool) -> None:
        group = self.add_argument_group(title) if title else self
        for option in options:
            flags = option.flag.split()
            is_in_spec = option.field in LANE_OPTION_RULES or option.field in PACE_RULES
            meaning = f"{option.help} [{camel(option.field)}]" if with_keys and is_in_spec else option.help
            if option.rule is SWITCH:
                group.add_argument(*flags, dest=option.field, action="store_const", const=[True], help=meaning)
            else:
                group.add_argument(*flags, dest=option.field, action="append", metavar=option.value, help=meaning)
            if option.opposite:
                flags.append(option.opposite)
                meaning = f"the opposite of {option.flag}"
                group.add_argument(
                    option.opposite, dest=option.field, action="store_const", const=[False], help=meaning
                )
            if option.help != argparse.SUPPRESS:
                self.flags += flags

    def correct(self, argv: Sequence[str], word: str, choices: Sequence[str]) -> NoReturn:
        """Refuse a word that is none of the choices, with the call that was probably meant."""
        import difflib

        wrong = word.partition("=")[0]
        guesses = [SYNONYMS.get(wrong), *difflib.get_close_matches(wrong, choices, cutoff=0.7)]
        guess = next((each for each in guesses if each in choices), None)
        if not guess:
            self.error(f"{one_line(word, 40)!r} is none of {' '.join(choices)}")

        right = own_command(*(each.replace(wrong, guess, 1) if each == word else each for each in argv))
        if len(right) > 1000:
            right = f"the same with {guess}"
        raise Refusal(f"there is no {wrong} here; run: {right}")


def help_of(command: Command) -> str:
    return "\n".join(line.strip() for line in (command.run.__doc__ or "").strip().split("\n"))


def explain_commands(argv: Sequence[str]) -> NoReturn:
    """Answer --help or --version, or refuse a call that names no command."""
    rows = [[f"  {name}", help_of(command).partition("\n")[0].rstrip(".")] for name, command in COMMANDS.items()]
    about = "\n".join([ABOUT, "", "commands:", *aligned(rows), "", EXIT_CODES])
    parser = Parser([], "COMMAND", about, "dispatch survey api='Map the HTTP API' db=@db-brief.md --wait")
    parser.add_argument("--version", action="version", version=f"pmd {__version__}")

    first = argv[0] if argv else ""
    parser.parse_known_args(["--help"] if first == "help" else argv)
    parser.correct(argv, first, list(COMMANDS))


def with_wait_times(words: Sequence[str]) -> list[str]:
    """--wait may stand without a time, and before a word that argparse would take for one."""
    filled = list(words)
    for index, (word, following) in enumerate(zip(words, [*words[1:], ""])):
        if word == "--wait" and not re.fullmatch(r"-?[\d.]+ ?(s|secs?|m|mins?|h|hrs?)?", following):
            filled[index] = f"--wait={USUAL_WAIT}"
    return filled


def flag_value(option: Option, given: Sequence[Any]) -> Any:
    flag = option.flag.split()[0]
    value, *others = unique(given)
    if others:
        raise Refusal(f"{flag} is given twice, but applies to every lane; give each lane its own with --spec")
    if option.rule is SWITCH:
        return value
    if option.liftable and value == "none":
        return None

    with suppress(ValueError):  # then the rule refuses the text
        value = option.rule.parse(value)
    return require(flag, value, option.rule)


def parse_words(argv: Sequence[str], command: Command) -> argparse.Namespace:
    """Only the parser that this call needs is built."""
    name, *words = argv
    parser = Parser([name], command.usage, help_of(command), command.example)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    for title, options in {"": command.options, **command.groups, "general": command.general}.items():
        parser.add_options(title, options, with_keys=command.run is run_dispatch)

    # parse_intermixed_args would take the words after `--` for flags all the same.
    end_of_flags = words.index("--") if "--" in words else len(words)
    parsed, unknown = parser.parse_known_intermixed_args(with_wait_times(words[:end_of_flags]))
    parsed.words = [*parsed.words, *words[end_of_flags + 1 :]]

    if unknown:
        parser.correct(argv, unknown[0], parser.flags)
    if (command.usage.startswith("WAVE") and not parsed.words) or (parsed.words and not command.usage):
        parser.error(f"{name} takes {command.usage or 'only options'}")
    return parsed


def parse_call(argv: Sequence[str]) -> tuple[Command, Call]:
    if not argv or argv[0] not in COMMANDS:
        explain_commands(argv)
    command = COMMANDS[argv[0]]
    parsed = parse_words(argv, command)

    faults = Faults()
    values = {}
    for option in chain(command.options, *command.groups.values(), command.general):
        if given := getattr(parsed, option.field):
            with faults.gather():
                values[option.field] = flag_value(option, given)

    settings = {field: values.pop(field) for field in LANE_OPTION_RULES if field in values}
    pace = {field: values.pop(field) for field in PACE_RULES if field in values}
    args = Arguments(parsed.words, settings, pace, **values)
    config = load_config(args.config_flags, faults)
    home = find_work_dir(config, bool(args.work_dir), faults)
    if not command.reports_faults:
        faults.refuse()
    return command, Call(args, config, home, faults)


def prepare_process() -> None:
    """Make the process the same however it was started."""
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.argv])

    gc.freeze()  # what has been loaded so far is never garbage
    gc.enable()

    # The number of a standard stream that is closed must not go to a file of ours.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(io.FileIO(1, "w", closefd=False)), "utf-8", "replace")
    sys.stderr = io.TextIOWrapper(io.BufferedWriter(io.FileIO(2, "w", closefd=False)), "utf-8", "replace")

    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost
    with refusing("find the current folder", "cd to one that exists"):
        os.getcwd()
    if os.environ.get("PI_CODING_AGENT_DIR"):  # supervisors and lanes run in other folders
        os.environ["PI_CODING_AGENT_DIR"] = agent_dir()


def main() -> NoReturn:
    code: int
    try:
        prepare_process()
        command, call = parse_call(sys.argv[1:])
        code = command.run(call)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    except (Refusal, OSError) as error:
        code = Exit.REFUSED
        faults = error.args if isinstance(error, Refusal) else [str(error)]
        warn(*faults)
        if "--json" in sys.argv:
            with suppress(OSError):
                write(sys.stdout, json.dumps({"error": "\n".join(faults)}) + "\n")
    os._exit(code)  # all is flushed; a normal exit would spend milliseconds on freeing memory


if __name__ == "__main__":
    main()
