// One request, opened by the page's address: its targets, its waterfall and its gaps.

import { SEARCH_TIMEOUT_MS, get } from "./api.js";
import { Chart } from "./chart.js";
import { badge, byId, element, note, show } from "./dom.js";
import { duration, number, time, tokens } from "./format.js";
import { linkTo, resultBadge, searchFor } from "./requests.js";

const TARGET_NAMES = { ttft: "TTFT", tpot: "TPOT", total: "Total time" };
const STALL_NAMES = {
  backend: "stall in the backend",
  client: "stall: the client was not reading",
  proxy: "stall in the proxy",
  held_back: "stall: the engine held tokens back",
  resumed: "gap from the break to the resumption",
};

const [dialog, body] = [byId("detail"), byId("detail-body")];
const gapsChart = new Chart(byId("gaps-chart"));
let [isRunning, isLoading] = [false, false];

function figure({ name, ms, target_ms: targetMs, is_missed: isMissed }) {
  const target = targetMs === null ? "no target" : `target ${duration(targetMs)}`;
  return element(
    "div",
    { class: isMissed && "bad" },
    element("small", {}, TARGET_NAMES[name]),
    element("b", {}, duration(ms)),
    element("small", {}, isMissed ? `missed: ${target}` : target),
  );
}

function waterfall(phases, stalls, totalMs) {
  const share = (ms) => `${(100 * ms) / Math.max(totalMs, 0.001)}%`;
  const row = (kind, name, startMs, lengthMs, rowKind) =>
    element(
      "li",
      { class: rowKind },
      element("span", { class: "name" }, name),
      element("span", { class: "track" }, element("span", { class: kind, style: { left: share(startMs), width: share(lengthMs) } })),
      element("span", { class: "length" }, duration(lengthMs)),
    );
  return element(
    "ol",
    { class: "waterfall" },
    phases.map((each) => row(each.kind, each.name, each.start_ms, each.end_ms - each.start_ms, "phase")),
    row("whole", "total", 0, totalMs, "total"),
    stalls.map((each) => row("fault", STALL_NAMES[each.cause] ?? each.cause, each.start_ms, each.gap_ms, "stall")),
  );
}

function facts({ request, record, source, trace_url: traceUrl }) {
  const attempt = record.attempts?.at(-1);
  const counts = [
    request.prompt_tokens !== null && `${tokens(request.prompt_tokens, request.tokens_estimated)} prompt`,
    request.cached_tokens !== null && `${number(request.cached_tokens)} cached`,
    request.output_tokens !== null && `${tokens(request.output_tokens, request.tokens_estimated)} output`,
  ];
  const trace = traceUrl ? element("a", { href: traceUrl, target: "_blank", rel: "noreferrer" }, request.trace_id) : request.trace_id;
  const session = element("button", { type: "button", "data-session": request.session, title: "List its turns" }, request.session);
  const known = {
    Arrived: `${time(request.arrived_unix_ms)}, at ${record.route}`,
    Tenant: request.tenant,
    Model: request.model,
    Class: request.class,
    Backend: request.rank !== null && `${request.backends.at(-1)} rank ${request.rank}`,
    Session: request.session && [session, request.turn !== null && ` turn ${request.turn}`],
    Tokens: counts.filter(Boolean).join(", "),
    "Waited for cache room": record.room_wait_ms && duration(record.room_wait_ms),
    "Held by": [attempt?.held_by, attempt?.hold_reason].filter(Boolean).join(": "),
    "Routed by": attempt?.legs?.at(-1).routing_reason,
    "Waited for the client": record.client_wait_ms && duration(record.client_wait_ms),
    "The proxy ran late": record.loop_lag_ms && duration(record.loop_lag_ms),
    Trace: trace && [trace, !record.trace_id && (isRunning ? "" : " (not exported)")],
    Link: element("a", { href: linkTo(request) }, source === "records" ? "This request, read from the record files" : "This request"),
  };
  const pairs = Object.entries(known).filter(([, value]) => value);
  return element("dl", {}, pairs.map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

function showGaps({ record, gaps_per_point: stride }) {
  const values = (record.gaps_us ?? []).map((us) => us / 1000);
  byId("gaps-chart").hidden = !values.length;
  byId("gaps-chart").firstChild.textContent = `Gaps between tokens, ms${stride > 1 ? ` (the longest of every ${stride})` : ""}`;
  gapsChart.set({
    lines: [{ name: "gap", series: "series-0", values, targets: values.map(() => record.tpot_target_ms ?? null) }],
    length: values.length,
    ends: ["first", "last"],
    nameOf: (index) => `after event ${number(index * stride + 1)}`,
    format: duration,
  });
}

function showDetail(detail) {
  const { request, record } = detail;
  isRunning = ["running", "overdue"].includes(request.result);
  show(
    body,
    element("h2", {}, `Request ${request.id} `, request.error ? badge(request.result) : resultBadge(request)),
    element("p", { class: "summary" }, detail.summary),
    element("div", { class: "targets" }, detail.targets.map(figure)),
    waterfall(detail.phases, record.stalls ?? [], record.ended_ms),
    facts(detail),
  );
  showGaps(detail);
}

function showOnly(id, message) {
  isRunning = false;
  byId("gaps-chart").hidden = true;
  body.replaceChildren(element("h2", {}, `Request ${id}`), note(message));
}

async function load() {
  const hash = location.hash;
  const { request: id, at } = Object.fromEntries(new URLSearchParams(hash.slice(1)));
  if (!id) return dialog.close();
  if (!dialog.open || !isRunning) showOnly(id, "Looking for it…");
  if (!dialog.open) dialog.showModal();
  isLoading = true;
  const detail = await get("request", { id, ...(at && { at }) }, SEARCH_TIMEOUT_MS).catch((error) => ({ error }));
  isLoading = false;
  if (location.hash !== hash) return;
  if (!detail.error) showDetail(detail);
  else if (detail.error.status || !isRunning) showOnly(id, detail.error.message);
}

export function refreshDetail() {
  if (dialog.open && isRunning && !isLoading) load();
}

dialog.onclose = () => !dialog.open && history.replaceState(null, "", location.href.split("#")[0]);
dialog.onclick = ({ target }) => {
  if (!target.dataset.session) return;
  dialog.close();
  searchFor(target.dataset.session);
};
addEventListener("hashchange", load);
load();
