// Small SVG charts. Text goes in only as text nodes.

const GRID = "#e8ebef";

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function label(x, y, anchor, text) {
  return shape("text", { x, y, "text-anchor": anchor }, text);
}

export function number(value, decimals = 0) {
  if (value === null || value === undefined) return "–";
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

/** The first of 2, 4, 6, 8, 10, 20... that is at least `value`, so that its half is round too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= Math.max(value, 2));
}

/** Each of `lines` has a colour and points of [x, y]; `xLabels` are spread along the bottom. */
export function lineChart(lines, { width, height, xMax, xLabels, yMax }) {
  const [left, right, top, bottom] = [48, width - 8, 8, height - 20];
  const highest = yMax ?? roundUp(Math.max(0, ...lines.flatMap((line) => line.points.map(([, y]) => y))));
  const place = ([x, y]) => [left + ((right - left) * x) / xMax, bottom - ((bottom - top) * y) / highest];
  const chart = shape("svg", { viewBox: `0 0 ${width} ${height}` });
  for (const share of [0, 0.5, 1]) {
    const [, y] = place([0, highest * share]);
    chart.append(shape("line", { x1: left, x2: right, y1: y, y2: y, stroke: GRID }));
    chart.append(label(left - 6, y + 4, "end", number(highest * share)));
  }
  xLabels.forEach((text, index) => {
    const share = index / (xLabels.length - 1);
    const anchor = share === 0 ? "start" : share === 1 ? "end" : "middle";
    chart.append(label(left + (right - left) * share, height - 4, anchor, text));
  });
  for (const { points, colour, isDashed } of lines) {
    const placed = points.map(place);
    const style = { fill: "none", stroke: colour, "stroke-width": 1.5, "stroke-dasharray": isDashed ? "4 3" : "none" };
    chart.append(shape("polyline", { points: placed.join(" "), ...style }));
    for (const [cx, cy] of placed.length < 4 ? placed : []) {
      chart.append(shape("circle", { cx, cy, r: 2.5, fill: isDashed ? "white" : colour, stroke: colour }));
    }
  }
  return chart;
}

/** Each of `bars` has a name, a colour, and a start and an end in ms. */
export function waterfall(bars, totalMs) {
  const [width, left, right, rowHeight] = [860, 190, 780, 22];
  const x = (ms) => left + ((right - left) * ms) / Math.max(totalMs, 0.001);
  const chart = shape("svg", { viewBox: `0 0 ${width} ${bars.length * rowHeight}`, class: "waterfall" });
  bars.forEach(({ name, colour, startMs, endMs }, row) => {
    const y = row * rowHeight;
    const barWidth = Math.max(2, x(endMs) - x(startMs));
    chart.append(
      label(0, y + 15, "start", name),
      shape("rect", { x: x(startMs), y: y + 4, width: barWidth, height: 14, rx: 2, fill: colour }),
      label(x(startMs) + barWidth + 6, y + 15, "start", `${number(endMs - startMs, 1)} ms`),
    );
  });
  return chart;
}

export function swatch(colour) {
  const dot = shape("svg", { viewBox: "0 0 10 10" }, shape("circle", { cx: 5, cy: 5, r: 5, fill: colour }));
  Object.assign(dot.style, { display: "inline", width: "9px", marginRight: "6px" });
  return dot;
}
