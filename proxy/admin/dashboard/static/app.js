// Polls the proxy, and says so as soon as the figures on the page are no longer live.

import { get } from "./api.js";
import { refreshDetail } from "./detail.js";
import { showHistory } from "./history.js";
import { refreshRequests } from "./requests.js";
import { showBackends, showClasses, showSessions, showUsage } from "./tables.js";
import { showSetup, showStale, showVerdict } from "./verdict.js";

const POLL_MS = 1000;
// Longer than a poll that has to wait out a hung worker.
const STALE_MS = 4000;
const VIEWS = [showSetup, showClasses, showHistory, showBackends, showSessions, showUsage, refreshRequests, refreshDetail, showVerdict];

const openedAtMs = Date.now();
let [heardAtMs, failure, isPolling] = [null, null, false];

async function poll() {
  isPolling = true;
  try {
    const state = await get("state");
    for (const view of VIEWS) view(state);
    [heardAtMs, failure] = [Date.now(), null];
  } catch (error) {
    showStale(heardAtMs, (failure = error.message));
  } finally {
    isPolling = false;
  }
}

function tick() {
  if (document.hidden) {
    document.title = "Tokenlane"; // a hidden page does not poll, so its tab must not show a verdict
    return;
  }
  if (failure || Date.now() - (heardAtMs ?? openedAtMs) > STALE_MS) showStale(heardAtMs, failure ?? "The proxy has not answered yet.");
  if (!isPolling) poll();
}

document.addEventListener("visibilitychange", tick);
setInterval(tick, POLL_MS);
tick();
