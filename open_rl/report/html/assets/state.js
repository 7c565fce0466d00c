// This file decodes the data that blocks.py encoded. It also keeps the view (the filters, the order
// and the open group) in the URL's hash, so that a link restores it.

const ABSENT = -128;
// This is the inverse of `quantize` in blocks.py.
const fromByte = (code) => (code === ABSENT ? null : Math.sinh(code / 11) / 1000);
const parseJson = (bytes) => JSON.parse(new TextDecoder().decode(bytes));

async function inflate(node) {
  const text = atob(node.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

const blockNodes = new Promise((resolve) =>
  addEventListener("DOMContentLoaded", () => resolve(document.querySelectorAll("script.block"))),
);
const recentBlocks = new Map();

// A block is one line of JSON, followed by five planes with one byte for each token (see step.py).
async function readBlock({ block, run }) {
  const bytes = await inflate((await blockNodes)[block]);
  const start = bytes.indexOf(10) + 1;
  const size = (bytes.length - start) / 5;
  const plane = (n, type) => new type(bytes.buffer, start + n * size, size);
  const [low, middle, high] = [0, 1, 2].map((n) => plane(n, Uint8Array));
  const [logprobs, gaps] = [3, 4].map((n) => plane(n, Int8Array));
  return {
    groups: parseJson(bytes.subarray(0, start)),
    text: (i) => run.tokenTexts[low[i] | (middle[i] << 8) | (high[i] << 16)],
    logprob: (i) => fromByte(logprobs[i]),
    gap: (i) => fromByte(gaps[i]),
  };
}

// Return a promise of the groups and tokens of one saved step. The 16 most recently used are
// cached.
function loadBlock(saved) {
  const block = recentBlocks.get(saved) ?? readBlock(saved);
  recentBlocks.delete(saved);
  recentBlocks.set(saved, block);
  if (recentBlocks.size > 16) recentBlocks.delete(recentBlocks.keys().next().value);
  return block;
}

const currentView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function changeView(changes) {
  const entries = Object.entries({ ...currentView(), ...changes });
  location.hash = new URLSearchParams(entries.filter(([, value]) => value !== "")).toString();
}

// Change a filter or the order, and go back to the first row.
const changeList = (changes) => changeView({ page: "", open: "", ...changes });

// Return a labelled menu that sets `key` in the view.
function choice(key, label, options, value, change = changeList) {
  const items = options.map(([value, text]) => element("option", { value }, text));
  const onchange = (event) => change({ [key]: event.target.value });
  const select = element("select", { name: key, onchange }, items);
  select.value = value ?? "";
  return element("label", {}, label, select);
}
