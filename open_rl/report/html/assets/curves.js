// This file draws the charts of metrics as SVG.

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [300, 140, 44, 290, 8, 122];
const COLOURS = 8;
const DASHES = ["none", "5 3", "1.5 2.5", "8 2 2 2"];

function stroke(colour, dash) {
  return { class: `line colour${colour % COLOURS}`, "stroke-dasharray": DASHES[dash % DASHES.length] };
}

function swatch(colour, dash = 0) {
  const line = shape("path", { d: "M0 4H18", ...stroke(colour, dash) });
  return shape("svg", { class: "swatch", viewBox: "0 0 18 8" }, line);
}

// Return the index of the entry of a sorted array that is nearest to `value`.
function nearestIndex(sorted, value) {
  let [low, high] = [0, sorted.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle;
    else high = middle;
  }
  return value - sorted[low] <= sorted[high] - value ? low : high;
}

// Return a few round values from `low` to `high`. `least` is a lower bound on their rough spacing.
function ticks(low, high, least = 0) {
  const rough = Math.max((high - low) / 4, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.85);
  const all = [0, 1, 2, 3, 4, 5].map((i) => (Math.ceil(low / gap) + i) * gap);
  return all.filter((tick) => tick <= high + gap / 1e6);
}

// Reduce a curve to the lowest, highest and mean value in each column of pixels. The drawing then
// has the same size however long the run is, and no spike is lost.
function columnsOf({ steps, values }, x) {
  const columns = [];
  steps.forEach((step, i) => {
    const [value, at] = [values[i], Math.round(x(step))];
    if (value === null) return;
    if (columns.at(-1)?.at !== at) columns.push({ at, low: value, high: value, sum: 0, count: 0 });
    const column = columns.at(-1);
    column.low = Math.min(column.low, value);
    column.high = Math.max(column.high, value);
    column.sum += value;
    column.count++;
  });
  return columns;
}

// Average each column with those within `reach` pixels. A sparse curve, such as that of an
// evaluation, has no such neighbours, and so stays as it is.
function smoothed(columns, reach) {
  return columns.map(({ at }, i) => {
    let [sum, count] = [0, 0];
    for (const near of columns.slice(Math.max(i - reach, 0), i + reach + 1)) {
      if (Math.abs(near.at - at) <= reach) [sum, count] = [sum + near.sum, count + near.count];
    }
    return [at, sum / count];
  });
}

// Return a line for each run and metric. With several runs, the colour shows the run and the dashes
// show the metric. With one run, the colour shows the metric.
function seriesOf(runs, metrics) {
  return runs.flatMap((run) =>
    metrics.flatMap((metric, m) => {
      if (!Object.hasOwn(run.curves, metric)) return [];
      const [steps, values] = run.curves[metric];
      const style = runs.length > 1 ? [run.number, m] : [m, Math.floor(m / COLOURS)];
      const label = runs.length > 1 ? `${run.name}: ${metric}` : metric;
      return [{ run, metric, steps, values, style, label }];
    }),
  );
}

function chart(runs, title, metrics, reach) {
  const lastStep = Math.max(1, ...runs.map((run) => run.lastStep));
  const x = (step) => LEFT + ((RIGHT - LEFT) * step) / lastStep;
  const series = seriesOf(runs, metrics);
  for (const one of series) one.columns = columnsOf(one, x);
  let [low, high] = [Infinity, -Infinity];
  for (const column of series.flatMap((one) => one.columns)) {
    [low, high] = [Math.min(low, column.low), Math.max(high, column.high)];
  }
  if (low > high) [low, high] = [0, 1];
  if (low === high) [low, high] = [Math.min(0, 2 * low), Math.max(0, 2 * high) || +!low];
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low);
  const path = (points) => "M" + points.map(([at, value]) => `${at} ${y(value).toFixed(1)}`).join("L");

  const digits = Math.max(4, 2 + Math.ceil(Math.log10(Math.max(-low, high) / (high - low))));
  const axes = [
    ticks(low, high).map((tick) => [
      shape("path", { class: "grid", d: `M${LEFT} ${y(tick)}H${RIGHT}` }),
      shape("text", { x: LEFT - 5, y: y(tick) + 3, "text-anchor": "end" }, format(tick, digits)),
    ]),
    ticks(0, lastStep, 1).map((tick) =>
      shape("text", { x: x(tick), y: HEIGHT - 4, "text-anchor": "middle" }, format(tick, 4)),
    ),
  ];
  const lines = series.map(({ columns, style, steps, values }) => {
    const raw = columns.flatMap(({ at, low, high }) => [[at, low], [at, high]]);
    const [line, pen] = [reach ? smoothed(columns, reach) : raw, stroke(...style)];
    const broken = new Set(steps.filter((_, i) => values[i] === null).map((s) => Math.round(x(s))));
    return [
      columns.length > 0 && [
        shape("path", { class: `${pen.class} raw`, d: path(raw) }),
        shape("path", { ...pen, d: path(line) }),
      ],
      columns.length <= 12 &&
        line.map(([cx, value]) => shape("circle", { class: pen.class, cx, cy: y(value), r: 1.5 })),
      [...broken].map((at) => shape("path", { class: "broken", d: `M${at - 3} 1l6 6m0 -6l-6 6` })),
    ];
  });
  const crosshair = shape("path", { class: "crosshair" });
  const marker = shape("path", { class: "marker", d: `M${LEFT} ${TOP}V${BOTTOM}` });
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "plot", role: "img" };
  const plot = shape("svg", { ...frame, "aria-label": plain(title) }, axes, marker, lines, crosshair);

  // One pixel can cover many steps, so the pointer's height chooses among them. The user can then
  // point at a spike.
  function closestPoint(event) {
    const box = plot.getBoundingClientRect();
    const [px, py] = [event.clientX - box.x, event.clientY - box.y].map((v) => (v * WIDTH) / box.width);
    const stepAt = (at) => ((at - LEFT) * lastStep) / (RIGHT - LEFT);
    let closest = { away: Infinity };
    for (const { run, metric, steps, values } of series) {
      const [first, last] = [px - 2, px + 2].map((at) => nearestIndex(steps, stepAt(at)));
      for (let i = first; i <= last; i++) {
        const away = Math.hypot(x(steps[i]) - px, (values[i] === null ? 0 : y(values[i])) - py);
        if (away < closest.away) closest = { run, metric, step: steps[i], away };
      }
    }
    return closest;
  }
  plot.onpointermove = (event) => {
    const closest = closestPoint(event);
    crosshair.setAttribute("d", `M${x(closest.step)} ${TOP}V${BOTTOM}`);
    const rows = series.map(({ style, label, steps, values }) => {
      const i = nearestIndex(steps, closest.step);
      const [step, value] = [steps[i], values[i]];
      const shown = element("b", {}, value === null ? "not finite" : format(value, 5));
      return element("div", {}, swatch(...style), label, " ", shown, ` at step ${step}`);
    });
    showTooltip(event, rows);
  };
  plot.onpointerleave = () => (crosshair.removeAttribute("d"), hideTooltip());
  plot.onclick = (event) => browsePoint(closestPoint(event));

  const keys = metrics.map((metric, m) => {
    const style = runs.length > 1 ? [NaN, m] : series[m].style;
    return element("span", {}, metrics.length > 1 && swatch(...style), metric);
  });
  const legend = title !== metrics[0] && element("div.legend", {}, keys);
  return element("figure", {}, element("figcaption", {}, title), plot, legend);
}

// Return a section of charts. A closed section is not drawn until the user opens it.
function curveSection(runs, { title, open, charts }) {
  const grid = element("div.charts");
  const section = element("details", { open }, element("summary", {}, title), grid);
  let drawn;
  section.draw = section.ontoggle = () => {
    const reach = smoothing();
    if (!section.open || drawn === reach) return;
    drawn = reach;
    fill(grid, charts.map(([name, metrics]) => chart(runs, name, metrics, reach)));
  };
  return section;
}

// Return the smoothing slider's value, as a number of pixels to each side.
function smoothing() {
  const reach = parseInt(currentView().smooth);
  return reach >= 0 ? reach : 4;
}

// Mark the step of the open group on every chart.
function markStep(runs, step) {
  const lastStep = Math.max(1, ...runs.map((run) => run.lastStep));
  const curves = document.querySelector("#curves");
  curves.classList.toggle("marked", step <= lastStep);
  curves.style.setProperty("--marked", `${((RIGHT - LEFT) * step) / lastStep}px`);
}
