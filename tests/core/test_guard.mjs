// Run by test_guard.py, in a scratch folder and with the guard's path as its argument.
import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, readFileSync, realpathSync, symlinkSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { setImmediate as flush } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const START = 1_000_000; // seconds
const MODEL = { provider: "lab", id: "coder", cost: { input: 1, output: 1 } };

// Loads a fresh guard into a fake pi, and gives it the brief. `did` lists what the guard has done since.
async function boot(t, settings = {}) {
  const folder = realpathSync(mkdtempSync("lane-"));
  const files = { err: `${folder}/err`, record: `${folder}/record`, spent: `${folder}/spent` };
  files.brief = `${folder}/brief`;
  for (const path of Object.values(files)) writeFileSync(path, "");
  writeFileSync(files.record, `{"step":"turn","startedAt":1}\n{"step":"pi","startedAt":${START}}\n`);
  writeFileSync(files.brief, "Do it.");
  const times = { deadlineSec: 100, graceSec: 30, killGraceMs: 5000 };
  const lane = { tools: [], instructions: "Work alone.", supervisor: 1234, ...times, ...files };
  process.env.PMD_GUARD = JSON.stringify({ ...lane, loginLock: `${folder}/lock`, blocked: "Not run.", ...settings });

  const [did, handlers, entries] = [[], {}, [{ usage: { cost: { total: 99 } } }]];
  const world = { idle: false, supervised: true };
  t.mock.timers.enable({ apis: ["Date", "setInterval", "setTimeout"], now: 1000 * START });
  t.mock.method(process, "exit", (code) => did.push(`exit ${code}`));
  t.mock.method(process, "kill", (pid, signal) => {
    if (signal) did.push(pid === process.pid ? signal : "signalled another process");
    else if (!world.supervised) throw new Error("ESRCH");
  });
  const context = {
    cwd: settings.tree?.path ?? folder,
    model: MODEL,
    scopedModels: [],
    modelRegistry: { find: (_, id) => (id === MODEL.id ? MODEL : undefined), hasConfiguredAuth: () => true },
    sessionManager: { getEntries: () => entries, getBranch: () => [], getSessionId: () => "session" },
    isIdle: () => world.idle,
    abort: () => did.push("abort"),
  };
  const notes = {};
  (await import(`${pathToFileURL(process.argv[2])}?${folder}`)).default({
    on: (event, handler) => (handlers[event] = handler),
    appendEntry: (_, data) => Object.assign(notes, data),
    sendMessage: (_, { triggerTurn }) => did.push(triggerTurn ? "ask" : "tell"),
    getAllTools: () => [{ name: "read" }],
    getSettings: () => ({}),
    getThinkingLevel: () => "off",
  });
  const emit = (event, data = {}) => handlers[event](data, context);

  async function turn({ tool = "read", cost = 0, stopReason = "stop" } = {}) {
    await emit("turn_start");
    const verdict = tool && (await emit("tool_call", { toolName: tool, input: {} }));
    if (tool) await emit("tool_execution_end", { result: verdict });
    entries.push({ message: { usage: { cost: { total: cost } } } });
    await emit("turn_end", { message: { stopReason } });
    return verdict;
  }

  async function pass(seconds) {
    for (let tenth = 0; tenth < 10 * seconds; tenth++) t.mock.timers.tick(100);
    await flush();
  }
  return { ...files, did, notes, world, emit, turn, pass, reply: await emit("input") };
}

test("a lane within its limits is left alone", async (t) => {
  const { did, notes, turn, pass } = await boot(t, { maxTurns: 3, maxCost: 1 });
  await pass(69);
  assert.equal(await turn({ cost: 0.9 }), undefined);
  await turn({ tool: null });
  assert.deepEqual([did, notes.armed, notes.limit], [[], true, undefined]);
  assert.equal(process.env.PMD_GUARD, undefined);
});

test("at the turn limit it asks once, and then a tool call ends the run", async (t) => {
  const { did, notes, turn } = await boot(t, { maxTurns: 2 });
  await turn();
  assert.deepEqual(did, []);
  await turn();
  assert.deepEqual(await turn(), { block: true, reason: "Not run.", terminate: true });
  assert.deepEqual([did, notes.limit], [["ask"], "turn_limit"]);
});

test("an answer in the last turn is not a limit, unless something keeps the run going", async (t) => {
  const { did, notes, turn, emit } = await boot(t, { maxTurns: 1 });
  await turn({ tool: null });
  assert.deepEqual([did, notes.limit], [[], undefined]);
  await emit("turn_start");
  assert.deepEqual([did, notes.limit], [["abort"], "turn_limit"]);
});

test("a failed request is not a turn", async (t) => {
  const { did, turn } = await boot(t, { maxTurns: 2 });
  await turn({ tool: null, stopReason: "error" });
  await turn();
  assert.deepEqual(did, []);
});

test("the cost limit leaves out what the history cost", async (t) => {
  const { did, notes, turn } = await boot(t, { maxCost: 1 });
  await turn({ cost: 0.5 });
  assert.deepEqual(did, []);
  await turn({ cost: 0.5 });
  assert.deepEqual([did, notes.limit], [["ask"], "cost_limit"]);
});

test("the budget counts other lanes' costs and each of its own once, and buys no checkpoint", async (t) => {
  const { did, notes, spent, turn } = await boot(t, { budget: 3 });
  await turn({ cost: 1 });
  await turn({ cost: 1 });
  assert.deepEqual(did, []);
  writeFileSync(spent, `${readFileSync(spent)}0.5\n`);
  await turn({ cost: 0.5 });
  assert.deepEqual([did, notes.limit], [["abort"], "cost_limit"]);
});

test("a spent budget buys no compaction and no refresh of the cache", async (t) => {
  const { spent, emit } = await boot(t, { budget: 3 });
  assert.equal(await emit("session_before_compact"), undefined);
  assert.equal(await emit("cache_warming_decision"), undefined);
  writeFileSync(spent, "3\n");
  assert.deepEqual(await emit("session_before_compact"), { cancel: true });
  assert.deepEqual(await emit("cache_warming_decision"), { action: "stop" });
});

test("the note follows the brief and the folder", async (t) => {
  const { reply } = await boot(t, { tree: { repo: "/repo", path: "/copy" }, note: "Resolve a.txt." });
  assert.match(reply.text, /Do it\..*\/copy.*Resolve a\.txt\./s);
});

test("in the grace a tool is blocked, and the run goes on for a checkpoint", async (t) => {
  const { did, notes, turn, pass } = await boot(t);
  await turn();
  await pass(70);
  assert.deepEqual(await turn(), { block: true, reason: "Not run.", terminate: false });
  assert.deepEqual([did, notes.limit], [["ask"], "timeout"]);
});

test("a stuck turn is interrupted halfway through the grace, and its checkpoint is not", async (t) => {
  const { did, emit, turn, pass } = await boot(t);
  await turn();
  await emit("turn_start");
  await pass(84);
  assert.deepEqual(did, []);
  await pass(2);
  await emit("agent_settled");
  await emit("turn_start");
  await pass(13);
  assert.deepEqual(did, ["abort", "ask"]);
});

test("text that is still arriving halfway through the grace is interrupted, and told back", async (t) => {
  const { did, emit, pass } = await boot(t);
  await emit("turn_start");
  await pass(84);
  await emit("message_update", { assistantMessageEvent: { type: "text_delta", delta: "So" } });
  await pass(2);
  await emit("agent_settled");
  assert.deepEqual(did, ["abort", "tell", "ask"]);
});

test("a lane that has done nothing by then keeps its time for an answer", async (t) => {
  const { did, emit, pass } = await boot(t);
  await emit("turn_start");
  await pass(90);
  await emit("message_update", { assistantMessageEvent: { type: "text_delta", delta: "So" } });
  await pass(9);
  assert.deepEqual(did, []);
});

test("a pi that has answered is not interrupted while it compacts", async (t) => {
  const { did, turn, pass } = await boot(t);
  await turn({ tool: null });
  await pass(99);
  assert.deepEqual(did, []);
});

test("without its supervisor pi gets one SIGTERM, and is forced to exit after the grace", async (t) => {
  const { did, world, pass } = await boot(t);
  world.supervised = false;
  await pass(4);
  assert.deepEqual(did, ["SIGTERM"]);
  await pass(2);
  assert.deepEqual(did, ["SIGTERM", "exit 1"]);
});

test("a pi that is already closing gets no second SIGTERM", async (t) => {
  const { did, world, emit, pass } = await boot(t);
  await emit("session_shutdown");
  world.supervised = false;
  await pass(6);
  assert.deepEqual(did, ["exit 1"]);
});

test("a fault in the guard ends pi", async (t) => {
  const { did, emit } = await boot(t);
  t.mock.method(console, "error", () => {});
  await emit("turn_end", {});
  assert.deepEqual(did, ["exit 1"]);
});

const UNKNOWN = { tool: { tools: [["reed", "^reed$"]] }, model: { model: "lab/code" } };
for (const [refused, settings] of Object.entries(UNKNOWN)) {
  test(`an unknown ${refused} keeps the brief from the model`, async (t) => {
    const { notes, reply } = await boot(t, settings);
    assert.deepEqual([notes.refused, notes.armed, reply], [refused, undefined, { action: "handled" }]);
  });
}

test("write and edit cannot reach the checkout, by any spelling", async (t) => {
  const root = realpathSync(".");
  const tree = { repo: `${root}/repo`, path: `${root}/repo-copy` };
  Object.values(tree).forEach((path) => mkdirSync(path));
  symlinkSync(tree.repo, `${tree.path}/link`);
  const { emit } = await boot(t, { tree });
  const attempt = (toolName, path) => emit("tool_call", { toolName, input: { path } });
  for (const path of [`${tree.repo}/new/a`, `@${tree.repo}/new/a`, "../repo/new/a", "link/new/a"]) {
    for (const tool of ["write", "edit"]) assert.ok((await attempt(tool, path)).reason.includes(`${tree.path}/new/a`));
    assert.equal(await attempt("read", path), undefined);
  }
  assert.equal(await attempt("write", "new/a"), undefined);
});
