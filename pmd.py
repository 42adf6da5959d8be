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
- Readers wait for the manifest's lock only while a wave is being started, or its files deleted.
- A lane's result is a commit. Nothing but `apply` changes a file of the user's checkout.
- A manifest may be forged: it cannot choose a command to run, a file to read or a folder to delete.
- A refusal is raised, never printed where it is found. Only a command or `main` turns it into an exit code.

Sections, each using only those above it. Up to Reports they only decide; the rest touch the system.
    Vocabulary     errors, file suffixes and records
    Texts for pi   the guard, the host extension, the skill and the launcher
    Options        rules for every value, and the defaults
    Events         a fold from pi's events to Progress, and from there to a Status
    Reports        text, JSON, checkpoints and transcripts
    Files          manifests, records, and the user's configs and briefs
    Processes      locks, turns, ps and the sweep
    Worktrees      git: making a worktree, sealing and applying its result, and removing it
    Supervisor     a lane's steps, and following them from outside
    Dispatching    checking a wave, and starting it
    Results        collecting and releasing
    Commands       the terminal, and a function for each command
    Command line   the parser and main

Modules that `status` does not need are imported where they are used: start-up is most of its time.
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("pmd needs Python 3.9 or newer.")

import argparse
import fcntl
import io
import json
import os
import re
import select
import shlex
import signal
import time
from bisect import bisect
from collections import Counter, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import accumulate, chain, groupby, islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NamedTuple, NoReturn, TextIO
else:  # typing's import, and its checks of each field, would take an eighth of every call

    class Tupling(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = body["__annotations__"]
            base = namedtuple(name, fields, defaults=[body.pop(field) for field in fields if field in body])
            return type(name, (base,), body | {"__slots__": ()})

    Any, NamedTuple = object, Tupling("NamedTuple", (), {})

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
    shared_bytes: int = 0  # at the start of its brief, which all the wave's briefs have
    tree: Tree | None = None
    wave: str = ""  # these come from its wave, and are not stored with the lane
    stem: str = ""
    mark: str = ""

    def path(self, suffix: str) -> str:
        return self.stem + suffix

    @property
    def is_plain(self) -> bool:
        return not (self.tree or self.prepare)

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

    def enrol(self, lane: Lane) -> Lane:
        return lane._replace(wave=self.slug, stem=self.file(f"-{lane.name}"), mark=f"{self.id}-{lane.name}")

    def spawns_at_once(self, lane: Lane) -> bool:
        return lane.is_plain and lane in self.lanes[: self.jobs]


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
    passed_over: bool = False  # it failed its check, and `apply` has said that its work will be dropped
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


def parents(path: str) -> list[str]:
    """The folders above a path, outermost first. The root is spelled as the empty string."""
    return [path[: slash.start()] for slash in re.finditer("/", path)]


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

// ---- Limits ----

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

class Limits {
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
    this.limits = new Limits(this.pi, context, startedAt);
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

SIGNATURE = "Written by `pmd setup`, which replaces or removes this file."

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

Delegate work that is independent and fits a brief: a lane sees nothing of this conversation, and loads no skills (a
brief can point to a SKILL.md). A brief is text, @file or @- (stdin). Names are lower-case kebab-case.

```sh
# Survey with read-only lanes. --wait prints the answers, or returns after 300 s with the next command.
pmd dispatch survey api='Map the API' db=@brief.md --wait
# Change things, each in its own copy of the tracked files as they stand. --prepare installs there; --check must pass.
pmd dispatch fix a='...' b='...' --tools read,edit,write,bash --worktree --prepare 'npm ci' --check 'npm test' --wait
pmd apply fix    # merges the completed lanes as unstaged edits, or only those named: pmd apply fix a
# Review a lane's change before you apply it.
pmd dispatch review a='Review the change in .pi/work/fix-a.patch' --wait
# Follow up with a lane's history and worktree. Give its tools again.
pmd dispatch more a='Now add tests' --from fix/a --tools read,edit,write,bash --wait
# Fork this conversation. Name exactly the tools that you have, or its history is paid for again, uncached.
pmd dispatch fork a='Try the other approach' --from "$PI_SESSION_FILE" --model inherit \\
  --tools read,bash,edit,write --worktree --wait
# Many lanes, 4 at a time, for $5 in all.
lanes=(); for f in src/*.js; do lanes+=("$(basename "$f" .js | tr A-Z a-z | tr _. -)=Migrate $f"); done
pmd dispatch migrate "${lanes[@]}" --tools read,edit --worktree --jobs 4 --budget 5 --wait
# Flags apply to all lanes. A spec gives each its own model (see `pi --list-models`), tools, check or cwd.
pmd dispatch --spec - --tools read,edit --worktree --wait \\
  <<<'{"wave": "best", "lanes": [{"name": "a", "brief": "...", "model": "provider/model"}]}'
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
LAUNCHER = """
# Runs pmd.py from cached bytecode. Written by `pmd setup`, which replaces or removes this file.
import contextlib, marshal, os, sys, zlib

path = os.path.join(os.path.dirname(os.path.realpath(__file__)), __SOURCE__)
folder = (os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) + "/pmd"
cache, code = f"{folder}/{zlib.crc32(os.fsencode(path)):x}-{sys.hexversion:x}", None
try:
    source = open(path, "rb").read()
except OSError as error:
    print(f"pmd: cannot read {path}: {error.strerror}; install pmd again, or run its setup", file=sys.stderr)
    sys.exit(2)
with contextlib.suppress(OSError), open(cache, "rb") as file:  # it starts with the source, so it is never stale
    if os.stat(cache).st_uid == os.geteuid() and file.read(len(source)) == source:
        checksum, data = file.read(8), file.read()
        code = marshal.loads(data) if checksum == b"%08x" % zlib.crc32(data) else None
if not code:
    data = marshal.dumps(code := compile(source, path, "exec"))
    with contextlib.suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
        with open(cache, "wb") as file:
            file.write(source + b"%08x" % zlib.crc32(data) + data)
del source, data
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
    **dict.fromkeys(("provenModel", "trusted", "checked", "passedOver"), SWITCH),
    **dict.fromkeys(("id", "start", "result", "seen"), HEX),
    **dict.fromkeys(("piBin", "repo"), TEXT),
}
STORED_RULES |= {"name": SLUG, "role": one_of(*ROLE_DEFAULTS), "killGraceMs": whole(100), "lanes": LANES, "made": NAMES}
STORED_RULES |= {"pid": whole(0, 2**31 - 1), "code": whole(-255, 255), "leftovers": whole(0), "sharedBytes": whole(0)}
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
LONG_STRING = rb'("(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\.){0,2000})[^"\\]*(?:\\.[^"\\]*)*("|\\?\Z)'  # its start, and its end
# A provider's words for a reply that is not over. pi reports them as "stop", or as an error.
UNFINISHED = ("pause_turn", "queued", "in_progress", "model_context_window_exceeded")
# pi checks these before it loads the guard, and says so only on stderr.
PI_REFUSALS = r'Model ".*" (not found|is ambiguous)|Unknown provider|No (API key|models? )|Failed to load ext'
CONTEXT_OVERFLOW = r"(?i)context[ _](size|length|window)|prompt is too long"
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
    built_in = re.search(rb'"toolName":"(read|bash|grep|find|ls)"', line[:300])  # only a hook can add the key, last
    is_answer = b'"terminate":' in (line[-200:] if built_in else line)
    verdict = line.rfind(b',"isError":false', -100) if len(line) > 2000 and not is_answer else -1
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


class Progress:
    """A fold over pi's events. The `on_` methods are named after the events that they take."""

    def __init__(self) -> None:
        self.started = self.briefed = self.settled = self.answered = False
        self.heard = False  # the model has sent something
        self.in_reply = False  # a reply has begun and not ended
        self.lost_usage = False  # a reply broke off, and its usage would have come at its end
        self.interrupted_text = ""  # of the reply that the guard cut off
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
        self.heard = self.in_reply = True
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
        self.note_ending(message)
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

    def note_ending(self, message: Any) -> None:
        has_content = bool(dig(message, "content"))
        broke_off = self.stop_reason in ("error", "aborted")
        self.in_reply = False
        self.heard |= has_content or not broke_off
        self.lost_usage |= has_content and broke_off
        if broke_off and self.guard.get("interrupted") and not self.limit:
            self.interrupted_text = text_of(message)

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


class Scanner:
    """Folds blocks of pi's output into a Progress. Unless it is `verbatim`, it drops deltas and cuts long strings."""

    def __init__(self, verbatim: bool = False) -> None:
        self.verbatim, self.progress = verbatim, Progress()
        self.listener: Callable[[Json], None] = lambda _: None
        self.offset = 0
        self.torn = bytearray()  # the start of a line whose end is yet to come
        self.allowance = 0  # for that start, once the line has outgrown a block

    def scan(self, blocks: Iterable[bytes]) -> Progress:
        for event in parse_lines(chain.from_iterable(map(self.split, blocks)), self.verbatim):
            self.progress.absorb(event)
            self.listener(event)
        return self.progress

    def split(self, block: bytes) -> list[bytes]:
        self.offset += len(block)
        lines = io.BytesIO(block).readlines()
        tail = lines.pop() if lines and not block.endswith(b"\n") else b""
        if lines:
            lines[0], self.torn, self.allowance = bytes(self.torn) + lines[0], bytearray(tail), 0
            return lines
        if not self.allowance:
            tail, self.torn, self.allowance = bytes(self.torn) + tail, bytearray(), 1 << 16
        for start in range(0, len(tail), 1 << 16):  # in pieces, since the pattern's memory grows with its input
            if not self.torn.startswith(REPEATS):
                self.torn += tail[start : start + (1 << 16)]
            if len(self.torn) > self.allowance and not self.verbatim:
                self.torn = bytearray(re.sub(LONG_STRING, rb"\1\2", bytes(self.torn)))
                self.allowance = max(2 * len(self.torn), 1 << 16)
        return lines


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
    if lacks_provider(status):
        return f"{problem}. If an extension provides it, dispatch again without --no-extensions"
    if lane.tree and "Failed to load ext" in problem:
        return f"{problem}. If it needs the project's dependencies, install them with --prepare"
    advice = f". Set the {lane.role}'s model in {ROLES_FILE}, or pass --model inherit (from pi) or --model NAME"
    return problem + (advice if lane.role and kind in ("model", "login", "") else "")


def lacks_provider(status: Status) -> bool:
    """Whether --no-extensions may be why pi did not know the lane's model."""
    if not status.lane.no_extensions or status.progress.briefed:
        return False
    if refused := status.progress.guard.get("refused"):
        return refused in ("model", "login")
    return bool(re.search(r'Model ".*" not found|Unknown provider|No models? ', status.err_tail))


def is_context_full(progress: Progress) -> bool:
    if progress.stop_reason == "length":
        return progress.guard.get("cutBy") == "contextWindow"
    if progress.unfinished == "model_context_window_exceeded":
        return True
    return progress.stop_reason == "error" and bool(re.search(CONTEXT_OVERFLOW, progress.error))


def with_cause(progress: Progress, why: str) -> str:
    """Add to why a reply failed which of the model's sizes was too small, if either."""
    if is_context_full(progress):
        return f"the model's context is full: {why}. Resume with a --model that has a larger one, or shorten the brief"
    if progress.stop_reason == "length" and progress.guard.get("cutBy") == "maxTokens":
        return f"{why} at the model's maxTokens of {number_at(progress.guard, 'tokens')}; resume lets it go on"
    return why


def never_answered(status: Status) -> str:
    progress = status.progress
    if progress.heard or progress.error or not progress.briefed:
        return ""
    return "; the model never answered. If its server takes few requests at once, use --jobs"


def resume_flags(status: Status) -> list[str] | None:
    """The flags without which `resume` would fail in the same way, or None if no flags can be named."""
    progress = status.progress
    if lacks_provider(status) or is_context_full(progress):
        return None
    if progress.guard.get("refused") == "price":
        return ["--budget", "none", "--max-cost", "none"]
    if status.outcome == "timeout" and never_answered(status):
        return ["--jobs", "1"]
    return []


def limit_reached(status: Status, limit: str) -> str:
    lane = status.lane
    if limit == "cost_limit":
        own = status.progress.spent.cost >= (lane.max_cost or NEVER)
        return f"stopped at its limit of ${lane.max_cost}" if own else "the wave's budget is spent"
    if limit == "turn_limit":
        return f"stopped at its limit of {count(lane.max_turns or 0, 'turn')}"
    return f"stopped short of its deadline of {lane.deadline_sec} s"


def verdict(status: Status) -> tuple[str, str | None, str | None, str | None]:
    """A lane's state, cause and outcome, and why it is suspect. A whole answer outranks how pi ended."""
    lane, progress, record = status[:3]
    limit = "cost_limit" if record.stop == "budget" else progress.limit
    if status.alive:
        return "running" if progress.started else "starting", None, None, one_line(progress.error, 500) or None
    if progress.answered and limit:
        return "settled", None, limit, limit_reached(status, limit)
    if progress.answered and record.step and record.unsealed_since:  # format 1 has no steps, and seals on demand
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
        why = f"ended by its deadline of {lane.deadline_sec} s{never_answered(status)}"
        return "failed", "deadline", "timeout", why
    if record.stop == "budget" or (progress.settled and limit):
        return "settled", None, limit, limit_reached(status, limit)
    if progress.settled and not progress.answered:
        if progress.stop_reason == "error" and not progress.unfinished:
            return "settled", None, "model_error", with_cause(progress, one_line(progress.error, 500))
        cut = progress.unfinished or progress.stop_reason.replace("stop", "")
        why = f"the last message was cut short ({cut})" if cut else "the answer is empty"
        return "settled", None, "incomplete", with_cause(progress, why)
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
    notes: list[str]


class Collected(NamedTuple):
    status: Status
    artifact: str | None = None
    notes: Sequence[str] = ()
    change: Change | None = None
    delivered: bool = True
    text: str | None = None
    earlier: str = ""  # what the lane reported before its last words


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


def usage_cells(statuses: Sequence[Status]) -> list[str]:
    usage = total(status.progress.usage for status in statuses)
    tokens = sum(usage[:4])
    cells = [f"{tokens / 1e6:.1f}M tok" if tokens >= 1e6 else f"{tokens / 1e3:.1f}k tok", f"${usage.cost:.3f}"]
    if any(map(is_usage_low, statuses)):
        return [f"at least {cell}" for cell in cells]
    return cells


def cached_share(statuses: Sequence[Status]) -> list[str]:
    usage = total(status.progress.usage for status in statuses)
    sent = usage.input + usage.cache_read + usage.cache_write
    return [f"{usage.cache_read / sent:.0%} cached"] if sent else []


def usage_json(statuses: Sequence[Status]) -> Json:
    usage = total(status.progress.usage for status in statuses)
    low = {"partial": True} if any(map(is_usage_low, statuses)) else {}
    return {**to_json(usage), "cost": round(usage.cost, 10), **low}


def is_usage_low(status: Status) -> bool:
    """Whether a reply broke off before its usage was known."""
    return status.progress.lost_usage or (status.progress.in_reply and not status.alive)


def tally(words: Iterable[str]) -> str:
    ranked = sorted(Counter(words).items(), key=lambda item: item[0] != "running")
    return " · ".join(f"{number} {word}" for word, number in ranked)


def models_of(statuses: Iterable[Status]) -> list[str]:
    return sorted({status.progress.model for status in statuses} - {""})


def totals_line(wave: Wave, statuses: Sequence[Status]) -> str:
    outcomes = f"{wave.slug}: {tally(status.outcome or 'running' for status in statuses)}"
    tokens, cost = usage_cells(statuses)
    usage = [tokens, *cached_share(statuses), cost]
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
    notes = ["overdue" if status.overdue else "", activity(status) or status.error]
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
        idle = waiting or (status.outcome and not status.progress.heard)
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
        figures = [count(progress.turns, "turn"), *usage_cells([status]), one_line(progress.stop_reason, 12)]
        figures = [] if narrow else [*figures, age, progress.model if mixed else ""]
        return [status.lane.name, status.state, status.outcome or "", *figures, remarks(status)]

    groups, mixed = alike(statuses), len(models_of(statuses)) > 1
    rows = aligned([cells(group[0]) for group in groups if len(group) == 1])
    return [*rows, *(shared_line(group) for group in groups if len(group) > 1), totals_line(wave, statuses)]


def lane_json(lane: Lane, **fields: object) -> Json:
    return {"name": lane.name, **fields, **({"worktree": lane.tree.path} if lane.tree else {})}


def lane_paths(lane: Lane) -> Json:
    suffixes = {"briefPath": BRIEF, "eventsPath": EVENTS, "errPath": ERR}
    return {key: lane.path(suffix) for key, suffix in suffixes.items()}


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
        for status, artifact, notes, change, delivered, text, earlier in results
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


def result_lines(result: Collected, wide: bool, mixed: bool) -> Iterator[str | tuple[str, str]]:
    """A lane's part of a report: pmd's own lines, and the lane's texts, each with where to find it whole."""
    status, artifact, notes, change, _, text, earlier = result
    summary = (change.diffstat.rpartition("\n")[2].strip() or "no changes") if change and wide else ""
    summary = re.sub(r", (\d+) \w+\((.)\)", r" \2\1", summary.replace(" changed", ""))
    detail = (status.error or activity(status)) if wide else remarks(status)
    place = nearby(artifact) if artifact and not wide else None
    passed = "check passed" if status.record.checked and not wide else ""
    facts = [status.outcome, passed, status.progress.model if mixed else "", place, summary, *notes, detail]
    yield f"== {status.lane.name}: " + " · ".join(dict.fromkeys(filter(None, facts)))
    log = command("log", status.lane.wave, status.lane.name)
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
        more = f", .patch; worktrees: {listing(sorted(patterns))}" if trees else ""
        yield f"Files: {nearby(wave.file('-LANE.md'))}{more}"
    changes = [(each.status, each.change) for each in results if each.change and not each.status.suspect]
    if ready := [(status, change) for status, change in changes if change.unapplied]:
        files = Counter(name for _, change in ready for name in re.findall(r"(?m)^ (.+?) +\| ", change.diffstat))
        if shared := [name for name, lanes in files.items() if lanes > 1]:
            yield f"Several lanes change {listing(shared, 3)}; to take only one, name it after the wave."
        yield on("apply", [status for status, _ in ready])
    ended = [each.status for each in results if each.status.suspect and not each.status.alive]
    if suspects := [status for status in ended if resume_flags(status) is not None]:
        crowded = len(wave.lanes) > 1 and any(re.search(r"(?i)\b429\b|rate.?limit", s.error or "") for s in suspects)
        flags = {"--jobs": str(max(1, min(4, (wave.jobs or len(wave.lanes)) // 2)))} if crowded else {}
        flags |= {"--budget": f"{wave.budget:g}"} if wave.budget else {}
        for status in suspects:
            needed = resume_flags(status) or []
            flags |= dict(zip(needed[::2], needed[1::2]))
        names = [status.lane.name for status in suspects] if len(results) < len(wave.lanes) or suspects != ended else []
        yield f"Resume: {command('resume', wave.slug, *names, *chain(*flags.items()), '--wait')}"


def collect_lines(wave: Wave, results: Sequence[Collected]) -> list[str]:
    """The report. Short texts stay whole, and long ones share what is left of the budget."""
    statuses, parts = [result.status for result in results], list[Any]()
    wide, mixed, by_name = len(results) > WIDE, len(models_of(statuses)) > 1, {r.status.lane.name: r for r in results}
    for group in alike(statuses):
        shared = [f"== {shared_line(group)}"]
        parts += shared if len(group) > 1 else result_lines(by_name[group[0].lane.name], wide, mixed)
    waiting = f". Next: {command('collect', wave.slug, '--wait')}" if exit_code(statuses) == RUNNING else ""
    parts += [*next_steps(wave, results), totals_line(wave, statuses) + waiting]
    budget = PRINT_BUDGET - sum(weight(part) for part in parts if isinstance(part, str))
    texts = sorted((len(part[0]), index) for index, part in enumerate(parts) if isinstance(part, tuple))
    for rank, (_, index) in enumerate(texts):
        parts[index] = excerpt(parts[index][0], max(0, budget) // (len(texts) - rank), parts[index][1])
        budget -= weight(parts[index])
    return list(filter(None, parts))


def collected_code(results: Sequence[Collected]) -> int:
    code = exit_code([result.status for result in results])
    return SUSPECT if code == DONE and not all(result.delivered for result in results) else code


def delegate_summary(status: Status) -> tuple[Json, str]:
    lane, progress, record = status[:3]
    model, thinking = progress.model or lane.model, text_at(progress.guard, "thinking") or lane.thinking
    elapsed = round(max(0, (record.ended_at or 0) - (record.started_at or NEVER)), 1)
    data = {"role": lane.role, "model": model, "thinking": thinking, "outcome": status.outcome, "turns": progress.turns}
    cells = [lane.role, model, f"thinking {thinking}", status.outcome, f"{elapsed}s", count(progress.turns, "turn")]
    line = " · ".join([*map(str, cells), *usage_cells([status])])
    return data | {"durationSec": elapsed, "usage": usage_json([status])}, line


def overview_lines(waves: Sequence[tuple[Wave, Sequence[Status], dict[str, list[str]]]]) -> list[str]:
    rows, pending = [], []
    for wave, statuses, chores in waves:
        age = f"{duration(statuses[0].now - wave.owner.started_at)} ago"
        cost = usage_cells(statuses)[1]
        left = ", ".join(f"{len(names)} {chore}" for chore, names in chores.items() if names)
        rows.append([wave.slug, age, tally(status.outcome or "running" for status in statuses), cost, left])
        pending += [wave.slug] if left or exit_code(statuses) == RUNNING else []
    usage = usage_cells([status for _, statuses, _ in waves for status in statuses])
    last = " · ".join([count(len(rows), "wave"), *usage, f"to attend to: {listing(pending[::-1], 5) or 'none'}"])
    advice = f". To delete the rest: {command('release', '--all')}" if len(pending) < len(rows) else ""
    return [*aligned(rows), last + advice]


def release_lines(results: Sequence[Json], named: bool) -> Iterator[str]:
    for result in results:
        yield from (f"kept {nearby(path)}, which you wrote" for path in result.get("kept", ()))
        if named and result["released"]:
            yield f"{result['wave']}: released"
        elif not named and not result["released"]:
            yield f"{result['wave']} stays: {'; '.join(why for why in result['reasons'] if '--force' not in why)}"
    if not named:
        yield f"{sum(result['released'] for result in results)} of {count(len(results), 'wave')} released"


def landing(lane: Lane, outcome: Json) -> str:
    if "blocked" in outcome:
        causes = "untracked (git add or move it), unwritable, or holding what git would not give back"
        return f"nothing changed; in the way: {listing(outcome['blocked'], 40)}. Each is {causes}"
    if "conflicts" in outcome and "applied" in outcome:
        return f"applied; resolve the conflicts in {listing(outcome['conflicts'], 40)}"
    if "conflicts" in outcome:
        markers = command("apply", lane.wave, lane.name, "--allow-conflicts")
        return f"nothing changed; it conflicts in {listing(outcome['conflicts'], 40)}. To write markers: {markers}"
    return "applied" if "applied" in outcome else f"not applied: {outcome['error']}"


def checkpoint(status: Status, brief: str) -> str:
    lane, progress, record = status[:3]
    earlier = sum(progress.tools_used.values()) - len(progress.recent_calls)
    unfinished = [*progress.interrupted_calls, *progress.open_calls.values()]
    risky = sorted({*progress.tools_used, *(call.tool for call in unfinished)} - set(split_tools(DEFAULT_TOOLS)))
    texts = [progress.interrupted_text, *progress.answers]
    texts += [] if progress.answered else [progress.text, "".join(progress.fragments)]
    quotes = {
        "Task": brief if len(brief) <= 2000 else f"{brief[:2000]}\n[cut; the whole brief: {lane.path(BRIEF)}]",
        "Last text": "\n\n".join(filter(None, dict.fromkeys(texts))),
        f"The end of the output of --{record.stop}": record.output,
    }
    lists: dict[str, Iterable[object]] = {
        "Completed tool calls": [f"({earlier} earlier)", *progress.recent_calls] if earlier else progress.recent_calls,
        "Interrupted tool calls": unfinished,
        "Files written by edit or write": [name.replace("\n", " ") for name in progress.written],
    }
    sections = {"Why it stopped": f"{status.outcome}: {status.error}"}
    sections |= {title: quoted(text, "> ") for title, text in quotes.items() if text.strip()}
    sections |= {title: "\n".join(f"- {item}" for item in items) for title, items in lists.items() if items}
    if risky:
        sections["Effects on disk"] = f"May remain in {lane.cwd}, from {listing(risky)}. Nothing was undone."
    title = "To start over, with that mended" if status.outcome == "configuration_error" else "To continue"
    if (flags := resume_flags(status)) is not None:
        sections[title] = command("resume", lane.wave, lane.name, *flags, "--wait")
    body = (f"## {title}\n{text}\n" for title, text in sections.items())
    return "\n".join([f"# Checkpoint of {lane.wave}/{lane.name}: not finished\n", *body])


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
        start, self.mid_line = "| " if text and not self.mid_line else "", self.mid_line or bool(text)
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
CACHES = (
    r"(^|/)(__pycache__|node_modules|\.?venv|vendor|Pods|[^/]*\.(egg-info|pyc|tsbuildinfo)|\.\w*cache|\.DS_Store"
    r"|\.(tox|nox|gradle|next|turbo|yarn|pnpm-store|hypothesis|coverage|terraform|pi/(npm|git|work)))/?$"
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


def write(stream: TextIO, text: str) -> None:
    stream.write(printable(text))
    stream.flush()


def warn(*messages: str) -> None:
    with suppress(OSError):
        write(sys.stderr, "".join(f"pmd: {message}\n" for message in messages if message))


def list_folder(folder: str, remedy: str = "choose another --work-dir") -> list[str]:
    with refusing(f"list {folder}", remedy), suppress(FileNotFoundError):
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

    powers = [wave.id, wave.pi_bin, [(lane.origin, lane.prepare, lane.check, lane.approve) for lane in wave.lanes]]
    return hashlib.blake2s(json.dumps(powers).encode(), key=machine_key()[32:64].encode()).hexdigest()


def manifest_bytes(wave: Wave) -> bytes:
    def stored(record: Lane | Owner | Tree) -> Json:
        return {key: value for key, value in to_json(record).items() if key in STORED_RULES and key != "stem"}

    lanes = [stored(lane) | lane_paths(lane) | {"tree": lane.tree and stored(lane.tree)} for lane in wave.lanes]
    header = {"formatVersion": FORMAT, "wave": wave.slug, "id": wave.id, "piBin": wave.pi_bin}
    pace = {"killGraceMs": wave.kill_grace_ms, "jobs": wave.jobs, "budget": wave.budget, "signature": wave.signature}
    return json.dumps(header | pace | {"owner": stored(wave.owner), "lanes": lanes}, indent=1).encode() + b"\n"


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
        wave = Wave(slug, folder, owner=owner, **fields)
        return wave._replace(lanes=tuple(wave.enrol(parse_lane(lane)) for lane in wave.lanes))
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


def read_record(lane: Lane) -> Record:
    facts: Json = {}
    for line in read_own(lane.path(RECORD)).splitlines():
        facts |= parse_line(line)
    valid = {key: value for key, value in facts.items() if key in STORED_RULES and STORED_RULES[key].accepts(value)}
    return Record(**fields_from(valid, Record._fields))


def note(lane: Lane, **facts: object) -> bool:
    """Add to a lane's record if possible: a full disk must not keep the lane's processes from being ended."""
    line = json.dumps({camel(field): value for field, value in facts.items()}).encode() + b"\n"
    with suppress(OSError), open(open_own(lane.path(RECORD), os.O_RDWR | os.O_APPEND), "ab", 0) as file:
        torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        return file.write(b"\n" * torn + line) >= len(line) + torn
    return False


def read_progress(lane: Lane, verbatim: bool = False) -> Progress:
    return Scanner(verbatim).scan(read_blocks(lane.path(EVENTS)))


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


def read_json(path: str, required: bool = False) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
            raise ValueError(f"the key {repeated[0]!r} is given twice")
        return dict(pairs)

    def number(text: str) -> float:  # to JavaScript, which shares the config files, 500.0 is an integer
        return int(value) if (value := float(text)).is_integer() else value

    text = read_input(path) if required or os.path.exists(path) else ""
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
    waiting = deque([Caller.folder, next((each for each in upward(root) if os.path.lexists(f"{each}/.git")), root)])
    for _ in range(5000):  # so that a mistyped name is refused quickly
        with suppress(OSError, IndexError):
            parent = waiting.popleft()
            place = parent + folder.removeprefix(root)
            if os.path.lexists(f"{place}/{slug}{MANIFEST}") and os.path.realpath(place) == place:
                return place
            children = (entry for entry in os.scandir(parent) if entry.is_dir(follow_symlinks=False))
            waiting += (child.path for child in children if child.name[0] != "." and not re.search(CACHES, child.name))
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


def detached(action: Callable[[], Json]) -> Json:
    """The answer of an action, or its error, from a fork that sees it through even if this process is killed."""

    def tell(answer: Json) -> None:
        with open(writer, "w") as pipe:
            json.dump(answer, pipe)

    reader, writer = os.pipe()
    pid = fork(lambda: tell(action()), lambda error: tell({"error": error}), keep=[writer])
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = parse_line(pipe.read())
    os.waitpid(pid, 0)
    return answer or {"error": "it was cut off; run the call again to finish it"}


def within(seconds: float, block: Callable[[], object]) -> bool:
    """Whether a call that sleeps on a lock gets it in time."""

    def expire(*_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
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
    group: int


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
    if not LINUX:
        for pid, (parent, words) in ps("command", "-E", "-ww", *(["-p", str(only)] if only else ["-A"])).items():
            known = "PATH=" in words or words.split()[:1] == ["pi"]  # pi's title hides its environment
            with suppress(OSError):
                table[pid] = Kin(parent, mark in words.split() if known else None, os.getpgid(pid))
        return table
    for pid in [only] if only else map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            state, ancestor, group = stat.read().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                table[pid] = kin = Kin(int(ancestor), False, int(group))
                with open(f"/proc/{pid}/environ", "rb") as environment:
                    table[pid] = kin._replace(marked=os.fsencode(mark) in environment.read().split(b"\0"))
    return table


def sweep(lane: Lane, patience: float, is_root: Callable[[int, Kin], bool], warned: int | None = None) -> int:
    """End the roots, what bears the lane's mark, and all their descendants: one SIGTERM each, then SIGKILL."""
    seen, kill_at, pause = {warned}, time.monotonic() + patience, 0.002
    while time.monotonic() < kill_at + 5:  # another user's process, or one stuck in the kernel, is given up on
        table = kinship(f"{MARKER}={lane.mark}")
        family = {pid for pid, kin in table.items() if kin.marked or is_root(pid, kin)}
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
    with suppress(ImportError):  # Python can be built without it
        import ctypes

        return LINUX and not ctypes.CDLL(None).prctl(36, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return False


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
GIT_SETTINGS = """core.hooksPath=/dev/null core.fsmonitor= core.splitIndex=false core.untrackedCache=false
    index.sparse=false core.safecrlf=false core.quotePath=false merge.directoryRenames=false
    user.name=pmd user.email=pmd@localhost"""
GIT_POINTERS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")  # as a git hook has them
RULE_FILES = ("AGENTS.override.md", "AGENTS.md", "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD")  # pi takes a folder's first
OWN_CONFIG = """[lfs] storage = {}\n[include] path = {}\n[include] path = {}
[core] bare = false\n[core] repositoryFormatVersion = 1\n[extensions] objectFormat = {}\n"""
PI_INSTALLS = ("-x", "**/.pi/npm/.gitignore", "-x", "**/.pi/git/.gitignore")


def without_git_location() -> Json:
    return {name: value for name, value in os.environ.items() if name not in GIT_POINTERS}


class Git(NamedTuple):
    """git in a folder: on the repository that it finds, or on the named one."""

    folder: str
    repo: str | None = None
    index_file: str | None = None

    def __call__(self, verb: str, *words: str, feed: Iterable[str] | None = None, ok: int = 0) -> str:
        # Git runs programs that a repository's config names. A clone can hold a bare repository, but no .git.
        place = {"GIT_DIR": f"{self.repo}/.git", "GIT_WORK_TREE": self.folder} if self.repo else {}
        environment = without_git_location() | place | given({"GIT_INDEX_FILE": self.index_file, "LC_ALL": "C"})
        argv = ["git", "-C", self.folder, *chain(*(("-c", setting) for setting in GIT_SETTINGS.split())), verb, *words]
        argv += [] if feed is None else ["-z", "--stdin"]
        code, output, complaint = run(argv, environment, feed=os.fsencode("".join(each + "\0" for each in feed or ())))
        unread = self.repo not in (None, self.folder) and "could not open directory" in complaint  # it may hold work
        if code not in (0, ok) or unread:
            raise Refusal(f"git failed in {nearby(self.folder)}: {one_line(complaint, 300) or f'exit {code}'}")
        return os.fsdecode(output)

    def line(self, *words: str) -> str:
        return self(*words).removesuffix("\n")

    def names(self, verb: str, *words: str) -> list[str]:
        return self("--literal-pathspecs", verb, "-z", *words).split("\0")[:-1]

    def changes(self, old: str, new: str) -> dict[str, str]:
        """Each file that differs, and how: A, D, M, or T for its type."""
        fields = self.names("diff-tree", "-r", "--name-status", old, new)
        return dict(zip(fields[1::2], fields[::2]))

    def tree_of(self, commit: str) -> str:
        return self.line("rev-parse", commit + "^{tree}")

    def path_of(self, name: str) -> str:
        return self.line("rev-parse", "--path-format=absolute", "--git-path", name)

    def commit(self, tree: str, parent: str = "", message: str = "pmd") -> str:
        return self.line("commit-tree", "--no-gpg-sign", *(["-p", parent] if parent else []), "-m", message, tree)

    def set_refs(self, refs: dict[str, str]) -> None:
        self("update-ref", feed=(f"update {name}\0{commit}\0" for name, commit in refs.items()))

    @contextmanager
    def scratch(self, index: str = "") -> Iterator[Git]:
        """The same, with a throwaway index that starts as a copy of another."""
        import shutil
        import tempfile

        with tempfile.TemporaryDirectory(prefix="pmd-") as folder:
            with suppress(FileNotFoundError):
                shutil.copy2(index, f"{folder}/index")  # git trusts the cached file times by the index's own
            yield self._replace(index_file=f"{folder}/index")

    def snapshot(self, new_files: Sequence[str] = ()) -> str:
        """A tree of the indexed files as they stand, and of these new ones."""
        # Git overlooks edits to files that are outside a sparse checkout or are assumed unchanged.
        overlooked = re.findall("\0[Sa-z] ([^\0]+)", "\0" + self("ls-files", "-z", "-v"))
        present = [name for name in overlooked if os.path.lexists(f"{self.folder}/{name}")]
        for flag in ("--no-skip-worktree", "--no-assume-unchanged") if present else ():
            self("update-index", flag, feed=present)
        self("-c", "core.sparseCheckout=false", "add", "-u")
        if new_files:
            self("update-index", "--add", "--replace", feed=new_files)
        return self.line("write-tree")

    def take(self, tree: str, names: Sequence[str]) -> str:
        """The index as a tree, with these files as another tree has them."""
        self("--literal-pathspecs", "reset", "-q", "--no-refresh", tree, "--", *names)
        return self.line("write-tree")

    def merge(self, base: str, ours: str, theirs: str, name: str) -> tuple[str, list[str]]:
        """A three-way merge of trees, and its conflicts."""
        if base in (ours, theirs) or ours == theirs:
            return theirs if base == ours else ours, []
        root = self.commit(base)
        # Spelled as `git describe` does, the commits have names in the conflict markers.
        sides = f"checkout-0-g{self.commit(ours, root)}", f"lane-{name}-0-g{self.commit(theirs, root)}"
        output = self("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", *sides, ok=1)
        tree, *conflicts = dict.fromkeys(filter(None, output.split("\0")))
        return tree, conflicts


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
    others = ["ls-files", "--others", "--directory", "--no-empty-directory"]
    others += (f"--exclude={name}" for name in (".pi", ".worktreeinclude", *RULE_FILES))
    if os.path.exists(wanted := f"{repo}/.worktreeinclude"):
        read_input(wanted)  # git would pass over one in another encoding without a word
        names = Git(repo).names(*others, f"--exclude-from={wanted}") + Git(repo).names(*others, "--exclude-standard")
    else:
        names = Git(repo).names(*others)
    names = [name for name in dict.fromkeys(names) if "/" not in name[:-1] or not re.search(CACHES, name)]
    names.sort(key=lambda name: name[:-1].count("/"))
    remedy = "If lanes need them, use --prepare to install, .worktreeinclude to copy, or git add"
    return f"Left out of the worktrees: {listing(names, 20)}. {remedy}." if names else ""


def changed_files(path: str, since: float) -> Iterator[str]:
    """The files at or below a path that have changed since a time, outside caches and dependencies."""
    tagged = any(os.path.exists(f"{path}/{tag}") for tag in ("CACHEDIR.TAG", "pyvenv.cfg"))
    if since == NEVER or tagged or os.path.islink(path) or re.search(CACHES, path):
        return
    if os.path.isdir(path):
        for name in list_folder(path, "make it readable"):
            yield from changed_files(f"{path}/{name}", since)
    elif os.path.exists(path) and os.lstat(path).st_ctime >= since:
        yield path


def is_direct(path: str) -> bool:
    """Whether no link leads to a file's folder."""
    return os.path.realpath(os.path.dirname(path)) == os.path.dirname(path)


class Stage:
    """Swaps files in the checkout, all or none. Its journal lets the next call undo a swap that was cut off."""

    def __init__(self, git: Git) -> None:
        self.repo, self.folder = git.folder, f"{git.folder}/.pmd-apply"  # so that a rename reaches every file
        self.journal = git.path_of("pmd-journal")  # where a clone cannot supply one

    def paths(self, name: str) -> tuple[str, str, str]:
        return f"{self.repo}/{name}", f"{self.folder}/old/{name}", f"{self.folder}/new/{name}"

    @staticmethod
    def fingerprint(path: str) -> list[int] | None:
        return [(stat := os.lstat(path)).st_ino, stat.st_size, stat.st_mtime_ns] if os.path.lexists(path) else None

    def clear(self) -> None:
        """Put back each file in the journal that is still as it landed, and delete the stage."""
        import shutil

        for entry in filter(None, map(parse_line, reversed(read_own(self.journal).splitlines()))):
            path, old, new = self.paths(entry["name"])
            as_landed = is_direct(path) and entry["landed"] == self.fingerprint(path)
            with suppress(OSError):  # the user has deleted the stage, or a folder holds other files
                if entry["change"] == "A" and as_landed:
                    os.renames(path, new)
                elif entry["change"] == "A":
                    os.removedirs(os.path.dirname(path))
                elif as_landed or (entry["change"] == "D" and not os.path.isfile(path)):  # it may be the only copy
                    os.renames(old, path if as_landed else f"{path}~pmd")
        remove(self.journal)
        shutil.rmtree(self.folder, ignore_errors=True)

    def swap_file(self, name: str, change: str) -> None:
        """Add, modify or delete one file, provided that it is byte for byte what the merge took it for."""
        import shutil

        path, old, new = self.paths(name)
        if not is_direct(path) or os.path.lexists(path) == (change == "A"):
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
        with open(self.journal, "a") as journal:
            landed = None if change == "D" else self.fingerprint(new)
            print(json.dumps({"name": name, "change": change, "landed": landed}), file=journal)
        os.renames(*(path, old) if change == "D" else (new, path))

    def swap(self, git: Git, ours: str, merged: str) -> list[str]:
        """Turn the checkout's files from one tree's into another's, or give the one that is in the way."""
        changes = git.changes(ours, merged)
        with refusing(f"write {self.folder}"), ExitStack() as cleanup:
            os.mkdir(self.folder)
            cleanup.callback(self.clear)
            create(f"{self.folder}/.gitignore", [b"*\n"])
            for side, tree, absent in (("old", ours, "A"), ("new", merged, "D")):
                names = [name for name, change in changes.items() if change != absent]
                git("read-tree", tree)
                git("checkout-index", f"--prefix={self.folder}/{side}/", feed=names)
            for name in sorted(changes, key=lambda name: changes[name] != "D"):  # removals make room for new files
                try:
                    self.swap_file(name, changes[name])
                except OSError:
                    return [name]
            remove(self.journal)
        return []


class Worktree:
    """A lane's folder, and its commits in the user's repository."""

    def __init__(self, lane: Lane) -> None:
        assert lane.tree
        self.lane, self.tree, self.repo, self.path = lane, lane.tree, lane.tree.repo, lane.tree.path
        self.git, self.index = Git(self.repo, self.repo), f"{self.path}.index"
        self.deed = f"{self.path}.{lane.mark}"  # renaming this file hands the folder on, to exactly one taker

    def ref(self, kind: str) -> str:
        return f"refs/pmd/{self.lane.mark}/{kind}"

    def is_held(self) -> bool:
        return os.path.isfile(self.deed) and os.path.isdir(self.path) and os.path.realpath(self.path) == self.path

    def make(self) -> None:
        if self.is_held():  # it was handed on, and what has been edited there since is this lane's work
            return self.seal()
        start = read_record(self.lane).start
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        create(self.deed)
        os.mkdir(self.path)
        Git(self.path, self.repo, self.index)("read-tree", "--reset", "-u", start)
        os.makedirs(self.lane.cwd, exist_ok=True)  # it may hold no tracked file
        self.make_repository(start)
        copied = self.copy_extras()
        note(self.lane, seen=self.git.tree_of(start))
        return self.overlook() if copied else None

    def make_repository(self, head: str) -> None:
        import shutil

        own, common = self.git("rev-parse", "--path-format=absolute", "--git-dir", "--git-common-dir").splitlines()
        os.makedirs(f"{self.path}/.git/objects/info")
        os.makedirs(f"{self.path}/.git/refs/heads")
        copies = {name: f"{common}/{name}" for name in ("info", "shallow", "hooks", "git-crypt")}
        copies |= {"info/sparse-checkout": f"{own}/info/sparse-checkout", "index": self.index}
        for name, source in copies.items():
            with suppress(FileNotFoundError):
                (shutil.copytree if os.path.isdir(source) else shutil.copy2)(source, f"{self.path}/.git/{name}")
        values = (f"{common}/lfs", f"{common}/config", f"{own}/config.worktree", "sha256" if head[40:] else "sha1")
        config = OWN_CONFIG.format(*(json.dumps(value, ensure_ascii=False) for value in values))
        refs = self.git("for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/remotes", "refs/tags")
        files = {"config": config, "packed-refs": refs, "objects/info/alternates": f"{common}/objects\n"}
        files |= {"HEAD": f"ref: refs/heads/{self.lane.mark}\n", f"refs/heads/{self.lane.mark}": head + "\n"}
        for name, text in files.items():
            create(f"{self.path}/.git/{name}", [os.fsencode(text)])

    def copy_extras(self) -> bool:
        """Copy pi's setup and rules, and the ignored files that .worktreeinclude matches."""
        import shutil

        setup = [f"{folder}/{name}" for folder in upward(self.lane.origin) for name in (".pi", *RULE_FILES)]
        names = self.git.names("ls-files", "--others", "-x", "**/.pi/work", "--", *setup)
        if os.path.exists(wanted := f"{self.repo}/.worktreeinclude"):
            matched = self.git.names("ls-files", "--others", "--ignored", f"--exclude-from={wanted}")
            names += self.git("check-ignore", feed=matched, ok=1).split("\0")[:-1]
        pairs = {f"{self.repo}/{name}": f"{self.path}/{name}" for name in names}
        pairs = {
            source: copy for source, copy in pairs.items() if not is_inside(source, os.path.dirname(self.lane.stem))
        }
        for source, copy in pairs.items():
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if source.endswith("/"):  # a nested repository
                shutil.copytree(source, copy, symlinks=True, dirs_exist_ok=True)
            elif not os.path.lexists(copy):
                shutil.copy2(source, copy, follow_symlinks=False)
        for source, copy in pairs.items():
            if not os.path.exists(copy):  # a relative link that leads out of the repository
                os.unlink(copy)
                os.symlink(os.path.realpath(source), copy)
        return bool(pairs)

    def is_borrowed(self, name: str) -> bool:
        """Whether a file is a link to dependencies, or into the checkout."""
        if not os.path.islink(path := f"{self.path}/{name}"):
            return False
        target = os.path.realpath(path)
        return is_inside(target, self.repo) or bool(re.search(CACHES, name) or re.search(CACHES, target))

    def is_work(self, name: str) -> bool:
        """Whether a new file can be in a result. One in a nested repository cannot."""
        path = f"{self.path}/{name}"
        nested = ".git" in name.split("/") or any(os.path.lexists(f"{self.path}/{each}/.git") for each in parents(name))
        return not nested and not self.is_borrowed(name) and (os.path.islink(path) or os.path.isfile(path))

    def set_aside(self, start: str) -> list[str]:
        """The refs of a stash, and of commits that the folder no longer shows. The user's branches are packed."""
        with suppress(Refusal):  # the lane may have broken its repository
            unmerged = ("--no-merged=HEAD", f"--no-merged={start}", "refs/stash", "refs/heads")
            refs = Git(self.path, self.path)("for-each-ref", "--format=.git/%(refname)", *unmerged).split()
            return [name for name in refs if os.path.exists(f"{self.path}/{name}")]
        return []

    def survey(self, seen: str, since: float, written: Iterable[str] = ()) -> tuple[str, list[str]]:
        """A git tree of the folder as it stands, and the files outside that tree that have changed since a time."""
        with Git(self.path, self.repo).scratch(self.index) as git:
            git("read-tree", "--reset", seen)
            new = git.names("ls-files", "--others", "--exclude-standard", *PI_INSTALLS)
            tree, made = git.snapshot(list(filter(self.is_work, {*new, *written}))), []
            if linked := [
                name for name in git.changes(seen, tree) if any(map(self.is_borrowed, [name, *parents(name)]))
            ]:
                tree = git.take(seen, linked)
            submodules = re.findall("\x00160000 [^\t]+\t([^\0]+)", "\0" + git("ls-files", "-z", "--stage"))
            for entry in git.names("ls-files", "--others", "--directory") + submodules:
                files = list(islice(changed_files(f"{self.path}/{entry.rstrip('/')}", since), 4))
                made += [entry] if len(files) > 3 else [file.removeprefix(self.path + "/") for file in files]
        return tree, made

    def overlook(self) -> None:
        """Take what has changed in the folder as nobody's work."""
        seen = self.survey(read_record(self.lane).seen, NEVER)[0]
        self.git.set_refs({self.ref("seen"): self.git.commit(seen)})
        note(self.lane, seen=seen)

    def written(self) -> Iterator[str]:
        """What the lane set out to write or to add is its work even where git ignores it, unless the user has one."""
        names = (name.removeprefix("@") for name in read_progress(self.lane).written if is_text(name))
        paths = [os.path.realpath(os.path.join(self.lane.cwd, os.path.expanduser(name))) for name in names]
        with suppress(Refusal):  # the lane may have broken its repository
            added = Git(self.path, self.path).names("ls-files", "--cached", "--ignored", "--exclude-standard")
            paths += (f"{self.path}/{name}" for name in added)
        inside = (path.removeprefix(self.path + "/") for path in paths if is_inside(path, self.path))
        return (name for name in inside if not os.path.lexists(f"{self.repo}/{name}"))

    def seal(self) -> None:
        """Take what has changed in the folder as the lane's work, and commit that as its result."""
        git, lane, record = self.git, self.lane, read_record(self.lane)
        seen, made = self.survey(record.seen, record.unsealed_since or NEVER, self.written())
        made += self.set_aside(record.start)
        work, conflicts = git.merge(record.seen, git.tree_of(record.result or record.start), seen, lane.name)
        if conflicts:  # with what --prepare wrote, so the lane's file is taken whole
            with git.scratch() as scratch:
                scratch("read-tree", work)
                work = scratch.take(seen, conflicts)
        result = git.commit(work, record.start, f"{lane.wave}/{lane.name}")
        git.set_refs({self.ref("result"): result, self.ref("seen"): git.commit(seen)})
        if not note(lane, result=result, seen=seen, made=sorted({*record.made, *made})[:1000], unsealed_since=0):
            raise Refusal("cannot write the lane's record; check the disk's space")

    def sealed(self) -> Record:
        """The record of an ended lane, with its result. Sealing is tried again if it failed at the time."""
        if self.tree.starts and not read_record(self.lane).start:
            upgrade_worktrees(os.path.dirname(self.lane.stem))
        name, record = self.lane.name, read_record(self.lane)
        if not record.start or (record.unsealed_since and not self.is_held()):
            raise Refusal(f"lane {name} has no result, and its worktree {self.path} is gone")
        try:
            if record.unsealed_since:
                self.seal()
        except Refusal as refusal:
            remedy = f"mend that, and run {command('collect', self.lane.wave, name)}"
            raise Refusal(f"the result of lane {name} cannot be sealed ({refusal}); {remedy}") from refusal
        return (record := read_record(self.lane))._replace(result=record.result or record.start)

    def merge(self, git: Git, base: str, result: str) -> tuple[str, str, list[str]]:
        """A tree with the checkout's version of what a result changes; its merge with the result; and the conflicts."""
        paths = {name: f"{self.repo}/{name}" for name in git.changes(base, result)}
        present = {n for n, path in paths.items() if is_direct(path) and (os.path.islink(path) or os.path.isfile(path))}
        git("read-tree", base)
        git("update-index", "--force-remove", feed=paths.keys() - present)
        git("update-index", "--add", "--replace", feed=present)
        ours = git.line("write-tree")
        return ours, *git.merge(git.tree_of(base), ours, git.tree_of(result), self.lane.name)

    def has_reached(self, base: str, commit: str) -> bool:
        """Whether a merge would change nothing. Mostly the first file settles that, by being as it was."""
        if first := re.match(r":\d+ \d+ (\w+) (\w+) [AMD]\0([^\0]+)", self.git("diff-tree", "-r", "-z", base, commit)):
            now = self.git("hash-object", "--", first[3], ok=128).strip() or "0" * len(base)
            if now == first[1] != first[2] and not os.path.islink(f"{self.repo}/{first[3]}"):
                return False
        with self.git.scratch() as git:
            ours, merged, conflicts = self.merge(git, base, commit)
        return merged == ours and not conflicts

    def last_applied(self, last: str) -> str:
        """The latest commit, up to the given one, whose work is in the checkout: by `apply`, or by any other means."""
        base = self.git.line("merge-base", self.ref("base"), last)
        for commit in self.git("rev-list", "--reverse", f"{base}..{last}").split() if base != last else ():
            base = commit if self.has_reached(base, commit) else base
        return base

    def is_unapplied(self, record: Record) -> bool:
        """Whether the checkout has neither the result, nor that of a continuation which builds on it."""
        result = record.result
        if not result or record.passed_over or (base := self.last_applied(result)) == result:
            return False
        heirs = self.git("for-each-ref", "--format=%(objectname)", "--contains", result, "refs/pmd").split()
        reached = (self.last_applied(heir) for heir in {*heirs} - {result} if self.git.changes(base, heir))
        return all(self.git("rev-list", f"{commit}..{result}") for commit in reached)

    def in_the_way(self, base: str, ours: str, touched: dict[str, str], conflicts: list[str]) -> set[str]:
        """The untracked files that a merge would change. Those that an earlier lane of the line has added are fair."""
        both_add = {name for name, change in self.git.changes(base, ours).items() if change == "A"}
        contested = {name for name in (*touched, *conflicts) if name in both_add or not self.lane.from_}
        # Where case does not tell names apart, a file that only changes its case would be taken for two.
        removed = {name.casefold() for name, change in touched.items() if change == "D"}
        twins = {name for name in both_add if name.casefold() in removed}
        untracked = contested.difference(self.git.names("ls-files"))
        return twins | {
            name for name in untracked if os.path.isfile(f"{self.repo}/{name}") and touched.get(name) != "A"
        }

    def apply(self, allow_conflicts: bool) -> Json:
        """Merge the result into the checkout, whole or not at all."""
        with suppress(OSError):  # one at a time in a checkout, unless its file system locks only files
            fcntl.flock(os.open(self.repo, os.O_RDONLY), fcntl.LOCK_EX)
        (stage := Stage(self.git)).clear()
        base = self.last_applied(result := self.sealed().result)
        with self.git.scratch() as git:
            ours, merged, conflicts = self.merge(git, base, result)
            blocked = self.in_the_way(base, ours, touched := git.changes(ours, merged), conflicts)
            if blocked or (conflicts and not allow_conflicts):
                return given({"conflicts": sorted({*conflicts, *blocked}), "blocked": sorted(blocked) or None})
            if unmarked := [name for name in conflicts if name not in touched]:  # binary, so the lane's goes beside it
                git("read-tree", merged)
                for entry in git.names("ls-tree", result, "--", *unmarked):
                    mode, _, blob, name = re.split("[ \t]", entry, maxsplit=3)
                    conflicts.append(f"{name}~{self.lane.name}")
                    git("update-index", "--add", "--cacheinfo", mode, blob, conflicts[-1])
                merged = git.line("write-tree")
            if merged != ours and (obstacles := stage.swap(git, ours, merged)):
                return {"conflicts": obstacles, "blocked": obstacles}
        self.record_applied(result)
        return {"applied": True, "conflicts": conflicts} if conflicts else {"applied": True, "idle": merged == ours}

    def record_applied(self, result: str) -> None:
        """Move the base of every lane that shares some of these commits."""
        for commit in self.git("rev-list", "--reverse", f"{self.ref('base')}..{result}").split():
            having = set(self.git("for-each-ref", "--format=%(refname)", "--contains", commit, "refs/pmd").split())
            bases = {name.removesuffix("result") + "base" for name in having if name.endswith("/result")}
            self.git.set_refs(dict.fromkeys(bases - having, commit))

    def losses(self) -> Iterator[str]:
        """What releasing the lane would destroy."""
        name, record = self.lane.name, self.sealed()
        if self.is_unapplied(record):
            remedy = command("resume" if record.stop else "apply", self.lane.wave, name)
            yield f"lane {name} has unapplied work; run {remedy}"
        if self.is_held() and record.seen:
            seen, made = self.survey(record.seen, record.ended_at or NEVER)
            if edited := list(self.git.changes(record.seen, seen)):
                yield f"{self.path} was edited after its lane ended; move out or undo what changed: {listing(edited)}"
            made += [*record.made, *self.set_aside(record.start)]
            if made := sorted(each for each in set(made) if os.path.lexists(f"{self.path}/{each}")):
                yield f"lane {name} made files that no result holds; move them from {self.path}: {listing(made, 40)}"

    def remove(self) -> None:
        """Delete the lane's refs, and its folder if it still has the deed."""
        import shutil

        with suppress(Refusal):  # its source could not tell later that `git apply` has brought its work in
            if self.lane.from_ and (result := read_record(self.lane).result):
                self.record_applied(self.last_applied(result))
        remove(self.lane.path(RECORD))  # from here on, the lane has nothing to collect or apply
        with refusing(f"remove {self.path}"):
            with suppress(FileNotFoundError):
                os.rename(self.deed, f"{self.deed}.gone")
            if os.path.isfile(f"{self.deed}.gone") and os.path.realpath(self.path) == self.path:
                shutil.rmtree(self.path, ignore_errors=True)
                if os.path.lexists(self.path):  # it holds read-only folders, as Go's module cache does
                    run(["chmod", "-R", "u+rwx", self.path], dict(os.environ))
                    shutil.rmtree(self.path)
                if self.tree.starts:  # format 1 had linked worktrees
                    self.git("worktree", "remove", "--force", "--force", self.path, ok=128)
                for path in (self.index, f"{self.index}.lock", f"{self.deed}.gone"):
                    remove(path)
        with suppress(OSError):  # they hold other lanes' worktrees
            for folder in parents(self.path)[:-3:-1]:
                os.rmdir(folder)
        if os.path.lexists(f"{self.repo}/.git"):  # it may have moved
            self.git("update-ref", feed=(f"delete {self.ref(kind)}\0" for kind in ("base", "result", "seen")))


def upgrade_worktrees(folder: str) -> None:
    """Record what format 1 worked out from other waves: a lane's result is the folder as the next lane found it."""
    import shutil

    @cache
    def chained(git: Git, *starts: str) -> str:
        return git.commit(starts[-1] + "^{tree}", chained(git, *starts[:-1])) if starts[1:] else starts[0]

    tenants: list[Worktree] = []
    for slug in wave_slugs(list_folder(folder)):
        with suppress(Refusal, OSError):
            lanes = parse_manifest(read_own(f"{folder}/{slug}{MANIFEST}"), folder, slug).lanes
            tenants += (Worktree(lane) for lane in lanes if lane.tree and lane.tree.starts)
    for old in (each for each in tenants if not read_record(each.lane).start):
        with suppress(Refusal, OSError):  # then it has no result, and collect and release say so
            git, starts = old.git, old.tree.starts
            heirs = [each.tree.starts[len(starts) :] for each in tenants if each.path == old.path]
            start, result = chained(git, *starts), chained(git, *starts, *max(heirs, key=len)[:1])
            git.set_refs({old.ref("base"): starts[0], old.ref("result"): result})
            if result != start:
                note(old.lane, start=start, result=result)
                continue
            shutil.copy2(Git(old.path, old.path).path_of("index"), old.index)
            replace(old.deed, b"", old.lane.path(DRAFT))
            note(old.lane, start=start, seen=git.tree_of(start), unsealed_since=read_record(old.lane).started_at or 1)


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
LONGEST_BOOT = 30  # that holds up the next one
MOST_STANDBYS = 4  # pis that are booted ahead of their turn
LOCKED_OUT = rb"settings\.json: Lock file is already being held|code: 'ELOCKED'"
REBOOT_PAUSES = (0, 0.25, 0.5, 1, 2, 4, 8)  # together they outlast a stale lock, which pi breaks after 10 s
EDITABLES = ("*.pth", "__editable__*", "*.dist-info/direct_url.json")
# A spawned pi waits here for a line, and so has its pid before it has its turn to boot.
GATE = ("sh", "-c", 'read -r _ && exec "$@"', "sh")


def login_lock() -> str:
    return os.path.realpath(f"{agent_dir()}/auth.json") + ".lock"


def refresh_time() -> float:
    return LONGEST_REFRESH if os.path.exists(login_lock()) else 0


def is_spent(wave: Wave) -> bool:
    """Whether the costs that the guards have entered use up the budget."""
    costs = re.findall(rb"-?\d[\d.]*(?:e-?\d+)?", read_own(wave.file(SPENT))) if wave.budget else []
    return sum(map(float, costs)) >= (wave.budget or NEVER)


def lane_environment(lane: Lane) -> Json:
    own = {MARKER: lane.mark, **dict.fromkeys(CHILD_FLAGS, "1"), "PWD": lane.cwd}
    own |= {"PI_CODING_AGENT_DIR": agent_dir()} if os.environ.get("PI_CODING_AGENT_DIR") else {}
    return (moved_environment(lane.tree) if lane.tree else dict(os.environ)) | own


def moved_environment(tree: Tree) -> Json:
    """The caller's environment, in which every way into the checkout leads to the worktree instead."""
    import glob

    def move(entry: str) -> str:
        real = os.path.realpath(entry) if entry.startswith("/") else ""
        moved = (new + real.removeprefix(old) for old, new in moves.items() if is_inside(real, old))
        return next(moved, re.sub(mention, lambda found: f"{found[1]!s}{tree.path}", entry))

    moves, mention = {tree.repo: tree.path}, r"""(^|[\s="',;]|file://|-[IL])""" + re.escape(tree.repo) + r"(?![\w.-])"
    for venv in map(os.path.realpath, filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))):
        site = f"{glob.escape(venv)}/lib/*/site-packages"  # wherever it is, an editable install imports the checkout
        installs = map(os.path.realpath, chain(*(glob.glob(f"{site}/{name}") for name in EDITABLES)))
        if any(os.fsencode(tree.repo) in read_own(path) for path in installs):
            moves[venv] = f"{tree.path}/.venv"
    inherited = without_git_location()
    lists = {name: re.split(":(?!//)", value) for name, value in inherited.items() if not name.startswith("PI_")}
    moved = {name: ":".join(map(move, entries)) for name, entries in lists.items()}
    if (node := which("node")) and move(os.path.dirname(node)) != os.path.dirname(node):  # pi needs it, and only it
        with suppress(FileExistsError):
            os.makedirs(links := f"{tree.path}/.git/pmd-bin")
            os.symlink(node, f"{links}/node")
        moved["PATH"] = f"{links}:{moved['PATH']}"
    return inherited | moved


def pi_argv(wave: Wave, lane: Lane) -> list[str]:
    argv = [wave.pi_bin, "--mode", "json", "--session", lane.path(SESSION), "-ns", "-e", wave.file(GUARD_FILE)]
    argv += ["--tools", lane.tools] if lane.tools else ["--no-tools"]
    argv += ["--model", lane.model] if lane.model else []
    argv += ["--thinking", lane.thinking] if lane.thinking else []
    argv += ["-ne"] if lane.no_extensions else []
    argv += [] if lane.mcp else ["--no-mcp"]
    argv += worktree_setup_flags(wave, lane) if lane.tree else trust_flags(lane.trusted)
    return [*argv, "@" + lane.path(BRIEF)]


def trust_flags(trusted: bool | None) -> list[str]:
    if trusted is None:
        return []
    return ["--approve" if trusted else "--no-approve"]


def worktree_setup_flags(wave: Wave, lane: Lane) -> list[str]:
    """Flags that make a pi in a worktree load what it would load in the checkout."""
    trusted = lane.trusted
    if not any(os.path.exists(f"{lane.origin}/{name}") for name in PI_SETUP):
        return trust_flags(saved_trust(lane.origin) if trusted is None else trusted)

    extension_may_decide = trusted is None and not lane.no_extensions and has_user_extensions()
    if trusted is None:
        trusted = bool(saved_trust(lane.origin))
    stranded = [] if lane.no_extensions else stranded_sources(lane)
    if not (extension_may_decide or (trusted and stranded)):
        return trust_flags(trusted)

    setup = probe_setup(wave, lane)
    flags = trust_flags(setup["trusted"])
    for path in setup["extensions"]:
        if any(is_inside(path, source) for source in stranded):
            flags += ["-e", path]
    return flags


def pi_settings(folder: str) -> Json:
    return parse_line(read_own(os.path.realpath(f"{folder}/settings.json")).lstrip(b"\xef\xbb\xbf"))


def has_user_extensions() -> bool:
    settings = pi_settings(agent_dir())
    files = set(list_folder(f"{agent_dir()}/extensions")) - {"pmd.js"}
    return bool(files or settings.get("extensions") or settings.get("packages"))


def stranded_sources(lane: Lane) -> list[str]:
    """The extensions and packages that the project's settings name by a path that leads nowhere from the worktree."""
    settings = pi_settings(f"{lane.origin}/.pi")
    lists = [entries for key in ("extensions", "packages") if isinstance(entries := settings.get(key), list)]
    stranded = []
    for entry in filter(is_text, (text_at(entry, "source") or entry for entry in chain(*lists))):
        theirs = os.path.normpath(os.path.join(lane.origin, ".pi", entry))
        ours = os.path.normpath(os.path.join(lane.cwd, ".pi", entry))
        if os.path.exists(theirs) and not os.path.exists(ours):
            stranded.append(theirs)
    return stranded


def probe_setup(wave: Wave, lane: Lane) -> Json:
    """Ask a pi in the checkout whether it trusts the project, and which extensions it loads."""
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        create(f"{folder}/probe.mjs", [SETUP_PROBE.encode()])
        argv = [wave.pi_bin, "--mode", "json", "--no-session", "-ns", "--no-mcp", "-e", f"{folder}/probe.mjs"]
        argv += trust_flags(lane.trusted)
        env = dict(os.environ) | {MARKER: lane.mark, "PWD": lane.origin} | dict.fromkeys(CHILD_FLAGS, "1")
        try:
            done = subprocess.run(argv, cwd=lane.origin, env=env, input=b"", capture_output=True, timeout=LONGEST_BOOT)
        except subprocess.TimeoutExpired:
            raise Refusal(f"pi does not start in {lane.origin}") from None

    for event in map(parse_line, done.stdout.split(b"\n")):
        if event.get("type") == "pmd-setup":
            return event
    raise Refusal(f"pi does not start in {lane.origin}: {one_line(done.stderr.decode(errors='replace'), 300)}")


def guard_settings(wave: Wave, lane: Lane) -> Json:
    """The comment at the top of GUARD explains these."""
    instructions = [UNATTENDED, ROLE_INSTRUCTIONS.get(lane.role or "")]
    outer_rules = []
    if tree := lane.tree:
        instructions.append(APART.format(repo=tree.repo))
        for folder in parents(tree.repo):
            outer_rules += [path for name in RULE_FILES if os.path.isfile(path := f"{folder}/{name}")][:1]
    return {
        "brief": lane.path(BRIEF),
        "sharedBytes": lane.shared_bytes,
        "instructions": " ".join(filter(None, instructions)),
        "note": None,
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
        "tree": tree and {"repo": tree.repo, "path": tree.path},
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
    """Copies pi's events to disk and into a Progress, thinning a chatty tool's snapshots."""

    def __init__(self, path: str) -> None:
        self.file = open(open_own(path, os.O_WRONLY | os.O_APPEND), "ab")  # noqa: SIM115
        self.scanner = Scanner()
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
        self.scanner.scan([block])


class Stopped(Exception):
    """The rest of a lane's steps are not to run."""


class Supervisor:
    """The life of one lane, in a fork of the dispatcher. Each step is one child process, which `finish` watches."""

    def __init__(self, wave: Wave, lane: Lane, tether: int | None) -> None:
        self.wave, self.lane, self.tether = wave, lane, tether  # the pid of a dispatcher whose end cancels the lane
        self.note, self.path = partial(note, lane), lane.path
        self.turns, self.relay = Turns(wave, wave.lanes.index(lane) + 1), Relay(self.path(EVENTS))
        self.progress, self.jobs = self.relay.scanner.progress, wave.jobs or MAX_LANES
        self.step, self.stop, self.deadline = "turn", "", time.time() + lane.deadline_sec
        self.child = self.code = 0
        self.pipes: dict[str, int] = {}  # pi's stdout, and both ends of its stdin
        self.groups: list[int] = []  # of the commands
        self.cancelled = self.reaps_all = self.has_turn = False
        self.wakeup, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "cancelled", True))

    def run(self, ready: int, head_start: float) -> None:
        with self.stopping():
            # A lane with steps before pi lines up for its boot later, or it would hold up those behind it.
            for queue in (STANDBY, WORK, BOOT) if self.lane.is_plain else (STANDBY, WORK):
                self.turns.join(queue)
            if self.wave.spawns_at_once(self.lane):
                self.spawn_pi()
        os.close(ready)
        with self.stopping():
            self.await_turn(STANDBY, self.jobs + min(self.jobs, MOST_STANDBYS))
            time.sleep(head_start)
            self.reaps_all = become_subreaper()
            self.take_steps()
        leftovers = self.sweep()
        with self.stopping():
            if self.step in ("prepare", "check"):  # after the sweep, as their background jobs may have written too
                self.call("seal", Worktree.overlook)
        close_lane(self.wave, self.lane, self.progress, leftovers)

    def take_steps(self) -> None:
        lane = self.lane
        if not lane.is_plain:  # a plain lane boots first, and waits for this turn then
            self.await_turn(WORK, self.jobs)
        self.call("worktree", Worktree.make)
        if lane.prepare:
            self.run_command("prepare", lane.prepare)
            self.call("seal", Worktree.overlook)
        with self.stopping():
            self.run_pi()
        self.call("seal", Worktree.seal)
        if lane.check and self.progress.answered and not self.progress.limit:
            self.run_command("check", lane.check, read_progress(lane, verbatim=True).answer)
            self.note(checked=True)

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
        """Start a shell. The gate's may be dash, which is quick, but drops variables whose names it cannot spell."""
        import subprocess

        with open(open_own(self.path(log), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC), "ab") as file:
            options: Json = {"stdout": file, "stderr": file, "env": lane_environment(self.lane) | env}
            wants_bash = words[0] == "bash" or not all(name.isascii() and name.isidentifier() for name in os.environ)
            options |= {"executable": (wants_bash and which("bash")) or "/bin/sh", "cwd": self.lane.cwd, **streams}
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
            self.pipes["probe"], self.boot_ends_at = self.pipes.pop("stdin"), time.monotonic() + LONGEST_BOOT
            self.note(lstart=start_time(self.process.pid))
            if not self.has_turn:
                self.await_turn(WORK, self.jobs)
            self.begin("pi", unsealed_since=time.time() if self.lane.tree else 0)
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
        self.groups += [] if self.reaps_all else [self.child]
        self.finish()
        if self.code or self.stop:
            output = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", read_own(self.path(OUTPUT), -4000).decode(errors="replace"))
            self.halt(self.stop or step, fault=f"exited with {self.code}", output=output)

    def call(self, step: str, action: Callable[[Worktree], None]) -> None:
        """Work on the worktree, if there is one, in a fork, so that it can be ended like any other step."""
        if self.lane.tree:
            self.begin(step)
            os.environ[MARKER] = self.lane.mark
            self.child = fork(partial(action, Worktree(self.lane)), lambda why: self.note(fault=why))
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
                elif now >= kill_at and now >= kill_at + refresh_time():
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
        if probe := self.pipes.get("probe"):
            booted = self.progress.started or not select.select([probe], [], [], 0)[0]
            if booted or not self.child or time.monotonic() > self.boot_ends_at:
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
        parent, grace = os.getpid() if self.reaps_all else -1, self.wave.kill_grace_ms / 1000
        # A group's number cannot be reused while it has members, and a new group would have its leader.
        groups = {group for group in self.groups if not start_time(group)}
        return sweep(self.lane, grace, lambda _, kin: kin.parent == parent or kin.group in groups)


def close_lane(wave: Wave, lane: Lane, progress: Progress, leftovers: int) -> None:
    """Leave the lane's bill for the host extension, record the end, and retire the lock, which the caller holds."""
    usage, (provider, _, model) = progress.usage, progress.model.partition("/")
    cost = dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0) | {"total": usage.cost}
    bill = {"kind": "subagent", "provider": provider, "model": model, "note": f"{wave.slug}/{lane.name}"}
    if any(usage) and re.fullmatch(r"[\w-]+", wave.owner.session_id or ""):
        with suppress(Refusal):  # only the host extension makes that folder
            data = json.dumps(bill | {"usage": to_json(usage) | {"totalTokens": sum(usage[:4]), "cost": cost}})
            create(f"{state_dir()}/bills/{wave.owner.session_id}.{lane.mark}", [data.encode()])
    note(lane, leftovers=leftovers, ended_at=time.time())
    if wave.owner.pid_space in ("", pid_space()):  # or its processes were out of sight, and are still to be swept
        with suppress(Refusal):
            remove(lane.path(LOCK))


def start_lanes(wave: Wave, staying: bool, tether: int | None) -> int:
    """Fork the supervisors, and wait until each is in line. They go on when the descriptor given here is closed."""
    import gc
    import subprocess  # noqa: F401 - imported once here, and not in each fork

    def supervise(lane: Lane) -> None:
        lock = open_own(lane.path(LOCK), os.O_RDWR)
        fcntl.flock(lock, fcntl.LOCK_EX)
        crowded = len(wave.lanes) >= (os.cpu_count() or 1) and not staying
        Supervisor(wave, lane, tether).run(ready, HEAD_START * crowded)
        os.close(lock)  # waiters wake now, and not after this process has been torn down

    def blame(lane: Lane, fault: str) -> None:
        note(lane, fault=fault)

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


def pi_lives(lane: Lane, record: Record) -> bool:
    return is_locked(lane.path(BRIEF)) or bool(record.lstart and start_time(record.pid or 0) == record.lstart)


def liveness(wave: Wave, lane: Lane) -> tuple[Record, bool]:
    held = is_locked(lane.path(LOCK))
    record = read_record(lane)
    if held or record.ended_at:
        return record, not record.ended_at
    if not is_local(wave):  # that host's locks may not show here, so its deadline must speak for a lane
        return record, time.time() < (record.started_at or wave.owner.started_at) + lane.deadline_sec + 60
    return record, pi_lives(lane, record)


def adopt(wave: Wave, lane: Lane) -> None:
    """Take the last steps for a supervisor that died. Its pi ends by itself, unless it is stuck."""
    record, grace = read_record(lane), wave.kill_grace_ms / 1000
    if not record.ended_at and not record.stop and os.path.lexists(lane.path(KILL)):
        note(lane, stop="killed" if pi_lives(lane, record) else "")

    def is_pi(pid: int, _: Kin) -> bool:  # a forged record cannot hold the lock
        return pid == record.pid and is_locked(lane.path(BRIEF)) and start_time(pid) == record.lstart

    # pi has had its one SIGTERM from the guard.
    leftovers = sweep(lane, grace + refresh_time(), is_pi, warned=record.pid)
    if is_locked(lane.path(BRIEF), patience=grace + 1):
        return  # it is out of our sight, so its end is not ours to record
    with suppress(Refusal):  # collect tries again, and says why not
        if lane.tree and record.step and record.unsealed_since:
            Worktree(lane).seal()
        elif lane.tree and record.step in ("prepare", "check") and not record.ended_at:
            Worktree(lane).overlook()
    close_lane(wave, lane, Progress() if record.ended_at else read_progress(lane), leftovers)


class Follower:
    """Derives one lane's status again and again, reading only what is new."""

    def __init__(self, wave: Wave, lane: Lane, verbatim: bool = False) -> None:
        self.wave, self.lane, self.scanner, self.adopted = wave, lane, Scanner(verbatim), False

    def catch_up(self) -> Progress:
        return self.scanner.scan(read_blocks(self.lane.path(EVENTS), self.scanner.offset))

    def status(self) -> Status:
        lane, now, age = self.lane, time.time(), None
        with refusing(f"read {lane.path('.*')}", "they must be plain files of yours"):
            record, alive = liveness(self.wave, lane)  # first: a lane that was dead by then has written all its events
            progress, err_tail = self.catch_up(), read_own(lane.path(ERR), -1000).decode(errors="replace").strip()
            with suppress(FileNotFoundError):
                age = round(max(0, now - os.path.getmtime(lane.path(EVENTS))), 1) if self.scanner.offset else None
        return derive(Status(lane, progress, record, alive, err_tail, age, now))

    def is_over(self, patience: float = 0) -> bool:
        """Whether the lane has ended and has been swept. If its supervisor is gone, this starts a stand-in, once."""
        path = self.lane.path(LOCK)
        if is_locked(path, patience):
            return False
        if not self.adopted and is_local(self.wave):
            with suppress(OSError), open(path, "r+b", opener=open_own) as lock:
                self.adopted = within(TICK, lambda: fcntl.flock(lock, fcntl.LOCK_EX))
                if self.adopted and os.fstat(lock.fileno()).st_nlink:
                    fork(lambda: adopt(self.wave, self.lane), lambda _: None, keep=[lock.fileno()])
                return False
        if alive := os.path.lexists(path) and liveness(self.wave, self.lane)[1]:
            time.sleep(patience)
        return not alive


def followers_of(wave: Wave, verbatim: bool = False) -> list[Follower]:
    return [Follower(wave, lane, verbatim) for lane in wave.lanes]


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
    local = [each for each in followers if is_local(each.wave)]
    await_sweep([each for each in local if not is_locked(each.lane.path(LOCK)) or read_record(each.lane).ended_at])


# ==== Dispatching =====================================================================================================

MAX_BRIEFS = 100 * 2**20  # characters in all of a wave's briefs


class Order(NamedTuple):
    """A lane, with what it takes to start it."""

    lane: Lane
    brief: str
    history: str | None  # a session file
    earlier: Worktree | None  # the one that it carries on
    notice: str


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
    return text


@cache
def source_wave(folder: str, slug: str) -> Wave:
    with open_wave(home_of(slug, folder), slug) as wave:
        return wave


def find_history(source: str, folder: str) -> tuple[str, Lane | None]:
    """The session file behind --from, and its lane."""
    path, lane = os.path.realpath(os.path.expanduser(source)), None
    running = is_locked(path.removesuffix(SESSION) + LOCK)
    if re.fullmatch(f"{KEBAB}/{KEBAB}", source) and not os.path.isfile(path):
        wave = source_wave(folder, source.split("/")[0])
        [lane] = select_lanes(wave, source.split("/")[1:])
        await_unsupervised([Follower(wave, lane)])
        path, running = lane.path(SESSION), liveness(wave, lane)[1]
    if running:
        raise Refusal(f"--from {source} is still running; wait for it, or kill it first")
    remedy = "--from takes WAVE/LANE or a pi session file"
    with refusing(f"read {path}", remedy), open(path, "rb", opener=open_own) as file:
        if parse_line(file.readline(BLOCK)).get("type") != "session":
            raise Refusal(f"{path} holds no session; {remedy}")
    return path, lane


def copy_history(path: str, cwd: str) -> Iterator[bytes]:
    """A session, to run in another folder. It keeps its id, which is the key of the provider's prompt cache."""
    with open(path, "rb") as file:
        yield (block := json.dumps(parse_line(file.readline()) | {"cwd": cwd}).encode() + b"\n")
        while more := file.read(BLOCK):
            yield (block := more)
    yield b"" if block.endswith(b"\n") else b"\n"


def saved_trust(folder: str) -> bool | None:
    saved, settings = (read_json(f"{agent_dir()}/{name}.json") for name in ("trust", "settings"))
    usual = {"always": True, "never": False}.get(text_at(settings, "defaultProjectTrust"))
    decisions = (dig(saved, each or "/") for each in reversed(parents(folder + "/")))
    return next((decision for decision in decisions if isinstance(decision, bool)), usual)


def decide_trust(folder: str, approve: bool | None) -> bool | None:
    """What to tell pi of the project's setup. It reads that only from its own folder, and drops it without a word."""
    homes = [each for each in upward(folder) if any(os.path.exists(f"{each}/{name}") for name in PI_SETUP)]
    if not homes:
        return approve
    word, _, parent = os.environ.get("PMD_TRUST", "").partition(":")  # from the host extension
    home = parent if parent in homes and word == "yes" and approve is None else homes[0]
    told = word == "yes" if approve is None and parent in (folder, home) else approve
    decision, without = saved_trust(home) if told is None else told, "to run with it, or --no-approve to run without"
    if decision is not False and home != folder:
        flags = shlex.join(["--cwd", home] if decision else ["--cwd", home, "--approve"])
        raise Refusal(f"pi would not load the setup in {home}/.pi from {folder}; give {flags} {without}")
    if decision is None:
        raise Refusal(f"you have not told pi whether to trust the setup in {home}/.pi; give --approve {without}")
    return told


def place_lane(lane: Lane, earlier: Worktree | None, config: Config) -> Lane:
    """Give a lane its worktree, if it is to have one, and settle the project's setup."""
    if not earlier and not os.path.isdir(lane.cwd):
        raise Refusal(f"{lane.cwd} is not a folder; give one with --cwd")
    if earlier or lane.worktree:
        repo, prefix = (earlier.repo, lane.cwd.removeprefix(earlier.path)) if earlier else locate(lane.cwd)
        if is_inside(config.worktree_dir, repo):
            raise Refusal(f"{config.worktree_dir} is in the repository; set worktreeDir in {agent_dir()}/{CONFIG_FILE}")
        path = f"{config.worktree_dir}/{lane.wave}-{lane.mark[:16]}/{lane.name}/{os.path.basename(repo) or 'root'}"
        lane = lane._replace(tree=Tree(repo, path), cwd=os.path.normpath(f"{path}/{prefix}"))
    return lane._replace(trusted=decide_trust(lane.origin, lane.approve))


def plan_order(entry: Json, wave: Wave, config: Config) -> Order:
    faults, brief, history, source = Faults(), "", None, None
    with faults.gather():
        check("its name", entry.setdefault("name", ""), SLUG)
    with faults.gather():
        brief = read_brief(entry)
    with faults.gather():
        history, source = find_history(entry["from"], config.work_dir) if "from" in entry else (None, None)
    if source:  # pi takes a history's model by itself, unless it is not in the catalogue
        model = {"model": source.model, "provenModel": True} if source.proven_model and "model" not in entry else {}
        entry = given({"cwd": source.cwd, "role": source.role}) | model | entry
    with faults.gather():
        lane = wave.enrol(plan_lane(entry, config, dict(os.environ)))
        faults.extend(lane_faults(lane))
        lane = lane._replace(cwd=os.path.realpath(os.path.expanduser(lane.cwd)))
        earlier = Worktree(source) if source and source.tree and is_inside(lane.cwd, source.tree.path) else None
        lane = place_lane(lane, earlier, config)
    faults.refuse()
    lost = ",".join(tool for tool in split_tools(source.tools if source else "") if tool not in split_tools(lane.tools))
    return Order(lane, brief, history, earlier, lost and f"{lane.from_} also had the tools {lost}; see --tools")


def free_name(slug: str, folder: str) -> str:
    first, names = re.sub(r"-\d+$", "", slug), list_folder(folder)  # after w and w-2 comes w-3
    stem = (first if first + MANIFEST in names else slug)[:58].rstrip("-")
    candidates = (f"{stem}-{number}" for number in range(2, 10**5))
    return next(each for each in candidates if not any(name.startswith((each + "-", each + ".")) for name in names))


def clashes(wave: Wave) -> Iterator[str]:
    for name, times in Counter(lane.name for lane in wave.lanes).items():
        if times > 1:
            yield f"lane {name} is given twice; rename one"
    paths = [lane.path(suffix) for lane in wave.lanes for suffix in (*LANE_FILES, ARTIFACT, PATCH)]
    if os.path.lexists(wave.file(MANIFEST)):
        yield f"wave {wave.slug} is in use; choose a free name, such as {free_name(wave.slug, wave.folder)}"
    elif taken := list(filter(os.path.lexists, [*map(wave.file, WAVE_FILES), *paths])):
        yield f"{listing(taken, 3)} would be overwritten; rename the wave or lane, or move them"


def plan_orders(entries: list[Json], wave: Wave, config: Config, faults: Faults) -> list[Order]:
    """Lanes that have the same fault share its message."""
    orders, lanes_with, room = [], dict[str, list[str]](), MAX_BRIEFS
    for entry in entries:
        try:
            orders.append(plan_order(given(entry), wave, config))
            room -= len(orders[-1].brief)
        except Refusal as refusal:
            for fault in refusal.args:
                lanes_with.setdefault(fault, []).append(entry.get("name", ""))
        if room < 0:
            raise Refusal("the briefs are over 100 MB in all; let the lanes read the bulk from files")
    faults += (f"lane {listing(names, 3)}: {fault}" for fault, names in lanes_with.items())
    return orders


def with_shared_start(orders: list[Order]) -> list[Order]:
    if len(orders) < 2:
        return orders
    size = len(os.path.commonprefix([order.brief for order in orders]).encode())
    return [order._replace(lane=order.lane._replace(shared_bytes=size)) for order in orders]


def plan_wave(spec: Json, config: Config, faults: Faults) -> tuple[Wave, list[Order]]:
    """Check everything, and create nothing of the wave."""
    slug, entries, pi_bin = spec.get("wave", ""), spec["lanes"], which(config.pi_bin) or ""
    if flag := next(filter(os.environ.get, CHILD_FLAGS), None):
        raise Refusal(f"a lane cannot start lanes ({flag} is set); do the work yourself")
    if len(entries) > MAX_LANES:
        raise Refusal(f"a wave has at most {MAX_LANES:,} lanes, not {len(entries):,}; split the work into several")
    if sum(entry.get("briefPath") == "-" for entry in entries) > 1:
        raise Refusal(*faults, "only one brief can come from stdin; give the others as @file")
    with faults.gather():
        check("the wave's name", slug, SLUG)
    if not entries and not faults:
        faults.append("the wave has no lanes; give at least one NAME=BRIEF")
    if not pi_bin:
        faults.append(f"{config.pi_bin} is not on PATH or is not executable; install pi, or name it with --pi-bin")
    wave = Wave(slug, config.work_dir, os.urandom(8).hex(), find_owner(), pi_bin, config.kill_grace_ms, ())
    orders = with_shared_start(plan_orders(entries, wave, config, faults))
    wave = wave._replace(lanes=tuple(order.lane for order in orders), jobs=spec.get("jobs"), budget=spec.get("budget"))
    faults += clashes(wave) if SLUG.accepts(slug) else ()
    faults.refuse()
    powerful = config.pi_bin != "pi" or any(lane.prepare or lane.check or lane.approve for lane in wave.lanes)
    return wave._replace(signature=signature(wave) if powerful else ""), orders


def starting_point(order: Order) -> dict[str, str]:
    """A new lane's refs. Until it has a result of its own, that is the commit that it starts from."""
    if earlier := order.earlier:
        return {"result": earlier.sealed().result, "base": earlier.git.line("rev-parse", earlier.ref("base"))}
    return dict.fromkeys(("result", "base"), commit_checkout(order.lane.tree.repo)) if order.lane.tree else {}


def create_lane(order: Order, refs: dict[str, str], undo: ExitStack) -> Lane:
    """Write a lane's files. A continuation takes its source's folder, whose paths it knows, if that is still free."""
    lane, earlier = order.lane, order.earlier
    facts: Json = {"step": "turn", "stepAt": time.time(), "start": refs.get("result")}
    if earlier and not earlier.tree.starts and earlier.is_held() and (record := read_record(earlier.lane)).seen:
        heir = lane._replace(tree=earlier.tree, cwd=earlier.path + lane.origin.removeprefix(earlier.repo))
        with suppress(FileNotFoundError):  # another continuation, or a release, came first
            os.rename(earlier.deed, Worktree(heir).deed)
            undo.callback(os.rename, Worktree(heir).deed, earlier.deed)
            facts |= {"seen": record.seen, "made": record.made, "unsealedSince": record.ended_at}
            lane, refs["seen"] = heir, record.seen
    history = copy_history(order.history, lane.cwd) if order.history else ()
    contents = {BRIEF: [order.brief.encode()], SESSION: history, RECORD: [json.dumps(given(facts)).encode() + b"\n"]}
    for suffix in (*contents, EVENTS, ERR, LOCK):
        create(lane.path(suffix), contents.get(suffix, ()))
        undo.callback(remove, lane.path(suffix))
    return lane


def make_work_dir(folder: str) -> None:
    with refusing(f"create {folder}", "choose another --work-dir"):
        is_ours = not os.path.isdir(folder) or folder.endswith("/" + Config().work_dir)
        os.makedirs(folder, 0o700, exist_ok=True)
    # Outside a repository, pi's grep heeds only .ignore, and would match the lanes' transcripts.
    for name, pattern in {".gitignore": b"*\n", ".ignore": b"/*.*\n"}.items() if is_ours else ():
        with suppress(Refusal):  # it exists, or the manifest is about to fail in the same way
            create(f"{folder}/{name}", [pattern])


@contextmanager
def claim(wave: Wave) -> Iterator[tuple[Callable[[Wave], None], ExitStack]]:
    """Win a wave's name, and give the means to write its manifest and to undo all. Readers wait for the block's end."""

    def save(wave: Wave) -> None:
        file.seek(0)
        file.truncate(file.write(manifest_bytes(wave)))

    with refusing(f"write {wave.file(MANIFEST)}"), ExitStack() as closing, ExitStack() as undo:
        try:
            file = closing.enter_context(open(wave.file(MANIFEST), "xb", opener=open_own))
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_nlink:  # a release took it for an abandoned claim
                raise FileExistsError
        except FileExistsError:
            raise Refusal(f"wave {wave.slug} was claimed by another call; choose another name") from None
        undo.callback(remove, wave.file(MANIFEST))
        save(wave)
        yield save, undo


def dispatch(wave: Wave, orders: list[Order], staying: bool, tether: int | None = None) -> tuple[Wave, list[Record]]:
    """Create all of a planned wave's files or none, and start its lanes."""
    starts, refs = list(map(starting_point, orders)), dict[Git, dict[str, str]]()
    notices = list(map(lacking, {each.lane.tree.repo for each in orders if each.lane.tree and not each.earlier}))
    make_work_dir(wave.folder)
    with claim(wave) as (save, undo):
        for suffix, content in {GUARD_FILE: GUARD, TURNS: "", SPENT: ""}.items():
            create(wave.file(suffix), [content.encode()])
            undo.callback(remove, wave.file(suffix))
        lanes = tuple(create_lane(order, start, undo) for order, start in zip(orders, starts))
        if lanes != wave.lanes:
            save(wave := wave._replace(lanes=lanes))
        for tree, start in ((Worktree(lane), start) for lane, start in zip(lanes, starts) if lane.tree):
            refs.setdefault(tree.git, {}).update({tree.ref(kind): commit for kind, commit in start.items()})
        for git, commits in refs.items():
            git.set_refs(commits)
        undo.pop_all()
        gate = start_lanes(wave, staying, tether)
    records = list(map(read_record, lanes))
    os.close(gate)
    warn(*notices, *dict.fromkeys(order.notice for order in orders))
    return wave, records


def resumption(status: Status, flags: Json) -> Json:
    """The entry for a lane that carries an ended one on, or starts it over if the model never answered its brief."""
    lane, progress, record = status[:3]
    entry = {
        key: value for key, value in to_json(lane).items() if key in (*OPTION_RULES, "name", "role", "provenModel")
    }
    follows = {"deadlineSec": "checkpointGraceSec", "tools": "mcp", "model": "provenModel"}
    entry |= {follows[key]: None for key in flags.keys() & follows} | {"from": f"{lane.wave}/{lane.name}"}
    if record.stop == "check":
        entry["brief"] = f"The check `{lane.check}` {record.fault}. Mend that. Its output ended:\n{record.output}"
    elif progress.turns or progress.text or progress.fragments:
        entry["brief"] = "Continue the task from where you stopped."
        if unfinished := "".join(read_progress(lane, verbatim=True).fragments):  # no session holds it
            entry["brief"] += f" You were interrupted while you wrote this:\n\n{unfinished}"
    elif os.path.islink(lane.path(BRIEF)):
        raise Refusal(f"{lane.path(BRIEF)} is a link; it must be a plain file")
    else:
        entry |= {"briefPath": lane.path(BRIEF)} | ({} if lane.from_ else {"from": None, "cwd": lane.origin})
    return entry | lane_flags(flags)


def lane_flags(flags: Json) -> Json:
    return {key: value for key, value in flags.items() if key in OPTION_RULES}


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


def is_uncollected(lane: Lane, record: Record) -> bool:
    return bool(record.pid or record.stop) and not os.path.lexists(lane.path(ARTIFACT + RECEIPT))


def deliver(lane: Lane, suffix: str, data: bytes) -> str:
    """Write an artifact or a patch, then its receipt."""
    path, draft = lane.path(suffix), lane.path(DRAFT)
    same = os.path.isfile(path) and not os.path.islink(path) and read_own(path) == data
    if os.path.lexists(path) and not same and not is_ours(path):
        raise Refusal(f"{nearby(path)} holds text that pmd did not write; move it, and collect again")
    if not (same and is_ours(path)):
        replace(path, data, draft)
        replace(path + RECEIPT, checksum(data), draft)
    return path


def collect_change(tree: Worktree) -> Change:
    record = tree.sealed()
    ends = tree.last_applied(record.start), record.result
    # As plumbing, diff-tree ignores the user's settings, such as colour and prefixes.
    patch = tree.git("diff-tree", "-r", "--patch", "--binary", "--full-index", *ends)
    diffstat = patch and tree.git.line("diff-tree", "-r", "--find-renames", "--stat=80", "--stat-count=20", *ends)
    notes = [f"in no result: {listing(record.made)}"] if record.made else []
    notes += ["it includes the work of the lane that it continues"] if ends[0] != record.start else []
    unapplied = bool(patch) and tree.git.line("rev-parse", tree.ref("base")) != record.result
    path = deliver(tree.lane, PATCH, os.fsencode(patch))
    return Change(path, diffstat, unapplied, tree.path if tree.is_held() else None, notes)


def collect_lane(follower: Follower, with_text: bool) -> Collected:
    lane, status = follower.lane, follower.status()
    if status.alive or not (status.record.pid or status.record.stop):
        return Collected(status, notes=["still running" if status.alive else status.error or ""])
    faults, artifact, change = Faults(), None, None
    if lane.tree:
        with faults.gather():
            change = collect_change(Worktree(lane))
        status = follower.status()  # sealing may have mended it
    text = status.progress.answer
    earlier = [report for report in status.progress.reports if len(report) > min(len(text), 1000)]
    if status.suspect:
        text = checkpoint(status, read_own(lane.path(BRIEF)).decode(errors="replace"))
        earlier = [report for report in status.progress.reports if report != status.progress.text]
    data = text.encode(errors="replace")  # a model can emit half of a surrogate pair
    with faults.gather():
        artifact = deliver(lane, ARTIFACT, data)
    result = Collected(status, artifact, [*faults, *(change.notes if change else ())], change, delivered=not faults)
    return result._replace(text=data.decode(), earlier="\n\n".join(earlier)) if with_text else result


def collect(wave: Wave, followers: Sequence[Follower], with_text: bool) -> list[Collected]:
    await_unsupervised(followers)
    with editing(wave):
        return [collect_lane(follower, with_text) for follower in followers]


def reasons_to_keep(wave: Wave) -> Iterator[str]:
    """What only --force overrides."""
    if not is_local(wave):
        yield f"wave {wave.slug} belongs to the host {wave.owner.host}"
    elif is_someone_elses(wave.owner):
        yield f"wave {wave.slug} belongs to another pi session, still alive as pid {wave.owner.pid}"
    if names := [lane.name for lane in wave.lanes if liveness(wave, lane)[1]]:
        yield f"pi may still run for {listing(names)}, out of sight from here"
    if names := [lane.name for lane in wave.lanes if is_uncollected(lane, read_record(lane))]:
        yield f"not collected yet: {listing(names)}; run {command('collect', wave.slug, '--print')}"
    for lane in wave.lanes:
        try:
            if lane.tree and os.path.lexists(lane.path(RECORD)):
                yield from Worktree(lane).losses()
        except Refusal as refusal:
            yield from refusal.args


def release(folder: str, slug: str, force: bool) -> list[str]:
    """Delete a wave, in an order that lets an interrupted release run again. Gives the files that it kept."""
    with locked_manifest(folder, slug, fcntl.LOCK_EX) as data:
        if not data:  # the dispatcher died between its claim and its first write
            remove(f"{folder}/{slug}{MANIFEST}")
            return []
    wave = parse_manifest(data, folder, slug)
    await_unsupervised(followers_of(wave))
    with editing(wave):
        if live := [lane.name for lane in wave.lanes if is_locked(lane.path(LOCK))]:
            raise Refusal(f"still running: {listing(live)}; run {command('wait', slug)} or {command('kill', slug)}")
        if reasons := [] if force else list(reasons_to_keep(wave)):
            more = [f"and {len(reasons) - 20} more such reasons"] if len(reasons) > 20 else []
            raise Refusal(*reasons[:20], *more, f"to lose all of that: {command('release', slug, '--force')}")
        if any(lane.tree and lane.tree.starts for lane in wave.lanes):
            upgrade_worktrees(folder)
        for lane in (lane for lane in wave.lanes if lane.tree):
            Worktree(lane).remove()
        delivered = [lane.path(suffix) for lane in wave.lanes for suffix in (ARTIFACT, PATCH)]
        own = [lane.path(suffix) for suffix in LANE_FILES for lane in wave.lanes]
        with open_wave(folder, slug, fcntl.LOCK_EX, wave):
            for path in [*filter(is_ours, delivered), *own, *map(wave.file, WAVE_FILES)]:
                remove(path)
    return list(filter(os.path.lexists, delivered))


def survey(
    folder: str, faults: Faults, having: Callable[[set[str]], Iterable[str]] | None = None, patient: bool = False
) -> Iterator[Wave]:
    """Each wave that can be read, at once unless `patient`. With `having`, only those with a file that it picks."""
    names, how = set(list_folder(folder)), fcntl.LOCK_SH if patient else fcntl.LOCK_SH | fcntl.LOCK_NB
    stems = having and {name[: dash.start()] for name in having(names) for dash in re.finditer("-", name)}
    for slug in wave_slugs(names):
        if stems is None or slug in stems:
            with faults.gather(), suppress(NoSuchWave), open_wave(folder, slug, how) as wave:
                yield wave


def chores(statuses: Sequence[Status]) -> dict[str, list[str]]:
    """The ended lanes that still wait for their caller."""
    left: dict[str, list[str]] = {"uncollected": [], "unapplied": []}
    for lane, _, record, *_ in (status for status in statuses if not status.alive):
        if is_uncollected(lane, record):
            left["uncollected"].append(lane.name)
        with suppress(Refusal):  # its repository is gone
            if lane.tree and Worktree(lane).is_unapplied(record):
                left["unapplied"].append(lane.name)
    return left


# ==== Commands ========================================================================================================

COLOURS = {"running|starting": 36, "settled +completed": 32, r"settled +\w+": 33, r"failed +\w+": 31}
MAX_PROGRESS_LINES = 50
OLDEST_PI = (1, 4, 0)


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
            shown = shown if lasting else shown[-max(1, (rows or 24) - 1) :]
            shown, self.height = [self.fit(line, columns or 80) for line in shown], 0 if lasting else len(shown)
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
        self.follower, follower.scanner.listener = follower, self.hear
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


class Request:
    """One call of pmd. A command that starts lanes reports the faults found so far with its own."""

    def __init__(self, words: list[str], flags: Json, faults: Faults) -> None:
        self.words, self.flags, self.faults = words, flags, faults
        self.config, self.screen = load_config(flags, faults), Screen(sys.stdout)
        self.slug, *names = words[0].split("/") + words[1:] if words else [""]
        self.names = [name.removeprefix(f"{self.slug}/") for name in names]

    def follow(self, verbatim: bool = False) -> tuple[Wave, list[Follower]]:
        with open_wave(home_of(self.slug, self.config.work_dir), self.slug) as wave:
            return wave, [Follower(wave, lane, verbatim) for lane in select_lanes(wave, self.names)]

    def wait(self, wave: Wave, followers: Sequence[Follower], seconds: int) -> None:
        screen, needed = Screen(sys.stderr), 1 if "any" in self.flags else MAX_LANES
        for _ in ticks(followers, seconds, self.config.poll_ms / 1000, needed):
            statuses = [follower.status() for follower in followers]  # also off a terminal, to leave little to scan
            if screen.live:
                screen.draw(status_lines(wave, statuses, screen.narrow))
        screen.draw([])

    def answer(self, data: Json, lines: Iterable[str]) -> None:
        write(sys.stdout, json.dumps(data) + "\n" if "json" in self.flags else "".join(line + "\n" for line in lines))

    def show(self, wave: Wave, followers: Sequence[Follower], lasting: bool = True) -> list[Status]:
        statuses = statuses_of(wave, followers)
        if "json" in self.flags:
            self.answer(status_json(wave, statuses), ())
        else:
            self.screen.draw(status_lines(wave, statuses, self.screen.narrow), lasting)
        return statuses


def statuses_of(wave: Wave, followers: Iterable[Follower]) -> list[Status]:
    with open_wave(wave.folder, wave.slug, known=wave):
        return [follower.status() for follower in followers]


def run_collect(request: Request, started: Wave | None = None) -> int:
    """Write each ended lane's answer or checkpoint, and its patch."""
    wave, followers = (started, followers_of(started, True)) if started else request.follow(verbatim=True)
    request.wait(wave, followers, request.flags.get("wait", 0))
    results = collect(wave, followers, with_text="print" in request.flags or "wait" in request.flags)
    request.answer(collect_json(wave, results), () if "json" in request.flags else collect_lines(wave, results))
    return collected_code(results)


def start_wave(request: Request, spec: Json) -> int:
    wave, orders = plan_wave(spec, request.config, request.faults)
    (wave, records), lanes, lines = dispatch(wave, orders, staying="wait" in request.flags), [], []
    pace = f", {wave.jobs} at a time" if wave.jobs else ""
    if "wait" in request.flags:
        warn(
            f"{count(len(records), 'lane')} started{pace}. Lanes outlive this call. Stop: {command('kill', wave.slug)}"
        )
        return run_collect(request, wave)
    for lane, record in zip(wave.lanes, records):
        lanes.append(lane_json(lane, pid=record.pid, deadlineSec=lane.deadline_sec, **lane_paths(lane)))
        if not record.pid and wave.spawns_at_once(lane):
            lanes[-1]["spawnError"] = fault = record.fault or breakdown(Status(lane, Progress(), record))
            lines.append(f"{lane.name}: failed to spawn: {fault}")
    last = f"{wave.slug}: {count(len(lanes) - len(lines), 'lane')} started{pace}. Next: {command('wait', wave.slug)}"
    with suppress(OSError):  # the lanes run all the same
        request.answer({"wave": wave.slug, "manifestPath": wave.file(MANIFEST), "lanes": lanes}, [*lines, last])
    return SUSPECT if lines else DONE


def brief_entry(argument: str) -> Json:
    return {"briefPath": argument[1:]} if argument.startswith("@") and argument != "@" else {"brief": argument}


def run_dispatch(request: Request) -> int:
    """Start a wave of lanes, and return at once. A BRIEF is text, @file, or @- for stdin."""
    path, faults, entries = request.flags.get("spec"), request.faults, []
    if bool(path) == bool(request.words):
        raise Refusal(*faults, "give either WAVE NAME=BRIEF... or --spec FILE")
    spec = checked(path, read_json(path, required=True), SPEC_RULES) if path else {"wave": request.words[0]}
    for number, entry in enumerate(spec.get("lanes", []), 1):
        with faults.gather():
            entry = given(entry) if OBJECT.accepts(entry) else entry
            entries.append(checked(f"{path}: lane {number}", entry, SPEC_LANE_RULES))
    for name, equals, brief in (word.partition("=") for word in request.words[1:]):
        if equals:
            entries.append({"name": name, **brief_entry(brief)})
        else:
            faults.append(f"{one_line(name, 40)!r} is not NAME=BRIEF; name each lane, and quote a brief with spaces")
    if "workDir" in spec:
        request.config = load_config(request.flags | {"workDir": spec["workDir"]}, faults)
    return start_wave(request, request.flags | spec | {"lanes": [lane_flags(request.flags) | each for each in entries]})


def run_resume(request: Request) -> int:
    """Carry on the suspect lanes, or those named, as a new wave. Flags override their settings."""
    (wave, followers), flags = request.follow(), request.flags
    await_unsupervised(followers)
    statuses = [each for each in statuses_of(wave, followers) if request.names or (each.suspect and not each.alive)]
    if running := [status.lane.name for status in statuses if status.alive]:
        raise Refusal(f"still running: {listing(running)}; run {command('wait', wave.slug)}")
    if not statuses:
        raise Refusal(f"wave {wave.slug} has no suspect lane that has ended; to go on with another, name it")
    entries = [resumption(status, flags) for status in statuses]
    powers = [f"--{k}" for k in ("prepare", "check", "approve") if k not in flags and any(e[k] for e in entries)]
    if wave.signature and wave.signature == signature(wave):
        request.config = request.config._replace(pi_bin=flags.get("piBin", wave.pi_bin))
    elif powers:
        raise Refusal(f"you did not dispatch wave {wave.slug} on this machine; give {' and '.join(powers)} yourself")
    spec = {"wave": free_name(wave.slug, request.config.work_dir), "jobs": wave.jobs, "budget": wave.budget}
    return start_wave(request, spec | flags | {"lanes": entries})


def run_delegate(request: Request) -> int:
    """Run one bounded worker, and print its report. It ends if this call does."""
    if len(request.words) != 2 or request.words[0] not in ROLE_DEFAULTS:
        raise Refusal("give a role, mechanic for exact steps or engineer for open tasks, and then one quoted brief")
    if "tools" not in request.flags:
        request.faults.append('--tools is required: name the fewest that will do, or "" for none')
    (role, brief), caller, reader = request.words, os.getppid(), select.poll()
    entry = load_role(role, lane_flags(request.flags)) | brief_entry(brief) | {"name": "worker"}
    spec = {"wave": f"{role}-{os.urandom(3).hex()}", "lanes": [entry]}
    wave = dispatch(*plan_wave(spec, request.config, request.faults), staying=True, tether=os.getpid())[0]
    commentary = Commentary(*(followers := followers_of(wave, verbatim=True)))
    commentary.announce(f"started as wave {wave.slug}")
    reader.register(sys.stdout, select.POLLERR | select.POLLHUP)
    for _ in ticks(followers, NEVER, TICK):
        commentary.update()
        if os.getppid() != caller or (LINUX and reader.poll(0)):  # on macOS, the next line of progress finds out
            raise BrokenPipeError  # nobody waits for the report, and our exit ends the worker
    results = collect(wave, followers, with_text=True)
    summary, last = delegate_summary(results[0].status)
    request.answer(collect_json(wave, results) | summary, [*collect_lines(wave, results)[:-1], last])
    return collected_code(results)


def show_overview(request: Request, lasting: bool) -> None:
    faults, waves = Faults(), []
    for wave in survey(request.config.work_dir, faults):
        with faults.gather():
            waves.append((wave, [follower.status() for follower in followers_of(wave)]))
    waves.sort(key=lambda each: each[0].owner.started_at)
    rows = [(wave, statuses, chores(statuses)) for wave, statuses in waves]
    if "json" in request.flags:
        data = [status_json(wave, statuses) | left for wave, statuses, left in rows]
        request.answer(given({"waves": data, "errors": faults or None}), ())
    else:
        request.screen.draw(overview_lines(rows) if rows else [f"No waves in {request.config.work_dir}"], lasting)
    warn(*faults if lasting else ())


def status_line(request: Request) -> str:
    live = survey(request.config.work_dir, Faults(), lambda names: (name for name in names if name.endswith(LOCK)))
    states = []
    for followers in [request.follow()[1]] if request.slug else map(followers_of, live):
        alive = [liveness(each.wave, each.lane)[1] for each in followers]
        states += ["running" if on else each.status().state for each, on in zip(followers, alive) if any(alive)]
    return f"lanes: {tally(states)}" if states else ""


def host_view(request: Request) -> Json:
    """For the host extension: its footer, and a notice of each wave that waits for its session to collect it."""

    def unread(names: set[str]) -> Iterator[str]:
        return (n for n in names if n.endswith(RECORD) and n.replace(RECORD, ARTIFACT + RECEIPT) not in names)

    folder, sessions, notices = request.config.work_dir, session_lineage(), []
    view = {"workDir": folder} | ({"changedAt": str(os.stat(folder).st_mtime_ns)} if os.path.isdir(folder) else {})
    time.sleep(0.02)  # the extension asks again only when that time has moved, so all of its clock tick must be seen
    for wave in survey(folder, Faults(), unread, patient=True):
        if wave.owner.session_id not in sessions or os.path.lexists(wave.file(TOLD)):
            continue
        statuses = [follower.status() for follower in followers_of(wave)]
        wanted = (each for each in statuses if not (each.lane.role and each.cause == "killed"))  # no cancelled delegate
        if exit_code(statuses) != RUNNING and any(is_uncollected(each.lane, each.record) for each in wanted):
            text = f"A wave has ended. {totals_line(wave, statuses)}. Next: {command('collect', wave.slug, '--print')}"
            notices.append({"mark": wave.file(TOLD), "text": text})
    return view | {"line": status_line(request), "sessions": sessions, "notices": notices}


def run_status(request: Request) -> int:
    """Show a wave's lanes, or an overview of all waves."""
    watching, pause = "watch" in request.flags, request.config.poll_ms / 1000
    if "line" in request.flags and watching:
        raise Refusal("give --line or --watch, not both")
    if "host" in request.flags:
        write(sys.stdout, json.dumps(host_view(request)))
    elif "line" in request.flags:
        request.answer({"line": (line := status_line(request))}, filter(None, [line]))
    elif request.slug:
        wave, followers = request.follow()
        while watching and exit_code(statuses_of(wave, followers)) == RUNNING:
            request.show(wave, followers, lasting=False)
            time.sleep(pause)
        request.show(wave, followers)
    else:
        while watching:
            show_overview(request, lasting=False)
            time.sleep(pause)
        show_overview(request, lasting=True)
    return DONE


def run_wait(request: Request) -> int:
    """Show the status once the lanes have ended."""
    wave, followers = request.follow()
    request.wait(wave, followers, request.flags.get("wait", 300))
    return exit_code([each for each in request.show(wave, followers) if not (each.alive and "any" in request.flags)])


def run_kill(request: Request) -> int:
    """End lanes and all that they started. Their work can still be collected."""
    wave, followers = request.follow()
    with open_wave(wave.folder, wave.slug, known=wave), refusing(f"write in {wave.folder}"):
        for follower in reversed(followers):  # or one that waits would take the turn of one that is killed
            if liveness(wave, follower.lane)[1]:
                os.close(open_own(follower.lane.path(KILL), os.O_WRONLY | os.O_CREAT))
    await_sweep(followers)
    return RUNNING if exit_code(request.show(wave, followers)) == RUNNING else DONE


def run_apply(request: Request) -> int:
    """Merge the results of the completed lanes, or of those named, into the checkout."""
    wave, followers = request.follow()
    if not (followers := [follower for follower in followers if follower.lane.tree]):
        raise Refusal(f"wave {wave.slug} has nothing to apply: without --worktree, lanes change their folder directly")
    await_unsupervised(followers)
    outcomes, lines = list[Json](), []
    with editing(wave):
        for status in (statuses := [follower.status() for follower in followers]):
            lane = status.lane
            if status.alive or (status.suspect and not request.names):
                dropped = status.outcome == "check_failed" and note(lane, passed_over=True)
                fate = "; release drops its work unless you resume it first" if dropped else ""
                lines.append(f"{lane.name}: left out, as it is {status.outcome or 'still running'}{fate}")
                warn(lines[-1] if "json" in request.flags else "")
            else:
                outcome = detached(partial(Worktree(lane).apply, "allowConflicts" in request.flags))
                lines.append(f"{lane.name}: {'nothing to merge' if outcome.pop('idle', 0) else landing(lane, outcome)}")
                outcomes.append({"name": lane.name, "applied": False} | outcome)
    lines.append(f"{wave.slug}: {sum(each['applied'] for each in outcomes)} of {count(len(followers), 'lane')} applied")
    request.answer({"wave": wave.slug, "lanes": outcomes}, lines)
    clean = outcomes and all(each["applied"] and "conflicts" not in each for each in outcomes)
    return RUNNING if exit_code(statuses) == RUNNING else DONE if clean else SUSPECT


def run_release(request: Request) -> int:
    """Delete ended waves, with their files, worktrees and refs."""
    folder, force = request.config.work_dir, "force" in request.flags
    if ("all" in request.flags) == bool(request.words) or (force and not request.words):
        raise Refusal("give either the waves to release, or --all without --force")
    named, results = {slug: home_of(slug, folder) for slug in request.words}, list[Json]()
    for slug, home in named.items():  # so that `release WAVE LANE` deletes nothing
        with locked_manifest(home, slug):
            pass
    for slug, home in (named or dict.fromkeys(wave_slugs(list_folder(folder)), folder)).items():
        try:
            results.append({"wave": slug, "released": True, "kept": release(home, slug, force)})
        except Refusal as refusal:
            if len(named) == 1:
                raise
            results.append({"wave": slug, "released": False, "reasons": refusal.args})
    faults = [f"{each['wave']}: {reason}" for each in results for reason in each.get("reasons", ()) if named]
    warn(*faults)
    data = results[0] if len(named) == 1 else given({"waves": results, "error": "\n".join(faults) or None})
    request.answer(data, release_lines(results, bool(named)))
    return REFUSED if faults else DONE


def run_log(request: Request) -> int:
    """Print a lane's transcript."""
    (wave, followers), narrator = request.follow(verbatim=True), Narrator()
    if len(followers) > 1:
        raise Refusal(f"name one lane of {wave.slug}, as in: {command('log', wave.slug, followers[0].lane.name)}")
    followers[0].scanner.listener = lambda event: write(sys.stdout, narrator.tell(event))
    for _ in ticks(followers, NEVER, TICK) if "follow" in request.flags else ():
        followers[0].catch_up()
    followers[0].catch_up()  # before the lock, which a pager would otherwise keep from everyone else
    write(sys.stdout, narrator.line(status_lines(wave, statuses_of(wave, followers))[0]))
    return DONE


def launcher(source: str) -> str:
    """The launcher for a pmd.py, whose path may start from the launcher's folder."""
    python = sys.executable if sys.prefix == sys.base_prefix else os.path.realpath(sys.executable)  # a venv may go
    shebang = f"#!{python} -IS" if re.fullmatch(r"\S{1,120}", python) else "#!/usr/bin/env python3"
    return shebang + LAUNCHER.replace("__SOURCE__", ascii(source))


def host_files() -> dict[str, str]:
    settings = {"bin": f"{agent_dir()}/bin", "bills": f"{state_dir()}/bills", "setup": PI_SETUP}
    return {
        f"{agent_dir()}/skills/pmd/SKILL.md": SKILL,
        f"{agent_dir()}/extensions/pmd.js": HOST_EXTENSION.replace("__SETTINGS__", json.dumps(settings)),
        f"{agent_dir()}/bin/pmd": launcher(os.path.abspath(__file__)),
    }


def installed(path: str) -> str:
    """The text of a file, if setup wrote it."""
    text = os.fsdecode(read_own(os.path.realpath(path)))
    return text if SIGNATURE in text else ""


def run_setup(request: Request) -> int:
    """Teach pi about pmd, with a skill, an extension and a launcher."""
    files, removing = host_files(), "remove" in request.flags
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
    request.answer({verb: paths}, [*(f"{verb} {path}" for path in paths), "In a running pi, type /reload."])
    return DONE


def examine(pi_bin: str) -> Iterator[tuple[str, str, bool, str]]:
    """Each check's name, what it found, whether that is fine, and the remedy."""
    code, output, complaint = run([(path := which(pi_bin)) or pi_bin, "--version"], dict(os.environ), timeout=60)
    version = None if code else re.search(r"(\d+)\.(\d+)\.(\d+)", output.decode(errors="replace") + complaint)
    fine = bool(version and tuple(map(int, version.groups())) >= OLDEST_PI)
    found = f"{path} --version fails: {one_line(complaint, 200)}" if path else f"{pi_bin} is not on PATH"
    found = f"{version[0]} at {path}{'' if fine else ' is older than 1.4.0'}" if version else found
    yield "pi", found, fine, "npm install -g @earendil-works/pi-coding-agent (needs Node 22.19+), or set --pi-bin"
    if fine:
        listed = run([path or pi_bin, "--list-models"], dict(os.environ), timeout=60)[1].decode(errors="replace")
        models = listed.partition("provider ")[2].splitlines()[1:] if re.search(r"(?m)^provider +model", listed) else []
        found = f"pi can use {count(len(models), 'model')}" if models else "pi has no model that it can use"
        yield "model", found, bool(models), "run /login in pi, or add a provider to its models.json"
    found = ".".join(map(str, git_version())) or "missing; only --worktree needs it"
    yield "git", found, not () < git_version() < OLDEST_GIT, "install git {}.{} or newer".format(*OLDEST_GIT)
    fine = bool(start_time(os.getpid()))
    yield "ps", "gives start times" if fine else "ps -o lstart= does not answer", fine, "install procps"
    for names, tool, package in ((["rg"], "grep", "ripgrep"), (["fd", "fdfind"], "find", "fd (Debian: fd-find)")):
        path = next(filter(None, map(which, [f"{agent_dir()}/bin/{names[0]}", *names])), None)
        yield names[0], path or f"missing, so pi's {tool} tool fails offline", bool(path), f"install {package}"
    if any(map(installed, files := host_files())):
        # The launcher's first line may name another Python, as long as that one runs.
        stale = [path for path, text in files.items() if installed(path).partition("\n")[2] != text.partition("\n")[2]]
        stale = stale or [path for path in [f"{agent_dir()}/bin/pmd"] if run([path, "--version"], dict(os.environ))[0]]
        yield "setup", f"stale: {listing(stale)}" if stale else "up to date", not stale, f"run {command('setup')}"


def run_doctor(request: Request) -> int:
    """Check pi, git, ps, rg, fd, the setup and the settings."""
    with request.faults.gather():
        load_role("mechanic", {})
    findings = list(examine(request.config.pi_bin))
    findings += (("config", fault, False, "edit or delete the file") for fault in request.faults)
    checks = [{"name": n, "detail": text, "remedy": None if ok else fix, "ok": ok} for n, text, ok, fix in findings]
    layers, failed = config_layers(request.flags, Faults()), sum(not each["ok"] for each in checks)
    settings = {key: {"value": layer[key], "source": source} for source, layer in layers.items() for key in layer}
    lines = aligned([[key, str(setting["value"]), setting["source"]] for key, setting in settings.items()])
    rows = [["ok", name, text] if ok else ["FAULT", name, f"{text}. Remedy: {fix}"] for name, text, ok, fix in findings]
    data = {"ok": not failed, "checks": checks, "settings": settings}
    request.answer(data, [*lines, *aligned(rows), count(failed, "fault")])
    return SUSPECT if failed else DONE


# ==== Command line ====================================================================================================

SECONDS = whole(1, 3600, seconds)
OPTIONS = (
    Option("--spec FILE", "spec", TEXT, "read the wave as JSON (- for stdin), with the keys in brackets"),
    Option("--wait TIME", "wait", SECONDS, "wait up to TIME (default: 300 s), collect, and print the answers"),
    Option("--wait-sec --wait TIME", "wait", SECONDS, "at most this long, up to an hour (default: 300 s)"),
    Option("--any", "any", SWITCH, "return once one of the lanes has ended"),
    Option("--line", "line", SWITCH, "print one line, or nothing if no lane is in flight"),
    Option("--watch", "watch", SWITCH, "redraw until WAVE has ended, or until Ctrl-C"),
    Option("--host", "host", SWITCH, argparse.SUPPRESS),
    Option("--print", "print", SWITCH, "print the texts too"),
    Option("--allow-conflicts", "allowConflicts", SWITCH, "write conflict markers, where a lane would change nothing"),
    Option("--all", "all", SWITCH, "every wave that needs no --force; the rest are listed"),
    Option("--force", "force", SWITCH, "even if it is uncollected, unapplied or someone else's"),
    Option("--follow", "follow", SWITCH, "go on until it ends"),
    Option("--remove", "remove", SWITCH, "take them out again"),
    *WAVE_OPTIONS,
    *LANE_OPTIONS,
    Option("--pi-bin BIN", "piBin", TEXT, "the pi to run (default: pi)"),
    Option("--work-dir DIR", "workDir", TEXT, "where waves live (default: .pi/work in the project)"),
    Option("--json", "json", SWITCH, "print the result as JSON"),
)
USUAL, SOME_LANES = "--work-dir --json", "WAVE [LANE...]"
STARTING = " ".join([*(option.flag for option in LANE_OPTIONS), "--pi-bin", USUAL])
# Each command's function, whose docstring is its help; its words; its flags; and an example.
COMMANDS: dict[str, tuple[Callable[[Request], int], str, str, str]] = {
    "dispatch": (
        run_dispatch,
        "(WAVE NAME=BRIEF... | --spec FILE)",
        f"--spec --wait --jobs --budget {STARTING}",
        "fix a='Mend the login' b=@b.md --tools read,edit,write,bash --worktree --check 'npm test' --wait",
    ),
    "status": (run_status, f"[{SOME_LANES}]", f"--line --watch --host {USUAL}", "survey --watch"),
    "wait": (run_wait, SOME_LANES, f"--wait-sec --any {USUAL}", "survey api db --any --wait-sec 60"),
    "kill": (run_kill, SOME_LANES, USUAL, "survey db"),
    "collect": (run_collect, SOME_LANES, f"--print --wait {USUAL}", "survey --print"),
    "apply": (run_apply, SOME_LANES, f"--allow-conflicts {USUAL}", "fix"),
    "resume": (run_resume, SOME_LANES, f"--wait --jobs --budget {STARTING}", "fix --jobs 2 --max-turns none --wait"),
    "release": (run_release, "(WAVE... | --all)", f"--all --force {USUAL}", "survey fix"),
    "log": (run_log, "WAVE LANE", "--follow --work-dir", "survey api --follow"),
    "delegate": (run_delegate, "mechanic|engineer BRIEF", STARTING, "mechanic 'Rename a to b' --tools read,grep,edit"),
    "doctor": (run_doctor, "", f"--pi-bin {USUAL}", ""),
    "setup": (run_setup, "", "--remove --json", ""),
}
# What people and models call things that have another name here.
SYNONYMS = {"run": "dispatch", "start": "dispatch", "list": "status", "ls": "status", "stop": "kill", "cancel": "kill"}
SYNONYMS |= {"merge": "apply", "continue": "resume", "retry": "resume", "rm": "release", "clean": "release"}
SYNONYMS |= dict.fromkeys(("-j", "--parallel", "--concurrency"), "--jobs") | {
    "--timeout": "--deadline",
    "-f": "--force",
}
LIFTABLE = ("maxTurns", "maxCost", "jobs", "budget", "prepare", "check")  # by the value `none`


class Parser(argparse.ArgumentParser):
    def __init__(self, words: Sequence[str], usage: str, about: str, example: str) -> None:
        self.words, program = words, " ".join([os.path.basename(Caller.program[-1]), *words])
        super().__init__(
            prog=program,
            usage=" ".join(filter(None, ["%(prog)s", usage, "[options]"])),
            description=about,
            epilog=f"examples:\n  {program} {example}",
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=100),  # or it imports shutil
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see {command(*self.words, '--help')}")

    def add(self, option: Option) -> list[str]:
        flag, key, rule, meaning = option
        switch = argparse.BooleanOptionalAction if key in ("mcp", "approve") else "store_true"
        form: Json = {"action": switch} if rule is SWITCH else {"action": "append", "metavar": flag.split()[-1]}
        form["help"] = f"{meaning} [{key}]" if key in OPTION_RULES or key in PACE_RULES else meaning
        return list(self.add_argument(*re.findall(r"--\S+", flag), dest=key, default=None, **form).option_strings)

    def correct(self, argv: Sequence[str], word: str, choices: Sequence[str]) -> NoReturn:
        import difflib

        wrong = word.partition("=")[0]
        guesses = [SYNONYMS.get(wrong), *difflib.get_close_matches(wrong, choices, cutoff=0.7)]
        if guess := next((each for each in guesses if each in choices), None):
            right = command(*(each.replace(wrong, guess, 1) if each == word else each for each in argv))
            raise Refusal(f"there is no {wrong} here; run: {right if len(right) < 1000 else f'the same with {guess}'}")
        self.error(f"{one_line(word, 40)!r} is none of {' '.join(choices)}")


def explain_commands(argv: Sequence[str]) -> NoReturn:
    rows = aligned([[f"  {name}", (each[0].__doc__ or "").partition(".")[0]] for name, each in COMMANDS.items()])
    codes = "exit codes: 0 done, 1 a lane is suspect or conflicts, 2 refused, 3 a lane still runs (status: 0 or 2)"
    about = "\n".join(["Run pi sub-agents as detached, bounded lanes.\n\ncommands:", *rows, "", codes])
    parser = Parser([], "COMMAND", about, "dispatch survey api='Map the HTTP API' db=@db-brief.md --wait")
    parser.add_argument("--version", action="version", version=f"pmd {__version__}")
    parser.parse_known_args(["--help"] if argv[:1] == ["help"] else argv)
    parser.correct(argv, argv[0] if argv else "", list(COMMANDS))


def flag_values(args: argparse.Namespace, options: Iterable[Option], faults: Faults) -> Json:
    flags = {}
    for spelling, key, rule, _ in (option for option in options if getattr(args, option.key) is not None):
        flag, (value, *others) = spelling.split()[0], [getattr(args, key)] if rule is SWITCH else {*getattr(args, key)}
        if others:
            faults.append(f"{flag} is given twice, but applies to every lane; give each lane its own with --spec")
        with suppress(ValueError):
            value = rule.parse(value)
        with faults.gather():
            flags[key] = None if value == "none" and key in LIFTABLE else check(flag, value, rule)
    return flags


def parse_arguments(argv: Sequence[str]) -> Callable[[], int]:
    """Build only the parser that this call needs, and give the call."""
    if not argv or argv[0] not in COMMANDS:
        explain_commands(argv)
    (action, usage, taken, example), faults = COMMANDS[argv[0]], Faults()
    parser = Parser(argv[:1], usage, action.__doc__ or "", example)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    options = [option for option in OPTIONS if option.flag.split()[0] in taken.split()]
    known = [flag for option in options for flag in parser.add(option) if flag != "--host"]
    timed = (re.fullmatch(r"-?[\d.]+ ?(s|secs?|m|mins?|h|hrs?)?", word) for word in [*argv[2:], ""])
    words = ["--wait=300" if word == "--wait" and not has_time else word for word, has_time in zip(argv[1:], timed)]
    args, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        parser.correct(argv, unknown[0], known)
    if (usage.startswith("WAVE") and not args.words) or (args.words and not usage):
        parser.error(f"{argv[0]} takes {usage or 'only options'}")
    request = Request(args.words, flag_values(args, options, faults), faults)
    if "--pi-bin" not in taken and action is not run_setup:
        faults.refuse()
    return partial(action, request)


def prepare_process() -> None:
    """Speak UTF-8 in any locale, keep a closed standard stream's number from being reused, and hear every signal."""
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.argv])
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    sys.stdout, sys.stderr = (open(n, "w", encoding="utf-8", errors="replace", closefd=False) for n in (1, 2))  # noqa: SIM115
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    with refusing("find the current folder", "cd to one that exists"):
        Caller.folder, path = os.getcwd(), os.path.abspath(sys.argv[0])
    on_path = os.path.realpath(which(os.path.basename(path)) or "") == os.path.realpath(path)
    Caller.program = [os.path.basename(path)] if on_path else [path] if which(path) else [sys.executable, path]


def main() -> NoReturn:
    try:
        prepare_process()
        code = parse_arguments(sys.argv[1:])()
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
