// The top of the page: the verdict, or a warning that the figures are old, and the config's state.

import { byId, element, isInUse, show } from "./dom.js";
import { dateAndTime, time } from "./format.js";

const APPLIED_SHOWN_S = 60;
const MARKS = { good: "✓", idle: "", warning: "!", bad: "✕", stale: "?" };

function setVerdict(level, headline, ...body) {
  const panel = byId("verdict");
  // A change of level matters more than a selection.
  if (panel.className !== level && isInUse(panel)) getSelection().removeAllRanges();
  panel.className = level;
  document.title = `${MARKS[level]} Tokenlane`;
  show(byId("headline"), headline);
  show(byId("verdict-body"), body);
}

export function showVerdict({ verdict: { level, headline, evidence, reason, notes } }) {
  document.body.classList.remove("is-stale");
  byId("detail-stale").hidden = true;
  setVerdict(
    level,
    headline,
    evidence && element("p", {}, evidence),
    reason && element("p", {}, element("b", {}, "Likeliest reason: "), reason),
    notes.length > 0 && element("ul", {}, notes.map((text) => element("li", {}, text))),
  );
}

/** Warns that the page is out of date. `heardAtMs` is when its figures came, if any have. */
export function showStale(heardAtMs, why) {
  document.body.classList.add("is-stale");
  const age = heardAtMs && `The figures shown are from ${time(heardAtMs)}, ${Math.round((Date.now() - heardAtMs) / 1000)} s ago.`;
  setVerdict("stale", "No live figures", element("p", {}, why), age && element("p", {}, age));
  Object.assign(byId("detail-stale"), { hidden: false, textContent: `No live figures. ${why}` });
}

export function showSetup({ policies, redis, workers, last_reload: reload, now_unix_s: nowS }) {
  const facts = [
    `routing: ${policies.routing}`,
    `queue: ${policies.queue}`,
    `admission: ${policies.admission.join(", ") || "open"}`,
    `in force since ${dateAndTime(policies.since_unix_s * 1000)}`,
    workers > 1 && `workers: ${workers}`,
    redis?.state === "connected" && `replicas: ${redis.replicas}`,
  ];
  show(byId("policies"), facts.filter(Boolean).join(" · "));

  const notice = (tone, text) => element("p", { class: `notice ${tone}` }, `The config of ${time(reload.unix_s * 1000)} ${text}`);
  if (reload?.error) {
    show(byId("reload"), notice("bad", `was refused, so the last good one serves: ${reload.error}`));
  } else if (reload?.needs_restart.length) {
    const sections = reload.needs_restart.join(" and ");
    show(byId("reload"), notice("warning", `is only partly in force: the change to ${sections} takes a restart.`));
  } else {
    show(byId("reload"), reload && nowS - reload.unix_s < APPLIED_SHOWN_S && notice("idle", "was applied."));
  }
}
