// Polls the proxy's state and draws it. Clients choose some of the text, so none is used as markup.

import { lineChart, number, swatch, waterfall } from "./charts.js";

const POLL_MS = 1000;
const CLASS_COLOURS = ["#2b7fd1", "#e3862b", "#1a8a5a", "#7a5cc7", "#c9432f", "#0f9aa8", "#8a6d3b"];
const PHASE_COLOURS = { queue: "#e3a52b", prefill: "#7a5cc7", transfer: "#0f9aa8", decode: "#2b7fd1", fault: "#c9432f" };
const TONES = { ready: "good", up: "good", good: "good", slow: "warning", ejected: "warning", draining: "warning", drained: "warning" };

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat());
  return node;
}

function badge(text) {
  return element("span", { className: `badge ${TONES[text] ?? "bad"}` }, text);
}

/** `columns` maps each heading to what it shows of an item. The first `numLabels` are not figures. */
function table(columns, items, numLabels, rowProperties = () => ({})) {
  const cell = (tag, content, index) => element(tag, { className: index < numLabels ? "label" : "" }, content);
  const row = (item) => Object.values(columns).map((show, index) => cell("td", show(item) ?? "–", index));
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, Object.keys(columns).map((name, index) => cell("th", name, index)))),
    element("tbody", {}, items.map((item) => element("tr", rowProperties(item), row(item)))),
  );
}

function showHeader({ ready, saturated, policies, redis, last_reload: reload }) {
  byId("state").replaceWith(Object.assign(badge(!ready ? "not ready" : saturated ? "saturated" : "ready"), { id: "state" }));
  const admission = policies.admission.join(", ") || "open";
  const sharing = !redis ? "" : redis.state === "connected" ? ` · replicas: ${redis.replicas}` : ` · Redis is ${redis.state}`;
  byId("policies").textContent = `routing: ${policies.routing} · queue: ${policies.queue} · admission: ${admission}${sharing}`;
  if (reload) {
    const time = new Date(reload.unix_s * 1000).toLocaleTimeString();
    const result = reload.error ? `refused, so the last good one serves: ${reload.error}` : "applied.";
    const textContent = `The config of ${time} was ${result}`;
    Object.assign(byId("reload"), { hidden: false, className: reload.error ? "bad" : "good", textContent });
  }
}

function showBackends({ backends }) {
  const usage = (share) => share === null ? null : [element("meter", { value: share, high: 0.9 }), ` ${number(share * 100)}%`];
  const columns = {
    name: (b) => b.name,
    state: (b) => [badge(b.state), b.role === "both" ? "" : ` ${b.role}`],
    "in flight": (b) => number(b.in_flight),
    "tokens to prefill": (b) => number(b.pending_prefill_tokens),
    "engine queue": (b) => number(b.engine_waiting),
    "KV in use": (b) => usage(b.kv_usage),
    "tokens cached": (b) => number(b.shadow_tokens),
    "step ms": (b) => number(b.step_ms, 1),
  };
  byId("backends").replaceChildren(table(columns, backends, 2));
}

function showClasses({ queue, classes, history }, colourOf) {
  const longest = queue.waiting ? `, the longest for ${number(queue.longest_wait_ms)} ms` : "";
  byId("queue").textContent = `${queue.waiting} waiting, ${queue.held} of them on hold${longest}`;
  const lastMinute = ({ name }, figure) =>
    history.filter((p) => p.class === name && p.ago_s < 60).reduce((sum, p) => sum + p[figure], 0);
  const columns = {
    class: (c) => [swatch(colourOf(c.name)), c.name],
    waiting: (c) => number(c.waiting),
    "in flight": (c) => number(c.in_flight),
    "last minute": (c) => number(lastMinute(c, "requests")),
    good: (c) => lastMinute(c, "requests") ? `${number((100 * lastMinute(c, "good")) / lastMinute(c, "requests"))}%` : null,
  };
  byId("classes").replaceChildren(table(columns, classes, 1));
}

function showCharts({ history }, colourOf) {
  const spanS = 60 * Math.max(1, Math.ceil(Math.max(0, ...history.map((p) => p.ago_s)) / 60));
  const frame = { width: 420, height: 150, xMax: spanS, xLabels: [`${spanS / 60} min ago`, "now"] };
  const lines = (read, isDashed) =>
    [...new Set(history.map((p) => p.class))].map((name) => ({
      colour: colourOf(name),
      isDashed,
      points: history.filter((p) => p.class === name && read(p) !== undefined).map((p) => [spanS - p.ago_s, read(p)]),
    }));
  const percentiles = (figure) => [...lines((p) => p[figure]?.[0], false), ...lines((p) => p[figure]?.[1], true)];
  const charts = {
    "TTFT, ms": lineChart(percentiles("ttft"), frame),
    "TPOT, ms": lineChart(percentiles("tpot"), frame),
    "Within target, %": lineChart(lines((p) => (100 * p.good) / p.requests, false), { ...frame, yMax: 100 }),
  };
  const titled = Object.entries(charts).map(([title, chart]) => element("div", {}, element("h3", {}, title), chart));
  byId("charts").replaceChildren(...titled);
}

function showRequests({ requests }) {
  if (byId("requests").matches(":hover, :focus-within") && byId("requests").querySelector("td")) return;
  const columns = {
    arrived: (r) => new Date(r.unix_ms).toLocaleTimeString(),
    result: (r) => badge(r.result),
    model: (r) => r.model,
    class: (r) => r.class,
    backend: (r) => r.backend,
    prompt: (r) => number(r.prompt_tokens),
    cached: (r) => number(r.cached_tokens),
    output: (r) => number(r.output_tokens),
    "queue ms": (r) => number(r.queue_ms, 1),
    "TTFT ms": (r) => number(r.ttft_ms),
    "TPOT ms": (r) => number(r.tpot_ms, 1),
  };
  const opens = ({ key }) => ({
    tabIndex: 0,
    onclick: () => openRequest(key),
    onkeyup: (event) => event.key === "Enter" && openRequest(key),
  });
  const none = element("p", { className: "note" }, "No request has ended yet.");
  byId("requests").replaceChildren(requests.length ? table(columns, requests, 5, opens) : none);
}

function phasesOf(record) {
  const bars = [];
  const add = (name, phase, startMs, endMs) => bars.push({ name, colour: PHASE_COLOURS[phase], startMs, endMs });
  for (const attempt of record.attempts ?? []) {
    add("queue", "queue", attempt.queued_ms, attempt.decided_ms);
    for (const leg of attempt.legs ?? []) {
      if (leg.stage === "prefill" && !leg.error) {
        add(`prefill on ${leg.backend}`, "prefill", leg.dispatched_ms, leg.ended_ms);
      } else if (attempt === record.attempts.at(-1) && record.ttft_ms !== undefined) {
        const admittedMs = record.ttft_ms - (record.decode_admission_ms ?? 0);
        if (leg.stage === "decode") add(`transfer to ${leg.backend}`, "transfer", leg.dispatched_ms, admittedMs);
        else add(`prefill on ${leg.backend}`, "prefill", leg.dispatched_ms, admittedMs);
        if (record.decode_admission_ms) add("admission to decode", "queue", admittedMs, record.ttft_ms);
        add("decode", "decode", record.ttft_ms, record.last_token_ms);
      } else {
        add(`${leg.error ?? "reply"} on ${leg.backend}`, leg.error ? "fault" : "decode", leg.dispatched_ms, leg.ended_ms);
      }
    }
  }
  for (const stall of record.stalls ?? []) add(`stall (${stall.cause})`, "fault", stall.start_ms, stall.start_ms + stall.gap_ms);
  return bars;
}

function detailOf({ record, gaps_per_point: stride, trace_url: traceUrl }) {
  const attempt = record.attempts?.at(-1);
  const against = (name, ms, targetMs) => ms !== undefined && `${name} ${number(ms, 1)} ms (target ${number(targetMs)})`;
  const facts = [
    [record.tenant, record.model, record.class_name, record.error ?? (record.good ? "good" : "slow")],
    [against("TTFT", record.ttft_ms, record.ttft_target_ms), against("TPOT", record.tpot_ms, record.tpot_target_ms)],
    [attempt?.held_by && `Held by ${[attempt.held_by, attempt.hold_reason].filter(Boolean).join(": ")}`],
    [attempt?.legs && `Routed by ${attempt.legs.at(-1).routing_reason}`],
  ];
  const parts = [
    element("h2", {}, `Request ${record.id}`),
    ...facts.map((line) => element("p", {}, line.filter(Boolean).join(" · "))),
    element("h3", {}, "Waterfall"),
    waterfall(phasesOf(record), record.ended_ms),
  ];
  if (record.gaps_us) {
    const points = record.gaps_us.map((gap, index) => [index, gap / 1000]);
    const frame = { width: 860, height: 170, xMax: Math.max(1, points.length - 1), xLabels: ["first", "last"] };
    const title = `Gaps between tokens, ms${stride > 1 ? ` (the longest of every ${stride})` : ""}`;
    parts.push(element("h3", {}, title), lineChart([{ points, colour: PHASE_COLOURS.decode }], frame));
  }
  const link = traceUrl && element("a", { href: traceUrl, target: "_blank", rel: "noreferrer" }, "Open its trace");
  return [...parts, element("p", { className: "note" }, link || "Its trace was not exported; see tracing.endpoint.")];
}

// Without any credentials of the page's own address, which fetch would refuse.
const get = (path) => fetch(`${location.origin}${location.pathname}/${path}`);

async function openRequest(key) {
  const reply = await get(`requests/${key}`);
  byId("detail-body").replaceChildren(...(reply.ok ? detailOf(await reply.json()) : [await reply.text()]));
  byId("detail").showModal();
}

async function poll() {
  setTimeout(poll, POLL_MS);
  if (document.hidden) return;
  const state = await get("state").then((reply) => (reply.ok ? reply.json() : null), () => null);
  if (!state) {
    byId("state").replaceWith(Object.assign(badge("no answer"), { id: "state" }));
    return;
  }
  const names = [...new Set([...state.classes.map((c) => c.name), ...state.history.map((p) => p.class)])];
  const colourOf = (name) => CLASS_COLOURS[names.indexOf(name) % CLASS_COLOURS.length];
  for (const show of [showHeader, showBackends, showClasses, showCharts, showRequests]) show(state, colourOf);
}

poll();
