// Builds elements, and updates the page in place. Clients choose some of the text, so none is used as markup.

const TONES = {
  up: "good", good: "good", running: "idle", client: "idle",
  slow: "warning", ejected: "warning", draining: "warning", drained: "warning",
};

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function fill(node, { style, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value || value === 0) node.setAttribute(name, value);
  }
  Object.assign(node.style, style); // the content security policy forbids the attribute
  node.append(...present(children));
  return node;
}

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function badge(text, tone = TONES[text] ?? "bad") {
  return element("span", { class: `badge ${tone}` }, text);
}

export function note(text) {
  return element("p", { class: "note" }, text);
}

/**
 * A column has a `name` and a function to `show` an item. It may be `text` in place of a figure,
 * and have a `heading` to show for its name, a `hint`, and a function that gives a cell's `tone`.
 */
export function table(columns, items, rowAttributes = () => ({})) {
  const shown = columns.filter(Boolean);
  const heading = (column) =>
    element("th", { scope: "col", class: column.text && "text", title: column.hint }, column.heading ?? column.name);
  const cell = (column, item) => {
    const kinds = [column.text && "text", column.tone?.(item)].filter(Boolean).join(" ");
    return element("td", { class: kinds, "data-name": column.name }, column.show(item) ?? "–");
  };
  const row = (item) => element("tr", rowAttributes(item), shown.map((column) => cell(column, item)));
  return element("table", {}, element("thead", {}, element("tr", {}, shown.map(heading))), element("tbody", {}, items.map(row)));
}

/** Whether the node has the focus or a part of the selection. */
export function isInUse(node) {
  const selection = getSelection();
  return node.contains(document.activeElement) || (!selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node));
}

/** Updates only the nodes that differ. One that has the focus or a selection is kept, with a notice. */
export function show(container, ...children) {
  const isCurrent = patchChildren(container, element("div", {}, children));
  setPaused(container, !isCurrent && "The selected text is not being updated.");
}

export function setPaused(container, reason) {
  if (reason) container.dataset.paused = reason;
  else delete container.dataset.paused;
}

function patchChildren(live, fresh) {
  const [olds, news] = [[...live.childNodes], [...fresh.childNodes]];
  const results = olds.map((old, index) => patch(old, news[index]));
  live.append(...news.slice(olds.length));
  return results.every(Boolean);
}

/** Returns whether `live` is now up to date. */
function patch(live, fresh) {
  if (live.isEqualNode(fresh ?? null)) return true;
  const isSameThing = live instanceof Element && live.nodeName === fresh?.nodeName && live.dataset.key === fresh.dataset.key;
  if (!isSameThing) {
    if (isInUse(live)) return false;
    live.replaceWith(...present([fresh]));
    return true;
  }
  for (const name of live.getAttributeNames()) if (!fresh.hasAttribute(name)) live.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") live.style.cssText = value;
    else live.setAttribute(name, value);
  }
  return patchChildren(live, fresh);
}

/** Offers `names` and "any" in a select. It is hidden while there is nothing to choose between. */
export function offer(select, names) {
  const chosen = select.value;
  const offered = [...new Set([...names, chosen])].filter(Boolean).sort();
  if (select === document.activeElement) return;
  select.closest("label").hidden = offered.length < 2 && !chosen;
  show(select, ["", ...offered].map((name) => element("option", { value: name, label: name || "any" }, name)));
  select.value = chosen;
}
