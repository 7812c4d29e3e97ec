// The list of requests, with its search, filters and order.

import { SEARCH_TIMEOUT_MS, get } from "./api.js";
import { badge, byId, element, isInUse, note, offer, setPaused, show, table } from "./dom.js";
import { duration, number, time, tokens } from "./format.js";

const [FIRST_LIMIT, MAX_LIMIT] = [25, 800];
const MIN_LEFT_OUT = 12;
// A search reads files, so it is repeated less often than the list, unless it has found a running request.
const SEARCH_AGAIN_MS = 10_000;
// A finger cannot hover, so the list holds still for this long after it has touched or scrolled the page.
const TOUCH_PAUSE_MS = 4000;

const [form, list] = [byId("search"), byId("requests")];
let [searched, limit, numAsked, numPending, leftOut] = ["", FIRST_LIMIT, 0, 0, null];
let [searchAgainAtMs, touchedAtMs] = [0, -Infinity];

export const linkTo = (request) => `#${new URLSearchParams({ request: request.id, at: request.arrived_unix_ms })}`;

export function resultBadge({ result, error }) {
  return badge(error ?? result, { client: "idle", refused: "bad", failed: "bad" }[result]);
}

export function searchFor(text) {
  form.reset();
  form.elements.q.value = text;
  form.requestSubmit();
  form.elements.q.focus();
}

/** A long start that all the names share. The list leaves it out, as pods' names differ only at the end. */
function sharedStart(names) {
  const parts = names[0]?.match(/[^-._]*[-._]/g) ?? [];
  const starts = parts.map((_, index) => parts.slice(0, index + 1).join(""));
  return starts.findLast((start) => start.length >= MIN_LEFT_OUT && names.every((name) => name.startsWith(start)));
}

function backendsOf({ backends, rank }) {
  const shortened = (name) => (leftOut && name.startsWith(leftOut) ? `…${name.slice(leftOut.length)}` : name);
  const text = backends.map(shortened).join(" → ") + (rank === null ? "" : ` rank ${rank}`);
  return backends.length ? element("span", { title: backends.join(" → ") }, text) : null;
}

function requestTable(requests) {
  const sortable = (name, key, format = duration) => {
    const isChosen = form.elements.sort.value === key;
    const heading = element("button", { type: "button", "data-sort": key, "aria-pressed": String(isChosen) }, name);
    return { name, heading, show: (r) => format(r[key]) };
  };
  const ifAny = (name, read) => requests.some(read) && { name, text: true, show: read };
  const columns = [
    { name: "request", text: true, show: (r) => element("a", { href: linkTo(r) }, r.id) },
    sortable("arrived", "arrived_unix_ms", time),
    { name: "result", text: true, show: resultBadge },
    ifAny("tenant", (r) => r.tenant),
    ifAny("model", (r) => r.model),
    ifAny("class", (r) => r.class),
    ifAny("backend", backendsOf),
    requests.some((r) => r.turn !== null) && { name: "turn", show: (r) => number(r.turn) },
    { name: "prompt", show: (r) => tokens(r.prompt_tokens, r.tokens_estimated) },
    { name: "cached", show: (r) => number(r.cached_tokens) },
    { name: "output", show: (r) => tokens(r.output_tokens, r.tokens_estimated) },
    sortable("queue", "queue_ms"),
    sortable("TTFT", "ttft_ms"),
    sortable("TPOT", "tpot_ms"),
    sortable("total", "total_ms"),
  ];
  return table(columns, requests, (r) => ({ "data-key": linkTo(r) }));
}

/** Why the list must hold still, if a row is in use. Otherwise new requests would move the row. */
function whyPaused() {
  const rows = list.querySelector("tbody");
  if (rows && isInUse(rows)) return "Paused while a row has the focus or selected text.";
  if (rows && byId("detail").open) return "Paused while a request is open."; // its link gets the focus back
  if (rows && performance.now() - touchedAtMs < TOUCH_PAUSE_MS) return "Paused while you touch the page.";
  return rows?.matches(":hover") && matchMedia("(hover: hover)").matches && "Paused while you point at it.";
}

async function load(isAskedFor) {
  const turn = ++numAsked;
  const query = { ...Object.fromEntries(new FormData(form)), q: searched, limit };
  searchAgainAtMs = performance.now() + SEARCH_AGAIN_MS;
  if (searched && isAskedFor) show(byId("requests-note"), "searching…");
  numPending++;
  const listing = await get("requests", query, searched ? SEARCH_TIMEOUT_MS : undefined).catch((error) => ({ error }));
  numPending--;
  if (turn !== numAsked) return;
  if (listing.error) {
    if (isAskedFor) show(list, note(listing.error.message));
    if (searched) show(byId("requests-note"), "the search failed");
    else setPaused(list, `Not updated. ${listing.error.message}`);
    return;
  }
  if (listing.requests.some((each) => ["running", "overdue"].includes(each.result))) searchAgainAtMs = 0;
  const remarks = [
    searched ? `found at ${time(Date.now())}` : "slow and failed ones are kept longer than good ones",
    !listing.complete && "incomplete: a worker did not answer, or time ran out in the record files",
  ];
  show(byId("requests-note"), remarks.filter(Boolean).join("; "));
  if (!isAskedFor && whyPaused()) return setPaused(list, whyPaused());
  if (isAskedFor && list.querySelector("tbody")) list.querySelector("tbody").replaceChildren();
  show(list, listing.requests.length ? requestTable(listing.requests) : note("No request matches."));
  const isAll = listing.requests.length < limit || limit >= MAX_LIMIT;
  if (isAll && isInUse(byId("more"))) list.querySelector("tbody tr:last-child a")?.focus();
  byId("more").hidden = isAll;
}

/** Updates the filters and the list. */
export function refreshRequests({ classes, backends, usage }) {
  const namesOf = (items) => items.map((each) => each.name).filter((name) => !["(none)", "(other)"].includes(name));
  const choices = { class: classes, backend: backends, tenant: usage.tenant, model: usage.model };
  for (const [key, items] of Object.entries(choices)) offer(form.elements[key], namesOf(items));
  leftOut = backends.length > 1 && sharedStart(namesOf(backends));
  if (!numPending && (!searched || performance.now() >= searchAgainAtMs)) load(false);
}

form.onsubmit = (event) => {
  event.preventDefault();
  [searched, limit] = [form.elements.q.value.trim(), FIRST_LIMIT];
  load(true);
};
form.oninput = ({ target }) => (target !== form.elements.q || !target.value) && form.requestSubmit();
byId("to-search").onclick = () => form.elements.q.focus();
byId("more").onclick = () => {
  limit *= 2;
  load(true);
};
for (const kind of ["touchstart", "touchmove"]) addEventListener(kind, () => (touchedAtMs = performance.now()), { passive: true });
list.onclick = ({ target, detail: numClicks }) => {
  const row = target.closest("tbody tr");
  if (target.dataset.sort) {
    form.elements.sort.value = target.dataset.sort;
    form.requestSubmit();
  } else if (target.closest("a")) {
    if (numClicks) target.blur(); // only the keyboard needs its place kept
  } else if (row && getSelection().isCollapsed) {
    location.hash = row.dataset.key;
  }
};
