// These functions build the page's elements. A string always becomes a text node, never markup.
"use strict";

// Escape the characters that are invisible, or that would reorder the text around them.
const plain = (text) =>
  String(text).replace(
    /(?![\n\t])[\p{Cc}\p{Cs}\p{Bidi_Control}\u2028\u2029]/gu,
    (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0"),
  );

// Replace a node's children. Arrays are flattened, and null, undefined and false are skipped.
function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) node.append(child);
    else if (child != null && child !== false) node.append(plain(child));
  }
  return node;
}

// Create an HTML element. `tag` may include classes, as in "div.card".
function element(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = Object.assign(document.createElement(name), properties);
  if (classes.length) node.classList.add(...classes);
  return fill(node, children);
}

// Create an SVG element.
function shape(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  return fill(node, children);
}

function format(value, digits = 3) {
  if (value == null) return "–";
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return (+value.toPrecision(digits)).toExponential();
  if (size >= 10 ** digits) return Math.round(value).toLocaleString("en");
  return String(+value.toPrecision(digits));
}

const tooltip = element("div", { id: "tooltip", hidden: true });

function showTooltip(event, ...content) {
  fill(tooltip, content).hidden = false;
  const left = Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 8);
  const below = event.clientY + 18;
  const top = below + tooltip.offsetHeight < innerHeight ? below : below - tooltip.offsetHeight - 30;
  tooltip.style.translate = `${Math.max(left, 0)}px ${Math.max(top, 0)}px`;
}

function hideTooltip() {
  tooltip.hidden = true;
}
