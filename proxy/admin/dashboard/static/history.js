// The charts of the last ten minutes, by class.

import { Chart, swatch } from "./chart.js";
import { byId, element, offer, show } from "./dom.js";
import { duration, percent } from "./format.js";

const NUM_SERIES = 7;
const HEALTHY_PERCENT = 99;

const controls = byId("plotted").elements;
const charts = Object.fromEntries(["good", "ttft", "tpot"].map((name) => [name, new Chart(byId(`${name}-chart`))]));
const seen = [];
let latest = null;

byId("plotted").onchange = () => latest && showHistory(latest);

/** The CSS class that colours a request class. It stays the same while the page is open. */
export function seriesOf(name) {
  if (!seen.includes(name)) seen.push(name);
  return `series-${seen.indexOf(name) % NUM_SERIES}`;
}

/** Fills each gap with the last value, so that a target's line continues while there is no traffic. */
function carried(values) {
  let last = values.find((value) => value !== null) ?? null;
  return values.map((value) => (last = value ?? last));
}

export function showHistory(state) {
  const { history, classes, bucket_s: bucketS } = (latest = state);
  const active = classes.filter((each) => each.overdue || history.some((point) => point.class === each.name));
  offer(controls.class, active.map((each) => each.name));
  const plotted = active.filter((each) => [each.name, ""].includes(controls.class.value));
  const minutes = Math.max(1, Math.ceil(Math.max(0, ...history.map((point) => point.ago_s)) / 60));
  const length = (minutes * 60) / bucketS + 1;
  const agoS = (index) => (length - 1 - index) * bucketS;
  const points = new Map(history.map((point) => [`${point.ago_s} ${point.class}`, point]));
  const along = (of, read) => Array.from({ length }, (_, index) => read(points.get(`${agoS(index)} ${of.name}`), index) ?? null);
  const frame = { length, ends: [`${minutes} min ago`, "now"], nameOf: (index) => (agoS(index) ? `${agoS(index)} s ago` : "now") };

  const goodLine = (of) => ({
    name: of.name,
    series: seriesOf(of.name),
    targets: along(of, () => HEALTHY_PERCENT),
    values: along(of, (point, index) => {
      const counted = (point?.requests ?? 0) + (agoS(index) ? 0 : of.overdue);
      return counted ? (100 * (point?.good ?? 0)) / counted : null;
    }),
  });
  const format = (value) => percent(value / 100);
  charts.good.set({ ...frame, lines: plotted.map(goodLine), highest: 100, format, empty: "No request has ended" });

  for (const figure of ["ttft", "tpot"]) {
    const lines = plotted.map((of) => ({
      name: of.name,
      series: seriesOf(of.name),
      targets: carried(along(of, (point) => point?.[`${figure}_target`])),
      values: along(of, (point) => point?.[`${figure}_${controls.rank.value}`]),
    }));
    charts[figure].set({ ...frame, lines, format: duration, empty: "No streamed answer has ended" });
  }
  show(byId("legend"), plotted.map(({ name }) => element("span", {}, swatch(seriesOf(name)), name)));
}
