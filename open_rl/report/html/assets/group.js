// This file shows one group: its prompt, and its samples side by side.

// A long span shows only this many tokens at each end, until the user asks for the rest.
const SHOWN_AT_ENDS = 400;
// These are the values by which tokens can be shaded. `key` lists the values in the legend.
const SHADES = {
  gap: {
    label: "logprob gap",
    of: (token) => token.gap,
    strength: (gap) => Math.sqrt(Math.abs(gap)),
    key: [-1, -0.1, 0, 0.1, 1],
    meaning: "trainer − sampler",
  },
  logprob: {
    label: "sampler's logprob",
    of: (token) => token.logprob,
    strength: (logprob) => Math.sqrt(Math.abs(logprob) / 8),
    key: [-8, -2, -0.5, 0],
    meaning: "",
  },
  none: { label: "nothing", of: () => null, key: [], meaning: "" },
};

function shaded(span, shade, value) {
  if (!value) return span;
  const share = Math.round(100 * Math.min(shade.strength(value), 1));
  const colour = value < 0 ? "--lower" : "--higher";
  span.style.background = `color-mix(in srgb, var(${colour}) ${share}%, var(--own))`;
  return span;
}

// Return the elements for a span of tokens. Tokens that share one character become one element,
// with their total logprob and their worst gap.
function tokenSpans(block, start, stop, shade) {
  const spans = [];
  for (let i = start; i < stop; ) {
    const token = { text: block.text(i), logprob: block.logprob(i), gap: block.gap(i), count: 1 };
    if (token.logprob === null) {
      while (++i < stop && block.logprob(i) === null) token.text += block.text(i);
      spans.push(element("span.context", {}, token.text));
      continue;
    }
    while (++i < stop && block.text(i) === "" && block.logprob(i) !== null) {
      token.count++;
      token.logprob += block.logprob(i);
      if (Math.abs(block.gap(i)) > Math.abs(token.gap)) token.gap = block.gap(i);
    }
    const span = element("span.own", { token }, token.text);
    if (token.text.endsWith("\n") && !token.text.trim()) span.classList.add("newline");
    spans.push(shaded(span, shade, shade.of(token)));
  }
  return spans;
}

function tokens(block, [start, stop], shade) {
  const spans = (from, to) => tokenSpans(block, from, to, shade);
  if (stop - start < 3 * SHOWN_AT_ENDS) return spans(start, stop);
  const [from, to] = [start + SHOWN_AT_ENDS, stop - SHOWN_AT_ENDS];
  const onclick = () => more.replaceWith(element("span", {}, spans(from, to)));
  const more = element("button.more", { onclick }, `show ${format(to - from)} more tokens`);
  return [spans(start, from), more, spans(to, stop)];
}

function describeToken(event) {
  const { token } = event.target;
  if (!token) return hideTooltip();
  showTooltip(
    event,
    element("code", {}, JSON.stringify(token.text)),
    token.count > 1 && ` (${token.count} tokens)`,
    element("div", {}, `sampler's logprob ≈ ${format(token.logprob, 2)}`),
    token.gap !== null && element("div", {}, `gap ≈ ${format(token.gap, 2)}`),
  );
}

function goToWorstGap(text) {
  for (const more of text.querySelectorAll("button.more")) more.click();
  const size = (span) => Math.abs(span.token.gap);
  const worst = [...text.querySelectorAll(".own")].reduce((a, b) => (size(b) > size(a) ? b : a));
  worst.classList.add("worst");
  text.scrollTop = worst.offsetTop - text.clientHeight / 2;
}

function sampleCard(block, group, row, shade, chosen) {
  const sample = group.samples[row.sample];
  const divider = (text) => element("div.divider", {}, text);
  const sequences = sample.sequences.map(({ shared, context, reply }, n) => {
    const ownPrompt = context[0] < context[1] || shared < group.prompt[1] - group.prompt[0];
    return [
      n > 0 && divider(`sequence ${n + 1}: the first ${shared} tokens of sequence ${n}, then`),
      n === 0 && ownPrompt && divider(`its own prompt: the group's first ${shared} tokens, then`),
      tokens(block, context, shade),
      tokens(block, reply, shade),
    ];
  });
  const text = element(
    "div.text",
    { onpointermove: describeToken, onpointerleave: hideTooltip },
    sample.completion !== null && [sample.completion, divider("token ids")],
    sequences,
    sample.unread.map(({ role, content }) => [
      divider(`${role}, after the last turn`),
      element("span.context", {}, format(content)),
    ]),
  );
  const fact = (name, value) => element("span", {}, name, " ", element("b", {}, format(value)));
  const named = (values) => Object.entries(values).map((entry) => fact(...entry));
  const worstGap = { title: "Go to that token", onclick: () => goToWorstGap(text) };
  const heading = [element("b", {}, `#${row.sample}`), fact("reward", row.reward), badges(row)];
  const facts = [
    row.advantage !== null && fact("advantage", row.advantage),
    fact("tokens", row.length),
    sample.turns !== 1 && fact("turns", sample.turns),
    sample.limit && fact("out of", sample.limit),
    fact("policy", [...new Set(sample.versions)].join("–")),
    row.gap !== null && element("button.link", worstGap, fact("worst gap", row.gap)),
  ];
  return element(
    `article${row.status === "trained" ? ".trained" : ""}${chosen ? ".chosen" : ""}`,
    {},
    element("header", {}, heading),
    element("div.facts", {}, facts),
    element("div.facts.parts", {}, named(sample.parts), named(sample.extra)),
    (sample.error || sample.timedOut) && element("div.error", {}, sample.error ?? "timed out"),
    text,
  );
}

function badges(row) {
  return [
    row.status && element(`span.badge${row.status === "trained" ? ".good" : ""}`, {}, row.status),
    row.truncated > 0 && row.status !== "truncated" && element("span.badge.bad", {}, "truncated"),
    row.failed > 0 && element("span.badge.bad", {}, "error"),
  ];
}

function groupView(block, chosen, shadeName) {
  const name = Object.hasOwn(SHADES, shadeName) ? shadeName : "gap";
  const [shade, group] = [SHADES[name], block.groups[chosen.group]];
  const rows = chosen.saved.rows.filter((row) => row.group === chosen.group);
  const options = Object.entries(SHADES).map(([value, { label }]) => [value, label]);
  const scale = shade.key.map((value) => shaded(element("span.own", {}, value), shade, value));
  const unmeasured = name === "gap" && rows.every((row) => row.gap === null);
  const key = [
    choice("shade", "Shade by", options, name, changeView),
    unmeasured ? "no gaps: only trained samples have them" : [element("span.scale.trained", {}, scale), shade.meaning],
    element("span.trained", {}, element("span.own", {}, "trained")),
    element("span.own", {}, "sampled, not trained"),
    element("span.context", {}, "prompt or tool result"),
  ];
  const origin = element("small", {}, [chosen.dataset, group.origin].filter(Boolean).join(" · "));
  const prompt = element("div.text.prompt", {}, tokens(block, group.prompt, shade));
  return [
    element("h3", {}, `Step ${chosen.step}, group ${chosen.group} `, origin),
    prompt,
    ...(group.answer ? [element("div.text.answer", {}, `Reference answer: ${group.answer}`)] : []),
    element("div.key", {}, key),
    element("div.samples", {}, rows.map((row) => sampleCard(block, group, row, shade, row === chosen))),
  ];
}
