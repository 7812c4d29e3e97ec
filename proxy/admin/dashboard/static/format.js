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

/** Rounds down, so that 100% means all. */
export function percent(share) {
  if (!isKnown(share)) return "–";
  return share === 1 ? "100%" : `${number(Math.floor(share * 1000 + 1e-9) / 10, 1)}%`;
}

/** The date is left out if it is today's. */
export function time(unixMs) {
  const date = new Date(unixMs);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

/** A count of which `estimated` came from the proxy's own estimate. */
export function tokens(count, estimated) {
  return `${estimated && isKnown(count) ? "≈ " : ""}${number(count)}`;
}
