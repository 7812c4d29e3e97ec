// A line chart that shows its values under the pointer, or under a cursor moved by the arrow keys.

import { element, shape, show } from "./dom.js";
import { number } from "./format.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [150, 46, 8, 8, 20];

/** The first of 2, 4, 6, 8, 10, 20... that is at least `value`, so that its half is round too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= Math.max(value, 2));
}

/** The stretches of a line that have values, as lists of [index, value]. */
function stretches(values) {
  const found = [[]];
  values.forEach((value, index) => (value === null ? found.push([]) : found.at(-1).push([index, value])));
  return found.filter((stretch) => stretch.length);
}

export function swatch(series) {
  return element("span", { class: `swatch ${series}` });
}

export class Chart {
  #plot = element("div", { class: "plot", tabindex: 0, role: "img" });
  #tip = element("div", { class: "tip", role: "status" });
  #data = null;
  #cursor = null;

  constructor(figure) {
    figure.append(this.#plot, this.#tip);
    this.#plot.onpointermove = this.#plot.onpointerdown = (event) => {
      const share = (event.clientX - this.#plot.getBoundingClientRect().left - LEFT) / this.#innerWidth;
      this.#moveTo(Math.round(share * this.#last));
    };
    this.#plot.onpointerleave = (event) => event.pointerType === "mouse" && this.#moveTo(null);
    this.#plot.onblur = () => this.#moveTo(null);
    this.#plot.onfocus = () => this.#moveTo(this.#cursor ?? this.#last);
    this.#plot.onkeydown = (event) => {
      const at = this.#cursor ?? this.#last;
      const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: this.#last }[event.key];
      if (to === undefined) return;
      event.preventDefault();
      this.#moveTo(to);
    };
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
  }

  /**
   * Each of `lines` has a `name`, a `series` that gives its colour, and `values` and `targets` with
   * one entry for each of `length` places. A null value leaves a gap. `nameOf` names a place,
   * `format` writes a value, `ends` label the axis, and `empty` is shown if there is no value.
   */
  set(data) {
    this.#data = data;
    this.#plot.setAttribute("aria-label", `${this.#plot.parentNode.firstChild.textContent}. The arrow keys read its values.`);
    this.#moveTo(this.#cursor);
  }

  get #last() {
    return Math.max(1, (this.#data?.length ?? 0) - 1);
  }

  get #innerWidth() {
    return this.#plot.clientWidth - LEFT - RIGHT;
  }

  #moveTo(index) {
    this.#cursor = index === null ? null : Math.max(0, Math.min(index, (this.#data?.length ?? 1) - 1));
    this.#draw();
  }

  #draw() {
    if (!this.#data || !this.#plot.clientWidth) return;
    const { lines, ends, empty, highest } = this.#data;
    const top = highest ?? roundUp(Math.max(0, ...lines.flatMap((line) => [...line.values, ...line.targets])));
    const x = (index) => LEFT + (this.#innerWidth * index) / this.#last;
    const y = (value) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * value) / top;
    const label = (atX, atY, anchor, text) => shape("text", { x: atX, y: atY, "text-anchor": anchor }, text);
    const path = (stretch) => stretch.map(([index, value]) => `${x(index).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
    const grid = (value) => [
      shape("line", { class: "grid", x1: x(0), x2: x(this.#last), y1: y(value), y2: y(value) }),
      label(LEFT - 6, y(value) + 4, "end", value.toLocaleString("en", { notation: top >= 1e5 ? "compact" : "standard" })),
    ];
    const drawn = ({ series, values, targets }) => [
      stretches(targets).map((stretch) => shape("polyline", { class: `target ${series}`, points: path(stretch) })),
      stretches(values).map((stretch) =>
        stretch.length > 1
          ? shape("polyline", { class: `line ${series}`, points: path(stretch) })
          : shape("circle", { class: `dot ${series}`, cx: x(stretch[0][0]), cy: y(stretch[0][1]), r: 2.5 }),
      ),
    ];
    const isEmpty = lines.every((line) => line.values.every((value) => value === null));
    const cursor = this.#cursor;
    const picture = shape(
      "svg",
      { height: HEIGHT },
      (isEmpty ? [0] : [0, top / 2, top]).map(grid),
      label(x(0), HEIGHT - 4, "start", ends[0]),
      label(x(this.#last), HEIGHT - 4, "end", ends[1]),
      isEmpty ? label(x(this.#last / 2), y(top / 2), "middle", empty) : lines.map(drawn),
      cursor !== null && shape("line", { class: "cursor", x1: x(cursor), x2: x(cursor), y1: y(0), y2: TOP }),
    );
    show(this.#plot, picture);
    this.#showValues();
  }

  #showValues() {
    const [{ lines, nameOf, format = number }, at] = [this.#data, this.#cursor];
    this.#tip.hidden = at === null;
    if (at === null) return;
    this.#tip.classList.toggle("on-left", at > this.#last / 2);
    const rows = lines.filter((line) => line.values[at] !== null).map(({ name, series, values, targets }) => {
      const target = targets[at] === null ? "" : ` (target ${format(targets[at])})`;
      return element("div", {}, swatch(series), `${name} ${format(values[at])}${target}`);
    });
    show(this.#tip, element("b", {}, nameOf(at)), rows.length ? rows : element("div", {}, "no data"));
  }
}
