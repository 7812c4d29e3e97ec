// Turns figures into text. A figure that is not known is a dash.

const isKnown = (value) => value !== null && value !== undefined;

export function number(value, decimals = 0) {
  if (!isKnown(value)) return "–";
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

export function duration(ms) {
  if (!isKnown(ms)) return "–";
  return ms >= 10000 ? `${number(ms / 1000, 1)} s` : `${number(ms, ms < 100 ? 1 : 0)} ms`;
}

/** A share as a percentage. It rounds down, so that 100% means all. */
export function percent(share) {
  if (!isKnown(share)) return "–";
  return share === 1 ? "100%" : `${number(Math.floor(share * 1000 + 1e-9) / 10, 1)}%`;
}

/** A time of day, with the date unless that is today's. */
export function time(unixMs) {
  const date = new Date(unixMs);
  const isToday = date.toDateString() === new Date().toDateString();
  const parts = { timeZoneName: "short" };
  return isToday ? date.toLocaleTimeString([], parts) : date.toLocaleString([], parts);
}

/** A count of tokens, marked as approximate if the proxy estimated any of them. */
export function tokens(count, estimated) {
  return `${estimated && isKnown(count) ? "≈ " : ""}${number(count)}`;
}

export function dateAndTime(unixMs) {
  const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName: "short" };
  return new Date(unixMs).toLocaleString([], parts);
}
