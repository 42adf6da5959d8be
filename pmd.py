#!/usr/bin/env python3
# /// script
# requires-python = ">=3.9"
# dependencies = []
# ///
# SPDX-License-Identifier: MIT
"""pmd runs sub-agents for the pi coding agent as detached, bounded processes.

A lane is one pi working on one brief, and a wave is the lanes of one dispatch. Each lane has a
supervisor, forked from the dispatcher, and a guard, which is an extension inside pi.

Invariants:
- Files are the protocol. State is derived on each call; a record only gains facts that cannot be derived later.
- A lock is the witness of life, and only the holder of a lane's lock signals the lane's processes.
- Readers wait for the manifest's lock only while a wave's files are being created or deleted.
- A lane's result is a commit. Nothing but `apply` changes a file of the user's checkout.
- A manifest may be forged: it cannot choose a command to run, a file to read or a folder to delete.
- Only `main` turns an error into an exit code.

Sections, each using only those above it. Up to Reports they only decide; the rest touch the system.
    Vocabulary     errors, file suffixes and records
    Texts for pi   the guard, the host extension, the skill and the launcher
    Options        rules for every value, and the defaults
    Events         a fold from pi's events to Progress, and from there to a Status
    Reports        text, JSON, checkpoints and transcripts
    Files          manifests, records, and the user's configs and briefs
    Processes      locks, turns, ps and the sweep
    Worktrees      all that uses git: making, sealing, applying and removing
    Supervisor     a lane's steps, and following them from outside
    Dispatching    checking a wave, and starting it
    Results        collecting and releasing
    Commands       the terminal, a function for each command, and main

Modules that `status` does not need are imported where they are used: start-up is most of its time.
"""

from __future__ import annotations

import argparse
import fcntl
import io
import json
import os
import re
import select
import shlex
import signal
import sys
import time
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple, NoReturn, TextIO

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("pmd needs Python 3.9 or newer.")

__version__ = "0.2.0"


# ==== Vocabulary ======================================================================================================

Json = dict[str, Any]

FORMAT = 2  # of a wave's files
DONE, SUSPECT, REFUSED, RUNNING = 0, 1, 2, 3
NEVER = float("inf")
CHILD_FLAGS = ("PI_MINIMAL_DISPATCH_CHILD", "PI_TASK_DISPATCHER_WORKER")
CONFIG_FILE, ROLES_FILE = "pi-minimal-dispatch.json", "task-dispatcher.json"

# A wave's files are <wave><suffix>, and a lane's are <wave>-<lane><suffix>.
MANIFEST, GUARD_FILE, TURNS, SPENT, TOLD = "-manifest.json", "-guard.mjs", ".turns", ".spent", ".told"
BRIEF, EVENTS, ERR, OUTPUT, SESSION = ".brief.md", ".events.jsonl", ".err", ".out", ".session.jsonl"
ARTIFACT, PATCH, DRAFT = ".md", ".patch", ".tmp"
RECORD = ".record.jsonl"  # the facts of a Record, appended as they become known
LOCK = ".lock"  # exists until the lane's processes have been swept
KILL = ".kill"  # asks the lock's holder to end the lane
RECEIPT = ".sum"  # after ARTIFACT or PATCH: that file's checksum as pmd wrote it


class Refusal(Exception):
    """A bad call, config or state. Each argument is one fault, with its remedy."""


class NoSuchWave(Refusal):
    pass


class Faults(list[str]):
    """Gathers refusals, so that a caller hears all of them at once."""

    @contextmanager
    def gather(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.extend(f"{where}: {fault}" if where else fault for fault in refusal.args)

    def refuse(self) -> None:
        if self:
            raise Refusal(*dict.fromkeys(self))


class Caller:
    """How pmd was called, so that the commands and paths that it prints work in the same shell."""

    program: Sequence[str] = ("pmd",)
    folder = ""
    work_dir: str | None = None  # if the call named one


class Config(NamedTuple):
    work_dir: str = ".pi/work"
    worktree_dir: str = ""
    deadline_sec: int = 900
    kill_grace_ms: int = 5000
    poll_ms: int = 2000
    pi_bin: str = "pi"
    timeout_bin: str = "timeout"  # only accepted: the extension that shares the file reads it


class Tree(NamedTuple):
    repo: str  # the user's checkout
    path: str  # the lane's worktree
    starts: Sequence[str] = ()  # only in format 1: a commit of that folder as each lane found it


class Lane(NamedTuple):
    name: str
    cwd: str
    deadline_sec: int
    checkpoint_grace_sec: int
    tools: str
    mcp: bool
    model: str | None = None
    proven_model: bool = False  # the calling pi runs on it, so it need not be in the catalogue
    thinking: str | None = None
    no_extensions: bool = False
    max_turns: int | None = None
    max_cost: float | None = None
    from_: str | None = None
    worktree: bool = False
    keep_background: bool = False
    prepare: str | None = None
    check: str | None = None
    approve: bool | None = None  # as the caller gave it
    trusted: bool | None = None  # what pi is told, from all that the user has decided
    role: str | None = None
    tree: Tree | None = None

    @property
    def origin(self) -> str:
        """The lane's folder, or its counterpart in the user's checkout."""
        return self.tree.repo + self.cwd.removeprefix(self.tree.path) if self.tree else self.cwd


class Owner(NamedTuple):
    pid: int
    host: str
    started_at: float  # when it dispatched: a process that is younger only reuses its pid
    session_id: str | None = None
    machine: str | None = None  # stays when the host's name changes
    pid_space: str = ""


class Wave(NamedTuple):
    slug: str
    folder: str
    id: str  # random; it marks the lanes' processes, refs and worktrees
    owner: Owner
    pi_bin: str
    kill_grace_ms: int
    lanes: tuple[Lane, ...]
    jobs: int | None = None
    budget: float | None = None
    signature: str = ""  # that this user, on this machine, chose its programs and commands

    def file(self, suffix: str) -> str:
        return f"{self.folder}/{self.slug}{suffix}"

    def path(self, lane: Lane, suffix: str) -> str:
        return f"{self.folder}/{self.slug}-{lane.name}{suffix}"

    def mark(self, lane: Lane) -> str:
        return f"{self.id}-{lane.name}"


class Record(NamedTuple):
    """What cannot be derived from pi's events."""

    step: str = ""  # turn, worktree, prepare, pi, seal or check; format 1 has none
    step_at: float = 0
    started_at: float | None = None  # moved on by each wait for a turn, which is not on the deadline
    pid: int | None = None
    lstart: str = ""
    code: int | None = None
    stop: str = ""  # what cut the steps short: deadline, killed, budget, prepare, check or fault
    fault: str | None = None  # what kept the supervisor from its job
    output: str = ""  # the end of a failed command's
    checked: bool = False
    start: str = ""  # the commit that the worktree starts from
    result: str = ""  # a commit on top of it, once there is one
    seen: str = ""  # a git tree of the worktree as pmd last saw it
    unsealed_since: float = 0  # what has changed in the worktree since then is the lane's work
    made: Sequence[str] = ()  # the lane's files that no commit can hold
    leftovers: int = 0
    ended_at: float | None = None


class Usage(NamedTuple):
    input: float = 0
    output: float = 0
    cache_read: float = 0
    cache_write: float = 0
    cost: float = 0


def total(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*usages)))


def given(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}


@cache
def camel(field: str) -> str:
    first, *rest = field.split("_")
    return first + "".join(map(str.title, rest))


def to_json(record: Config | Lane | Owner | Usage | Tree) -> Json:
    return {camel(field): value for field, value in zip(record._fields, record)}


def command(*words: str) -> str:
    """A pmd command, quoted for pasting."""
    return shlex.join([*Caller.program, *words, *(["--work-dir", Caller.work_dir] if Caller.work_dir else [])])


def nearby(path: str) -> str:
    return path.removeprefix(Caller.folder + "/")


def is_inside(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def one_line(text: str, width: int) -> str:
    line = " ".join(text[: width * 4].split())
    return line if len(line) <= width else line[: width - 1] + "…"


def count(number: float, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(one_line(name, 200) for name in names[:most]) + more


# ==== Texts for pi ====================================================================================================

UNATTENDED = "You run unattended: nobody can answer you, and your last message is what gets delivered."
APART = """\
You work in {path}, your own copy of the checkout {repo}. Change nothing in that checkout, and link to nothing there. \
The copy may lack dependencies: install what you need in it."""
CHECKPOINT_REQUEST = """\
You have reached a limit, and no more tools will run. Write a checkpoint now, so that someone can carry on: the work \
done, the files changed, the checks run and their results, what was interrupted, and what is still open. Claim nothing \
that you have not seen."""
BLOCKED = "Not run: this lane has reached a limit."
ROLE_INSTRUCTIONS = {
    "mechanic": "You are a mechanic: carry out the task exactly as given, and nothing beyond it. If it is unclear or "
    "does not fit what you find, stop and say so. End with a short report of what you changed and how you checked it.",
    "engineer": "You are an engineer: investigate or implement the task within its scope, and state your assumptions. "
    "End with a short report of your findings or changes, the evidence for them, and what is still open.",
}

# Its settings arrive as JSON in the environment, so that no user's text becomes source.
GUARD = r"""// pmd's guard: what only an extension inside pi can keep.
import { appendFileSync, existsSync, readFileSync, realpathSync } from "node:fs";
import { homedir } from "node:os";
import { basename, dirname, join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const lane = JSON.parse(process.env.PMD_GUARD);
const read = (file) => readFileSync(file, "utf8");
const isInside = (path, folder) => `${path}/`.startsWith(`${folder}/`);
const real = (path) => (existsSync(path) ? realpathSync.native(path) : join(real(dirname(path)), basename(path)));
const sum = (numbers) => numbers.reduce((total, number) => total + Number(number), 0);

async function until(condition, seconds) {
  const end = Date.now() + 1000 * seconds;
  while (!condition() && Date.now() < end) await sleep(50);
}

// pi quietly swaps a model that it cannot use for one with a like name, or even for another provider's.
function intendedModel(pi, { model, scopedModels, sessionManager }) {
  const actual = `${model.provider}/${model.id}`;
  if (lane.model) {
    const wanted = lane.model.replace(/:(off|minimal|low|medium|high|xhigh|max)$/, "");
    return wanted.includes("/") && wanted.toLowerCase() !== actual.toLowerCase() ? wanted : actual;
  }
  const history = lane.from ? sessionManager.getBranch().map((entry) => entry.message ?? entry) : [];
  const past = history.findLast((entry) => entry.type === "model_change" || entry.role === "assistant");
  if (past) return `${past.provider}/${past.modelId ?? past.model}`;
  const { defaultProvider, defaultModel } = pi.getSettings();
  return defaultProvider && defaultModel && !scopedModels.length ? `${defaultProvider}/${defaultModel}` : actual;
}

async function refusal(pi, context) {
  // pi only warns of settings that it could not read, and goes on without their model and packages.
  const unread = read(lane.err).match(/Warning: Invalid settings file (.*settings\.json: .*)/);
  if (unread) return { refused: "settings", name: unread[1] };
  const unknown = () => lane.tools.filter(([, pattern]) => !pi.getAllTools().some(({ name }) => name.match(pattern)));
  const connected = () => !unknown().some(([name]) => /__|mcp_resource/.test(name));
  await until(connected, 10); // MCP servers register their tools late
  await until(() => connected() || !pi.getPendingNamespaces?.().length, 50);
  const names = unknown().map(([name]) => name);
  if (names.length) return { refused: "tool", name: names.join(", ") };

  const { model, modelRegistry: registry } = context;
  if (!model || model.provider === "unknown") return { refused: "login", name: "any model" };
  const name = intendedModel(pi, context);
  const [provider, ...id] = name.split("/");
  const listed = registry.find(provider, id.join("/"));
  const swapped = name !== `${model.provider}/${model.id}`;
  if (!listed && !lane.provenModel) return { refused: "model", name };
  const hasLogin = () => registry.getProviderAuth(provider).catch(() => {});
  if (!registry.hasConfiguredAuth(listed ?? model) && !(await hasLogin())) return { refused: "login", name };
  if (swapped && lane.model) return { refused: "model", name };
  const priced = listed?.cost.input || listed?.cost.output || model.api === "pi-virtual";
  if ((lane.maxCost || lane.budget) && !priced) return { refused: "price", name };
}

// Gives the lane the instructions that it would get in the checkout, and none from around its worktree.
function instruct({ systemPromptOptions: prompt }) {
  prompt.sections.lane = lane.instructions;
  if (!lane.tree) return;
  const within = (folder) => prompt.contextFiles.filter(({ path }) => isInside(dirname(path), folder));
  const outer = lane.outerRules.map((path) => ({ path, content: read(path) }));
  const global = prompt.contextFiles.filter(({ path }) => dirname(path) === lane.agentDir);
  prompt.contextFiles = [...global, ...outer, ...within(lane.tree.path)];
}

function fence({ toolName, input }, { cwd }) {
  if (!lane.tree || !["write", "edit"].includes(toolName)) return;
  const path = real(resolve(cwd, input.path.replace(/^@?(file:\/\/)?/, "").replace(/^~(?=\/)/, homedir())));
  if (!isInside(path, lane.tree.repo)) return;
  return { block: true, reason: `That is not yours. Use ${lane.tree.path}${path.slice(lane.tree.repo.length)}` };
}

export default function (pi) {
  // booting → working ⇄ resting. At a limit: working → (interrupted →) asked → spent. In the end: closing.
  let phase = "booting";
  let context, history, deadline, limit, goesOn;
  let [turns, heardAt, charged] = [0, 0, 0];
  const parent = process.ppid;
  const note = (data) => pi.appendEntry("pmd-guard", data);

  // pi only logs a handler's error, and the lane would run on without limits.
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
  const on = (event, handler) => pi.on(event, orExit(handler));

  function isOverspent() {
    const entries = context.sessionManager.getEntries().slice(history);
    const cost = sum(entries.map((entry) => (entry.message ?? entry).usage?.cost?.total ?? 0));
    if (lane.budget) appendFileSync(lane.spent, `${cost - charged}\n`);
    charged = cost;
    return cost >= (lane.maxCost ?? Infinity) || (lane.budget && sum(read(lane.spent).split("\n")) >= lane.budget);
  }

  function askForCheckpoint() {
    phase = "asked";
    note({ limit });
    // A user message would pass through the user's input handlers first, and could miss the next turn.
    const message = { customType: "pmd-guard", content: lane.request, display: true };
    pi.sendMessage(message, { deliverAs: "steer", triggerTurn: true });
  }

  function watchClock() {
    const now = Date.now();
    if (!(now >= deadline - lane.grace)) return;
    limit ??= "timeout";
    const stuck = now >= deadline - lane.grace / 2 && now >= heardAt + lane.grace / 3;
    if (!stuck || phase !== "working" || context.isIdle()) return;
    phase = "interrupted";
    note({ interrupted: true });
    context.abort();
  }

  function watchSupervisor() {
    try {
      if (process.ppid === parent) return process.kill(lane.supervisor, 0);
    } catch {
      // It is gone, although a wrapper around pi is still there.
    }
    clearInterval(timer);
    setTimeout(() => process.exit(1), lane.killGraceMs + (existsSync(lane.loginLock) ? 16000 : 0)).unref();
    if (phase !== "closing") process.kill(process.pid, "SIGTERM");
  }
  const timer = setInterval(() => [watchSupervisor, watchClock].forEach((watch) => orExit(watch)()), 100).unref();

  on("input", async (_, ctx) => {
    if (context) return;
    context = ctx;
    delete process.env.PMD_GUARD;
    history = ctx.sessionManager.getEntries().length;
    const { startedAt } = JSON.parse(read(lane.record).match(/^.*"startedAt":.*$/gm).at(-1));
    deadline = 1000 * (startedAt + lane.deadlineSec);
    const refused = await refusal(pi, ctx);
    note(refused ?? { armed: true, thinking: pi.getThinkingLevel() });
    if (refused) return { action: "handled" };
  });
  on("before_agent_start", instruct);
  on("turn_start", () => {
    [goesOn, heardAt] = [false, Date.now()];
    if (["booting", "resting"].includes(phase)) phase = "working";
    if (phase !== "spent") return;
    note({ limit }); // another extension or a call to an unknown tool has kept the run going
    context.abort();
  });
  on("message_update", ({ assistantMessageEvent }) => {
    if (assistantMessageEvent.type === "text_delta") heardAt = Date.now();
  });
  on("tool_call", (event, ctx) =>
    limit ? { block: true, reason: lane.blocked, terminate: phase === "asked" } : fence(event, ctx),
  );
  on("tool_execution_end", ({ result, parentToolCallId }) => {
    goesOn ||= !parentToolCallId && !result?.terminate;
  });
  on("turn_end", ({ message }) => {
    if (["error", "aborted"].includes(message.stopReason) || phase === "closing") return;
    if (++turns >= (lane.maxTurns ?? Infinity)) limit ??= "turn_limit";
    if (isOverspent()) limit ??= "cost_limit";
    if (phase === "asked" || (limit && !goesOn)) phase = "spent";
    else if (phase === "working" && limit) askForCheckpoint();
    else if (!goesOn) phase = "resting";
  });
  on("agent_settled", () => {
    if (context) isOverspent(); // a compaction may have followed the last turn
    if (phase === "interrupted") askForCheckpoint();
  });
  on("session_shutdown", async (_, ctx) => {
    phase = "closing";
    // A refresh spends the old token, and pi 1.4 would exit before it has saved the new one.
    if (ctx.isIdle() || !existsSync(lane.loginLock)) return;
    ctx.abort();
    await until(() => !existsSync(lane.loginLock), 16);
  });
}
"""

SIGNATURE = "Written by `pmd setup`, which replaces or removes this file."

HOST_EXTENSION = r"""// Shows pmd's lanes in pi. __SIGNATURE__
import { execFile } from "node:child_process";
import { existsSync, mkdirSync, readdirSync, readFileSync, statSync, unlinkSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";

const { bin, bills, setup } = __SETTINGS__;

function attempt(action) {
  try {
    return action() ?? true;
  } catch {
    return undefined;
  }
}

export default function (pi) {
  if (process.env.PI_MINIMAL_DISPATCH_CHILD) return;
  let session, timer, view, changedAt, askedAt;
  let mayWake = false; // not after Esc, and not before the user has spoken

  function pmd(...args) {
    const { cwd, sessionManager } = session;
    const own = { PI_SESSION_ID: sessionManager.getSessionId(), PI_SESSION_FILE: sessionManager.getSessionFile() };
    const env = { ...process.env, ...own, PATH: bin + delimiter + process.env.PATH };
    return new Promise((done) => {
      execFile("pmd", args, { cwd, env, maxBuffer: Infinity }, (failed, out, err) => done({ failed, out, err }));
    });
  }

  // Deleting a bill, or creating a wave's mark, succeeds in only one window.
  function pay() {
    const sessions = view?.sessions ?? [session.sessionManager.getSessionId()];
    for (const name of (pi.appendUsage && attempt(() => readdirSync(bills))) || []) {
      const bill = sessions.includes(name.split(".")[0]) && attempt(() => JSON.parse(readFileSync(join(bills, name))));
      if (bill && attempt(() => unlinkSync(join(bills, name)))) pi.appendUsage(bill);
    }
  }

  function announce() {
    const won = view.notices.splice(0).filter(({ mark }) => attempt(() => writeFileSync(mark, "", { flag: "wx" })));
    const content = won.map(({ text }) => text).join("\n");
    if (content) pi.sendMessage({ customType: "pmd", content, display: true }, { triggerTurn: mayWake });
  }

  // The work directory changes when a lane starts, ends or is collected, so pmd is asked only then.
  const lastChange = () => attempt(() => statSync(view.workDir).mtimeMs);
  async function poll() {
    pay();
    const stale = view?.line && Date.now() > askedAt + 15000; // a supervisor that dies changes nothing
    if (!askedAt || stale || lastChange() !== changedAt) {
      [changedAt, askedAt] = [lastChange(), Date.now()];
      view = JSON.parse((await pmd("status", "--host")).out);
      session.ui.setStatus("pmd", view.line || undefined);
    }
    if (lastChange() === changedAt && session.isIdle()) announce();
  }

  async function keepPolling() {
    await poll().catch(() => {});
    timer = session && setTimeout(keepPolling, 1000).unref();
  }

  pi.on("session_start", (_, ctx) => {
    session = ctx;
    // pi calls a folder without a setup trusted, although nobody has decided so.
    const trusted = ctx.isProjectTrusted() && setup.some((name) => existsSync(join(ctx.cwd, name)));
    process.env.PMD_TRUST = `${trusted ? "yes" : "no"}:${ctx.cwd}`;
    if (pi.appendUsage) attempt(() => mkdirSync(bills, { recursive: true, mode: 0o700 }));
    if (ctx.hasUI) keepPolling();
  });
  pi.on("turn_end", () => void (session && pay()));
  pi.on("agent_settled", ({ aborted }) => void (mayWake = !aborted));
  pi.on("session_shutdown", () => {
    session = undefined;
    clearTimeout(timer);
  });
  pi.registerCommand("lanes", {
    description: "Show pmd's waves; /lanes WAVE shows one, and /lanes kill WAVE ends it",
    getArgumentCompletions(prefix) {
      const files = attempt(() => readdirSync(view.workDir)) ?? [];
      const waves = files.flatMap((file) => file.match(/^[a-z0-9-]+(?=-manifest\.json$)/) ?? []);
      const choices = waves.flatMap((wave) => [wave, `kill ${wave}`]).filter((choice) => choice.startsWith(prefix));
      return choices.map((value) => ({ value, label: value }));
    },
    async handler(text, ctx) {
      const words = text.match(/\w\S*/g) ?? [];
      const { failed, out, err } = await pmd(...(words[0] === "kill" && words[1] ? words : ["status", ...words]));
      ctx.ui.notify((out + err).trim().split("\n").slice(-40).join("\n"), failed ? "error" : "info");
    },
  });
}
"""

SKILL = """\
---
name: pmd
description: Run sub-agents from bash. Use to survey or change many things in parallel, to compare models, or to \
hand off a bounded task whose details would flood your context.
---
<!-- __SIGNATURE__ -->

Delegate work that is independent and fits a brief: a lane sees nothing of this conversation, and loads no skills (a
brief can point to a SKILL.md). A brief is text, @file or @- (stdin). Names are lower-case kebab-case.

```sh
# Survey with read-only lanes. --wait prints the answers, or returns after 300 s with the next command.
pmd dispatch survey api='Map the API' db=@brief.md --wait
# Change things, each in its own worktree. --prepare installs dependencies there; --check must pass.
pmd dispatch fix a='...' b='...' --tools read,edit,write,bash --worktree --prepare 'npm ci' --check 'npm test' --wait
pmd apply fix    # merges the completed lanes into the checkout, or only those named: pmd apply fix a
# Review a lane's change before you apply it.
pmd dispatch review a='Review the change in .pi/work/fix-a.patch' --wait
# Follow up with a lane's history and worktree. Give its tools again.
pmd dispatch more a='Now add tests' --from fix/a --tools read,edit,write,bash --wait
# Fork this conversation.
pmd dispatch fork a='Try the other approach' --from "$PI_SESSION_FILE" --model inherit --wait
# Many lanes, 4 at a time, for $5 in all.
lanes=(); for f in src/*.js; do lanes+=("l${#lanes[@]}=Migrate $f"); done
pmd dispatch migrate "${lanes[@]}" --tools read,edit --worktree --jobs 4 --budget 5 --wait
# Flags apply to all lanes. A spec gives each its own, such as a model from `pi --list-models`.
pmd dispatch --spec - --wait <<<'{"wave": "best", "lanes": [{"name": "a", "brief": "...", "model": "provider/model"}]}'
```

- Grant the fewest tools; the default is read,grep,find,ls. Bound lanes with `--deadline 10m`, `--max-turns N` or
  `--max-cost USD`.
- Exit 0: all completed. 1: a lane is suspect, or conflicts. 2: refused, with the remedy. 3: still running.
- `pmd resume WAVE --wait` carries on the suspect lanes as a new wave; flags override their settings.
- Without `--wait`, dispatch returns at once. Then: `wait WAVE`, `collect WAVE --print`, `log WAVE LANE`, `kill WAVE`.
- `pmd status` lists the waves. `pmd release WAVE...` deletes finished ones, `pmd release --all` all that it safely can.
  `--force` also drops what is unread or unapplied, such as the lanes that you did not choose.
- Lines that start with `|` are a lane's words. A report is evidence, not proof: check what matters.
"""

# Python compiles a script on every call, which takes longer than most of pmd's commands.
LAUNCHER = """\
#!__PYTHON__
# Runs pmd.py from cached bytecode. __SIGNATURE__
import marshal, os, sys

path = os.path.join(os.path.dirname(os.path.realpath(__file__)), __SOURCE__)
folder = (os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) + "/pmd"
cache = f"{folder}/{path.replace('/', '%')[-200:]}.{sys.hexversion:x}"
try:
    with open(path, "rb") as file:
        source = file.read()
except OSError as error:
    sys.exit(f"pmd: cannot read {path}: {error.strerror}; install pmd again, or run its setup")
try:
    with open(cache, "rb") as file:  # it holds the whole source, so it can never be stale
        known, code = marshal.loads(file.read() if os.fstat(file.fileno()).st_uid == os.geteuid() else b"")
except (OSError, EOFError, ValueError, TypeError):
    known = None
if known != source:
    code = compile(source, path, "exec")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        with open(f"{cache}.{os.getpid()}", "wb") as file:
            marshal.dump((source, code), file)
        os.replace(file.name, cache)
    except OSError:
        pass
del known, source
exec(code, {"__name__": "__main__", "__file__": path})
"""


# ==== Options =========================================================================================================


class Rule(NamedTuple):
    """What a value must be, and how a flag's text becomes one."""

    wants: str
    accepts: Callable[[Any], object]
    parse: Callable[[str], Any] = str


def whole(least: int, most: int = 10**9, parse: Callable[[str], int] = int) -> Rule:
    return Rule(f"an integer from {least} to {most}", lambda n: type(n) is int and least <= n <= most, parse)


def seconds(text: str) -> int:
    unit = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:(s)(?:ecs?)?|(m)(?:ins?)?|(h)(?:rs?)?)", text)
    return round(float(unit[1]) * (1 if unit[2] else 60 if unit[3] else 3600)) if unit else int(text)


def matching(wants: str, pattern: str) -> Rule:
    return Rule(wants, lambda value: isinstance(value, str) and re.fullmatch(pattern, value))


def one_of(*choices: str) -> Rule:
    return Rule("one of " + ", ".join(choices), lambda value: value in choices)


def list_of(wants: str, rule: Rule) -> Rule:
    return Rule(wants, lambda value: isinstance(value, list) and all(map(rule.accepts, value)))


def is_text(value: object) -> bool:
    """Whether this can be a path or an argument: no NUL, and no surrogate that stands for no byte."""
    with suppress(UnicodeError):
        return isinstance(value, str) and bool(value.strip()) and b"\0" not in os.fsencode(value)
    return False


MAX_LANES = 1000
KEBAB = "[a-z0-9]+(-[a-z0-9]+)*"
TEXT = Rule("a non-empty string", is_text)
STRING = Rule("a string", lambda value: isinstance(value, str))
SWITCH = Rule("true or false", lambda value: isinstance(value, bool), bool)
AMOUNT = Rule("a number above 0", lambda n: type(n) in (int, float) and 0 < n < 1e15, lambda s: float(s.lstrip("$")))
MOMENT = Rule("a time", lambda n: n == 0 or AMOUNT.accepts(n))
OBJECT = Rule("a JSON object", lambda value: isinstance(value, dict))
LANES = Rule("a list of lanes", lambda value: isinstance(value, list))
NAMES = list_of("a list of names", STRING)
TOOLS = Rule("tool names, separated by commas", lambda value: STRING.accepts(value) or NAMES.accepts(value))
SLUG = matching("lower-case kebab-case of at most 64 characters, such as fix-login", "(?!.{65})" + KEBAB)
HEX = matching("hexadecimal", "[0-9a-f]{16,64}")
THINKING = one_of("off", "minimal", "low", "medium", "high", "xhigh", "max")
DEFAULT_TOOLS = "read,grep,find,ls"


class Option(NamedTuple):
    flag: str  # and its metavar
    key: str  # in a spec and in the manifest
    rule: Rule
    help: str


LANE_OPTIONS = (
    Option("--model MODEL", "model", TEXT, "provider/model, or inherit for the calling pi's model and thinking level"),
    Option("--thinking LEVEL", "thinking", THINKING, THINKING.wants),
    Option("--tools LIST", "tools", TOOLS, f"names and * patterns (required by delegate; otherwise {DEFAULT_TOOLS})"),
    Option("--mcp", "mcp", SWITCH, "connect MCP servers (default: only with codemode or tool_search)"),
    Option("--no-extensions", "noExtensions", SWITCH, "load none of pi's extensions"),
    Option("--approve", "approve", SWITCH, "run with, or without, the project's .pi setup"),
    Option("--deadline TIME", "deadlineSec", whole(1, parse=seconds), "hard time limit, such as 600 or 10m"),
    Option("--grace TIME", "checkpointGraceSec", whole(0, parse=seconds), "its last part, kept for a checkpoint"),
    Option("--max-turns N", "maxTurns", whole(1), "turns of work before a checkpoint"),
    Option("--max-cost USD", "maxCost", AMOUNT, "dollars before a checkpoint"),
    Option("--from SOURCE", "from", TEXT, "start with the history of an ended WAVE/LANE or of a pi session file"),
    Option("--cwd DIR", "cwd", TEXT, "the lane's folder"),
    Option("--worktree", "worktree", SWITCH, "give each lane its own copy of the repository, to merge with apply"),
    Option("--prepare CMD", "prepare", TEXT, "a shell command to run before pi, such as uv sync"),
    Option("--check CMD", "check", TEXT, "a shell command that must pass; it gets the answer on stdin"),
    Option("--keep-background", "keepBackground", SWITCH, "spare background processes after a clean finish"),
)
WAVE_OPTIONS = (
    Option("--jobs N", "jobs", whole(1), "at most this many lanes work at once"),
    Option("--budget USD", "budget", AMOUNT, "dollars for the whole wave"),
)
OPTION_RULES = {option.key: option.rule for option in LANE_OPTIONS}
PACE_RULES = {option.key: option.rule for option in WAVE_OPTIONS}
SPEC_RULES = {"wave": STRING, "workDir": TEXT, "lanes": LANES, **PACE_RULES}
SPEC_LANE_RULES = {"name": STRING, "brief": STRING, "briefPath": TEXT, **OPTION_RULES}
CONFIG_RULES = {"workDir": TEXT, "deadlineSec": whole(1), "killGraceMs": whole(100), "pollMs": whole(100)}
CONFIG_RULES |= {"piBin": TEXT, "timeoutBin": TEXT, "worktreeDir": TEXT}
# A cloned repository must not be able to choose a program, or a place for copies of the user's secrets.
PROJECT_CONFIG_RULES = CONFIG_RULES | {
    "piBin": matching("a bare program name here (give a path with --pi-bin)", r"[\w.+@-]+"),
    "worktreeDir": Rule("in your own config, in pi's agent directory", lambda _: False),
}
ROLE_RULES = {"model": matching("provider/model or inherit", r"inherit|[\w.@-]+/[!-~]+"), "thinking": THINKING}
ROLE_RULES |= dict.fromkeys(("timeoutSeconds", "checkpointGraceSeconds", "maxTurns"), whole(1))
ROLE_DEFAULTS = {
    "mechanic": dict(zip(ROLE_RULES, ("openai-codex/gpt-5.6-luna", "max", 300, 30, 20))),
    "engineer": dict(zip(ROLE_RULES, ("openai-codex/gpt-5.6-terra", "max", 900, 45, 30))),
}
# For the manifest and the records, in which a key always means the same.
STORED_RULES = {
    **OPTION_RULES,
    **PACE_RULES,
    **dict.fromkeys(("tools", "host", "sessionId", "machine", "pidSpace", "signature"), STRING),
    **dict.fromkeys(("step", "lstart", "stop", "fault", "output"), STRING),
    **dict.fromkeys(("startedAt", "stepAt", "endedAt", "unsealedSince"), MOMENT),
    **dict.fromkeys(("provenModel", "trusted", "checked"), SWITCH),
    **dict.fromkeys(("id", "start", "result", "seen"), HEX),
    **dict.fromkeys(("piBin", "repo"), TEXT),
}
STORED_RULES |= {"name": SLUG, "role": one_of(*ROLE_DEFAULTS), "killGraceMs": whole(100), "lanes": LANES, "made": NAMES}
STORED_RULES |= {"pid": whole(0, 2**31 - 1), "code": whole(-255, 255), "leftovers": whole(0)}
STORED_RULES |= {"stem": matching("a lane's stem", KEBAB), "starts": list_of("a list of commits", HEX)}
STORED_RULES |= {"path": matching("a worktree of pmd's", r"(?s)/.*-[0-9a-f]{16}/[a-z0-9-]+/[^/\0]+")}


def check(name: str, value: Any, rule: Rule) -> Any:
    if not rule.accepts(value):
        raise Refusal(f"{name} must be {rule.wants}, not {json.dumps(value)[:80]}")
    return value


def checked(where: str, values: Any, rules: dict[str, Rule]) -> Json:
    """A JSON object that a user wrote, or a refusal with all of its faults."""
    faults = Faults()
    for key, value in check(where, values, OBJECT).items():
        with faults.gather(where):
            if key not in rules:
                raise Refusal(f"unknown key {key!r}; use one of {', '.join(rules)}")
            check(key, value, rules[key])
    faults.refuse()
    return dict(values)


def fields_from(values: Any, fields: Iterable[str], rules: dict[str, Rule] | None = None) -> Json:
    """The arguments for a record with these fields. With rules, each is checked."""
    found = {field: values[key] for field in fields if values.get(key := camel(field)) is not None}
    if rules is None:
        return found
    return {field: check(key, value, rules[key]) for field, value in found.items() if (key := camel(field)) in rules}


def tool_pattern(entry: str) -> str:
    return "^" + ".*".join(map(re.escape, entry.split("*"))) + "$"


def split_tools(tools: str | list[str]) -> list[str]:
    entries = (tools if isinstance(tools, str) else ",".join(tools)).split(",")
    return list(dict.fromkeys(filter(None, map(str.strip, entries))))


def reaches_mcp(tools: list[str]) -> bool:
    return "codemode" in tools or "tool_search" in tools


def lane_faults(lane: Lane) -> Iterator[str]:
    tools = split_tools(lane.tools)
    unnamed = [tool for tool in ("bash", "edit", "write") if tool not in tools]
    for entry in tools:
        if entry[0] in "+-":
            yield f"tools has {entry!r}, but is a plain allowlist: name each tool without + or -"
        elif not re.fullmatch(r"[\w*.:/-]+", entry) or entry.count("*") > 8:
            yield f"tools has {entry!r}; give names without quotes, with commas between them"
        elif "*" in entry and (granted := [tool for tool in unnamed if re.match(tool_pattern(entry), tool)]):
            yield f"the tools pattern {entry!r} would grant {', '.join(granted)}; name or avoid them"
    if not tools and not lane.role:
        yield f"tools is empty; name some, or leave it out to get {DEFAULT_TOOLS}"
    names_mcp = any(tool.startswith("mcp__") for tool in tools)
    if (lane.mcp or names_mcp) and not reaches_mcp(tools):
        yield "the lane could not reach MCP tools; add codemode or tool_search to its tools"
    elif names_mcp and not lane.mcp:
        yield "tools names an MCP tool, but MCP is off; drop one or the other"
    if lane.checkpoint_grace_sec >= lane.deadline_sec:
        yield f"the grace must be below the deadline of {lane.deadline_sec} s; lower --grace"


def plan_lane(values: Json, config: Config, environment: Json) -> Lane:
    """Fill in the defaults, some of which depend on other options."""
    tools = split_tools(values.get("tools", DEFAULT_TOOLS))
    deadline = values.get("deadlineSec", config.deadline_sec)
    defaults = {"cwd": ".", "deadlineSec": deadline, "checkpointGraceSec": min(deadline // 10, 45)}
    values = defaults | {"mcp": reaches_mcp(tools)} | values | {"tools": ",".join(tools)}
    lane, callers = Lane(**fields_from(values, Lane._fields)), [environment.get(n) for n in ("PI_PROVIDER", "PI_MODEL")]
    if lane.model == "inherit":
        if not all(callers):
            source = f" (also in {ROLES_FILE})" if lane.role else ""
            raise Refusal(f"the model inherit{source} works only from pi's bash tool; give --model provider/model")
        thinking = lane.thinking or environment.get("PI_REASONING_LEVEL")
        lane = lane._replace(model="{}/{}".format(*callers), thinking=thinking if THINKING.accepts(thinking) else None)
    return lane._replace(proven_model=True) if lane.model == "{}/{}".format(*callers) else lane


def role_preset(role: str, chosen: Json, flags: Json) -> Json:
    """A role's defaults and the user's choices as lane options, less those that the flags make unfit."""
    preset: Json = ROLE_DEFAULTS[role] | chosen
    preset["deadlineSec"], grace = preset.pop("timeoutSeconds"), preset.pop("checkpointGraceSeconds")
    if grace >= preset["deadlineSec"]:
        raise Refusal(f"{role}: checkpointGraceSeconds ({grace}) must be below timeoutSeconds; set a lower one")
    if grace * 2 <= (flags.get("deadlineSec") or NEVER):  # or it would take up most of a shorter deadline
        preset["checkpointGraceSec"] = grace
    if flags.get("model") == "inherit" or (preset["model"] == "inherit" and "thinking" not in chosen):
        del preset["thinking"]  # the caller's level comes with the caller's model
    return preset | flags | {"role": role}


# ==== Events ==========================================================================================================

UPDATE = b'{"type":"message_update"'
MESSAGE_END = b'{"type":"message_end"'
TOOL_RESULT = MESSAGE_END + b',"message":{"role":"toolResult"'
TOOL_END = b'{"type":"tool_execution_end"'
TOOL_UPDATE = b'{"type":"tool_execution_update"'
# Lines that only repeat others. Should pi reorder its keys, they are parsed and then ignored.
REPEATS = (b'{"type":"message_start"', b'{"type":"turn_end"', b'{"type":"agent_end"', TOOL_UPDATE)
# A provider's words for a reply that is not over. pi reports them as "stop", or as an error.
UNFINISHED = ("pause_turn", "queued", "in_progress", "model_context_window_exceeded")
# pi checks these before it loads the guard, and says so only on stderr.
PI_REFUSALS = r'Model ".*" (not found|is ambiguous)|Unknown provider|No (API key|models? )'
REVOKED_LOGIN = r"(?s)OAuth refresh failed.*(invalid_grant|\b40[013]\b)"


def dig(value: Any, *keys: str) -> Any:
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
    return [b for b in content if dig(b, "type") == kind] if isinstance(content, list) else []


def text_of(message: Any) -> str:
    """A provider may split one sentence over several blocks."""
    return text_at(message, "content") or "".join(text_at(block, "text") for block in blocks_of(message, "text"))


def usage_of(holder: Any) -> Usage:
    usage = dig(holder, "usage")
    tokens = [number_at(usage, key) for key in ("input", "output", "cacheRead", "cacheWrite")]
    return Usage._make([*tokens, number_at(usage, "cost", "total")])


def guard_note(event: Json) -> Any:
    return dig(event, "entry", "data") if dig(event, "entry", "customType") == "pmd-guard" else None


class Call(NamedTuple):
    tool: str
    subject: str

    def __str__(self) -> str:
        return one_line(f"{self.tool}: {self.subject}", 120)


def call_of(event: Json) -> Call:
    arguments = event.get("args")
    subjects = [text_at(arguments, key) for key in ("command", "pattern", "path", "code", "query")]
    subject = " ".join(filter(None, subjects)) or json.dumps(arguments or {})
    return Call(text_at(event, "toolName"), subject[:4096])


def parse_line(line: bytes) -> Json:
    """A line's JSON object, or an empty one for junk."""
    try:
        value = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def parse_tool_end(line: bytes) -> Json:
    """Parse a long and successful tool call with only the start of its result, unless that is the answer."""
    verdict = line.rfind(b',"isError":false', -100) if len(line) > 2000 and b'"terminate":' not in line else -1
    head = verdict > 0 and re.match(rb'.{0,400}?"text":"(?:[^"\\]|\\u....|\\.){0,200}', line)
    return (head and parse_line(head[0] + b'"}]}' + line[verdict:])) or parse_line(line)


def parse_lines(lines: Iterable[bytes], every_delta: bool) -> Iterator[Json]:
    """The events that matter. Deltas matter only until their message's end repeats them."""
    updates: deque[bytes] = deque(maxlen=None if every_delta else 1)
    # A line that starts with UPDATE sorts between these two, so a run of deltas is passed without a Python loop.
    for position, alike in groupby(lines, key=partial(bisect, [UPDATE, UPDATE + b"\xff"])):
        if position == 1:
            updates.extend(alike)
            continue
        for line in alike:
            # A tool's result is a repeat too, unless it adds usage, which would come just before isError.
            free = line.startswith(TOOL_RESULT) and b',"isError":' in line[-100:] and b'"usage":' not in line[-2000:]
            if free or line.startswith(REPEATS):
                continue
            if not line.startswith(MESSAGE_END):
                yield from map(parse_line, updates)
            updates.clear()
            yield parse_tool_end(line) if line.startswith(TOOL_END) else parse_line(line)
    yield from map(parse_line, updates)


class Scanner:
    """Turns blocks of pi's output into events. Unless it is `verbatim`, it drops deltas and cuts long strings."""

    def __init__(self, verbatim: bool = False) -> None:
        self.verbatim = verbatim
        self.torn = bytearray()  # the start of a line whose end is yet to come
        self.allowance = 1 << 16

    def events(self, blocks: Iterable[bytes]) -> Iterator[Json]:
        return parse_lines(chain.from_iterable(map(self.split, blocks)), self.verbatim)

    def split(self, block: bytes) -> list[bytes]:
        lines = io.BytesIO(block).readlines()
        tail = lines.pop() if lines and not block.endswith(b"\n") else b""
        if lines:
            lines[0], self.torn, self.allowance = bytes(self.torn) + lines[0], bytearray(), 1 << 16
        if not self.torn.startswith(REPEATS):
            self.torn += tail
        if len(self.torn) > self.allowance and not self.verbatim:
            string = rb'("(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\.){0,2000})[^"\\]*(?:\\.[^"\\]*)*("|\\?\Z)'
            pieces = (bytes(self.torn[start : start + (1 << 16)]) for start in range(0, len(self.torn), 1 << 16))
            short = b""
            for piece in pieces:  # the pattern's memory grows with its input
                short = re.sub(string, rb"\1\2", short + piece)
            self.torn, self.allowance = bytearray(short), max(2 * len(short), 1 << 16)
        return lines


class Progress:
    """A fold over pi's events. The `on_` methods are named after the events that they take."""

    def __init__(self) -> None:
        self.started = self.briefed = self.settled = self.answered = False
        self.guard: Json = {}  # all that the guard has noted
        self.turns = self.tool_errors = 0
        self.spent = self.streaming = Usage()
        self.stop_reason = self.model = self.error = self.last_tool_error = ""
        self.unfinished = ""  # the provider's word for a reply that was not over
        self.doing = "starting"
        self.replied_at = 0.0
        self.answers: list[str] = []
        self.reports: deque[str] = deque(maxlen=5)  # long texts that were no answer
        self.text = ""  # of the last message that had any
        self.fragments: list[str] = []  # of a message that has not ended
        self.verdicts: dict[str, str | None] = {}  # for each call of the last reply: its result, if that ends the run
        self.open_calls: dict[str, Call] = {}
        self.interrupted_calls: list[Call] = []
        self.recent_calls: deque[str] = deque(maxlen=40)
        self.tools_used: Counter[str] = Counter()
        self.written: dict[str, None] = {}

    @property
    def usage(self) -> Usage:
        return total([self.spent, self.streaming])

    @property
    def limit(self) -> str:
        return text_at(self.guard, "limit")

    @property
    def answer(self) -> str:
        return "\n\n".join(self.answers)

    def absorb(self, event: Json) -> None:
        if handler := getattr(self, "on_" + text_at(event, "type"), None):
            handler(event)

    def charge(self, holder: Any) -> None:
        self.spent = total([self.spent, usage_of(holder)])

    def on_session(self, _: Json) -> None:
        self.started, self.guard = True, {}  # an earlier boot may have been refused

    def on_turn_start(self, _: Json) -> None:
        self.settled = self.answered = False
        self.doing = self.doing if self.doing.startswith("retry") else "waiting for the model"

    def on_agent_settled(self, _: Json) -> None:
        self.settled, self.doing = True, "shutting down"

    def on_auto_retry_start(self, event: Json) -> None:
        attempt = f"{number_at(event, 'attempt')}/{number_at(event, 'maxAttempts')}"
        self.doing = f"retry {attempt}: {one_line(text_at(event, 'errorMessage'), 80)}"

    def on_compaction_start(self, _: Json) -> None:
        self.doing = "compacting"

    def on_compaction_end(self, event: Json) -> None:
        self.charge(event.get("result"))
        self.doing = "waiting for the model"

    def on_entry_appended(self, event: Json) -> None:
        if dig(event, "entry", "type") == "usage":
            self.charge(event["entry"])
        elif isinstance(note := guard_note(event), dict):
            self.guard.update(note)
            if note.get("interrupted"):
                self.interrupted_calls += self.open_calls.values()
                self.open_calls.clear()

    def on_message_update(self, event: Json) -> None:
        update = event.get("assistantMessageEvent")
        kind = text_at(update, "type")
        self.streaming = usage_of(event)  # cumulative, and replaced when the message ends
        self.doing = "thinking" if kind.startswith("thinking") else "writing"
        if kind == "text_delta":
            self.fragments.append(text_at(update, "delta"))

    def on_message_end(self, event: Json) -> None:
        message = event.get("message")
        role = dig(message, "role")
        self.briefed |= role == "user"
        if role in ("toolResult", "assistant"):
            self.charge(message)
        if role != "assistant":
            return
        self.stop_reason, self.error = text_at(message, "stopReason"), text_at(message, "errorMessage")
        raw = "the provider meant to go on" if dig(message, "endTurn") is False else text_at(message, "rawStopReason")
        self.unfinished = raw if raw in UNFINISHED or dig(message, "endTurn") is False else ""
        self.streaming, self.fragments, self.doing = Usage(), [], "waiting for the model"
        self.replied_at = (number_at(message, "timestamp") + number_at(message, "durationMs")) / 1000
        self.verdicts = dict.fromkeys(text_at(call, "id") for call in blocks_of(message, "toolCall"))
        self.take_text(message)
        if self.stop_reason not in ("error", "aborted"):
            self.turns += 1
            model = text_at(message, "responseModel") or text_at(message, "model")
            self.model = one_line(f"{text_at(message, 'provider')}/{model}", 100)

    def take_text(self, message: Any) -> None:
        blocks, text = blocks_of(message, "text"), text_of(message)
        asides = [block for block in blocks if '"phase":"commentary"' in text_at(block, "textSignature")]
        final = text_of({"content": [block for block in blocks if block not in asides]}) if asides else text
        self.answered = self.stop_reason == "stop" and not (self.unfinished or self.verdicts) and bool(final.strip())
        self.text = text if text.strip() else self.text
        if self.answered:
            self.answers.append(final)
        rest = text_of({"content": asides}) if self.answered else text
        if len(rest) >= 200 and self.stop_reason != "error":
            self.reports.append(rest)

    def on_tool_execution_start(self, event: Json) -> None:
        self.open_calls[text_at(event, "toolCallId")] = call_of(event)

    def on_tool_execution_end(self, event: Json) -> None:
        key, result = text_at(event, "toolCallId"), event.get("result")
        call, error = self.open_calls.pop(key, None), text_of(result) or "failed" if event.get("isError") else ""
        if call is None or error == BLOCKED:
            return
        self.tools_used[call.tool] += 1
        self.recent_calls.append(f"{call} (failed)" if error else str(call))
        if error:
            self.tool_errors += 1
            self.last_tool_error = one_line(f"{call.tool}: {error}", 100)
        elif call.tool in ("edit", "write"):
            self.written[call.subject] = None
        if not error and key in self.verdicts and dig(result, "terminate"):
            details = dig(result, "details") and json.dumps(dig(result, "details"), ensure_ascii=False)
            self.verdicts[key] = "\n".join(filter(None, [text_of(result), details]))
            self.answered = all(self.verdicts.values())
            self.answers += filter(None, self.verdicts.values() if self.answered else ())


class Status(NamedTuple):
    """All that is known of a lane at one moment."""

    lane: Lane
    progress: Progress
    record: Record
    alive: bool = False
    err_tail: str = ""
    age: float | None = None  # of the last event, in seconds
    now: float = 0
    state: str = ""
    cause: str | None = None
    outcome: str | None = None
    error: str | None = None

    @property
    def suspect(self) -> bool:
        return self.outcome != "completed"

    @property
    def overdue(self) -> bool:
        deadline = (self.record.started_at or NEVER) + self.lane.deadline_sec
        return self.alive and self.record.step != "turn" and self.now > deadline


def misconfiguration(status: Status) -> str:
    """Why a lane could not start as it was asked to, if that is so."""
    lane, progress, record = status[:3]
    kind, name = (one_line(text_at(progress.guard, key), 300) for key in ("refused", "name"))
    if record.stop == "prepare":
        return f"--prepare {record.fault}: {' '.join(record.output.split())[-300:]}"
    if re.match(REVOKED_LOGIN, progress.error):
        return f"the login was revoked; run /login in pi ({one_line(progress.error, 200)})"
    if not kind and (progress.briefed or not re.search(PI_REFUSALS, status.err_tail)):
        return ""
    problem = {
        "tool": f"unknown tool {name}; correct --tools, or load the extension or MCP server that has it",
        "settings": f"pi cannot read {name}; mend that file, or remove a .lock left beside it",
        "price": f"{name} has no price, so no cost limit can be kept; use --max-turns, with --max-cost none "
        "and --budget none, or give it a cost in models.json",
        "model": f"unknown model {name}; see pi --list-models, and choose one with --model",
        "login": f"no login for {name}; run /login in pi, or choose another --model",
    }.get(kind) or one_line(status.err_tail, 300)
    advice = f". Set the {lane.role}'s model in {ROLES_FILE}, or pass --model inherit (from pi) or --model NAME"
    return problem + (advice if lane.role and kind in ("model", "login", "") else "")


def verdict(status: Status) -> tuple[str, str | None, str | None, str | None]:
    """A lane's state, cause and outcome, and why it is suspect."""
    lane, progress, record = status[:3]
    limits = {
        "timeout": f"stopped short of its deadline of {lane.deadline_sec} s",
        "turn_limit": f"stopped at its limit of {count(lane.max_turns or 0, 'turn')}",
        "cost_limit": "the wave's budget is spent",
    }
    if progress.spent.cost >= (lane.max_cost or NEVER):
        limits["cost_limit"] = f"stopped at its limit of ${lane.max_cost}"
    limit = "cost_limit" if record.stop == "budget" else progress.limit
    if status.alive:
        return "running" if progress.started else "starting", None, None, one_line(progress.error, 500) or None
    if progress.answered and limit:
        return "settled", None, limit, limits.get(limit)
    if progress.answered and record.step and record.unsealed_since:
        return "failed", "crashed", "process_error", f"its result is not sealed: {record.fault or 'collect seals it'}"
    if progress.answered and (record.checked or not lane.check):
        return "settled", None, "completed", None
    if record.stop == "check":
        return "settled", None, "check_failed", f"--check {record.fault}"
    if record.stop == "killed":
        return "failed", "killed", "aborted", "killed"
    if problem := misconfiguration(status):
        return "failed", "spawn", "configuration_error", problem
    if record.stop == "deadline" or progress.guard.get("expired"):  # format 1's guard kept the deadline too
        return "failed", "deadline", "timeout", f"ended by its deadline of {lane.deadline_sec} s"
    if record.stop == "budget" or (progress.settled and limit):
        return "settled", None, limit, limits.get(limit)
    if progress.settled and not progress.answered:
        if progress.stop_reason == "error" and not progress.unfinished:
            return "settled", None, "model_error", one_line(progress.error, 500)
        cut = progress.unfinished or progress.stop_reason.replace("stop", "")
        return (
            "settled",
            None,
            "incomplete",
            f"the last message was cut short ({cut})" if cut else "the answer is empty",
        )
    unspawned = record.pid is None or (record.code in (126, 127) and not progress.started)
    return "failed", "spawn" if unspawned else "crashed", "process_error", record.fault or breakdown(status)


def breakdown(status: Status) -> str:
    code = status.record.code
    if status.record.pid is None:
        return "the lane never started: its dispatch or its supervisor was cut off, or the disk was full"
    if code is None or status.progress.answered:
        return "its supervisor died" + (" before the check was done" if status.progress.answered else "")
    ending = f"died of signal {-code}" if code < 0 else f"exited with {code}"
    return one_line(f"pi {ending} before it answered. {status.err_tail[-250:]}", 300)


def derive(evidence: Status) -> Status:
    state, cause, outcome, error = verdict(evidence)
    return evidence._replace(state=state, cause=cause, outcome=outcome, error=error)


def exit_code(statuses: Sequence[Status]) -> int:
    if not statuses or any(status.alive for status in statuses):
        return RUNNING
    return SUSPECT if any(status.suspect for status in statuses) else DONE


# ==== Reports =========================================================================================================

PRINT_BUDGET = 48_000  # in `weight`: at most 24,000 characters, and within the 50 KB and 2,000 lines that pi keeps
WIDE = 8  # beyond this many lanes, a report names patterns in place of paths, and leaves out the detail


class Change(NamedTuple):
    patch: str
    diffstat: str
    unapplied: bool
    worktree: str | None  # unless a continuation has taken it over


class Collected(NamedTuple):
    status: Status
    artifact: str | None = None
    text: str | None = None
    earlier: str = ""  # what the lane reported before its last words
    notes: Sequence[str] = ()
    change: Change | None = None
    delivered: bool = True


def printable(text: str) -> str:
    """Text with nothing left in it that a terminal would obey, or that could start a line unseen."""
    unsafe = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return text if text.replace("\n", "").isprintable() else re.sub(unsafe, "\ufffd", text.replace("\r\n", "\n"))


def quoted(text: str, bar: str = "| ") -> str:
    """A lane's text, so that none of its lines can pass for pmd's."""
    return bar + text.rstrip("\n").replace("\n", "\n" + bar)


def duration(seconds: float) -> str:
    unit, size = next(step for step in zip("smhd", (1, 60, 3600, 86400)) if seconds < 100 * step[1] or step[0] == "d")
    return f"{max(0, int(seconds // size))}{unit}"


def usage_cells(usage: Usage) -> list[str]:
    tokens = sum(usage[:4])
    return [f"{tokens / 1e6:.1f}M tok" if tokens >= 1e6 else f"{tokens / 1e3:.1f}k tok", f"${usage.cost:.3f}"]


def usage_json(statuses: Iterable[Status]) -> Json:
    usage = total(status.progress.usage for status in statuses)
    return {**to_json(usage), "cost": round(usage.cost, 10)}


def tally(words: Iterable[str]) -> str:
    ranked = sorted(Counter(words).items(), key=lambda item: item[0] != "running")
    return " · ".join(f"{number} {word}" for word, number in ranked)


def models_of(statuses: Iterable[Status]) -> list[str]:
    return sorted({status.progress.model for status in statuses} - {""})


def totals_line(wave: Wave, statuses: Sequence[Status]) -> str:
    outcomes = f"{wave.slug}: {tally(status.outcome or 'running' for status in statuses)}"
    usage = usage_cells(total(status.progress.usage for status in statuses))
    return " · ".join([outcomes, *(models if len(models := models_of(statuses)) == 1 else ()), *usage])


def activity(status: Status) -> str | None:
    lane, progress, record = status[:3]
    steps = {"turn": "waiting for a turn", "worktree": "making the worktree", "seal": "sealing the result"}
    doing = (steps | {"prepare": f"prepare: {lane.prepare}", "check": f"check: {lane.check}"}).get(record.step)
    elapsed = status.now - (record.step_at or record.started_at or status.now)
    if not doing and progress.open_calls:
        doing, elapsed = "; ".join(map(str, progress.open_calls.values())), status.now - progress.replied_at
    elif not doing:
        doing, elapsed = progress.doing, elapsed if status.age is None else status.age
    return f"{one_line(doing, 120)} ({duration(elapsed)})" if status.alive else None


def remarks(status: Status) -> str:
    """What a lane is doing or why it failed, and all else that its caller should notice."""
    _, progress, record = status[:3]
    notes = ["overdue" * status.overdue, activity(status) or status.error]
    if progress.tool_errors:
        notes.append(f"{count(progress.tool_errors, 'tool error')} ({progress.last_tool_error})")
    if record.leftovers:
        notes.append(f"{count(record.leftovers, 'leftover')} ended")
    if status.err_tail and status.cause not in ("spawn", "crashed"):
        notes.append("stderr: " + one_line(status.err_tail[-160:], 160))
    return "; ".join(filter(None, notes))


def alike(statuses: Sequence[Status]) -> list[list[Status]]:
    """Group the lanes that failed in the same way before they did any work, or that wait in a wide wave."""
    groups: dict[object, list[Status]] = {}
    for status in statuses:
        waiting = status.alive and status.record.step == "turn" and len(statuses) > WIDE
        idle = waiting or (status.outcome and not (status.progress.turns or status.progress.text))
        error = status.error or ""
        way = status.outcome, error[:4], re.sub(r"\w*\d\w*", "", error) if status.outcome == "model_error" else error
        groups.setdefault(way if idle else status.lane.name, []).append(status)  # ids and figures tell no ways apart
    return list(groups.values())


def shared_line(group: Sequence[Status]) -> str:
    names = listing([status.lane.name for status in group], most=40)
    return f"{names}: {len(group)} {group[0].outcome or 'starting'} · {remarks(group[0])}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    padded = ([cell.ljust(width) for cell, width in zip(row, widths) if width] for row in rows)
    return ["  ".join(cells).rstrip() for cells in padded]


def status_lines(wave: Wave, statuses: Sequence[Status], narrow: bool = False) -> list[str]:
    def cells(status: Status) -> list[str]:
        progress, age = status.progress, "" if status.age is None else duration(status.age)
        figures = [count(progress.turns, "turn"), *usage_cells(progress.usage), one_line(progress.stop_reason, 12)]
        figures = [] if narrow else [*figures, age, progress.model * mixed]
        return [status.lane.name, status.state, status.outcome or "", *figures, remarks(status)]

    groups, mixed = alike(statuses), len(models_of(statuses)) > 1
    rows = aligned([cells(group[0]) for group in groups if len(group) == 1])
    return [*rows, *(shared_line(group) for group in groups if len(group) > 1), totals_line(wave, statuses)]


def lane_json(lane: Lane, **fields: object) -> Json:
    return {"name": lane.name, **fields, **({"worktree": lane.tree.path} if lane.tree else {})}


def lane_paths(wave: Wave, lane: Lane) -> Json:
    suffixes = {"briefPath": BRIEF, "eventsPath": EVENTS, "errPath": ERR}
    return {key: wave.path(lane, suffix) for key, suffix in suffixes.items()}


def status_json(wave: Wave, statuses: Sequence[Status]) -> Json:
    lanes = [
        lane_json(
            status.lane,
            pid=status.record.pid,
            state=status.state,
            cause=status.cause,
            outcome=status.outcome,
            overdue=status.overdue,
            turns=status.progress.turns,
            usage=usage_json([status]),
            stopReason=status.progress.stop_reason or None,
            lastEventAgeSec=status.age,
            model=status.progress.model or None,
            activity=activity(status),
            toolErrors=status.progress.tool_errors,
            leftovers=status.record.leftovers,
            error=status.error,
            spawnError=status.error if status.cause == "spawn" and status.record.pid is None else None,
            errTail=status.err_tail or None,
        )
        for status in statuses
    ]
    return {"wave": wave.slug, "usage": usage_json(statuses), "lanes": lanes}


def collect_json(wave: Wave, results: Sequence[Collected]) -> Json:
    lanes = [
        lane_json(status.lane, artifact=artifact, suspect=status.suspect or not delivered, outcome=status.outcome)
        | {"stopReason": status.progress.stop_reason or None}
        | given({"reason": "; ".join(notes) or None, "text": text, "earlier": earlier or None})
        | given({"patch": change and change.patch})
        for status, artifact, text, earlier, notes, change, delivered in results
    ]
    return {"wave": wave.slug, "lanes": lanes}


def weight(text: str) -> int:
    return max(2 * len(text), len(text.encode(errors="replace")) + 24 * (text.count("\n") + 1))


def excerpt(text: str, allowance: int, source: str) -> str:
    """A text as it is printed. A long one loses its middle, since a conclusion comes last."""
    half = allowance // 4
    shown = quoted(printable(text)) if len(text) <= 2 * half else None
    while shown is None or (weight(shown) > allowance and half):
        half = half * 19 // 20
        ends = [quoted(printable(end)) for end in (text[:half], text[len(text) - half :])]
        shown = f"\n[cut; the whole text: {source}]\n".join(ends) if half else ""
    return shown


def result_lines(wave: Wave, result: Collected, wide: bool, mixed: bool) -> Iterator[str | tuple[str, str]]:
    """A lane's part of a report: pmd's own lines, and the lane's texts, each with where to find it whole."""
    status, artifact, text, earlier, notes, change, _ = result
    summary = (change.diffstat.rpartition("\n")[2].strip() or "no changes") if change and wide else ""
    summary = re.sub(r", (\d+) \w+\((.)\)", r" \2\1", summary.replace(" changed", ""))
    detail = (status.error or activity(status)) if wide else remarks(status)
    place = nearby(artifact) if artifact and not wide else None
    facts = [status.outcome, status.progress.model * mixed, place, summary, *notes, detail]
    yield f"== {status.lane.name}: " + " · ".join(dict.fromkeys(filter(None, facts)))
    log = command("log", wave.slug, status.lane.name)
    if earlier and not (wide and status.suspect):
        yield from ("Earlier, it reported:", (earlier, log), "In the end:")
    if text and (words := status.progress.text if wide and status.suspect else text):
        yield words, nearby(artifact) if artifact else log
    if change and not wide:
        yield f"{change.diffstat}\nPatch: {nearby(change.patch)}" if change.diffstat else "No changes."
        yield from [f"Worktree: {change.worktree}"] if change.worktree else ()


def next_steps(wave: Wave, results: Sequence[Collected]) -> Iterator[str]:
    def on(verb: str, chosen: Sequence[Status], *flags: str) -> str:
        names = [status.lane.name for status in chosen] if len(results) < len(wave.lanes) else []
        return f"{verb.title()}: {command(verb, wave.slug, *names, *flags)}"

    if len(results) > WIDE:
        trees = [(each.change.worktree, each.status.lane.name) for each in results if each.change]
        patterns = {"/LANE/".join(path.rsplit(f"/{name}/", 1)) for path, name in trees if path}
        yield f"Files: {nearby(wave.file('-LANE.md'))}" + f", .patch; worktrees: {listing(sorted(patterns))}" * bool(
            trees
        )
    if ready := [each.status for each in results if each.change and each.change.unapplied and not each.status.suspect]:
        yield on("apply", ready)
    if suspects := [each.status for each in results if each.status.suspect and not each.status.alive]:
        crowded = len(wave.lanes) > 1 and any(re.search(r"(?i)\b429\b|rate.?limit", s.error or "") for s in suspects)
        pace = ["--jobs", str(max(1, min(4, (wave.jobs or len(wave.lanes)) // 2)))] if crowded else []
        yield on("resume", suspects, *pace, "--wait")


def collect_lines(wave: Wave, results: Sequence[Collected]) -> list[str]:
    """The report. Short texts stay whole, and long ones share what is left of the budget."""
    statuses, parts = [result.status for result in results], list[Any]()
    wide, mixed, by_name = len(results) > WIDE, len(models_of(statuses)) > 1, {r.status.lane.name: r for r in results}
    for group in alike(statuses):
        shared = [f"== {shared_line(group)}"]
        parts += shared if len(group) > 1 else result_lines(wave, by_name[group[0].lane.name], wide, mixed)
    waiting = f". Next: {command('collect', wave.slug, '--print', '--wait')}" * (exit_code(statuses) == RUNNING)
    parts += [*next_steps(wave, results), totals_line(wave, statuses) + waiting]
    budget = PRINT_BUDGET - sum(weight(part) for part in parts if isinstance(part, str))
    texts = sorted((len(part[0]), index) for index, part in enumerate(parts) if isinstance(part, tuple))
    for rank, (_, index) in enumerate(texts):
        parts[index] = excerpt(parts[index][0], max(0, budget) // (len(texts) - rank), parts[index][1])
        budget -= weight(parts[index])
    return list(filter(None, parts))


def checkpoint(wave: Wave, status: Status, brief: str) -> str:
    lane, progress, record = status[:3]
    earlier = sum(progress.tools_used.values()) - len(progress.recent_calls)
    unfinished = [*progress.interrupted_calls, *progress.open_calls.values()]
    risky = sorted({*progress.tools_used, *(call.tool for call in unfinished)} - set(split_tools(DEFAULT_TOOLS)))
    texts = [*progress.answers, *([] if progress.answered else [progress.text, "".join(progress.fragments)])]
    quotes = {
        "Task": brief if len(brief) <= 2000 else f"{brief[:2000]}\n[cut; the whole brief: {wave.path(lane, BRIEF)}]",
        "Last text": "\n\n".join(filter(None, dict.fromkeys(texts))),
        f"The end of the output of --{record.stop}": record.output,
    }
    lists: dict[str, Iterable[object]] = {
        "Completed tool calls": [f"({earlier} earlier)"] * bool(earlier) + list(progress.recent_calls),
        "Interrupted tool calls": unfinished,
        "Files written by edit or write": [name.replace("\n", " ") for name in progress.written],
    }
    sections = {"Why it stopped": f"{status.outcome}: {status.error}"}
    sections |= {title: quoted(text, "> ") for title, text in quotes.items() if text.strip()}
    sections |= {title: "\n".join(f"- {item}" for item in items) for title, items in lists.items() if items}
    if risky:
        sections["Effects on disk"] = f"May remain in {lane.cwd}, from {listing(risky)}. Nothing was undone."
    title = "To start over, with that mended" if status.outcome == "configuration_error" else "To continue"
    sections[title] = command("resume", wave.slug, lane.name, "--wait")
    body = (f"## {title}\n{text}\n" for title, text in sections.items())
    return "\n".join([f"# Checkpoint of {wave.slug}/{lane.name}: not finished\n", *body])


class Narrator:
    """Turns events into a transcript, a piece at a time."""

    def __init__(self) -> None:
        self.streamed = 0  # characters of the current message that have been told
        self.mid_line = False

    def tell(self, event: Json) -> str:
        kind, message, note = event.get("type"), event.get("message"), guard_note(event)
        role = dig(message, "role") if kind == "message_end" else None
        if dig(event, "assistantMessageEvent", "type") == "text_delta":
            return self.prose(text_at(event, "assistantMessageEvent", "delta"))
        if role == "assistant":
            rest, self.streamed = self.prose(text_of(message)[self.streamed :]), 0
            error = one_line(text_at(message, "errorMessage"), 300)
            return rest + self.line(error and f"! {error}")
        if role in ("user", "custom"):
            return self.line(quoted(text_of(message), "> "))
        if kind == "tool_execution_start":
            return self.line(f"→ {call_of(event)}")
        if kind == "tool_execution_end":
            result = one_line(text_of(event.get("result")), 160)
            return self.line(f"  {'failed' if event.get('isError') else 'ok'}: {result}")
        if kind in ("auto_retry_start", "compaction_start"):
            return self.line("· retrying" if kind == "auto_retry_start" else "· compacting")
        return self.line(f"· guard: {json.dumps(note)}") if note and not dig(note, "armed") else ""

    def prose(self, text: str) -> str:
        start, self.mid_line = "| " * bool(text and not self.mid_line), self.mid_line or bool(text)
        self.streamed += len(text)
        return start + text.replace("\n", "\n| ")

    def line(self, text: str) -> str:
        start, self.mid_line = "\n" * self.mid_line, False
        return start + (text and text + "\n")


# ==== Files ===========================================================================================================

BLOCK = 1 << 18
MAX_INPUT = 8 * 2**20  # bytes in a brief, a spec or a config
PI_SETUP = [f".pi/{name}" for name in ("settings.json", "extensions", "mcp.json", "SYSTEM.md", "APPEND_SYSTEM.md")]
LANE_FILES = (RECORD, EVENTS, ERR, OUTPUT, SESSION, BRIEF, KILL, DRAFT, ARTIFACT + RECEIPT, PATCH + RECEIPT, LOCK)
WAVE_FILES = (TURNS, SPENT, TOLD, GUARD_FILE, MANIFEST)
# Folders that a tool can make again. Their files are nobody's work.
CACHES = re.compile(
    r"__pycache__|.*\.(egg-info|pyc|tsbuildinfo)|node_modules|\.?venv|vendor|Pods|\.(\w+[-_]?)?cache|\.DS_Store"
    r"|\.(tox|nox|gradle|next|turbo|yarn|pnpm-store|hypothesis|coverage|terraform|pi)"
)


@contextmanager
def refusing(action: str, remedy: str = "check the disk's space and permissions") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"cannot {action}: {error.strerror}; {remedy}") from error


def agent_dir() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("PI_CODING_AGENT_DIR") or "~/.pi/agent"))


def state_dir() -> str:
    return os.path.abspath((os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) + "/pmd")


def open_own(path: str, flags: int = os.O_RDONLY) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def read_blocks(path: str, offset: int = 0) -> Iterator[bytes]:
    """One of a wave's files, from an offset that may count from its end. A missing one is empty."""
    with suppress(FileNotFoundError, IsADirectoryError), open(path, "rb", buffering=0, opener=open_own) as file:
        size = file.seek(0, os.SEEK_END)
        for start in range(offset if offset >= 0 else max(0, size + offset), size, BLOCK):
            yield os.pread(file.fileno(), min(BLOCK, size - start), start)


def read_own(path: str, offset: int = 0) -> bytes:
    return b"".join(read_blocks(path, offset))


def remove(path: str) -> None:
    with refusing(f"remove {path}"), suppress(FileNotFoundError):
        os.unlink(path)


def create(path: str, pieces: Iterable[bytes] = ()) -> None:
    """Write a file that must not exist yet, whole or not at all."""
    with refusing(f"write {path}"), ExitStack() as undo:
        with open(path, "xb", opener=open_own) as file:
            undo.callback(remove, path)
            file.writelines(pieces)
        undo.pop_all()


def replace(path: str, data: bytes, draft: str) -> None:
    remove(draft)
    create(draft, [data])
    with refusing(f"write {path}"):
        os.replace(draft, path)


def list_folder(folder: str) -> list[str]:
    with refusing(f"list {folder}", "choose another --work-dir"), suppress(FileNotFoundError):
        return os.listdir(folder)
    return []


def upward(folder: str) -> Iterator[str]:
    """A folder and those above it, as far as the repository's root, but never into the home folder."""
    home = os.path.realpath(os.path.expanduser("~"))
    yield folder
    while not os.path.lexists(f"{folder}/.git") and (folder := os.path.dirname(folder)) not in (home, "/"):
        yield folder


def project_root() -> str:
    folders = list(upward(Caller.folder))
    marked = (folder for folder in folders if os.path.isdir(f"{folder}/.pi") or os.path.lexists(f"{folder}/.git"))
    # Anyone can put a .pi into /tmp.
    return next((folder for folder in marked if not os.stat(folder).st_mode & 0o1000), Caller.folder)


@cache
def machine_key() -> str:
    """Random, and made once for this user on this machine. Its first half names the machine, and the rest is secret."""
    with suppress(OSError, Refusal):
        os.makedirs(state_dir(), 0o700, exist_ok=True)
        if not os.path.exists(path := f"{state_dir()}/machine"):
            create(draft := f"{path}.{os.getpid()}", [os.urandom(32).hex().encode()])
            with suppress(FileExistsError):
                os.link(draft, path)
            remove(draft)
        return read_own(path).decode(errors="replace")
    return os.urandom(32).hex()  # then only the host's name tells whose a wave is


def is_local(wave: Wave) -> bool:
    return wave.owner.host == os.uname().nodename or wave.owner.machine == machine_key()[:32]


def signature(wave: Wave) -> str:
    import hashlib

    powers = [wave.id, wave.pi_bin, [(lane.cwd, lane.prepare, lane.check, lane.approve) for lane in wave.lanes]]
    return hashlib.blake2s(json.dumps(powers).encode(), key=machine_key()[32:64].encode()).hexdigest()


def manifest_bytes(wave: Wave) -> bytes:
    lanes = [to_json(lane) | lane_paths(wave, lane) | {"tree": lane.tree and to_json(lane.tree)} for lane in wave.lanes]
    header = {"formatVersion": FORMAT, "wave": wave.slug, "id": wave.id, "piBin": wave.pi_bin}
    pace = {"killGraceMs": wave.kill_grace_ms, "jobs": wave.jobs, "budget": wave.budget, "signature": wave.signature}
    return json.dumps(header | pace | {"owner": to_json(wave.owner), "lanes": lanes}, indent=1).encode() + b"\n"


def parse_manifest(data: bytes, folder: str, slug: str) -> Wave:
    def parse_lane(values: Any) -> Lane:
        lane = Lane(**fields_from(values, Lane._fields, STORED_RULES))
        tree = fields_from(values.get("tree") or {}, ("stem", *Tree._fields), STORED_RULES)
        if "stem" in tree:  # format 1 kept worktrees in the work directory
            tree["path"] = f"{folder}/{tree.pop('stem')}.worktree"
        return lane._replace(tree=Tree(**tree | {"starts": tuple(tree["starts"])})) if tree else lane

    path, values = f"{folder}/{slug}{MANIFEST}", parse_line(data)
    version = values.get("formatVersion")
    if not data:
        raise Refusal(f"{path} is empty: its dispatch was cut off. Run {command('release', slug)}")
    if type(version) is int and version > FORMAT:
        raise Refusal(f"{path} has format {version}, which needs a newer pmd; update this one")
    try:
        if version not in (1, FORMAT) or values.get("wave") != slug or not values.get("lanes"):
            raise Refusal("not a manifest that pmd wrote for this wave")
        fields = fields_from(values, Wave._fields, STORED_RULES)
        owner = Owner(**fields_from(values["owner"], Owner._fields, STORED_RULES))
        return Wave(slug, folder, owner=owner, **fields | {"lanes": tuple(map(parse_lane, fields["lanes"]))})
    except (Refusal, TypeError, KeyError, AttributeError) as error:
        problem = error if isinstance(error, Refusal) else "a field is missing"
        raise Refusal(f"{path} is damaged or foreign ({problem}); move it away") from error


def wave_slugs(names: Iterable[str]) -> list[str]:
    return sorted(filter(SLUG.accepts, (name.removesuffix(MANIFEST) for name in names if name.endswith(MANIFEST))))


@contextmanager
def locked_manifest(folder: str, slug: str, how: int = fcntl.LOCK_SH) -> Iterator[bytes]:
    path, mode, data = f"{folder}/{slug}{MANIFEST}", "r+b" if how == fcntl.LOCK_EX else "rb", None
    with ExitStack() as stack:
        with refusing(f"open {path}", "it must be a plain file of yours"), suppress(FileNotFoundError, BlockingIOError):
            file = stack.enter_context(open(path if SLUG.accepts(slug) else "", mode, buffering=0, opener=open_own))
            fcntl.flock(file, how)
            data = file.read() if os.fstat(file.fileno()).st_nlink else None  # it may have been released meanwhile
        if data is None:
            waves = listing(wave_slugs(list_folder(folder)), 30) or "none"
            raise NoSuchWave(f"no such wave {slug!r} in {folder}; the waves there: {waves}")
        yield data


@contextmanager
def open_wave(folder: str, slug: str, how: int = fcntl.LOCK_SH, known: Wave | None = None) -> Iterator[Wave]:
    """A wave that is fully dispatched, and that nobody can delete meanwhile. After a wait, it must be the known one."""
    with locked_manifest(folder, slug, how) as data:
        if known and known.id.encode() not in data:
            raise Refusal(f"wave {slug} was released and its name reused; run the call again")
        yield known or parse_manifest(data, folder, slug)


def select_lanes(wave: Wave, names: Sequence[str]) -> list[Lane]:
    known = {lane.name: lane for lane in wave.lanes}
    if unknown := [name for name in names if name not in known]:
        raise Refusal(f"wave {wave.slug} has no lane {unknown[0]!r}; it has {listing(list(known), 40)}")
    return [known[name] for name in dict.fromkeys(names or known)]


def read_record(wave: Wave, lane: Lane) -> Record:
    facts: Json = {}
    for line in read_own(wave.path(lane, RECORD)).splitlines():
        facts |= parse_line(line)
    valid = {key: value for key, value in facts.items() if key in STORED_RULES and STORED_RULES[key].accepts(value)}
    return Record(**fields_from(valid, Record._fields))


def note(wave: Wave, lane: Lane, **facts: object) -> bool:
    """Add to a lane's record if possible: a full disk must not keep the lane's processes from being ended."""
    line = json.dumps({camel(field): value for field, value in facts.items()}).encode() + b"\n"
    with suppress(OSError), open(open_own(wave.path(lane, RECORD), os.O_RDWR | os.O_APPEND), "ab", 0) as file:
        torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        return file.write(b"\n" * torn + line) >= len(line) + torn
    return False


def read_progress(wave: Wave, lane: Lane, verbatim: bool = False) -> Progress:
    progress = Progress()
    for event in Scanner(verbatim).events(read_blocks(wave.path(lane, EVENTS))):
        progress.absorb(event)
    return progress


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
    source, name = (0, "stdin") if path == "-" else (os.path.expanduser(path), path)
    with refusing(f"read {name}", "check the path"), open(source, "rb", closefd=path != "-") as file:
        return decode_input(file.read(MAX_INPUT + 1), name)


def read_json(path: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
            raise ValueError(f"the key {repeated[0]!r} is given twice")
        return dict(pairs)

    def number(text: str) -> float:  # to JavaScript, which shares the config files, 500.0 is an integer
        return int(value) if (value := float(text)).is_integer() else value

    text = read_input(path) if path == "-" or os.path.exists(path) else ""
    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_float=number) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON, which has no comments or trailing commas ({error})") from error


def config_layers(flags: Json, faults: Faults) -> dict[str, Json]:
    """The settings that each source gives. Later sources win."""
    layers = {"default": to_json(Config(worktree_dir=f"{state_dir()}/worktrees"))}
    for folder, rules in ((agent_dir(), CONFIG_RULES), (f"{project_root()}/.pi", PROJECT_CONFIG_RULES)):
        with faults.gather():
            path = nearby(f"{folder}/{CONFIG_FILE}")
            layers[path] = checked(path, read_json(path), rules)
    return layers | {"flag": given({key: flags.get(key) for key in ("workDir", "piBin")})}


def load_config(flags: Json, faults: Faults) -> Config:
    merged = {key: value for layer in config_layers(flags, faults).values() for key, value in layer.items()}
    config, root = Config(**fields_from(merged, Config._fields)), project_root()
    spelled = os.path.expanduser(config.work_dir)
    folder = os.path.realpath(spelled if "workDir" in flags else os.path.join(root, spelled))
    if "workDir" in flags:
        Caller.work_dir = folder
    elif not spelled.startswith(("/", "..")) and not is_inside(folder, root):
        # A symlink in a cloned repository could otherwise point pmd's writes at any folder.
        faults.append(f"{spelled} leads to {folder}; if that is meant, name it with --work-dir")
    worktree_dir = os.path.realpath(os.path.join(agent_dir(), os.path.expanduser(config.worktree_dir)))
    return config._replace(work_dir=folder, worktree_dir=worktree_dir)


def home_of(slug: str, folder: str) -> str:
    """The work directory that holds a wave: the usual one, or that of another folder in the project."""
    root = project_root()
    if Caller.work_dir or not is_inside(folder, root) or os.path.lexists(f"{folder}/{slug}{MANIFEST}"):
        return folder
    top = next((each for each in upward(root) if os.path.lexists(f"{each}/.git")), root)
    waiting = deque([Caller.folder, top])
    for _ in range(5000 if SLUG.accepts(slug) else 0):  # so that a mistyped name is refused quickly
        with suppress(OSError, IndexError):
            place = (parent := waiting.popleft()) + folder.removeprefix(root)
            if os.path.lexists(f"{place}/{slug}{MANIFEST}") and os.path.realpath(place) == place:
                return place
            waiting += (
                e.path for e in os.scandir(parent) if e.is_dir() and e.name[0] != "." and not CACHES.fullmatch(e.name)
            )
    return folder


def load_role(role: str, flags: Json) -> Json:
    path = f"{agent_dir()}/{ROLES_FILE}"
    roles, faults, presets = checked(path, read_json(path), dict.fromkeys(ROLE_DEFAULTS, OBJECT)), Faults(), {}
    for name in ROLE_DEFAULTS:
        with faults.gather(path):
            presets[name] = role_preset(name, checked(name, roles.get(name, {}), ROLE_RULES), flags)
    faults.refuse()
    return presets[role]


def session_lineage() -> list[str]:
    """The ids of the calling pi session, and of those that it was forked from."""
    ids, path = [os.environ.get("PI_SESSION_ID", "")], os.environ.get("PI_SESSION_FILE", "")
    with suppress(OSError, ValueError):
        while path and len(ids) < 100:
            with open(path, "rb") as file:
                header = parse_line(file.readline(BLOCK))
            ids, path = [*ids, text_at(header, "id")], text_at(header, "parentSession")
    return list(filter(None, ids))


# ==== Processes =======================================================================================================

LINUX = sys.platform == "linux"  # with /proc and prctl
MARKER = "PMD_LANE"  # in the environment of all that a lane starts
STANDBY, BOOT, WORK = range(3)  # what lanes take turns at


def run(argv: Sequence[str], env: Json, timeout: float | None = None, feed: bytes = b"") -> tuple[int, bytes, str]:
    """Run a helper program, and give its exit code, output and complaints."""
    import subprocess

    try:
        done = subprocess.run(argv, env=env, input=feed, capture_output=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return 127, b"", str(error)
    return done.returncode, done.stdout, done.stderr.decode(errors="replace").strip()


def which(program: str) -> str | None:
    """Like shutil.which, whose import would add a tenth to the time of `status`."""
    folders = [""] if "/" in program else os.get_exec_path()
    paths = (os.path.abspath(os.path.join(folder, os.path.expanduser(program))) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def fork(action: Callable[[], object], on_error: Callable[[str], object], keep: Iterable[int] = ()) -> int:
    """Run an action in its own session and without our descriptors, so that it neither ends with us nor holds us."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for standard in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), standard)
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, *keep}:
            with suppress(OSError):
                os.close(descriptor)
        action()
        os._exit(0)
    except Exception as error:  # nobody could hear a traceback
        on_error("; ".join(error.args) if isinstance(error, Refusal) else str(error))
    finally:
        os._exit(1)


def within(seconds: float, block: Callable[[], object]) -> bool:
    """Whether a call that sleeps on a lock gets it in time."""

    def expire(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    with suppress(OSError):
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, max(seconds, 0.1))
            block()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return True
    return False


def is_locked(path: str, patience: float = 0) -> bool:
    try:
        with open(path, "rb", buffering=0, opener=open_own) as file:
            if patience:
                return not within(patience, lambda: fcntl.flock(file, fcntl.LOCK_SH))
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Turns:
    """A wave's queues, as locks on the bytes of one empty file. The kernel frees those of a process that dies.

    Each queue has a byte for every place in its line, and then one for every slot. Place 0 is the dispatcher's.
    """

    def __init__(self, wave: Wave, place: int) -> None:
        self.descriptor, self.place, self.places = open_own(wave.file(TURNS), os.O_RDWR), place, len(wave.lanes) + 1

    def lock(self, how: int, queue: int, start: int, length: int = 1) -> None:
        fcntl.lockf(self.descriptor, how, length, queue * 2 * self.places + start)

    def join(self, queue: int) -> None:
        self.lock(fcntl.LOCK_EX, queue, self.place)

    def await_front(self, queue: int) -> None:
        for start, length in ((self.place - 1, 1), (0, self.place)):  # the nearest first, so a move wakes only one
            try:
                self.lock(fcntl.LOCK_SH, queue, start, length)
            finally:
                self.lock(fcntl.LOCK_UN, queue, start, length)

    def take_slot(self, queue: int, slots: int) -> bool:
        for attempt in range(slots):
            with suppress(BlockingIOError, PermissionError):
                self.lock(fcntl.LOCK_EX | fcntl.LOCK_NB, queue, self.places + (self.place + attempt) % slots)
                self.lock(fcntl.LOCK_UN, queue, self.place)
                return True
        return False

    def leave(self, queue: int) -> None:
        self.lock(fcntl.LOCK_UN, queue, 0, 2 * self.places)


class Kin(NamedTuple):
    parent: int
    marked: bool | None  # None if its environment is hidden, as macOS does for Apple's own programs


def ps(last_column: str, *selection: str) -> dict[int, tuple[int, str]]:
    """The parent and one more column of each living process. It is empty if ps cannot answer."""
    columns = [word for name in ("pid", "ppid", "stat", last_column) for word in ("-o", name + "=")]
    pinned = {"PATH": os.pathsep.join(os.get_exec_path()), "TZ": "UTC0", "LC_ALL": "C"}
    output = run(["ps", *selection, *columns], pinned, timeout=20)[1].decode(errors="replace")
    rows = re.findall(r"^ *(\d+) +(\d+) +[^Z ]\S* +(.*?) *$", output, re.MULTILINE)
    return {int(pid): (int(parent), column) for pid, parent, column in rows}


def start_time(pid: int) -> str:
    """When a process started, or "" if it is dead or ps cannot answer."""
    return ps("lstart", "-p", str(pid)).get(pid, (0, ""))[1]


def kinship(mark: str, only: int | None = None) -> dict[int, Kin]:
    """For one process or all: its parent, and whether its environment has this NAME=VALUE."""
    table = {}
    if not LINUX:  # there pi's title hides its environment, so it is known by that title
        for pid, (parent, words) in ps("command", "-E", "-ww", *(["-p", str(only)] if only else ["-A"])).items():
            table[pid] = Kin(parent, mark in words.split() if "PATH=" in words or words.split()[:1] == ["pi"] else None)
        return table
    for pid in [only] if only else map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            state, ancestor = stat.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                table[pid] = Kin(int(ancestor), False)
                with open(f"/proc/{pid}/environ", "rb") as environment:
                    table[pid] = Kin(int(ancestor), os.fsencode(mark) in environment.read().split(b"\0"))
    return table


def sweep(wave: Wave, lane: Lane, patience: float, root: Callable[[], int | None], warned: int | None = None) -> int:
    """End what bears the lane's mark, or descends from that or from a root: one SIGTERM each, then SIGKILL."""
    seen, kill_at, pause = {warned}, time.monotonic() + patience, 0.002
    while time.monotonic() < kill_at + 5:  # another user's process, or one stuck in the kernel, is given up on
        table = kinship(f"{MARKER}={wave.mark(lane)}")
        family = {pid for pid, kin in table.items() if kin.marked} | (table.keys() & {root() or 0})
        while children := {pid for pid, kin in table.items() if kin.parent in family} - family:
            family |= children
        if not (family := family - {os.getpid()}):
            break
        forced = time.monotonic() >= kill_at
        for pid in family if forced else family - seen:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL if forced else signal.SIGTERM)
        seen |= family
        time.sleep(pause := min(pause * 2, 0.1))
    return len(seen) - 1


def become_subreaper() -> bool:
    """On Linux, become the parent of every orphan below this process."""
    import ctypes

    return LINUX and not ctypes.CDLL(None).prctl(36, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def pid_space() -> str:
    return os.readlink("/proc/self/ns/pid") if os.path.islink("/proc/self/ns/pid") else ""


def find_owner() -> Owner:
    """Under pi, the owner is the nearest ancestor that did not inherit the session's id."""
    session, pid = os.environ.get("PI_SESSION_ID") or None, os.getppid()
    while session and pid > 1:
        kin = kinship(f"PI_SESSION_ID={session}", pid).get(pid)
        if not kin or kin.marked is False:
            break
        pid = kin.parent
    return Owner(pid, os.uname().nodename, time.time(), session, machine_key()[:32], pid_space())


def is_someone_elses(owner: Owner) -> bool:
    """Whether a wave's pi lives, and is neither the caller's nor one that the caller was forked from."""
    import calendar

    if owner.session_id in (None, *session_lineage()) or (session_lineage() and owner.pid == find_owner().pid):
        return False
    started = start_time(owner.pid)
    return bool(started) and calendar.timegm(time.strptime(started, "%a %b %d %H:%M:%S %Y")) <= owner.started_at + 1


# ==== Worktrees =======================================================================================================
# A worktree is a repository of its own that borrows the user's objects, since linked worktrees share a stash and
# branches. pmd never works through that repository: it runs the user's, with its own index, on the worktree's files.
# Each lane has refs there: `result`; `base`, the last commit before it that was applied; and `seen`, for its folder.

OLDEST_GIT = (2, 38)  # for merge-tree --write-tree
GIT_SETTINGS = (
    *("core.hooksPath=/dev/null", "core.fsmonitor=", "core.splitIndex=false", "core.untrackedCache=false"),
    *("index.sparse=false", "core.safecrlf=false", "core.quotePath=false", "merge.directoryRenames=false"),
    *("user.name=pmd", "user.email=pmd@localhost"),
)
GIT_POINTERS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")  # as a git hook has them
RULE_FILES = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD")  # pi takes a folder's first
PI_INSTALLS = ("-x", "**/.pi/npm/.gitignore", "-x", "**/.pi/git/.gitignore")


class Git(NamedTuple):
    """git in a folder: on a repository that it finds, or on the named one."""

    folder: str
    repo: str | None = None
    index_file: str | None = None

    def __call__(self, *words: str, feed: Iterable[str] = (), ok: int = 0) -> str:
        # Git runs programs that a repository's config names. A clone can hold a bare repository, but no .git.
        place = {"GIT_DIR": f"{self.repo}/.git", "GIT_WORK_TREE": self.folder} if self.repo else {}
        inherited = {name: value for name, value in os.environ.items() if name not in GIT_POINTERS}
        argv = ["git", "-C", self.folder, *chain(*(("-c", setting) for setting in GIT_SETTINGS)), *words]
        environment = inherited | place | given({"GIT_INDEX_FILE": self.index_file, "LC_ALL": "C"})
        code, output, complaint = run(argv, environment, feed=b"".join(os.fsencode(each) + b"\0" for each in feed))
        if code not in (0, ok) or "could not open directory" in complaint:
            raise Refusal(f"git failed in {nearby(self.folder)}: {one_line(complaint, 300)}")
        return os.fsdecode(output)

    def line(self, *words: str) -> str:
        return self(*words).removesuffix("\n")

    def names(self, verb: str, *words: str) -> list[str]:
        return self("--literal-pathspecs", verb, "-z", *words).split("\0")[:-1]

    def commit(self, tree: str, parent: str = "", message: str = "pmd") -> str:
        return self.line("commit-tree", "--no-gpg-sign", *(["-p", parent] if parent else []), "-m", message, tree)

    def set_refs(self, refs: dict[str, str]) -> None:
        self("update-ref", "-z", "--stdin", feed=(f"update {name}\0{commit}\0" for name, commit in refs.items()))

    def path_of(self, name: str) -> str:
        return self.line("rev-parse", "--path-format=absolute", "--git-path", name)

    @contextmanager
    def scratch(self, index: str | None = None) -> Iterator[Git]:
        """The same, with a throwaway index that starts as a copy of another."""
        import shutil
        import tempfile

        with tempfile.TemporaryDirectory(prefix="pmd-") as folder:
            if index and os.path.exists(index):
                shutil.copy2(index, f"{folder}/index")  # git trusts the cached file times by the index's own
            yield self._replace(index_file=f"{folder}/index")

    def snapshot(self, new_files: Sequence[str] = ()) -> str:
        """A tree of the indexed files as they stand, and of these new ones."""
        # Git overlooks edits to files that are outside a sparse checkout or are assumed unchanged.
        overlooked = re.findall("\0[Sa-z] ([^\0]+)", "\0" + self("ls-files", "-z", "-v"))
        present = [name for name in overlooked if os.path.lexists(f"{self.folder}/{name}")]
        for flag in ("--no-skip-worktree", "--no-assume-unchanged") if present else ():
            self("update-index", flag, "-z", "--stdin", feed=present)
        self("-c", "core.sparseCheckout=false", "add", "-u")
        if new_files:
            self("update-index", "--add", "--replace", "-z", "--stdin", feed=new_files)
        return self.line("write-tree")

    def merge(self, base: str, ours: str, theirs: str, name: str = "lane") -> tuple[str, list[str]]:
        """A three-way merge of trees, and its conflicts."""
        if base in (ours, theirs) or ours == theirs:
            return theirs if base == ours else ours, []
        root = self.commit(base)  # the sides are spelled as `git describe` does, to name them in the markers
        sides = [
            f"{label}-0-g{self.commit(tree, root)}" for label, tree in (("checkout", ours), (f"lane-{name}", theirs))
        ]
        tree, *conflicts = self("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", *sides, ok=1).split(
            "\0"
        )
        return tree, list(dict.fromkeys(filter(None, conflicts)))


def users_git(tree: Tree) -> Git:
    return Git(tree.repo, tree.repo)


def ref(wave: Wave, lane: Lane, kind: str) -> str:
    return f"refs/pmd/{wave.id}/{lane.name}/{kind}"


def deed(wave: Wave, lane: Lane, tree: Tree) -> str:
    """The file that makes a worktree a lane's. Renaming it hands the worktree on, to exactly one taker."""
    return f"{tree.path}.{wave.mark(lane)}"


def holds(wave: Wave, lane: Lane, tree: Tree) -> bool:
    return (
        os.path.isfile(deed(wave, lane, tree)) and os.path.realpath(tree.path) == tree.path and os.path.isdir(tree.path)
    )


@cache
def git_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(rb"\d+", run(["git", "--version"], dict(os.environ))[1])[:3]))


@cache
def locate(folder: str) -> tuple[str, str]:
    """A folder's repository and its path in there, both in git's spelling: the caller's may have the wrong case."""
    if git_version() < OLDEST_GIT:
        raise Refusal("--worktree needs git {}.{} or newer; install it, or drop --worktree".format(*OLDEST_GIT))
    try:
        root, prefix, *_ = Git(folder)("rev-parse", "--show-toplevel", "--show-prefix", "--verify", "HEAD").split("\n")
    except Refusal as refusal:
        remedy = "--worktree needs a git repository with a commit; make one, or drop --worktree"
        raise Refusal(f"{remedy} ({refusal})") from refusal
    return root, prefix


@cache
def commit_checkout(repo: str) -> str:
    """Commit the tracked files as they stand, without touching the index or the branch."""
    with Git(repo).scratch(Git(repo).path_of("index")) as git:
        tree, (head, head_tree) = git.snapshot(), git("rev-parse", "HEAD", "HEAD^{tree}").split()
        return head if tree == head_tree else git.commit(tree, head, "Uncommitted edits")


def lacking(repo: str) -> str:
    """Says what a new worktree will not have."""
    included = [f"--exclude-from={path}" for path in [f"{repo}/.worktreeinclude"] if os.path.exists(path)]
    if included:
        read_input(f"{repo}/.worktreeinclude")  # git would pass over one in another encoding without a word
    given_anyway = [word for name in (".pi", ".worktreeinclude", *RULE_FILES) for word in ("-x", name)]
    listings = [included, ["--exclude-standard"]] if included else [[]]
    others = ("ls-files", "--others", "--directory", "--no-empty-directory", *given_anyway)
    names = sorted(
        {name for more in listings for name in Git(repo).names(*others, *more)}, key=lambda n: (n[:-1].count("/"), n)
    )
    names = [name for name in names if "/" not in name[:-1] or not CACHES.fullmatch(os.path.basename(name.rstrip("/")))]
    remedy = "Install with --prepare, name ignored files in .worktreeinclude, or git add"
    return f"Left out of the worktrees: {listing(names, 20)}. {remedy}." if names else ""


def make_worktree(wave: Wave, lane: Lane, tree: Tree) -> None:
    import shutil

    user, private, start = users_git(tree), f"{tree.path}/.git", read_record(wave, lane).start
    os.makedirs(os.path.dirname(tree.path), 0o700, exist_ok=True)
    create(deed(wave, lane, tree))
    for folder in ("objects/info", "refs", "info"):
        os.makedirs(f"{private}/{folder}")
    Git(tree.path, tree.repo, f"{tree.path}.index")("read-tree", "--reset", "-u", start)
    shutil.copy2(f"{tree.path}.index", f"{private}/index")
    borrowed = ("shallow", "hooks", "git-crypt", "info/exclude", "info/attributes", "info/sparse-checkout")
    asked = chain(*(("--git-path", name) for name in ("objects", "config", "config.worktree", *borrowed)))
    objects, *paths = user.line("rev-parse", "--path-format=absolute", *asked).split("\n")
    for name, path in zip(borrowed, paths[2:]):
        path = f"{os.path.dirname(paths[0])}/{name}" if name in ("hooks", "git-crypt") else path
        with suppress(FileNotFoundError):
            (shutil.copytree if os.path.isdir(path) else shutil.copy)(path, f"{private}/{name}")
    lfs, config, more_config = (json.dumps(path, ensure_ascii=False) for path in (objects[:-7] + "lfs", *paths[:2]))
    files = {
        "HEAD": start,
        "objects/info/alternates": objects,
        "packed-refs": user.line(
            "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/remotes", "refs/tags"
        ),
        "config": f"[lfs]\nstorage = {lfs}\n[include]\npath = {config}\npath = {more_config}\n[core]\nbare = false\n"
        f"repositoryFormatVersion = 1\n[extensions]\nobjectFormat = {'sha1' if len(start) == 40 else 'sha256'}",
    }
    for name, text in files.items():
        create(f"{private}/{name}", [os.fsencode(text + "\n")] if text else [])
    os.makedirs(lane.cwd, exist_ok=True)  # it may hold no tracked file
    copied = copy_extras(wave, lane, tree)
    note(wave, lane, seen=user.line("rev-parse", start + "^{tree}"))
    if copied:
        overlook(wave, lane, tree)


def copy_extras(wave: Wave, lane: Lane, tree: Tree) -> list[str]:
    """Copy pi's setup and rules, and the ignored files that .worktreeinclude matches."""
    import shutil

    git, wanted = users_git(tree), f"{tree.repo}/.worktreeinclude"
    matched = (
        git.names("ls-files", "--others", "--ignored", f"--exclude-from={wanted}") if os.path.exists(wanted) else []
    )
    names = git("check-ignore", "-z", "--stdin", feed=matched, ok=1).split("\0")[:-1] if matched else []
    setup = [f"{folder}/{name}" for folder in upward(lane.origin) for name in (".pi", *RULE_FILES)]
    names += git.names("ls-files", "--others", "-x", "**/.pi/work", "--", *setup)
    names = [name.rstrip("/") for name in dict.fromkeys(names) if not is_inside(f"{tree.repo}/{name}", wave.folder)]
    for source, copy in (pairs := [(f"{tree.repo}/{name}", f"{tree.path}/{name}") for name in names]):
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(source) and not os.path.islink(source):  # a nested repository
            shutil.copytree(source, copy, symlinks=True)
        elif not os.path.lexists(copy):
            shutil.copy2(source, copy, follow_symlinks=False)
    for source, copy in pairs:
        if not os.path.exists(copy):  # a relative link that leads out of the repository
            os.unlink(copy)
            os.symlink(os.path.realpath(source), copy)
    return names


def survey_folder(tree: Tree, seen: str, since: float, written: Iterable[str] = ()) -> tuple[str, list[str]]:
    """A git tree of a worktree as it stands, and the files outside that tree that have changed since a time."""

    def is_work(name: str) -> bool:
        path = f"{tree.path}/{name}"
        if not os.path.islink(path):
            return os.path.isfile(path)  # and not a nested repository
        ends = (name, target := os.path.realpath(path))
        return not is_inside(target, tree.repo) and not any(CACHES.fullmatch(os.path.basename(end)) for end in ends)

    with Git(tree.path, tree.repo).scratch(f"{tree.path}.index") as git:
        git("read-tree", "--reset", seen)
        new = git.names("ls-files", "--others", "--exclude-standard", *PI_INSTALLS)
        result = git.snapshot(list(filter(is_work, dict.fromkeys([*new, *written]))))
        submodules = re.findall("\x00160000 [^\t]+\t([^\0]+)", "\0" + git("ls-files", "-z", "--stage"))
        others = git.names("ls-files", "--others", "--directory") + [name + "/" for name in submodules]
    changed = {entry: list(zip(range(4), changed_files(f"{tree.path}/{entry}".rstrip("/"), since))) for entry in others}
    few = {entry: [path.removeprefix(tree.path + "/") for _, path in found] for entry, found in changed.items()}
    return result, [name for entry, names in few.items() for name in ([entry] if len(names) > 3 else names)]


def changed_files(path: str, since: float) -> Iterator[str]:
    """The files at or below a path that have changed since a time, outside caches and dependencies."""
    tagged = any(os.path.exists(f"{path}/{tag}") for tag in ("CACHEDIR.TAG", "pyvenv.cfg"))
    if since == NEVER or tagged or os.path.islink(path) or CACHES.fullmatch(os.path.basename(path)):
        return
    if os.path.isdir(path):
        with refusing(f"list {path}", "make it readable"):
            names = os.listdir(path)
        yield from chain.from_iterable(changed_files(f"{path}/{name}", since) for name in names)
    elif os.path.exists(path) and os.lstat(path).st_ctime >= since:
        yield path


def overlook(wave: Wave, lane: Lane, tree: Tree) -> None:
    """Take what has changed in a worktree as nobody's work."""
    git, seen = users_git(tree), survey_folder(tree, read_record(wave, lane).seen, NEVER)[0]
    git.set_refs({ref(wave, lane, "seen"): git.commit(seen)})
    note(wave, lane, seen=seen)


def seal(wave: Wave, lane: Lane, tree: Tree) -> None:
    """Take what has changed in a worktree as the lane's work, and commit that as its result."""
    git, record, written = users_git(tree), read_record(wave, lane), []
    # What the lane set out to write or to add is its work even where git ignores it, unless the user has such a file.
    for name in filter(is_text, read_progress(wave, lane).written):
        path = os.path.realpath(os.path.join(lane.cwd, os.path.expanduser(name.removeprefix("@"))))
        written += [path.removeprefix(tree.path + "/")] if is_inside(path, tree.path) else []
    with suppress(Refusal):  # the lane may have broken its repository
        written += Git(tree.path, tree.path).names("ls-files", "--cached", "--ignored", "--exclude-standard")
    nested = partial(is_nested, tree.path)
    written = [name for name in written if not os.path.lexists(f"{tree.repo}/{name}") and not nested(name)]
    seen, made = survey_folder(tree, record.seen, record.unsealed_since or NEVER, written)
    work, conflicts = git.merge(record.seen, git.line("rev-parse", (record.result or record.start) + "^{tree}"), seen)
    if conflicts:  # with what --prepare wrote, so the lane's file is taken whole
        with git.scratch() as scratch:
            scratch("read-tree", work)
            scratch("--literal-pathspecs", "reset", "-q", seen, "--", *conflicts)
            work = scratch.line("write-tree")
    result = git.commit(work, record.start, f"{wave.slug}/{lane.name}")
    git.set_refs({ref(wave, lane, "result"): result, ref(wave, lane, "seen"): git.commit(seen)})
    if not note(wave, lane, result=result, seen=seen, made=sorted({*record.made, *made})[:1000], unsealed_since=0):
        raise Refusal("cannot write the lane's record; check the disk's space")


def is_nested(root: str, name: str) -> bool:
    """Whether a file is in a repository within a worktree, or in git's own folder."""
    folders = [f"{root}/{name[: slash.start()]}" for slash in re.finditer("/", name)]
    return ".git" in name.split("/") or any(os.path.lexists(f"{folder}/.git") for folder in folders)


def merge_checkout(git: Git, base: str, result: str, name: str = "") -> tuple[str, str, list[str], list[str]]:
    """The checkout's version of what a result changes, the merge of both, its conflicts, and the files both add."""
    fields = git.names("diff-tree", "-r", "--name-status", base, result)
    changes = dict(zip(fields[1::2], fields[::2]))
    paths = {each: f"{git.folder}/{each}" for each in changes}
    direct = (each for each, path in paths.items() if os.path.realpath(os.path.dirname(path)) == os.path.dirname(path))
    present = {each for each in direct if os.path.islink(paths[each]) or os.path.isfile(paths[each])}
    git("read-tree", base)
    for names, flags in ((changes.keys() - present, ["--force-remove"]), (present, ["--add", "--replace"])):
        if names:
            git("update-index", *flags, "-z", "--stdin", feed=sorted(names))
    ours, (old, new) = git.line("write-tree"), git("rev-parse", base + "^{tree}", result + "^{tree}").split()
    return ours, *git.merge(old, ours, new, name), [each for each in present if changes[each] == "A"]


def last_applied(wave: Wave, lane: Lane, tree: Tree, last: str) -> str:
    """The latest commit, up to the given one, whose work is in the checkout: by `apply`, or by any other means."""
    git = users_git(tree)
    base = git.line("merge-base", ref(wave, lane, "base"), last)
    for commit in git("rev-list", "--reverse", f"{base}..{last}").split() if base != last else ():
        with git.scratch() as scratch:
            ours, merged, conflicts, _ = merge_checkout(scratch, base, commit)
        base = commit if merged == ours and not conflicts else base
    return base


def is_unapplied(wave: Wave, lane: Lane, record: Record) -> bool:
    if not lane.tree or not record.result:
        return bool(lane.tree and record.unsealed_since)
    return last_applied(wave, lane, lane.tree, record.result) != record.result


def swap_in(git: Git, ours: str, merged: str) -> list[str]:
    """Turn the checkout's files from one tree's into another's: all, or none if some are in the way. Gives those."""
    import shutil

    fields, stage = git.names("diff-tree", "-r", "--name-status", ours, merged), f"{git.folder}/.pmd-apply"
    changes = dict(zip(fields[1::2], fields[::2]))
    shutil.rmtree(stage, ignore_errors=True)
    with ExitStack() as undo, refusing(f"write {stage}"):
        os.mkdir(stage)
        undo.callback(shutil.rmtree, stage)
        create(f"{stage}/.gitignore", [b"*\n"])
        for side, tree, absent in (("old", ours, "A"), ("new", merged, "D")):
            git("read-tree", tree)
            git(
                "checkout-index",
                f"--prefix={stage}/{side}/",
                "-z",
                "--stdin",
                feed=(n for n in changes if changes[n] != absent),
            )
        # Removals come last, so that a renamed file is never absent, unless a new file needs their place.
        added = [name for name in changes if changes[name] == "A"]
        late = {n for n in changes if changes[n] == "D" and not any(is_inside(n, a) or is_inside(a, n) for a in added)}
        for name in sorted(changes, key=lambda name: (name in late, changes[name] != "D")):
            try:
                swap_file(changes[name], f"{git.folder}/{name}", f"{stage}/old/{name}", f"{stage}/new/{name}", undo)
            except OSError:
                return [name]
        undo.pop_all()
    shutil.rmtree(stage, ignore_errors=True)
    return []


def swap_file(change: str, path: str, old: str, new: str, undo: ExitStack) -> None:
    """Add, modify or delete one file, provided that it is byte for byte what the merge took it for."""
    import shutil

    if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path) or os.path.lexists(path) == (change == "A"):
        raise FileExistsError
    if change != "A" and not os.path.islink(old):
        # A filter may have dropped something of the user's. Line ends that git would convert stay as they are.
        mine, styles = read_own(path), [(b"", b""), (b"\n", b"\r\n"), (b"\r\n", b"\n")]
        if not (fitting := [style for style in styles if read_own(old).replace(*style) == mine]):
            raise FileExistsError
        if change == "M":
            mode, flipped = os.stat(new).st_mode, (os.stat(old).st_mode ^ os.stat(new).st_mode) & 0o111
            replace(new, read_own(new).replace(*fitting[0]), old)
            os.chmod(new, os.stat(path).st_mode & ~flipped | mode & flipped)
    if change in "MT":
        remove(old)
        shutil.copy2(path, old, follow_symlinks=False)
    os.renames(*(path, old) if change == "D" else (new, path))
    undo.callback(os.renames, *(path, old) if change == "A" else (old, path))


def land(wave: Wave, lane: Lane, tree: Tree, result: str, allow_conflicts: bool) -> Json:
    """Merge a result into the checkout, and record that for every lane that shares some of its commits."""
    base = last_applied(wave, lane, tree, result)
    with users_git(tree).scratch() as git:
        ours, merged, conflicts, both_add = merge_checkout(git, base, result, lane.name)
        touched = git.names("diff-tree", "-r", "--name-only", ours, merged)
        tracked = users_git(tree).names("ls-files") if both_add else []
        # Where case does not tell names apart, a file that only changes its case would be taken for two.
        twins = [n for n in both_add if any(t != n and t.casefold() == n.casefold() for t in touched)]
        blocked = sorted({*both_add}.intersection([*touched, *conflicts]).difference(tracked).union(twins))
        if blocked or (conflicts and not allow_conflicts):
            return {"applied": False, "conflicts": sorted({*conflicts, *blocked})} | given({"blocked": blocked or None})
        if unmarked := [name for name in conflicts if name not in touched]:  # binary, so the lane's goes beside it
            git("read-tree", merged)
            theirs = [f"{entry}~{lane.name}" for entry in git.names("ls-tree", result, "--", *unmarked)]
            git("update-index", "-z", "--index-info", feed=theirs)
            merged = git.line("write-tree")
        if blocked := swap_in(git, ours, merged) if merged != ours else []:
            return {"applied": False, "conflicts": blocked, "blocked": blocked}
        for commit in git("rev-list", "--reverse", f"{ref(wave, lane, 'base')}..{result}").split():
            having = set(git("for-each-ref", "--format=%(refname)", "--contains", commit, "refs/pmd").split())
            bases = {name.removesuffix("result") + "base" for name in having if name.endswith("/result")}
            git.set_refs(dict.fromkeys(bases - having, commit))
    return {"applied": True} | given({"conflicts": conflicts or None})


def apply_result(wave: Wave, lane: Lane, tree: Tree, result: str, allow_conflicts: bool) -> Json:
    """Land a result from a process of its own, which sees the work through even if the caller is killed."""

    def work() -> None:
        with suppress(OSError):  # one at a time in a checkout, unless its file system locks only files
            fcntl.flock(os.open(tree.repo, os.O_RDONLY), fcntl.LOCK_EX)
        tell(land(wave, lane, tree, result, allow_conflicts))

    def tell(outcome: Json) -> None:
        with open(writer, "w") as pipe:
            json.dump(outcome, pipe)

    reader, writer = os.pipe()
    pid = fork(work, lambda error: tell({"error": error}), keep=[writer])
    os.close(writer)
    with open(reader, "rb") as pipe:
        outcome = parse_line(pipe.read()) or {"error": "the merge was cut off; run apply again to finish it"}
    os.waitpid(pid, 0)
    return {"applied": False} | outcome


def losses(wave: Wave, lane: Lane, tree: Tree) -> Iterator[str]:
    """What releasing a lane would destroy."""
    record, words = read_record(wave, lane), (wave.slug, lane.name)
    if is_unapplied(wave, lane, record):
        yield f"lane {lane.name} has unapplied work; run {command('apply', *words)}"
    if holds(wave, lane, tree) and record.seen and not record.unsealed_since:
        seen, made = survey_folder(tree, record.seen, record.ended_at or NEVER)
        if seen != record.seen:
            edited = listing(users_git(tree).names("diff-tree", "-r", "--name-only", record.seen, seen))
            yield f"{tree.path} was edited after its lane ended; move out or undo what changed: {edited}"
        if made := sorted(name for name in {*record.made, *made} if os.path.lexists(f"{tree.path}/{name}")):
            yield f"lane {lane.name} made files that no result holds; move them from {tree.path}: {listing(made, 40)}"


def remove_worktree(wave: Wave, lane: Lane, tree: Tree) -> None:
    """Delete a lane's refs, and its folder if it still has the deed."""
    import shutil

    doomed = deed(wave, lane, tree) + ".gone"
    with refusing(f"remove {tree.path}"):
        with suppress(FileNotFoundError):
            os.rename(deed(wave, lane, tree), doomed)
        if os.path.isfile(doomed) and os.path.realpath(tree.path) == tree.path:
            shutil.rmtree(tree.path, ignore_errors=True)
            if os.path.lexists(tree.path):  # it holds read-only folders, as Go's module cache does
                run(["chmod", "-R", "u+rwx", tree.path], dict(os.environ))
                shutil.rmtree(tree.path)
            with suppress(Refusal):  # format 1 had linked worktrees
                users_git(tree)("worktree", "remove", "--force", "--force", tree.path) if tree.starts else None
            for path in (f"{tree.path}.index", f"{tree.path}.index.lock", doomed):
                remove(path)
    with suppress(OSError):  # they hold other lanes' worktrees
        os.rmdir(slot := os.path.dirname(tree.path))
        os.rmdir(os.path.dirname(slot))
    if os.path.lexists(f"{tree.repo}/.git"):  # it may have moved
        names = (ref(wave, lane, kind) for kind in ("base", "result", "seen"))
        users_git(tree)("update-ref", "-z", "--stdin", feed=(f"delete {name}\0" for name in names))


def upgrade_worktrees(folder: str) -> None:
    """Record what format 1 worked out from other waves: a lane's result is the folder as the next lane found it."""
    import shutil

    tenants, commits = [], dict[Sequence[str], str]()
    for slug in wave_slugs(list_folder(folder)):
        with suppress(Refusal, OSError):
            wave = parse_manifest(read_own(f"{folder}/{slug}{MANIFEST}"), folder, slug)
            tenants += [(wave, lane, lane.tree) for lane in wave.lanes if lane.tree and lane.tree.starts]

    def chained(git: Git, starts: Sequence[str]) -> str:
        if starts not in commits:
            commits[starts] = git.commit(starts[-1] + "^{tree}", chained(git, starts[:-1])) if starts[1:] else starts[0]
        return commits[starts]

    for wave, lane, tree in tenants:
        with suppress(Refusal, OSError):  # then it has no result, and collect and release say so
            if (record := read_record(wave, lane)).start:
                continue
            git, depth = users_git(tree), len(tree.starts)
            heir = next((t.starts for _, _, t in tenants if t.path == tree.path and len(t.starts) > depth), None)
            start, result = chained(git, tree.starts), chained(git, (heir or tree.starts)[: depth + 1])
            git.set_refs({ref(wave, lane, "base"): tree.starts[0], ref(wave, lane, "result"): result})
            if not heir:
                shutil.copy2(Git(tree.path, tree.path).path_of("index"), f"{tree.path}.index")
                replace(deed(wave, lane, tree), b"", wave.path(lane, DRAFT))
            unsealed = {"seen": git.line("rev-parse", start + "^{tree}"), "unsealed_since": record.started_at or 1}
            note(wave, lane, start=start, **{"result": result} if heir else unsealed)


def has_result(wave: Wave, lane: Lane, tree: Tree) -> Record:
    """The record of an ended lane, once its result is sealed. That is tried again if it failed at the time."""
    if tree.starts and not read_record(wave, lane).start:
        upgrade_worktrees(wave.folder)
    record = read_record(wave, lane)
    if (record.unsealed_since and not holds(wave, lane, tree)) or not record.start:
        raise Refusal(f"lane {lane.name} has no result, and its worktree {tree.path} is gone")
    if record.unsealed_since:
        try:
            seal(wave, lane, tree)
        except Refusal as refusal:
            remedy = f"mend that, and run {command('collect', wave.slug, lane.name)}"
            raise Refusal(f"the result of lane {lane.name} cannot be sealed ({refusal}); {remedy}") from refusal
    return read_record(wave, lane)


# ==== Supervisor ======================================================================================================

TICK = 0.1  # how often the supervisor looks at the wall clock and for a kill request
LINGER = 3  # how long pi may take to exit by itself once it has settled
SNAPSHOT_GAP = 10  # between the tool_execution_update lines that are kept
LONGEST_SEAL = 300  # for which neither the deadline nor a kill interrupts the sealing of a result
LONGEST_REFRESH = 16  # of a login: ending pi meanwhile would lose the new token
MAX_LOG = 1 << 20  # bytes of stderr, or of a command's output, beyond which only the end is kept
HEAD_START = 0.03  # for the caller to take in a dispatch's result before booting lanes fill every core
# A booting pi waits only 0.2 s for the locks on its settings, which a starved pi can hold for longer.
BOOTS_AT_ONCE = 4 * (os.cpu_count() or 1)
MOST_STANDBYS = 4  # pis that are booted ahead of their turn
LOCKED_OUT = rb"settings\.json: Lock file is already being held|code: 'ELOCKED'"
REBOOT_PAUSES = (0, 0.25, 0.5, 1, 2, 4, 8)  # together they outlast a stale lock, which pi breaks after 10 s
# A spawned pi waits here for a line, and so has its pid before it has its turn to boot.
GATE = ("sh", "-c", 'read -r _ && exec "$@"', "sh")


def login_lock() -> str:
    return os.path.realpath(f"{agent_dir()}/auth.json") + ".lock"


def is_spent(wave: Wave) -> bool:
    """Whether the costs that the guards have entered use up the budget."""
    costs = re.findall(rb"-?\d[\d.]*(?:e-?\d+)?", read_own(wave.file(SPENT))) if wave.budget else []
    return sum(map(float, costs)) >= (wave.budget or NEVER)


def lane_environment(wave: Wave, lane: Lane) -> Json:
    """The caller's environment, in which every way into the checkout leads to the lane's worktree instead."""
    own = {MARKER: wave.mark(lane), **dict.fromkeys(CHILD_FLAGS, "1"), "PWD": lane.cwd}
    own |= {"PI_CODING_AGENT_DIR": agent_dir()} if os.environ.get("PI_CODING_AGENT_DIR") else {}
    if not (tree := lane.tree):
        return dict(os.environ) | own
    import glob

    moves = {tree.repo: tree.path}
    for venv in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        editables = glob.glob(
            f"{glob.escape(venv)}/lib/*/site-packages/*.pth"
        )  # wherever it is, it imports the checkout
        if not is_inside(venv, tree.repo) and any(
            os.fsencode(tree.repo) in read_own(os.path.realpath(p)) for p in editables
        ):
            moves[os.path.realpath(venv)] = f"{tree.path}/.venv"

    def move(entry: str) -> str:
        real = os.path.realpath(entry) if entry.startswith("/") else ""
        moved = (new + real.removeprefix(old) for old, new in moves.items() if is_inside(real, old))
        return next(moved, entry.replace(tree.repo + "/", tree.path + "/"))

    names = [name for name in os.environ if name not in GIT_POINTERS]
    moved = {name: ":".join(map(move, os.environ[name].split(":"))) for name in names if not name.startswith("PI_")}
    if (node := which("node")) and move(os.path.dirname(node)) != os.path.dirname(node):  # pi needs it, and only it
        with suppress(FileExistsError):
            os.makedirs(links := f"{tree.path}/.git/pmd-bin")
            os.symlink(node, f"{links}/node")
        moved["PATH"] = f"{links}:{moved['PATH']}"
    return {name: os.environ[name] for name in names} | moved | own


def pi_argv(wave: Wave, lane: Lane) -> list[str]:
    argv = [wave.pi_bin, "--mode", "json", "--session", wave.path(lane, SESSION), "-ns", "-e", wave.file(GUARD_FILE)]
    argv += ["--tools", lane.tools] if lane.tools else ["--no-tools"]
    argv += ["--model", lane.model] if lane.model else []
    argv += ["--thinking", lane.thinking] if lane.thinking else []
    argv += ["-ne"] * lane.no_extensions + ["--no-mcp"] * (not lane.mcp)
    argv += [] if lane.trusted is None else ["--approve" if lane.trusted else "--no-approve"]
    if lane.tree and lane.trusted and not lane.no_extensions:
        # The project's settings may name extensions by a path that leads nowhere from the worktree.
        settings = parse_line(read_own(os.path.realpath(f"{lane.origin}/.pi/settings.json")).lstrip(b"\xef\xbb\xbf"))
        lists = [entries for key in ("extensions", "packages") if isinstance(entries := settings.get(key), list)]
        for entry in filter(is_text, (text_at(entry, "source") or entry for entry in chain(*lists))):
            theirs, ours = (os.path.normpath(os.path.join(folder, ".pi", entry)) for folder in (lane.origin, lane.cwd))
            argv += ["-e", theirs] if os.path.exists(theirs) and not os.path.exists(ours) else []
    return [*argv, "@" + wave.path(lane, BRIEF)]


def guard_settings(wave: Wave, lane: Lane) -> Json:
    instructions, outer_rules = [UNATTENDED, ROLE_INSTRUCTIONS.get(lane.role or "")], []
    if tree := lane.tree:
        instructions.append(APART.format(path=tree.path, repo=tree.repo))
        for folder in (tree.repo[: slash.start()] for slash in re.finditer("/", tree.repo)):
            outer_rules += [path for name in RULE_FILES if os.path.isfile(path := f"{folder}/{name}")][:1]
    return to_json(lane._replace(prepare=None, check=None)) | {
        "tools": [(tool, tool_pattern(tool)) for tool in split_tools(lane.tools)],
        "tree": tree and to_json(tree),
        "instructions": " ".join(filter(None, instructions)),
        "outerRules": outer_rules,
        "grace": lane.checkpoint_grace_sec * 1000,
        "budget": wave.budget,
        "killGraceMs": wave.kill_grace_ms,
        "supervisor": os.getpid(),
        "request": CHECKPOINT_REQUEST,
        "blocked": BLOCKED,
        "agentDir": agent_dir(),
        "loginLock": login_lock(),
        "err": wave.path(lane, ERR),
        "record": wave.path(lane, RECORD),
        "spent": wave.file(SPENT),
    }


class Relay:
    """Copies pi's events to disk and into a Progress, thinning a chatty tool's snapshots."""

    def __init__(self, path: str) -> None:
        self.file = open(open_own(path, os.O_WRONLY | os.O_APPEND), "ab")  # noqa: SIM115
        self.scanner, self.progress = Scanner(), Progress()
        self.held = b""  # the start of a line that is still too short to judge
        self.keeping: bool | None = None  # for the line in progress
        self.next_snapshot = 0.0

    def feed(self, chunk: bytes) -> None:
        kept, pieces, self.held = [], io.BytesIO(self.held + chunk), b""
        for piece in pieces:
            if self.keeping is None and TOOL_UPDATE.startswith(piece):
                self.held = piece
                break
            if self.keeping is None:
                self.keeping = not piece.startswith(TOOL_UPDATE) or time.monotonic() >= self.next_snapshot
                if self.keeping and piece.startswith(TOOL_UPDATE):
                    self.next_snapshot = time.monotonic() + SNAPSHOT_GAP
            kept += [piece] if self.keeping else []
            self.keeping = None if piece.endswith(b"\n") else self.keeping
        self.file.write(block := b"".join(kept))
        self.file.flush()
        for event in self.scanner.events([block]):
            self.progress.absorb(event)


class Stopped(Exception):
    """The rest of a lane's steps are not to run."""


class Supervisor:
    """The life of one lane, in a fork of the dispatcher. Each step is one child process, which `finish` watches."""

    def __init__(self, wave: Wave, lane: Lane, tether: int | None) -> None:
        self.wave, self.lane, self.tether = wave, lane, tether  # the pid of a dispatcher whose end cancels the lane
        self.note, self.path = partial(note, wave, lane), partial(wave.path, lane)
        self.turns, self.relay = Turns(wave, wave.lanes.index(lane) + 1), Relay(self.path(EVENTS))
        self.progress, self.jobs = self.relay.progress, wave.jobs or MAX_LANES
        self.step, self.stop, self.deadline = "turn", "", time.time() + lane.deadline_sec
        self.child = self.code = 0
        self.pipes: dict[str, int] = {}  # pi's stdout, and both ends of its stdin
        self.cancelled = self.reaps_all = self.has_turn = False
        self.wakeup, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "cancelled", True))

    def run(self, ready: int, head_start: float) -> None:
        wave, lane, is_plain = self.wave, self.lane, not (self.lane.tree or self.lane.prepare)
        with self.stopping():
            for queue in (STANDBY, WORK, BOOT) if is_plain else (STANDBY, WORK):
                self.turns.join(queue)
            if is_plain and self.turns.place <= self.jobs:
                self.spawn_pi()
        os.close(ready)
        with self.stopping():
            self.await_turn(STANDBY, self.jobs + min(self.jobs, MOST_STANDBYS))
            time.sleep(head_start)
            self.reaps_all = become_subreaper()
            if not is_plain:
                self.await_turn(WORK, self.jobs)
                # A continuation that has its source's folder starts with whatever was edited there since.
                self.call("worktree", seal if lane.tree and holds(wave, lane, lane.tree) else make_worktree)
            if lane.prepare:
                self.run_command("prepare", lane.prepare)
                self.call("seal", overlook)
            with self.stopping():
                self.run_pi()
            self.call("seal", seal)
            if lane.check and self.progress.answered and not self.progress.limit:
                self.run_command("check", lane.check, read_progress(wave, lane, verbatim=True).answer)
                self.note(checked=True)
        leftovers = self.sweep()
        with self.stopping():
            if self.step in ("prepare", "check"):
                self.call("seal", overlook)
        close_lane(wave, lane, self.progress, leftovers)

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Steps that may be cut short. No child outlives them then."""
        try:
            yield
        except (Stopped, OSError, Refusal) as error:
            if not isinstance(error, Stopped):
                self.stop = self.stop or "fault"
                self.note(fault=str(error))
            self.finish()

    def await_turn(self, queue: int, slots: int) -> None:
        """Wait in line and then for a slot. The deadline stands still meanwhile."""
        left, self.deadline, patience = self.deadline - time.time(), NEVER, max(TICK, len(self.wave.lanes) / 500)
        self.begin("turn")
        self.turns.join(queue)
        while not within(patience, lambda: self.turns.await_front(queue)):
            self.tick(0.001)
            self.insist()
        while not self.turns.take_slot(queue, min(slots, len(self.wave.lanes))):
            self.tick(0.02 + slots / 5000)
            self.insist()
        self.deadline, self.has_turn = time.time() + left, self.has_turn or queue == WORK
        if is_spent(self.wave):
            self.halt("budget")

    def reason_to_stop(self) -> str:
        cancelled = self.cancelled or self.tether not in (None, os.getppid()) or os.path.lexists(self.path(KILL))
        deleted = not os.fstat(self.turns.descriptor).st_nlink
        return self.stop or ("killed" if cancelled or deleted else "deadline" if time.time() >= self.deadline else "")

    def halt(self, reason: str, **facts: object) -> NoReturn:
        self.stop = reason
        self.note(stop=reason, **facts)
        raise Stopped

    def insist(self) -> None:
        if reason := self.reason_to_stop():
            self.halt(reason)

    def begin(self, step: str, **facts: object) -> None:
        """Record the start of a step. Only a seal goes ahead when the lane must stop."""
        if step != "seal":
            self.insist()
        facts |= {} if self.deadline == NEVER else {"started_at": self.deadline - self.lane.deadline_sec}
        if not (step == self.step == "turn" or self.note(step=step, step_at=time.time(), **facts)):
            self.halt("fault", fault="cannot write the lane's record")
        self.step = step

    def spawn(self, words: Sequence[str], log: str, env: Json, **streams: Any) -> None:
        """Start a shell: bash if there is one, since dash drops the variables whose names it cannot spell."""
        import subprocess

        with open(open_own(self.path(log), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC), "ab") as file:
            options: Json = {"stdout": file, "stderr": file, "env": lane_environment(self.wave, self.lane) | env}
            options |= {"executable": which("bash") or "/bin/sh", "cwd": self.lane.cwd, **streams}
            self.process = subprocess.Popen(words, start_new_session=True, **options)
        self.child = self.process.pid

    def spawn_pi(self) -> None:
        (stdin, feed), (output, stdout) = os.pipe(), os.pipe()
        self.pipes = {"stdin": stdin, "feed": feed, "output": output}
        settings = {"PMD_GUARD": json.dumps(guard_settings(self.wave, self.lane))}
        # pi holds this lock for as long as it lives, which shows in any PID namespace and without ps.
        with open(self.path(BRIEF), "r+b", opener=open_own) as witness, open(stdout, "wb"):
            within(TICK, lambda: fcntl.flock(witness, fcntl.LOCK_EX))
            argv = [*GATE, *pi_argv(self.wave, self.lane)]
            self.spawn(argv, ERR, settings, stdin=stdin, stdout=stdout, pass_fds=[witness.fileno()])
        if not self.note(pid=self.child, lstart=""):
            self.halt("fault", fault="cannot write the lane's record")

    def run_pi(self) -> None:
        """Boot pi, and give it its turn: once it has booted, it does nothing until its stdin is closed."""
        progress, history = self.progress, os.path.getsize(self.path(SESSION))
        for pause in REBOOT_PAUSES:
            retry_at = time.monotonic() + pause
            while time.monotonic() < retry_at and not self.reason_to_stop():
                self.tick(TICK)
            self.await_turn(BOOT, min(BOOTS_AT_ONCE, self.jobs))
            if not self.pipes:
                self.spawn_pi()
            os.write(self.pipes["feed"], b"\n\n")  # one line opens the gate, and pi reads the other when it has booted
            self.pipes["probe"] = self.pipes.pop("stdin")
            self.note(lstart=start_time(self.process.pid))
            if not self.has_turn:
                self.await_turn(WORK, self.jobs)
            self.begin("pi", unsealed_since=time.time() * bool(self.lane.tree))
            os.close(self.pipes.pop("feed"))
            self.finish()
            self.note(code=self.code)
            if self.stop or progress.briefed or progress.turns or not re.search(LOCKED_OUT, read_own(self.path(ERR))):
                return
            os.truncate(self.path(SESSION), history)  # pi would resume it with the model of the boot that failed
            progress.started, progress.guard = False, {}
        self.halt("fault", fault=f"pi's settings stay locked; remove the *.json.lock folder in {agent_dir()} or .pi")

    def run_command(self, step: str, line: str, feed: str = "") -> None:
        self.begin(step)
        create(self.path(DRAFT), [feed.encode(errors="replace")])
        with open(self.path(DRAFT), "rb") as stdin:
            remove(self.path(DRAFT))
            self.spawn(["bash", "-c", line], OUTPUT, {}, stdin=stdin)
        self.finish()
        if self.code or self.stop:
            output = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", read_own(self.path(OUTPUT), -4000).decode(errors="replace"))
            self.halt(self.stop or step, fault=f"exited with {self.code}", output=output)

    def call(self, step: str, action: Callable[[Wave, Lane, Tree], None]) -> None:
        """Work on the worktree, if there is one, in a fork, so that it can be ended like any other step."""
        if self.lane.tree:
            self.begin(step)
            os.environ[MARKER] = self.wave.mark(self.lane)
            self.child = fork(partial(action, self.wave, self.lane, self.lane.tree), lambda why: self.note(fault=why))
            self.finish(shield=LONGEST_SEAL if step == "seal" else 0)
            if self.code:
                self.halt(self.stop or "fault")

    def finish(self, shield: float = 0) -> None:
        """Wait for the child. If the lane must stop, it gets one SIGTERM, and SIGKILL after the grace."""
        send, kill_at, linger_until = os.kill if self.pipes else os.killpg, NEVER, NEVER
        shielded_until = time.monotonic() + shield
        while self.child:
            now, reason = time.monotonic(), self.reason_to_stop()
            idle = self.step == "pi" and (self.progress.guard.get("refused") or self.progress.doing == "shutting down")
            linger_until = min(linger_until, now + LINGER) if idle else NEVER
            with suppress(ProcessLookupError, PermissionError):  # it is our own unreaped child, so no other's pid
                if kill_at == NEVER and now >= shielded_until and (reason or now >= linger_until):
                    kill_at, self.stop = now + self.wave.kill_grace_ms / 1000, reason
                    self.note(stop=reason)
                    send(self.child, signal.SIGTERM)
                elif now >= kill_at and now >= kill_at + LONGEST_REFRESH * os.path.exists(login_lock()):
                    send(self.child, signal.SIGKILL)
            self.tick(TICK)
        for _ in range(64):  # all that a pipe can hold; a leftover might write to it for ever
            if not self.tick(0):
                break
        while self.pipes:
            os.close(self.pipes.popitem()[1])

    def tick(self, seconds: float) -> bool:
        """Sleep until the child speaks or dies, do the chores, and say whether it did."""
        sources = select.select([self.wakeup, *filter(None, [self.pipes.get("output")])], [], [], seconds)[0]
        for source in sources:
            chunk = os.read(source, 1 << 16)
            if source == self.wakeup:
                self.reap()
            elif not chunk:
                os.close(self.pipes.pop("output"))
            elif self.stop != "fault" and (fault := self.copy_events(chunk)):
                self.stop = "fault"
                self.note(stop="fault", fault=fault)
        probe = self.pipes.get("probe")
        if probe and (self.progress.started or not self.child or not select.select([probe], [], [], 0)[0]):
            os.close(self.pipes.pop("probe"))
            self.turns.leave(BOOT)
        with suppress(OSError):
            if os.path.getsize(log := self.path(OUTPUT if self.step in ("prepare", "check") else ERR)) > MAX_LOG:
                tail = read_own(log, -BLOCK)
                with open(log, "wb", opener=open_own) as file:
                    file.write(tail)
        return bool(sources)

    def copy_events(self, chunk: bytes) -> str:
        """Take in some of pi's output, and say why the lane cannot go on, if so."""
        try:
            self.relay.feed(chunk)
        except OSError as error:
            return f"cannot write the lane's events: {error.strerror}"
        limited = self.lane.max_turns or self.lane.max_cost or self.lane.tree or self.wave.budget
        unguarded = limited and self.progress.briefed and not self.progress.guard
        return "pi started without pmd's guard, so its limits would not hold" if unguarded else ""

    def reap(self) -> bool:
        """Collect the children that have died, and say whether any remain."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.child:
                    self.child, self.code = 0, os.waitstatus_to_exitcode(ended[1])
            return True
        return False

    def sweep(self) -> int:
        spared = self.lane.keep_background and self.progress.answered and not (self.stop or self.progress.limit)
        if spared or (self.reaps_all and not self.reap()):  # a subreaper without children has no descendants
            return 0
        return sweep(self.wave, self.lane, self.wave.kill_grace_ms / 1000, lambda: os.getpid() * self.reaps_all)


def close_lane(wave: Wave, lane: Lane, progress: Progress, leftovers: int) -> None:
    """Leave the lane's bill for the host extension, record the end, and retire the lock, which the caller holds."""
    usage, (provider, _, model) = progress.usage, progress.model.partition("/")
    cost = dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0) | {"total": usage.cost}
    bill = {"kind": "subagent", "provider": provider, "model": model, "note": f"{wave.slug}/{lane.name}"}
    if any(usage) and re.fullmatch(r"[\w-]+", wave.owner.session_id or ""):
        with suppress(Refusal):  # only the host extension makes that folder
            data = json.dumps(bill | {"usage": to_json(usage) | {"totalTokens": sum(usage[:4]), "cost": cost}})
            create(f"{state_dir()}/bills/{wave.owner.session_id}.{wave.mark(lane)}", [data.encode()])
    note(wave, lane, leftovers=leftovers, ended_at=time.time())
    if wave.owner.pid_space in ("", pid_space()):  # or its processes were out of sight, and are still to be swept
        with suppress(Refusal):
            remove(wave.path(lane, LOCK))


def start_lanes(wave: Wave, staying: bool, tether: int | None) -> int:
    """Fork the supervisors, and wait until each is in line. They go on when the descriptor given here is closed."""
    import gc
    import subprocess  # noqa: F401 - imported once here, and not in each fork

    def supervise(lane: Lane) -> None:
        lock = open_own(wave.path(lane, LOCK), os.O_RDWR)
        fcntl.flock(lock, fcntl.LOCK_EX)
        crowded = len(wave.lanes) >= (os.cpu_count() or 1) and not staying
        Supervisor(wave, lane, tether).run(ready, HEAD_START * crowded)
        os.close(lock)  # waiters wake now, and not after this process has been torn down

    def blame(lane: Lane, fault: str) -> None:
        note(wave, lane, fault=fault)

    (confirmed, ready), turns = os.pipe(), Turns(wave, 0)
    turns.join(STANDBY)
    gc.freeze()  # or the collector would write to, and so copy, the pages that the forks share
    for lane in wave.lanes:
        try:
            fork(partial(supervise, lane), partial(blame, lane), keep=[ready])
        except OSError as error:
            blame(lane, f"cannot fork: {error.strerror}")
    os.close(ready)
    os.read(confirmed, 1)  # returns when every supervisor has closed its copy of `ready`
    return turns.descriptor


def pi_lives(wave: Wave, lane: Lane, record: Record) -> bool:
    return is_locked(wave.path(lane, BRIEF)) or bool(record.lstart and start_time(record.pid or 0) == record.lstart)


def liveness(wave: Wave, lane: Lane) -> tuple[Record, bool]:
    held = is_locked(wave.path(lane, LOCK))
    record = read_record(wave, lane)
    if held or record.ended_at:
        return record, not record.ended_at
    if not is_local(wave):  # that host's locks may not show here, so its deadline must speak for a lane
        return record, time.time() < (record.started_at or wave.owner.started_at) + lane.deadline_sec + 60
    return record, pi_lives(wave, lane, record)


def adopt(wave: Wave, lane: Lane) -> None:
    """Take the last steps for a supervisor that died. Its pi ends by itself, unless it is stuck."""
    record, grace = read_record(wave, lane), wave.kill_grace_ms / 1000
    if not record.ended_at and not record.stop and os.path.lexists(wave.path(lane, KILL)):
        note(wave, lane, stop="killed" * pi_lives(wave, lane, record))

    def pi() -> int | None:  # a forged record cannot hold the lock
        return (
            record.pid if is_locked(wave.path(lane, BRIEF)) and start_time(record.pid or 0) == record.lstart else None
        )

    # The guard sends pi its one SIGTERM, though not in format 1.
    leftovers = sweep(wave, lane, grace + LONGEST_REFRESH * os.path.exists(login_lock()), pi, record.pid)
    if is_locked(wave.path(lane, BRIEF), patience=grace + 1):
        return  # it is out of our sight, so its end is not ours to record
    if lane.tree and record.step and record.unsealed_since:
        with suppress(Refusal):  # collect tries again, and says why not
            seal(wave, lane, lane.tree)
    close_lane(wave, lane, Progress() if record.ended_at else read_progress(wave, lane), leftovers)


class Follower:
    """Derives one lane's status again and again, reading only what is new."""

    def __init__(self, wave: Wave, lane: Lane, verbatim: bool = False, offset: int = 0) -> None:
        self.wave, self.lane, self.offset = wave, lane, offset
        self.scanner, self.progress = Scanner(verbatim), Progress()
        self.listener: Callable[[Json], None] = lambda _: None
        self.adopted = False

    def status(self) -> Status:
        wave, lane, now = self.wave, self.lane, time.time()
        with refusing(f"read {wave.path(lane, '.*')}", "they must be plain files of yours"):
            record, alive = liveness(wave, lane)  # first: a lane that was dead by then has written all of its events
            self.catch_up()
            err_tail, age = read_own(wave.path(lane, ERR), -1000).decode(errors="replace").strip(), None
            with suppress(FileNotFoundError):
                age = round(max(0, now - os.path.getmtime(wave.path(lane, EVENTS))), 1) if self.offset else None
        return derive(Status(lane, self.progress, record, alive, err_tail, age, now))

    def catch_up(self) -> None:
        def blocks() -> Iterator[bytes]:
            for block in read_blocks(self.wave.path(self.lane, EVENTS), self.offset):
                self.offset += len(block)
                yield block

        for event in self.scanner.events(blocks()):
            self.progress.absorb(event)
            self.listener(event)

    def is_over(self, patience: float = 0) -> bool:
        """Whether the lane has ended and has been swept. If its supervisor is gone, this starts a stand-in, once."""
        wave, lane, path = self.wave, self.lane, self.wave.path(self.lane, LOCK)
        if is_locked(path, patience):
            return False
        if not self.adopted and is_local(wave):
            with suppress(OSError), open(path, "r+b", opener=open_own) as lock:
                self.adopted = within(TICK, lambda: fcntl.flock(lock, fcntl.LOCK_EX))
                if self.adopted and os.fstat(lock.fileno()).st_nlink:
                    fork(lambda: adopt(wave, lane), lambda _: None, keep=[lock.fileno()])
                return False
        if alive := os.path.lexists(path) and liveness(wave, lane)[1]:
            time.sleep(patience)
        return not alive


def ticks(followers: Sequence[Follower], seconds: float, interval: float, needed: int = MAX_LANES) -> Iterator[None]:
    """Yield now and every interval, until time is up or the needed lanes, or all, have ended."""
    end, next_tick, pending = time.monotonic() + seconds, 0.0, list(followers)
    spare = max(0, len(followers) - needed)
    while len(pending := [each for each in pending if not each.is_over()]) > spare and (now := time.monotonic()) < end:
        if now >= next_tick:
            next_tick = now + interval
            yield
        # Sleeping on one lock takes no thread and one descriptor. If any lane will do, the others are looked at often.
        pause = 0.02 + len(pending) / 2000 if spare and len(pending) > 1 else 1
        pending[0].is_over(max(0.001, min(pause, next_tick - now, end - now)))


def await_sweep(followers: Sequence[Follower]) -> None:
    """Wait for lanes that have ended or were told to, for as long as that can take."""
    patience = max((each.wave.kill_grace_ms for each in followers), default=0) / 500 + LONGEST_REFRESH + 10
    deque(ticks(followers, patience, patience), maxlen=0)


def await_unsupervised(followers: Sequence[Follower]) -> None:
    """Wait for the sweep of the lanes that have ended or have lost their supervisor."""
    locks = [(each, each.wave.path(each.lane, LOCK)) for each in followers if is_local(each.wave)]
    await_sweep([each for each, lock in locks if not is_locked(lock) or read_record(each.wave, each.lane).ended_at])


# ==== Dispatching =====================================================================================================

MAX_BRIEFS = 100 * 2**20  # characters in all of a wave's briefs


class Order(NamedTuple):
    """A lane, with what it takes to start it."""

    lane: Lane
    brief: str
    history: str | None = None  # a session file
    source: tuple[Wave, Lane] | None = None  # the lane whose worktree it carries on
    notice: str = ""


def warn(*messages: str) -> None:
    with suppress(OSError):
        write(sys.stderr, "".join(f"pmd: {message}\n" for message in messages if message))


def write(stream: TextIO, text: str) -> None:
    stream.write(printable(text))
    stream.flush()


def read_brief(entry: Json) -> str:
    if ("brief" in entry) == ("briefPath" in entry):
        raise Refusal("give exactly one of brief and briefPath")
    if "briefPath" in entry:
        text = read_input(entry["briefPath"])
    else:
        text = decode_input(entry["brief"].encode(errors="surrogatepass"), "the brief")
        path_like = r"(?i)@|(\.{0,2}|~)/\S+|[^\s:]+\.(md|markdown|txt|rst)"
        if len(text) < 4096 and (re.fullmatch(path_like, text) or os.path.isfile(text)):
            raise Refusal(f"the brief {text!r} is a path; write @{text.lstrip('@') or 'FILE'} (in a spec: briefPath)")
    if not text.strip():
        raise Refusal("the brief is blank; say what the lane should do")
    return "\n" + text if text.startswith(("GIF8", "RIFF")) else text  # or pi would take it for an image


@cache
def source_wave(folder: str, slug: str) -> Wave:
    with open_wave(home_of(slug, folder), slug) as wave:
        return wave


def find_history(source: str, folder: str) -> tuple[str, tuple[Wave, Lane] | None]:
    """The session file behind --from, and its lane."""
    path, origin = os.path.realpath(os.path.expanduser(source)), None
    running = is_locked(path.removesuffix(SESSION) + LOCK)
    if re.fullmatch(f"{KEBAB}/{KEBAB}", source) and not os.path.isfile(path):
        wave = source_wave(folder, source.split("/")[0])
        origin = wave, select_lanes(wave, source.split("/")[1:])[0]
        await_unsupervised([Follower(*origin)])
        path, running = wave.path(origin[1], SESSION), liveness(*origin)[1]
    if running:
        raise Refusal(f"--from {source} is still running; wait for it, or kill it first")
    remedy = "--from takes WAVE/LANE or a pi session file"
    with refusing(f"read {path}", remedy), open(path, "rb", opener=open_own) as file:
        if parse_line(file.readline(BLOCK)).get("type") != "session":
            raise Refusal(f"{path} holds no session; {remedy}")
    return path, origin


def copy_history(path: str, cwd: str) -> Iterator[bytes]:
    """A session, to run in another folder. It keeps its id, which is the key of the provider's prompt cache."""
    with open(path, "rb") as file:
        yield (block := json.dumps(parse_line(file.readline()) | {"cwd": cwd}).encode() + b"\n")
        while more := file.read(BLOCK):
            yield (block := more)
    yield b"" if block.endswith(b"\n") else b"\n"


def decide_trust(lane: Lane) -> bool | None:
    """What to tell pi of the project's setup. It reads that only from its own folder, and drops it without a word."""
    folder = lane.origin
    homes = [each for each in upward(folder) if any(os.path.exists(f"{each}/{name}") for name in PI_SETUP)]
    if not homes:
        return lane.approve
    word, _, parent = os.environ.get("PMD_TRUST", "").partition(":")  # from the host extension
    home = parent if parent in homes and word == "yes" and lane.approve is None else homes[0]
    told = lane.approve if lane.approve is not None or parent not in (folder, home) else word == "yes"
    decision = told
    if told is None:
        saved, default = (read_json(f"{agent_dir()}/{name}.json") for name in ("trust", "settings"))
        above = (dig(saved, home[: slash.start()] or "/") for slash in reversed(list(re.finditer("/|$", home))))
        usual = {"always": True, "never": False}.get(text_at(default, "defaultProjectTrust"))
        decision = next((each for each in above if isinstance(each, bool)), usual)
    if decision is not False and home != folder:
        flags = shlex.join(["--cwd", home, *["--approve"] * (not decision)])
        remedy = f"give {flags} to run with it, or --no-approve to run without"
        raise Refusal(f"pi would not load the setup in {home}/.pi from {folder}; {remedy}")
    if decision is None:
        remedy = "give --approve to run with it, or --no-approve to run without"
        raise Refusal(f"you have not told pi whether to trust the setup in {home}/.pi; {remedy}")
    return decision if told is not None or lane.tree else None  # pi knows a saved decision, but not for a worktree


def plan_order(entry: Json, wave: Wave, config: Config) -> Order:
    faults, brief, history, source = Faults(), "", None, None
    with faults.gather():
        check("its name", entry.get("name", ""), SLUG)
    with faults.gather():
        brief = read_brief(entry)
    with faults.gather():
        history, source = find_history(entry["from"], config.work_dir) if "from" in entry else (None, None)
    had = split_tools(source[1].tools) if source else []
    if source:  # its role and its model are part of the prompt that the provider has cached
        before, model = source[1], source[1].proven_model and "model" not in entry
        entry = (
            given({"cwd": before.cwd, "role": before.role})
            | ({"model": before.model, "provenModel": True} if model else {})
            | entry
        )
    with faults.gather():
        lane = plan_lane({"name": ""} | entry, config, dict(os.environ))
        lane = lane._replace(cwd=os.path.realpath(os.path.expanduser(lane.cwd)))
        faults.extend(lane_faults(lane))
        tree = source and source[1].tree
        source = source if tree and is_inside(lane.cwd, tree.path) else None
        if not source and not os.path.isdir(lane.cwd):
            raise Refusal(f"{lane.cwd} is not a folder; give one with --cwd")
        if source or lane.worktree:
            repo, prefix = (tree.repo, lane.cwd.removeprefix(tree.path)) if tree and source else locate(lane.cwd)
            if is_inside(config.worktree_dir, repo):
                raise Refusal(
                    f"{config.worktree_dir} is inside the repository; set worktreeDir in {agent_dir()}/{CONFIG_FILE}"
                )
            path = f"{config.worktree_dir}/{wave.slug}-{wave.id}/{lane.name}/{os.path.basename(repo) or 'root'}"
            lane = lane._replace(tree=Tree(repo, path), cwd=os.path.normpath(f"{path}/{prefix}"))
        lane = lane._replace(trusted=decide_trust(lane))
    faults.refuse()
    lost = [tool for tool in had if tool not in split_tools(lane.tools)]
    return Order(
        lane, brief, history, source, f"{lane.from_} also had the tools {','.join(lost)}; see --tools" * bool(lost)
    )


def free_name(slug: str, folder: str) -> str:
    stem, names = re.sub(r"-\d{1,3}$", "", slug)[:58].rstrip("-"), list_folder(folder)
    candidates = (f"{stem}-{number}" for number in range(2, 10**5))
    return next(each for each in candidates if not any(name.startswith((each + "-", each + ".")) for name in names))


def clashes(wave: Wave) -> Iterator[str]:
    for name, times in Counter(lane.name for lane in wave.lanes).items():
        if times > 1:
            yield f"lane {name} is given twice; rename one"
    paths = [wave.path(lane, suffix) for lane in wave.lanes for suffix in (*LANE_FILES, ARTIFACT, PATCH)]
    if os.path.lexists(wave.file(MANIFEST)):
        yield f"wave {wave.slug} is in use; choose a free name, such as {free_name(wave.slug, wave.folder)}"
    elif taken := list(filter(os.path.lexists, [*map(wave.file, WAVE_FILES), *paths])):
        yield f"{listing(taken, 3)} would be overwritten; rename the wave or lane, or move them"


def plan_wave(spec: Json, config: Config, faults: Faults) -> tuple[Wave, list[Order]]:
    """Check everything, and create nothing."""
    slug, entries, pi_bin, orders = spec.get("wave", ""), spec["lanes"], which(config.pi_bin), list[Order]()
    if flag := next(filter(os.environ.get, CHILD_FLAGS), None):
        raise Refusal(f"a lane cannot start lanes ({flag} is set); do the work yourself")
    if len(entries) > MAX_LANES:
        raise Refusal(f"a wave has at most {MAX_LANES:,} lanes, not {len(entries):,}; split the work into several")
    if sum(entry.get("briefPath") == "-" for entry in entries) > 1:
        raise Refusal(*faults, "only one brief can come from stdin; give the others as @file")
    with faults.gather():
        check("the wave's name", slug, SLUG)
    if not entries:
        faults.append("the wave has no lanes; give at least one NAME=BRIEF")
    if not pi_bin:
        faults.append(
            f"{config.pi_bin} is not on PATH or is not executable; install pi, or give its path with --pi-bin"
        )
    pace: Json = {"jobs": spec.get("jobs"), "budget": spec.get("budget")}
    wave = Wave(
        slug, config.work_dir, os.urandom(8).hex(), find_owner(), pi_bin or "", config.kill_grace_ms, (), **pace
    )
    lanes_with, room = dict[str, list[str]](), MAX_BRIEFS
    for entry in entries:
        try:
            orders.append(plan_order(given(entry), wave, config))
        except Refusal as refusal:
            for fault in refusal.args:
                lanes_with.setdefault(fault, []).append(entry.get("name", ""))
        if orders and (room := room - len(orders[-1].brief)) < 0:
            raise Refusal("the briefs are over 100 MB in all; let the lanes read the bulk from files")
    faults += (f"lane {listing(names, 3)}: {fault}" for fault, names in lanes_with.items())
    wave = wave._replace(lanes=tuple(order.lane for order in orders))
    faults += clashes(wave) if SLUG.accepts(slug) else ()
    faults.refuse()
    powerful = config.pi_bin != "pi" or any(lane.prepare or lane.check or lane.approve for lane in wave.lanes)
    return wave._replace(signature="needed" * powerful), orders


def first_facts(order: Order) -> tuple[Json, str]:
    """The commit that a lane starts from, as facts for its record, and the last commit before it that was applied."""
    if not order.lane.tree:
        return {}, ""
    if not (order.source and (tree := order.source[1].tree)):
        return {"start": (start := commit_checkout(order.lane.tree.repo))}, start
    record = has_result(*order.source, tree)
    base = users_git(tree).line("rev-parse", ref(*order.source, "base"))
    return {"start": record.result or record.start}, base


def take_over(wave: Wave, order: Order, facts: Json, undo: ExitStack) -> Lane:
    """Give a continuation its source's folder, with the dependencies and paths that it knows, if that is still free."""
    lane, source = order.lane, order.source
    if not (source and lane.tree and (tree := source[1].tree)) or tree.starts or not holds(*source, tree):
        return lane
    record, deeds = read_record(*source), (deed(*source, tree), deed(wave, lane, tree))
    with suppress(FileNotFoundError):  # another continuation, or a release, came first
        if record.seen:
            os.rename(*deeds)
            undo.callback(os.rename, *reversed(deeds))
            facts |= {"seen": record.seen, "made": record.made}
            return lane._replace(tree=tree, cwd=tree.path + lane.cwd.removeprefix(lane.tree.path))
    return lane


def create_lane(wave: Wave, lane: Lane, order: Order, facts: Json, undo: ExitStack) -> None:
    record = json.dumps({"step": "turn", "stepAt": time.time(), **facts}).encode() + b"\n"
    history = copy_history(order.history, lane.cwd) if order.history else ()
    contents = {BRIEF: [order.brief.encode()], SESSION: history, EVENTS: (), RECORD: [record], LOCK: ()}
    for suffix, pieces in (contents | {ERR: ()}).items():
        create(wave.path(lane, suffix), pieces)
        undo.callback(remove, wave.path(lane, suffix))


def make_work_dir(folder: str) -> None:
    with refusing(f"create {folder}", "choose another --work-dir"):
        is_ours = not os.path.isdir(folder) or folder.endswith("/" + Config().work_dir)
        os.makedirs(folder, 0o700, exist_ok=True)
    # Outside a repository, pi's grep heeds only .ignore, and would match the lanes' transcripts.
    for name, pattern in {".gitignore": b"*\n", ".ignore": b"/*.*\n"}.items() if is_ours else ():
        with suppress(Refusal):  # it exists, or the manifest is about to fail in the same way
            create(f"{folder}/{name}", [pattern])


def dispatch(wave: Wave, orders: Sequence[Order], staying: bool, tether: int | None = None) -> tuple[Wave, int]:
    """Create all of a planned wave's files or none, and start its lanes. Closing the descriptor lets them go."""
    starts = list(map(first_facts, orders))
    notices = [lacking(repo) for repo in {o.lane.tree.repo for o in orders if o.lane.tree and not o.source}]
    make_work_dir(wave.folder)
    with ExitStack() as closing, ExitStack() as undo, refusing(f"write {wave.file(MANIFEST)}"):
        try:
            file = closing.enter_context(open(wave.file(MANIFEST), "xb", opener=open_own))
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_nlink:  # a release took it for an abandoned claim
                raise FileExistsError
        except FileExistsError:
            raise Refusal(f"wave {wave.slug} was claimed by another call; choose another name") from None
        undo.callback(remove, wave.file(MANIFEST))
        wave = wave._replace(lanes=tuple(take_over(wave, o, facts, undo) for o, (facts, _) in zip(orders, starts)))
        wave = wave._replace(signature=wave.signature and signature(wave))
        file.write(manifest_bytes(wave))
        file.flush()
        for suffix, content in {GUARD_FILE: GUARD, TURNS: "", SPENT: ""}.items():
            create(wave.file(suffix), [content.encode()])
            undo.callback(remove, wave.file(suffix))
        refs: dict[Git, dict[str, str]] = {}
        for lane, order, (facts, base) in zip(wave.lanes, orders, starts):
            create_lane(wave, lane, order, facts, undo)
            if lane.tree:
                commits = given({"base": base, "result": facts["start"], "seen": facts.get("seen")})
                refs.setdefault(users_git(lane.tree), {}).update({ref(wave, lane, k): c for k, c in commits.items()})
        for git, commits in refs.items():
            git.set_refs(commits)
        undo.pop_all()
        gate = start_lanes(wave, staying, tether)
    warn(*notices)
    return wave, gate


def resumption(wave: Wave, status: Status, flags: Json) -> Json:
    """The entry for a lane that carries an ended one on, or starts it over if the model never answered its brief."""
    lane, progress, record = status[:3]
    entry = {
        key: value
        for key, value in to_json(lane).items()
        if key in OPTION_RULES or key in ("name", "role", "provenModel")
    }
    follows = {"deadlineSec": "checkpointGraceSec", "tools": "mcp", "model": "provenModel"}
    entry |= {follows[key]: None for key in flags.keys() & follows} | {"from": f"{wave.slug}/{lane.name}"}
    if record.stop == "check":
        return entry | {
            "brief": f"The check `{lane.check}` {record.fault}. Mend that. Its output ended:\n{record.output}"
        }
    if progress.turns or progress.text or progress.fragments:
        return entry | {"brief": "Continue the task from where you stopped."}
    entry["briefPath"] = wave.path(lane, BRIEF)
    if os.path.islink(entry["briefPath"]):
        raise Refusal(f"{entry['briefPath']} is a link; it must be a plain file")
    return entry if lane.from_ else entry | {"from": None, "cwd": lane.origin}


# ==== Results =========================================================================================================


@contextmanager
def editing(wave: Wave) -> Iterator[None]:
    """One collect, apply or release of a wave at a time. Nobody else waits for this lock."""
    with ExitStack() as stack:
        with suppress(OSError):  # a dispatch or a release was cut off, or the disk is read-only
            fcntl.flock(stack.enter_context(open(wave.file(GUARD_FILE), "r+b", opener=open_own)), fcntl.LOCK_EX)
        with open_wave(wave.folder, wave.slug, known=wave):
            pass
        yield


def checksum(data: bytes) -> bytes:
    import zlib

    return b"%d %08x\n" % (len(data), zlib.crc32(data))


def is_ours(path: str) -> bool:
    """Whether an artifact or a patch is as pmd wrote it."""
    return not os.path.islink(path) and checksum(read_own(path)) == read_own(path + RECEIPT)


def is_uncollected(wave: Wave, lane: Lane, record: Record) -> bool:
    return bool(record.pid or record.stop) and not os.path.lexists(wave.path(lane, ARTIFACT + RECEIPT))


def deliver(wave: Wave, lane: Lane, suffix: str, data: bytes) -> str:
    """Write an artifact or a patch, then its receipt."""
    path, draft = wave.path(lane, suffix), wave.path(lane, DRAFT)
    same = os.path.isfile(path) and not os.path.islink(path) and read_own(path) == data
    if os.path.lexists(path) and not same and not is_ours(path):
        raise Refusal(f"{nearby(path)} holds text that pmd did not write; move it, and collect again")
    if not (same and is_ours(path)):
        replace(path, data, draft)
        replace(path + RECEIPT, checksum(data), draft)
    return path


def collect_change(wave: Wave, lane: Lane, tree: Tree, notes: list[str]) -> Change:
    git, record = users_git(tree), has_result(wave, lane, tree)
    result, base = record.result or record.start, last_applied(wave, lane, tree, record.start)
    # As plumbing, diff-tree ignores the user's settings, such as colour and prefixes.
    patch = git("diff-tree", "-r", "--patch", "--binary", "--full-index", base, result)
    diffstat = patch and git.line("diff-tree", "-r", "--find-renames", "--stat=80", "--stat-count=20", base, result)
    notes += [f"in no result: {listing(record.made)}"] if record.made else []
    notes += ["it includes the work of the lane that it continues"] if base != record.start else []
    unapplied = bool(patch) and git.line("rev-parse", ref(wave, lane, "base")) != result
    path = deliver(wave, lane, PATCH, os.fsencode(patch))
    return Change(path, diffstat, unapplied, tree.path if holds(wave, lane, tree) else None)


def collect_lane(follower: Follower, with_text: bool) -> Collected:
    wave, lane, status = follower.wave, follower.lane, follower.status()
    if status.alive or not (status.record.pid or status.record.stop):
        return Collected(status, notes=["still running" if status.alive else status.error or ""])
    faults, notes, artifact, change = Faults(), list[str](), None, None
    if lane.tree:
        with faults.gather():
            change = collect_change(wave, lane, lane.tree, notes)
        status = follower.status()  # sealing may have mended it
    text = status.progress.answer
    earlier = [report for report in status.progress.reports if len(report) > min(len(text), 1000)]
    if status.suspect:
        text = checkpoint(wave, status, read_own(wave.path(lane, BRIEF)).decode(errors="replace"))
        earlier = [report for report in status.progress.reports if report != status.progress.text]
    data = text.encode(errors="replace")  # a model can emit half of a surrogate pair
    with faults.gather():
        artifact = deliver(wave, lane, ARTIFACT, data)
    shown = data.decode() if with_text else None
    return Collected(status, artifact, shown, "\n\n".join(earlier) * with_text, [*faults, *notes], change, not faults)


def reasons_to_keep(wave: Wave) -> Iterator[str]:
    """What only --force overrides."""
    if not is_local(wave):
        yield f"wave {wave.slug} belongs to the host {wave.owner.host}"
    elif is_someone_elses(wave.owner):
        yield f"wave {wave.slug} belongs to another pi session, still alive as pid {wave.owner.pid}"
    if names := [lane.name for lane in wave.lanes if liveness(wave, lane)[1]]:
        yield f"pi may still run for {listing(names)}, out of sight from here"
    if names := [lane.name for lane in wave.lanes if is_uncollected(wave, lane, read_record(wave, lane))]:
        yield f"not collected yet: {listing(names)}; run {command('collect', wave.slug, '--print')}"
    for lane in wave.lanes:
        try:
            if lane.tree and os.path.lexists(wave.path(lane, RECORD)):
                has_result(wave, lane, lane.tree)
                yield from losses(wave, lane, lane.tree)
        except Refusal as refusal:
            yield from refusal.args


def release(folder: str, slug: str, force: bool) -> list[str]:
    """Delete a wave, in an order that lets an interrupted release run again. Gives the files that it kept."""
    with locked_manifest(folder, slug, fcntl.LOCK_EX) as data:
        if not data:  # the dispatcher died between its claim and its first write
            remove(f"{folder}/{slug}{MANIFEST}")
            return []
    wave = parse_manifest(data, folder, slug)
    await_unsupervised([Follower(wave, lane) for lane in wave.lanes])
    with editing(wave):
        if live := [lane.name for lane in wave.lanes if is_locked(wave.path(lane, LOCK))]:
            raise Refusal(f"still running: {listing(live)}; run {command('wait', slug)} or {command('kill', slug)}")
        if reasons := [] if force else list(reasons_to_keep(wave)):
            more = [f"and {len(reasons) - 20} more such reasons"] * (len(reasons) > 20)
            raise Refusal(*reasons[:20], *more, f"to lose all of that: {command('release', slug, '--force')}")
        if any(lane.tree and lane.tree.starts for lane in wave.lanes):
            upgrade_worktrees(folder)
        for lane in wave.lanes:
            if lane.tree:
                remove(wave.path(lane, RECORD))  # from here on, the lane has nothing to collect or apply
                remove_worktree(wave, lane, lane.tree)
        delivered = [wave.path(lane, suffix) for lane in wave.lanes for suffix in (ARTIFACT, PATCH)]
        own = [wave.path(lane, suffix) for suffix in LANE_FILES for lane in wave.lanes]
        with open_wave(folder, slug, fcntl.LOCK_EX, wave):
            for path in [*filter(is_ours, delivered), *own, *map(wave.file, WAVE_FILES)]:
                remove(path)
    return list(filter(os.path.lexists, delivered))


def survey(folder: str, faults: Faults, having: Callable[[set[str]], Iterable[str]] | None = None) -> Iterator[Wave]:
    """Each wave that can be read right now. `having` picks files from the folder's, and then only their waves count."""
    names = set(list_folder(folder))
    stems = having and {name[: dash.start()] for name in having(names) for dash in re.finditer("-", name)}
    for slug in wave_slugs(names):
        if stems is None or slug in stems:
            with faults.gather(), suppress(NoSuchWave), open_wave(folder, slug, fcntl.LOCK_SH | fcntl.LOCK_NB) as wave:
                yield wave


def chores(wave: Wave, statuses: Sequence[Status]) -> dict[str, list[str]]:
    """The ended lanes that still wait for their caller."""
    ended, unapplied = [status for status in statuses if not status.alive], []
    for lane, _, record, *_ in ended:
        with suppress(Refusal):  # its repository is gone
            unapplied += [lane.name] if is_unapplied(wave, lane, record) else []
    return {
        "uncollected": [s.lane.name for s in ended if is_uncollected(wave, s.lane, s.record)],
        "unapplied": unapplied,
    }


# ==== Commands ========================================================================================================

COLOURS = {"running|starting": 36, "settled +completed": 32, r"settled +\w+": 33, r"failed +\w+": 31}
MAX_PROGRESS_LINES = 50
OLDEST_PI = (1, 4, 0)
Args = argparse.Namespace


class Screen:
    """Prints status lines. On a terminal they fit it, and each frame replaces the one before."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.height = stream, 0
        self.live = stream.isatty() and os.environ.get("TERM") != "dumb"

    @property
    def narrow(self) -> bool:
        """Whether a lane's figures would push what it is doing off the screen."""
        return self.live and 0 < os.get_terminal_size(self.stream.fileno()).columns < 80

    def draw(self, lines: Sequence[str], lasting: bool = False) -> None:
        shown, erase = list(map(printable, lines)), f"\x1b[{self.height}A\r\x1b[J" if self.height else ""
        if self.live:
            columns, rows = os.get_terminal_size(self.stream.fileno())
            shown = [
                self.fit(line, columns or 80) for line in (shown if lasting else shown[-max(1, (rows or 24) - 1) :])
            ]
            self.height = 0 if lasting else len(shown)
        self.stream.write(erase + "".join(line + "\n" for line in shown))
        self.stream.flush()

    @staticmethod
    def fit(line: str, columns: int) -> str:
        from unicodedata import east_asian_width

        widths = accumulate(2 if east_asian_width(character) in "WF" else 1 for character in line[:-1])
        line = next((line[:index] + "…" for index, used in enumerate(widths) if used >= columns - 1), line)
        for states, code in () if os.environ.get("NO_COLOR") else COLOURS.items():
            if found := re.match(rf"([a-z0-9-]+  +)({states})(.*)", line):
                return f"{found[1]}\x1b[{code}m{found[2]}\x1b[0m{found[3]}"
        return line


class Commentary:
    """A worker's progress on stderr: all of it on a terminal, and a few lines for a model."""

    def __init__(self, follower: Follower) -> None:
        self.follower, follower.listener = follower, self.hear
        self.live, self.narrator = sys.stderr.isatty(), Narrator()
        self.started_at = self.spoke_at = time.monotonic()
        self.patience, self.lines = 5, 0

    def hear(self, event: Json) -> None:
        if event.get("type") == "tool_execution_start":
            self.announce(str(call_of(event)))
        elif self.live and dig(event, "message", "role") not in ("user", "custom"):
            self.say(self.narrator.tell(event))

    def update(self) -> None:
        self.follower.catch_up()
        if time.monotonic() > self.spoke_at + self.patience:
            self.announce(activity(self.follower.status()) or "finishing")
            self.patience *= 1 if self.live else 2

    def announce(self, text: str) -> None:
        self.lines += 0 if self.live else 1
        if self.lines <= MAX_PROGRESS_LINES:
            text = text if self.lines < MAX_PROGRESS_LINES else "further progress is in the log"
            self.say(self.narrator.line(f"[{duration(time.monotonic() - self.started_at)}] {text}"))

    def say(self, text: str) -> None:
        self.spoke_at = time.monotonic() if text else self.spoke_at
        write(sys.stderr, text)


def report(args: Args, data: Callable[[], Json], lines: Callable[[], Iterable[str]]) -> None:
    """Print a result as JSON or as text."""
    write(sys.stdout, json.dumps(data()) + "\n" if args.json else "".join(line + "\n" for line in lines()))


def follow(args: Args, verbatim: bool = False) -> tuple[Wave, list[Follower]]:
    with open_wave(home_of(args.wave, args.config.work_dir), args.wave) as wave:
        return wave, [Follower(wave, lane, verbatim) for lane in select_lanes(wave, args.lanes)]


def statuses_of(wave: Wave, followers: Iterable[Follower]) -> list[Status]:
    with open_wave(wave.folder, wave.slug, known=wave):
        return [follower.status() for follower in followers]


def report_status(args: Args, wave: Wave, followers: Sequence[Follower], lasting: bool = True) -> list[Status]:
    statuses = statuses_of(wave, followers)
    if args.json:
        report(args, lambda: status_json(wave, statuses), list)
    else:
        args.screen.draw(status_lines(wave, statuses, args.screen.narrow), lasting)
    return statuses


def wait_with_progress(
    args: Args, wave: Wave, followers: Sequence[Follower], seconds: int, needed: int = MAX_LANES
) -> None:
    screen = Screen(sys.stderr)
    for _ in ticks(followers, seconds, args.config.poll_ms / 1000, needed):
        statuses = [follower.status() for follower in followers]  # also off a terminal, to leave little for the end
        if screen.live:
            screen.draw(status_lines(wave, statuses, screen.narrow))
    screen.draw([])


def collect(args: Args, wave: Wave, followers: Sequence[Follower], with_text: bool, summary: bool = False) -> int:
    wait_with_progress(args, wave, followers, args.flags.get("wait", 0))
    await_unsupervised(followers)
    with editing(wave):
        results = [collect_lane(follower, with_text) for follower in followers]
    code, more = exit_code([result.status for result in results]), Json()
    lines = cache(lambda: collect_lines(wave, results))
    if summary:
        lane, progress, record = results[0].status[:3]
        thinking = text_at(progress.guard, "thinking") or lane.thinking
        more = {"role": lane.role, "model": progress.model or lane.model, "thinking": thinking}
        seconds = round(max(0, (record.ended_at or 0) - (record.started_at or NEVER)), 1)
        more |= {"outcome": results[0].status.outcome, "turns": progress.turns, "durationSec": seconds}
        head = "{role} · {model} · thinking {thinking} · {outcome} · {durationSec}s".format_map(more)
        lines()[-1] = " · ".join([head, count(progress.turns, "turn"), *usage_cells(progress.usage)])
        more["usage"] = usage_json([results[0].status])
    report(args, lambda: collect_json(wave, results) | more, lines)
    return code or (DONE if all(result.delivered for result in results) else SUSPECT)


def start_wave(args: Args, spec: Json) -> int:
    """Dispatch a wave whose lanes' entries win over the flags, and answer for it."""
    flags = {key: value for key, value in args.flags.items() if key in OPTION_RULES}
    spec = args.flags | spec | {"lanes": [flags | entry for entry in spec["lanes"]]}
    planned, orders = plan_wave(spec, args.config, args.faults)
    wave, gate = dispatch(planned, orders, staying="wait" in args.flags)
    records = [read_record(wave, lane) for lane in wave.lanes]
    os.close(gate)
    warn(*dict.fromkeys(order.notice for order in orders))
    if "wait" in args.flags:
        stop = command("kill", wave.slug)
        warn(f"{wave.slug}: {count(len(records), 'lane')} started, to go on even if this call ends. To stop: {stop}")
        return collect(args, wave, [Follower(wave, lane, verbatim=True) for lane in wave.lanes], with_text=True)
    failed = {lane.name: record.fault for lane, record in zip(wave.lanes, records) if record.fault}
    lanes = [
        lane_json(lane, pid=record.pid, deadlineSec=lane.deadline_sec, **lane_paths(wave, lane))
        | given({"spawnError": record.fault})
        for lane, record in zip(wave.lanes, records)
    ]
    lines = [f"{name}: failed to spawn: {fault}" for name, fault in failed.items()]
    lines.append(f"{wave.slug}: {count(len(lanes) - len(failed), 'lane')} started. Next: {command('wait', wave.slug)}")
    with suppress(OSError):  # the lanes run all the same
        report(args, lambda: {"wave": wave.slug, "manifestPath": wave.file(MANIFEST), "lanes": lanes}, lambda: lines)
    return SUSPECT if failed else DONE


class Command(NamedTuple):
    run: Callable[[Args], int]
    usage: str
    options: Sequence[Option]
    examples: Sequence[str]


COMMANDS: dict[str, Command] = {}
SECONDS = whole(1, 3600, seconds)
JSON = Option("--json", "json", SWITCH, "print the result as JSON")
WORK_DIR = Option("--work-dir DIR", "workDir", TEXT, "where waves live (default: .pi/work in the project)")
PI_BIN = Option("--pi-bin BIN", "piBin", TEXT, "the pi to run (default: pi)")
WAIT = Option("--wait TIME", "wait", SECONDS, "wait up to TIME (default: 300 s), collect, and print the answers")
STARTING = (*LANE_OPTIONS, PI_BIN)


def subcommand(usage: str, options: Sequence[Option], *examples: str) -> Callable[[Callable[[Args], int]], None]:
    """Declare a command. Its function gives the name and, in its docstring, the help."""

    def declare(run: Callable[[Args], int]) -> None:
        name = run.__name__.removeprefix("run_")
        usual = [WORK_DIR] * (name != "setup") + [JSON] * (name != "log")
        COMMANDS[name] = Command(run, usage, [*options, *usual], examples or [""])

    return declare


def brief_entry(argument: str) -> Json:
    return {"briefPath": argument[1:]} if argument.startswith("@") and argument != "@" else {"brief": argument}


@subcommand(
    "(WAVE NAME=BRIEF... | --spec FILE)",
    [
        Option("--spec FILE", "spec", TEXT, "read the wave as JSON (- for stdin), with the keys in brackets"),
        WAIT,
        *WAVE_OPTIONS,
        *STARTING,
    ],
    "survey api='Map the HTTP API' db=@db-brief.md --wait",
    "fix a=@a.md b=@b.md --tools read,edit,write,bash --worktree --prepare 'npm ci' --check 'npm test'",
    """--spec - <<<'{"wave": "w", "jobs": 4, "lanes": [{"name": "a", "brief": "Say hi", "maxTurns": 5}]}'""",
)
def run_dispatch(args: Args) -> int:
    """Start a wave of lanes, and return at once. A BRIEF is text, @file, or @- for stdin."""
    path, entries = args.flags.get("spec"), []
    if bool(path) == bool(args.words):
        raise Refusal(*args.faults, "give either WAVE NAME=BRIEF... or --spec FILE")
    if path and path != "-" and not os.path.exists(path):
        raise Refusal(f"cannot read {path}: there is no such file; check the path")
    spec = checked(path, read_json(path), SPEC_RULES) if path else {"wave": args.words[0]}
    for number, entry in enumerate(spec.get("lanes", []), 1):
        with args.faults.gather():
            entries.append(
                checked(f"{path}: lane {number}", given(entry) if OBJECT.accepts(entry) else entry, SPEC_LANE_RULES)
            )
    for name, equals, brief in (word.partition("=") for word in args.words[1:]):
        if not equals:
            args.faults.append(
                f"{one_line(name, 40)!r} is not NAME=BRIEF; name each lane, and quote a brief with spaces"
            )
        entries += [{"name": name, **brief_entry(brief)}] if equals else []
    if "workDir" in spec:
        args.config = load_config(args.flags | {"workDir": spec["workDir"]}, args.faults)
    return start_wave(args, spec | {"lanes": entries})


def show_overview(args: Args, lasting: bool) -> None:
    faults, waves = Faults(), []
    for wave in survey(args.config.work_dir, faults):
        with faults.gather():
            waves.append((wave, [Follower(wave, lane).status() for lane in wave.lanes]))
    waves.sort(key=lambda each: each[0].owner.started_at)
    left, rows = [chores(*each) for each in waves], []
    if args.json:
        data = [status_json(*each) | to_do for each, to_do in zip(waves, left)]
        report(args, lambda: given({"waves": data, "errors": faults or None}), list)
        return warn(*faults)
    for (wave, statuses), to_do in zip(waves, left):
        outcomes, usage = tally(s.outcome or "running" for s in statuses), total(s.progress.usage for s in statuses)
        todo = ", ".join(f"{len(names)} {chore}" for chore, names in to_do.items() if names)
        rows.append(
            [wave.slug, f"{duration(time.time() - wave.owner.started_at)} ago", outcomes, usage_cells(usage)[1], todo]
        )
    usage = total(status.progress.usage for _, statuses in waves for status in statuses)
    attention = [row[0] for row in rows if row[4] or "running" in row[2]]
    last = " · ".join(
        [count(len(rows), "wave"), *usage_cells(usage), f"to attend to: {listing(attention[::-1], 5) or 'none'}"]
    )
    last += f". To delete the rest: {command('release', '--all')}" * (len(attention) < len(rows))
    args.screen.draw([*aligned(rows), last if rows else f"No waves in {args.config.work_dir}"], lasting)
    return warn(*faults if lasting else ())


def status_line(args: Args) -> str:
    def state(follower: Follower) -> str:
        if liveness(follower.wave, follower.lane)[1]:
            return "running"
        with suppress(OSError):  # most lanes settle in their last lines
            near_end = max(0, os.path.getsize(follower.wave.path(follower.lane, EVENTS)) - 2000)
            if Follower(follower.wave, follower.lane, offset=near_end).status().state == "settled":
                return "settled"
        return follower.status().state

    live = survey(args.config.work_dir, Faults(), lambda names: (name for name in names if name.endswith(LOCK)))
    waves = [follow(args)[1]] if args.wave else ([Follower(wave, lane) for lane in wave.lanes] for wave in live)
    states = [list(map(state, followers)) for followers in waves]
    summary = tally(chain.from_iterable(each for each in states if "running" in each))
    return summary and f"lanes: {summary}"


def host_view(args: Args) -> Json:
    """For the host extension: its footer, and a notice of each wave that waits for its session to collect it."""

    def unread(names: set[str]) -> Iterator[str]:
        return (n for n in names if n.endswith(RECORD) and n.replace(RECORD, ARTIFACT + RECEIPT) not in names)

    sessions, notices = session_lineage(), []
    for wave in survey(args.config.work_dir, Faults(), unread):
        if wave.owner.session_id in sessions and not os.path.lexists(wave.file(TOLD)):
            statuses = [Follower(wave, lane).status() for lane in wave.lanes]
            # A cancelled delegate must not wake the session.
            due = [
                s
                for s in statuses
                if is_uncollected(wave, s.lane, s.record) and not (s.lane.role and s.cause == "killed")
            ]
            text = f"A wave has ended. {totals_line(wave, statuses)}. Next: {command('collect', wave.slug, '--print')}"
            notices += [{"mark": wave.file(TOLD), "text": text}] if due and exit_code(statuses) != RUNNING else []
    return {"workDir": args.config.work_dir, "line": status_line(args), "sessions": sessions, "notices": notices}


@subcommand(
    "[WAVE [LANE...]]",
    [
        Option("--line", "line", SWITCH, "print one line, or nothing if no lane is in flight"),
        Option("--watch", "watch", SWITCH, "redraw until WAVE has ended, or until Ctrl-C"),
        Option("--host", "host", SWITCH, argparse.SUPPRESS),
    ],
    *("", "survey", "--line"),
)
def run_status(args: Args) -> int:
    """Show a wave's lanes, or an overview of all waves."""
    watching = args.flags.get("watch")
    if args.flags.get("line") and watching:
        raise Refusal("give --line or --watch, not both")
    if args.flags.get("host"):
        write(sys.stdout, json.dumps(host_view(args)))
    elif args.flags.get("line"):
        line = status_line(args)
        report(args, lambda: {"line": line}, lambda: filter(None, [line]))
    elif args.wave:
        wave, followers = follow(args)
        while watching and exit_code(report_status(args, wave, followers, lasting=False)) == RUNNING:
            time.sleep(args.config.poll_ms / 1000)
        if not watching or args.screen.live:
            report_status(args, wave, followers)
    else:
        show_overview(args, lasting=not watching)
        while watching:
            time.sleep(args.config.poll_ms / 1000)
            show_overview(args, lasting=False)
    return DONE


@subcommand(
    "WAVE [LANE...]",
    [
        Option("--wait-sec --wait TIME", "wait", SECONDS, "at most this long, up to an hour (default: 300 s)"),
        Option("--any", "any", SWITCH, "return once one of the lanes has ended"),
    ],
    *("survey --wait-sec 60", "survey api db --any"),
)
def run_wait(args: Args) -> int:
    """Show the status once the lanes have ended."""
    wave, followers = follow(args)
    wait_with_progress(args, wave, followers, args.flags.get("wait", 300), 1 if "any" in args.flags else MAX_LANES)
    statuses = report_status(args, wave, followers)
    return exit_code([status for status in statuses if not (status.alive and "any" in args.flags)])


@subcommand("WAVE [LANE...]", [], "survey db")
def run_kill(args: Args) -> int:
    """End lanes and all that they started. Their work can still be collected."""
    wave, followers = follow(args)
    with open_wave(wave.folder, wave.slug, known=wave):
        for follower in reversed(followers):  # or one that waits would take the turn of one that is killed
            if liveness(wave, follower.lane)[1]:
                with refusing(f"write {(path := wave.path(follower.lane, KILL))}"):
                    os.close(open_own(path, os.O_WRONLY | os.O_CREAT))
    await_sweep(followers)
    return RUNNING if exit_code(report_status(args, wave, followers)) == RUNNING else DONE


@subcommand("WAVE [LANE...]", [Option("--print", "print", SWITCH, "print the texts too"), WAIT], "survey --print")
def run_collect(args: Args) -> int:
    """Write each ended lane's answer or checkpoint, and its patch."""
    return collect(args, *follow(args, verbatim=True), with_text="print" in args.flags or "wait" in args.flags)


@subcommand(
    "WAVE [LANE...]",
    [Option("--allow-conflicts", "allow", SWITCH, "write conflict markers, where a lane would change nothing")],
    *("fix", "fix b --allow-conflicts"),
)
def run_apply(args: Args) -> int:
    """Merge the results of the completed lanes, or of those named, into the checkout."""
    wave, followers = follow(args)
    if not (followers := [follower for follower in followers if follower.lane.tree]):
        raise Refusal(f"wave {wave.slug} has nothing to apply: without --worktree, lanes change their folder directly")
    await_unsupervised(followers)
    outcomes, lines, code = [], [], DONE
    with editing(wave):
        for lane, status in ((follower.lane, follower.status()) for follower in followers):
            if status.alive or (status.suspect and not args.lanes) or not lane.tree:
                lines.append(f"{lane.name}: left out, as it is {status.outcome or 'still running'}")
                code = RUNNING if status.alive else code
                continue
            record = has_result(wave, lane, lane.tree)
            outcome = apply_result(wave, lane, lane.tree, record.result or record.start, "allow" in args.flags)
            outcomes.append({"name": lane.name} | outcome)
            lines.append(f"{lane.name}: {landing(wave, lane, outcome)}")
    applied = [outcome for outcome in outcomes if outcome["applied"]]
    lines.append(f"{wave.slug}: {len(applied)} of {count(len(followers), 'lane')} applied")
    report(args, lambda: {"wave": wave.slug, "lanes": outcomes}, lambda: lines)
    return code or (
        DONE if outcomes and all(each["applied"] and "conflicts" not in each for each in outcomes) else SUSPECT
    )


def landing(wave: Wave, lane: Lane, outcome: Json) -> str:
    if "blocked" in outcome:
        causes = "untracked (git add or move it), unwritable, or holding what git would not give back"
        return f"nothing changed; in the way: {listing(outcome['blocked'], 40)}. Each is {causes}"
    if "conflicts" in outcome and outcome["applied"]:
        return f"applied; resolve the conflicts in {listing(outcome['conflicts'], 40)}"
    if "conflicts" in outcome:
        markers = command("apply", wave.slug, lane.name, "--allow-conflicts")
        return f"nothing changed; it conflicts in {listing(outcome['conflicts'], 40)}. To write markers: {markers}"
    return "applied" if outcome["applied"] else f"not applied: {outcome['error']}"


@subcommand("WAVE [LANE...]", [WAIT, *WAVE_OPTIONS, *STARTING], "migrate --jobs 2 --wait", "fix a --max-turns none")
def run_resume(args: Args) -> int:
    """Carry on the suspect lanes, or those named, as a new wave. Flags override their settings."""
    wave, followers = follow(args)
    await_unsupervised(followers)
    statuses = [s for s in statuses_of(wave, followers) if args.lanes or (s.suspect and not s.alive)]
    if running := [status.lane.name for status in statuses if status.alive]:
        raise Refusal(f"still running: {listing(running)}; run {command('wait', wave.slug)}")
    if not statuses:
        raise Refusal(f"wave {wave.slug} has no suspect lane that has ended; to go on with another, name it")
    entries = [resumption(wave, status, args.flags) for status in statuses]
    if wave.signature == signature(wave):
        args.config = args.config._replace(pi_bin=args.flags.get("piBin", wave.pi_bin))
    elif powers := [
        f"--{key}" for key in ("prepare", "check", "approve") if key not in args.flags and any(e[key] for e in entries)
    ]:
        raise Refusal(f"you did not dispatch wave {wave.slug} on this machine; give {' and '.join(powers)} yourself")
    overrides = {key: value for key, value in args.flags.items() if key in OPTION_RULES}
    spec = {"jobs": wave.jobs, "budget": wave.budget} | args.flags | {"lanes": [entry | overrides for entry in entries]}
    return start_wave(args, spec | {"wave": free_name(wave.slug, args.config.work_dir)})


@subcommand(
    "(WAVE... | --all)",
    [
        Option("--all", "all", SWITCH, "every wave that needs no --force; the rest are listed"),
        Option("--force", "force", SWITCH, "even if it is uncollected, unapplied or someone else's"),
    ],
    *("survey fix", "--all"),
)
def run_release(args: Args) -> int:
    """Delete ended waves, with their files, worktrees and refs."""
    folder, everything, force = args.config.work_dir, "all" in args.flags, "force" in args.flags
    if everything == bool(args.words) or (everything and force):
        raise Refusal("give either the waves to release, or --all without --force")
    results, lines, faults = list[Json](), [], Faults()
    for slug in dict.fromkeys(args.words) or wave_slugs(list_folder(folder)):
        try:
            kept = release(home_of(slug, folder), slug, force)
            results.append({"wave": slug, "released": True, "kept": kept})
            lines += [f"kept {nearby(path)}, which you wrote" for path in kept] + [f"{slug}: released"] * (
                not everything
            )
        except Refusal as refusal:
            if len(args.words) == 1:
                raise
            results.append({"wave": slug, "released": False, "reasons": refusal.args})
            if everything:
                lines.append(f"{slug} stays: {'; '.join(reason for reason in refusal.args if '--force' not in reason)}")
            faults += () if everything else (f"{slug}: {reason}" for reason in refusal.args)
    lines += [f"{sum(each['released'] for each in results)} of {count(len(results), 'wave')} released"] * everything
    warn(*faults)
    data = results[0] if len(args.words) == 1 else given({"waves": results, "error": "\n".join(faults) or None})
    report(args, lambda: data, lambda: lines)
    return REFUSED if faults else DONE


@subcommand("WAVE LANE", [Option("--follow", "follow", SWITCH, "go on until it ends")], "survey api --follow")
def run_log(args: Args) -> int:
    """Print a lane's transcript."""
    wave, followers = follow(args, verbatim=True)
    if len(followers) > 1:
        raise Refusal(f"name one lane of {wave.slug}, as in: {command('log', wave.slug, followers[0].lane.name)}")
    narrator = Narrator()
    followers[0].listener = lambda event: write(sys.stdout, narrator.tell(event))
    for _ in ticks(followers, NEVER, TICK) if "follow" in args.flags else ():
        followers[0].catch_up()
    followers[0].catch_up()  # before the lock, which a pager would otherwise keep from everyone else
    write(sys.stdout, narrator.line(status_lines(wave, statuses_of(wave, followers))[0]))
    return DONE


@subcommand(
    "mechanic|engineer BRIEF --tools LIST",
    STARTING,
    "mechanic 'Rename foo to bar' --tools read,grep,edit --model inherit",
)
def run_delegate(args: Args) -> int:
    """Run one bounded worker, and print its report. It ends if this call does."""
    if len(args.words) != 2 or args.words[0] not in ROLE_DEFAULTS:
        raise Refusal("give a role, mechanic for exact steps or engineer for open tasks, and then one quoted brief")
    if "tools" not in args.flags:
        args.faults.append('--tools is required: name the fewest that will do, or "" for none')
    (role, brief), caller, reader = args.words, os.getppid(), select.poll()
    entry = load_role(role, {key: value for key, value in args.flags.items() if key in OPTION_RULES})
    spec = {"wave": f"{role}-{os.urandom(3).hex()}", "lanes": [entry | brief_entry(brief) | {"name": "worker"}]}
    wave, gate = dispatch(*plan_wave(spec, args.config, args.faults), staying=True, tether=os.getpid())
    os.close(gate)
    commentary = Commentary(Follower(wave, wave.lanes[0], verbatim=True))
    commentary.announce(f"started as wave {wave.slug}")
    reader.register(sys.stdout, select.POLLERR | select.POLLHUP)
    for _ in ticks([commentary.follower], NEVER, TICK):
        commentary.update()
        # macOS's poll is unreliable, so there the next line of progress finds out.
        if os.getppid() != caller or (LINUX and reader.poll(0)):
            raise BrokenPipeError  # nobody waits for the report, and our exit ends the worker
    return collect(args, wave, [commentary.follower], with_text=True, summary=True)


def launcher(source: str) -> str:
    """The launcher for a pmd.py, whose path may start from the launcher's folder."""
    python = sys.executable if sys.prefix == sys.base_prefix else os.path.realpath(sys.executable)  # a venv may go
    shebang = f"{python} -IS" if re.fullmatch(r"\S{1,120}", python) else "/usr/bin/env python3"
    return (
        LAUNCHER.replace("__SIGNATURE__", SIGNATURE).replace("__PYTHON__", shebang).replace("__SOURCE__", ascii(source))
    )


def host_files() -> dict[str, str]:
    settings = {"bin": f"{agent_dir()}/bin", "bills": f"{state_dir()}/bills", "setup": PI_SETUP}
    extension = HOST_EXTENSION.replace("__SIGNATURE__", SIGNATURE).replace("__SETTINGS__", json.dumps(settings))
    files = {"skills/pmd/SKILL.md": SKILL.replace("__SIGNATURE__", SIGNATURE), "extensions/pmd.js": extension}
    return {
        f"{agent_dir()}/{name}": text
        for name, text in (files | {"bin/pmd": launcher(os.path.abspath(__file__))}).items()
    }


def installed(path: str) -> str:
    """The text of a file, if setup wrote it."""
    text = os.fsdecode(read_own(os.path.realpath(path)))
    return text if SIGNATURE in text else ""


def examine(config: Config) -> Iterator[tuple[str, str, str | None]]:
    """Each check's name, what it found, and the remedy if that is a fault."""
    path, remedy = (
        which(config.pi_bin),
        "npm install -g @earendil-works/pi-coding-agent (needs Node 22.19+), or set --pi-bin",
    )
    code, output, complaint = run([path, "--version"], dict(os.environ), timeout=60) if path else (1, b"", "")
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", output.decode(errors="replace") + complaint)
    if code or not version:
        yield (
            "pi",
            f"{path} --version fails: {one_line(complaint, 200)}" if path else f"{config.pi_bin} is not on PATH",
            remedy,
        )
    else:
        old = tuple(map(int, version.groups())) < OLDEST_PI
        yield "pi", f"{version[0]} at {path}" + " is older than 1.4.0" * old, remedy if old else None
    found, old = ".".join(map(str, git_version())), () < git_version() < OLDEST_GIT
    yield (
        "git",
        found or "missing; only --worktree needs it",
        "install git {}.{} or newer".format(*OLDEST_GIT) if old else None,
    )
    works = bool(start_time(os.getpid()))
    yield "ps", "gives start times" if works else "ps -o lstart= does not answer", None if works else "install procps"
    for names, tool, package in ((["rg"], "grep", "ripgrep"), (["fd", "fdfind"], "find", "fd (Debian: fd-find)")):
        path = next(filter(None, map(which, [f"{agent_dir()}/bin/{names[0]}", *names])), None)
        yield names[0], path or f"missing, so pi's {tool} tool fails offline", None if path else f"install {package}"
    files = {path: (installed(path), text) for path, text in host_files().items()}
    if any(found for found, _ in files.values()):
        # The launcher may name another Python, if that one still runs it.
        stale = [path for path, texts in files.items() if len({text.partition("\n")[2] for text in texts}) > 1]
        stale += [
            path
            for path in [f"{agent_dir()}/bin/pmd"]
            if path not in stale and run([path, "--version"], dict(os.environ))[0]
        ]
        yield (
            "setup",
            f"stale: {listing(stale)}" if stale else "up to date",
            f"run {command('setup')}" if stale else None,
        )


@subcommand("", [PI_BIN])
def run_doctor(args: Args) -> int:
    """Check pi, git, ps, rg, fd, the setup and the settings."""
    with args.faults.gather():
        load_role("mechanic", {})
    findings = [*examine(args.config), *(("config", fault, "edit or delete the file") for fault in args.faults)]
    checks = [{"name": name, "detail": detail, "remedy": remedy, "ok": not remedy} for name, detail, remedy in findings]
    layers, failed = config_layers(args.flags, Faults()), sum(not each["ok"] for each in checks)
    settings = {key: {"value": layer[key], "source": source} for source, layer in layers.items() for key in layer}
    lines = aligned([[key, str(setting["value"]), setting["source"]] for key, setting in settings.items()])
    lines += aligned(
        [["FAULT" if fix else "ok", name, f"{text}. Remedy: {fix}" if fix else text] for name, text, fix in findings]
    )
    report(
        args,
        lambda: {"ok": not failed, "checks": checks, "settings": settings},
        lambda: [*lines, count(failed, "fault")],
    )
    return SUSPECT if failed else DONE


@subcommand("", [Option("--remove", "remove", SWITCH, "take them out again")], "", "--remove")
def run_setup(args: Args) -> int:
    """Teach pi about pmd, with a skill, an extension and a launcher."""
    files, removing = host_files(), "remove" in args.flags
    if not removing and (foreign := [path for path in files if os.path.lexists(path) and not installed(path)]):
        raise Refusal(*(f"{path} was not written by pmd; move it, and run again" for path in foreign))
    verb, paths = ("removed", list(filter(installed, files))) if removing else ("installed", list(files))
    for path in paths:
        if removing:
            remove(path)
            with suppress(OSError):  # it holds other files
                os.rmdir(os.path.dirname(path))
            continue
        with refusing(f"write {path}"):
            os.makedirs(os.path.dirname(target := os.path.realpath(path)), exist_ok=True)  # a link stays a link
            replace(target, os.fsencode(files[path]), target + DRAFT)
            os.chmod(target, 0o755 if files[path].startswith("#!") else 0o644)
    report(
        args, lambda: {verb: paths}, lambda: [*(f"{verb} {path}" for path in paths), "In a running pi, type /reload."]
    )
    return DONE


# What people and models call things that have another name here.
SYNONYMS = {"run": "dispatch", "start": "dispatch", "list": "status", "ls": "status", "stop": "kill", "cancel": "kill"}
SYNONYMS |= {"merge": "apply", "continue": "resume", "retry": "resume", "rm": "release", "clean": "release"}
SYNONYMS |= {
    "-j": "--jobs",
    "--parallel": "--jobs",
    "--concurrency": "--jobs",
    "--timeout": "--deadline",
    "-f": "--force",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, words: Sequence[str], usage: str, about: str, examples: Iterable[str]) -> None:
        self.words, program = words, " ".join([os.path.basename(Caller.program[-1]), *words])
        super().__init__(
            prog=program,
            usage=" ".join(filter(None, ["%(prog)s", usage, "[options]"])),
            description=about,
            epilog="examples:" + "".join(f"\n  {program} {example}".rstrip() for example in examples),
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=100),  # or it imports shutil
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see {command(*self.words, '--help')}")

    def correct(self, argv: Sequence[str], word: str, choices: Sequence[str]) -> NoReturn:
        import difflib

        wrong = word.partition("=")[0]
        guesses = [SYNONYMS.get(wrong), *difflib.get_close_matches(wrong, choices, cutoff=0.7)]
        if guess := next((each for each in guesses if each in choices), None):
            right = command(*(each.replace(wrong, guess, 1) if each == word else each for each in argv))
            raise Refusal(f"there is no {wrong} here; run: {right if len(right) < 1000 else f'the same with {guess}'}")
        self.error(f"{one_line(word, 40)!r} is none of {' '.join(choices)}")


def parse_arguments(argv: Sequence[str]) -> tuple[Command, Args]:
    """Build only the parser that this call needs."""
    if not argv or argv[0] not in COMMANDS:
        table = "\n".join(
            aligned([[f"  {name}", (each.run.__doc__ or "").split(". ")[0]] for name, each in COMMANDS.items()])
        )
        codes = "exit codes: 0 done, 1 a lane is suspect or conflicts, 2 refused, 3 a lane still runs (status: 0 or 2)"
        about = f"Run pi sub-agents as detached, bounded lanes.\n\ncommands:\n{table}\n\n{codes}"
        parser = Parser([], "COMMAND", about, ["dispatch " + COMMANDS["dispatch"].examples[0], "COMMAND --help"])
        parser.add_argument("--version", action="version", version=f"pmd {__version__}")
        parser.parse_known_args(["--help"] if argv[:1] == ["help"] else argv)
        parser.correct(argv, argv[0] if argv else "", list(COMMANDS))
    chosen = COMMANDS[argv[0]]
    parser, known = Parser(argv[:1], chosen.usage, chosen.run.__doc__ or "", chosen.examples), list[str]()
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    for flag, key, rule, meaning in chosen.options:
        names, meaning = (
            re.findall(r"--\S+", flag),
            f"{meaning} [{key}]" if key in OPTION_RULES | PACE_RULES else meaning,
        )
        switch = argparse.BooleanOptionalAction if key in ("mcp", "approve") else "store_true"
        form: Json = {"action": switch} if rule is SWITCH else {"action": "append", "metavar": flag.split()[-1]}
        known += parser.add_argument(*names, dest=key, default=None, help=meaning, **form).option_strings
    words = [
        "--wait=300" if word == "--wait" and not then[:1].isdigit() else word
        for word, then in zip(argv, [*argv[1:], ""])
    ]
    args, unknown = parser.parse_known_intermixed_args(words[1:])
    if unknown:
        parser.correct(argv, unknown[0], [flag for flag in known if flag != "--host"])
    return chosen, interpret(args, chosen)


def interpret(args: Args, chosen: Command) -> Args:
    """Add the flags' values, the config, the wave and lanes, and the faults that a command may report with its own."""
    args.flags, args.faults, args.screen = {}, Faults(), Screen(sys.stdout)
    for flag, key, rule, _ in (option for option in chosen.options if getattr(args, option.key) is not None):
        value, *others = [getattr(args, key)] if rule is SWITCH else dict.fromkeys(getattr(args, key))
        if others:
            args.faults.append(
                f"{flag.split()[0]} is given twice, but applies to every lane; give each its own with --spec"
            )
        with suppress(ValueError):
            value = rule.parse(value)
        with args.faults.gather():
            unset = value == "none" and key in ("maxTurns", "maxCost", "jobs", "budget", "prepare", "check")
            args.flags[key] = None if unset else check(flag.split()[0], value, rule)
    args.config = load_config(args.flags, args.faults if WORK_DIR in chosen.options else Faults())
    args.wave, *lanes = args.words[0].split("/") + args.words[1:] if args.words else [None]
    args.lanes = [lane.removeprefix(f"{args.wave}/") for lane in lanes]
    if not (args.words if chosen.usage.startswith("WAVE") else chosen.usage or not args.words):
        raise Refusal(f"usage: {command(chosen.run.__name__.removeprefix('run_'))} {chosen.usage}".strip())
    if PI_BIN not in chosen.options:
        args.faults.refuse()
    return args


def main() -> NoReturn:
    # Speak UTF-8 in any locale, keep a closed standard stream's number from being reused, and hear every signal.
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.argv])
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    sys.stdout, sys.stderr = (open(n, "w", encoding="utf-8", errors="replace", closefd=False) for n in (1, 2))  # noqa: SIM115
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        with refusing("find the current folder", "cd to one that exists"):
            Caller.folder, path = os.getcwd(), os.path.abspath(sys.argv[0])
        on_path = os.path.realpath(which(os.path.basename(path)) or "") == os.path.realpath(path)
        Caller.program = [os.path.basename(path)] if on_path else [path] if which(path) else [sys.executable, path]
        chosen, args = parse_arguments(sys.argv[1:])
        code = chosen.run(args)
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        code = 141
    except (Refusal, OSError) as error:
        faults, code = error.args if isinstance(error, Refusal) else (str(error),), REFUSED
        warn(*faults)
        with suppress(OSError):
            write(sys.stdout, json.dumps({"error": "\n".join(faults)}) + "\n" if "--json" in sys.argv else "")
    os._exit(code)  # all is flushed; a normal exit would spend milliseconds on freeing memory


if __name__ == "__main__":
    main()
