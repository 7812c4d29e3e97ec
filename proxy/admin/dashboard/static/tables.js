// The tables of classes, backends, sessions and usage.

import { swatch } from "./chart.js";
import { badge, byId, element, note, show, table } from "./dom.js";
import { duration, number, percent, time, tokens } from "./format.js";
import { seriesOf } from "./history.js";

const keyed = ({ name }) => ({ "data-key": name });
const alarming = (isSo) => isSo && "alarming";

export function showClasses({ queue, classes }) {
  const longest = queue.waiting ? `, the longest for ${duration(queue.longest_wait_ms)}` : "";
  show(byId("queue"), `${number(queue.waiting)} waiting in the proxy, ${number(queue.held)} of them on hold${longest}`);
  const columns = [
    { name: "class", text: true, show: (c) => [swatch(seriesOf(c.name)), c.name] },
    {
      name: "within target",
      hint: "Of the requests that ended in the last minute or are running past a target",
      show: (c) => (c.share === null ? null : badge(percent(c.share), c.level)),
    },
    { name: "last minute", hint: "Requests that ended in the last minute", show: (c) => number(c.ended) },
    { name: "waiting", show: (c) => number(c.waiting) },
    { name: "in flight", show: (c) => number(c.in_flight) },
    { name: "running past target", show: (c) => number(c.overdue), tone: (c) => alarming(c.overdue) },
  ];
  show(byId("classes"), table(columns, classes, keyed));
}

function gauge(share) {
  const fill = element("span", { class: share >= 0.9 && "is-full", style: { width: `${Math.min(100, share * 100)}%` } });
  return [element("span", { class: "gauge" }, fill), element("span", { class: "share" }, `${number(share * 100)}%`)];
}

function remarksOn({ hosted, unlike, unlisted_models: unlisted }) {
  return [hosted && "hosted API", unlike?.text, unlisted?.length && `does not list ${unlisted.join(", ")}`].filter(Boolean);
}

/** A data-parallel server is followed by each of its ranks. */
function withRanks(backend) {
  return [backend, ...(backend.ranks ?? []).map((each) => ({ ...each, name: `${backend.name} rank ${each.rank}` }))];
}

export function showBackends({ backends }) {
  const has = (key) => backends.some((b) => b[key] !== null && b[key] !== undefined);
  const differsIn = (figure) => (b) => alarming(b.unlike?.figure === figure);
  const isSilent = (b) => b.state === "up" && b.unlike?.figure === "silent";
  const columns = [
    {
      name: "name",
      text: true,
      show: (b) => [b.rank !== null ? `rank ${b.rank}` : b.name, remarksOn(b).map((text) => element("div", { class: "remark" }, text))],
    },
    { name: "state", text: true, show: (b) => badge(b.asleep ? "asleep" : isSilent(b) ? "silent" : b.state) },
    backends.some((b) => b.role !== "both") && { name: "pool", text: true, show: (b) => b.role },
    { name: "in flight", show: (b) => number(b.in_flight) },
    { name: "past target", show: (b) => number(b.overdue), tone: (b) => alarming(b.overdue) },
    { name: "good calls", show: (b) => (b.calls ? `${b.good} of ${b.calls}` : null), tone: differsIn("failed") },
    { name: "TTFT", hint: "From dispatch to this backend", show: (b) => duration(b.ttft_ms), tone: differsIn("ttft") },
    { name: "TPOT", show: (b) => duration(b.tpot_ms), tone: differsIn("tpot") },
    { name: "tokens to prefill", show: (b) => number(b.pending_prefill_tokens) },
    has("engine_waiting") && { name: "engine queue", show: (b) => number(b.engine_waiting) },
    has("kv_usage") && { name: "KV in use", show: (b) => (b.kv_usage === null ? null : gauge(b.kv_usage)) },
    { name: "tokens cached", show: (b) => number(b.shadow_tokens) },
  ];
  const isTroubled = (b) => Boolean(b.unlike || ["down", "ejected"].includes(b.state) || b.ranks?.some(isTroubled));
  const ordered = backends.toSorted((a, b) => isTroubled(b) - isTroubled(a)).flatMap(withRanks);
  const rows = (b) => ({ ...keyed(b), class: [isTroubled(b) && "is-troubled", b.rank !== null && "is-rank"].filter(Boolean).join(" ") });
  show(byId("backends"), backends.length ? table(columns, ordered, rows) : note("There are no backends."));
}

export function showSessions({ sessions }) {
  byId("sessions-panel").hidden = !sessions.live && !sessions.waits && !sessions.later_turns;
  const isThrashing = sessions.cold_turns >= 10 && sessions.cold_turns > sessions.later_turns / 4;
  const filled = (s) => (s.cache_tokens ? gauge(s.live_tokens / s.cache_tokens) : "cache size unknown");
  const columns = [
    { name: "share of the caches", text: true, show: filled },
    { name: "live sessions", show: (s) => number(s.live) },
    { name: "their tokens", show: (s) => number(s.live_tokens) },
    { name: "the caches hold", show: (s) => number(s.cache_tokens || null) },
    {
      name: "turns that lost their cache",
      hint: "Of the turns after a session's first, since the start",
      show: (s) => percent(s.later_turns ? s.cold_turns / s.later_turns : null),
      tone: () => alarming(isThrashing),
    },
    { name: "waiting for room", show: (s) => number(s.waiting), tone: (s) => alarming(s.waiting) },
    { name: "waits since start", show: (s) => number(s.waits) },
    { name: "waits at the bound", hint: "Those that lasted sessions.max_wait_s", show: (s) => number(s.waits_at_bound) },
  ];
  const warning = "Sessions are thrashing the caches: their history is evicted between turns, and computed again.";
  show(byId("sessions"), isThrashing && element("p", { class: "notice warning" }, warning), table(columns, [sessions]));
}

function usageTable(kind, rows) {
  const counted = (u) => u.good + u.slow + u.refused + u.failed;
  const withEstimate = (name) => ({
    name: `${name} tokens`,
    show: (u) => tokens(u[`${name}_tokens`] + u[`estimated_${name}_tokens`], u[`estimated_${name}_tokens`]),
  });
  const columns = [
    { name: kind, text: true, show: (u) => u.name },
    { name: "requests", show: (u) => number(counted(u) + u.client) },
    { name: "within target", show: (u) => percent(counted(u) ? u.good / counted(u) : null) },
    { name: "errors", show: (u) => number(u.failed) },
    { name: "refusals", show: (u) => number(u.refused) },
    { name: "ended by client", hint: "The client left, or sent a bad request", show: (u) => number(u.client) },
    withEstimate("prompt"),
    { name: "cached tokens", show: (u) => (u.prompt_tokens ? number(u.cached_tokens) : null) },
    withEstimate("output"),
    ...(rows.some((u) => u.hosted_requests) ? [
      { name: "hosted requests", hint: "Those that went to a hosted API", show: (u) => number(u.hosted_requests) },
      { name: "hosted tokens", show: (u) => number(u.hosted_prompt_tokens + u.hosted_output_tokens) },
    ] : []),
  ];
  return table(columns, rows, keyed);
}

export function showUsage({ usage, started_unix_s: startedS }) {
  const hasEstimates = usage.model.some((u) => u.estimated_prompt_tokens || u.estimated_output_tokens);
  const legend = hasEstimates ? "; ≈ includes estimates, where a backend gave no usage" : "";
  show(byId("usage-note"), `since the proxy started at ${time(startedS * 1000)}${legend}`);
  show(
    byId("usage"),
    usage.tenant.some((u) => u.name !== "(none)") && usageTable("tenant", usage.tenant),
    usage.model.length ? usageTable("model", usage.model) : note("No request has ended yet."),
  );
}
