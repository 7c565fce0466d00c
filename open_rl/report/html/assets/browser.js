// The rollout browser shows filters, and one page of the rollouts that pass them.

const PAGE = 8;
const COLUMNS = {
  step: "Step", group: "Group", dataset: "Dataset", reward: "Reward", advantage: "Advantage",
  length: "Tokens", gap: "Worst gap", status: "Status",
};
const FILTERS = ["from", "to", "dataset", "min", "max", "status", "truncated", "failed"];
const NO_FILTERS = Object.fromEntries(FILTERS.map((key) => [key, ""]));

// Turn the columns of one saved step into a row for each episode, and cache the rows.
function rowsOf(saved) {
  const { step, columns: c } = saved;
  const number = (value) => (value === null ? null : Number(value));
  return (saved.rows ??= c.group.map((group, i) => ({
    saved, step, group, sample: c.sample[i], dataset: c.dataset[i], status: c.status[i],
    reward: number(c.reward[i]), advantage: number(c.advantage[i]), gap: number(c.gap[i]),
    length: c.length[i], truncated: c.truncated[i], failed: c.failed[i],
  })));
}

// Return the rows of one set ("train" or "eval/NAME"), and the datasets and statuses among them.
function setOf(run, name) {
  if (!run.sets.get(name)) {
    const rows = run.steps.filter((saved) => saved.set === name).flatMap(rowsOf);
    const values = (key) => [...new Set(rows.map((row) => row[key]))].filter(Boolean).sort();
    run.sets.set(name, { rows, datasets: values("dataset"), statuses: values("status") });
  }
  return run.sets.get(name);
}

// Return the rows that pass the view's filters, in the view's order. Missing values come last.
function matching({ rows, datasets }, view) {
  const [from, to, min, max] = [view.from, view.to, view.min, view.max].map(parseFloat);
  const anyReward = isNaN(min) && isNaN(max);
  const dataset = datasets.find((name) => plain(name) === view.dataset) ?? view.dataset;
  const found = rows.filter(
    (row) =>
      !(row.step < from || row.step > to) &&
      (anyReward || !(row.reward === null || row.reward < min || row.reward > max)) &&
      (!dataset || row.dataset === dataset) &&
      (!view.status || row.status === view.status) &&
      (!view.truncated || row.truncated === +view.truncated) &&
      (!view.failed || row.failed === +view.failed),
  );
  const sign = view.sort.startsWith("-") ? -1 : 1;
  const key = view.sort.replace("-", "");
  return found.sort((one, other) => {
    const [a, b] = [one[key], other[key]];
    return a === b ? 0 : a === null ? 1 : b === null ? -1 : a < b ? -sign : sign;
  });
}

// Show the rollouts behind one point of a curve.
function browsePoint({ run, metric, step }) {
  const set = [...run.sets.keys()].find((name) => metric.startsWith(`${name}/`)) ?? "train";
  if (!run.sets.has(set)) return;
  const about = setOf(run, set).datasets.find((name) => metric.includes(`dataset/${name}/`));
  const [from, to, dataset] = [step, step, plain(about ?? "")];
  changeList({ ...NO_FILTERS, run: run.number, set: plain(set), from, to, dataset });
  document.querySelector("#rollouts").scrollIntoView();
}

function filterBar(runs, run, setName) {
  const set = setOf(run, setName);
  const listed = (names) => names.map((name) => [plain(name), name]);
  const any = (key, label, options) => choice(key, label, [["", "any"], ...options]);
  const bound = (name, placeholder) => {
    const onchange = (event) => changeList({ [name]: event.target.value });
    return element("input", { type: "number", step: "any", name, placeholder, onchange });
  };
  const yesOrNo = [["1", "yes"], ["0", "no"]];
  const anew = (changes) => changeList({ dataset: "", ...changes });
  return [
    runs.length > 1 && choice("run", "Run", runs.map((r) => [r.number, r.name]), run.number),
    choice("set", "Set", listed([...run.sets.keys()]), plain(setName), anew),
    element("label", {}, "Steps", element("span", {}, bound("from", "from"), bound("to", "to"))),
    any("dataset", "Dataset", listed(set.datasets)),
    element("label", {}, "Reward", element("span", {}, bound("min", "min"), bound("max", "max"))),
    any("status", "Status", listed(set.statuses)),
    any("truncated", "Truncated", yesOrNo),
    any("failed", "Error", yesOrNo),
    element("button", { onclick: () => changeList(NO_FILTERS) }, "Clear"),
  ];
}

const rowName = (row) => `${row.step}.${row.group}.${row.sample}`;

function rowTable(rows, chosen, sort) {
  const heads = Object.entries(COLUMNS).map(([key, label]) => {
    const onclick = () => changeList({ sort: sort === `-${key}` ? key : `-${key}` });
    const arrow = sort === key ? " ▲" : sort === `-${key}` ? " ▼" : "";
    return element("th", {}, element("button.link", { onclick }, label, arrow));
  });
  const lines = rows.map((row) => {
    const cells = [
      row.step, `${row.group} #${row.sample}`, row.dataset, format(row.reward), format(row.advantage),
      format(row.length), format(row.gap), badges(row),
    ];
    const onclick = () => changeView({ open: rowName(row) });
    const onkeydown = (event) => event.key === "Enter" && onclick();
    const line = cells.map((cell) => element("td", {}, cell));
    const properties = { onclick, onkeydown, tabIndex: 0 };
    return element(row === chosen ? "tr.chosen" : "tr", properties, line, element("td.ending"));
  });
  const head = element("tr", {}, heads, element("th", {}, "Ends with"));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, lines));
}

// Return the last tokens of a row's reply, for the table's final column.
function ending(block, row) {
  const [start, stop] = block.groups[row.group].samples[row.sample].sequences.at(-1).reply;
  let text = "";
  for (let i = Math.max(start, stop - 80); i < stop; i++) text += block.text(i);
  return element("bdi", { dir: "ltr" }, text);
}

function pager(page, found, set) {
  const turn = (label, to) => {
    const disabled = to < 0 || to * PAGE >= found.length;
    return element("button", { disabled, onclick: () => changeView({ page: to + 1, open: "" }) }, label);
  };
  const count = `${found.length.toLocaleString("en")} of ${set.rows.length.toLocaleString("en")} rollouts`;
  const place = found.length > 0 && `page ${page + 1} of ${format(Math.ceil(found.length / PAGE))}`;
  return [element("b", { id: "count" }, count), turn("Previous", page - 1), turn("Next", page + 1), place];
}

// If the page holds no rollouts of the chosen steps, offer the nearest step that it does hold.
function nearestSaved(run, setName, view) {
  const steps = run.steps.filter((saved) => saved.set === setName).map((saved) => saved.step);
  const wanted = parseFloat(view.from ?? view.to);
  if (isNaN(wanted) || steps.some((step) => !(step < +view.from || step > +view.to))) return null;
  const step = steps[nearestIndex(steps, wanted)];
  const go = element("button", { onclick: () => changeList({ from: step, to: step }) }, `Go to step ${step}`);
  return element("p", {}, "This page has no rollouts of these steps. ", go);
}

// Return the browser's section. Its `draw` method updates it to match the URL's hash.
function rolloutBrowser(allRuns) {
  const runs = allRuns.filter((run) => run.steps.length);
  const [filters, list, foot] = ["div.filters", "div.list", "div.pager"].map((tag) => element(tag));
  const group = element("div", { id: "group" });
  const section = element("section", { id: "rollouts" }, filters, list, foot, group);
  let found, foundFor, filtersFor, latest;
  section.draw = async () => {
    const last = latest;
    const view = (latest = { sort: "-step", ...currentView() });
    const run = runs.find((run) => run.number === +view.run) ?? runs[0];
    const names = [...run.sets.keys()];
    const setName = names.find((name) => plain(name) === view.set) ?? names[0];
    const set = setOf(run, setName);
    const query = JSON.stringify([run.number, setName, view.sort, FILTERS.map((key) => view[key])]);
    if (query !== foundFor) [found, foundFor] = [matching(set, view), query];
    // Rebuild the filters only when the set changes, because the user may be typing in one.
    if (set !== filtersFor) fill(filters, filterBar(runs, run, setName));
    for (const key of FILTERS.filter((key) => set !== filtersFor || view[key] !== last?.[key])) {
      filters.querySelector(`[name=${key}]`).value = view[key] ?? "";
    }
    filtersFor = set;
    const page = Math.max(0, Math.min(parseInt(view.page) || 1, Math.ceil(found.length / PAGE)) - 1);
    const rows = found.slice(page * PAGE, (page + 1) * PAGE);
    const [step, number, sample = 0] = (view.open ?? "NaN").split(".").map(Number);
    const named = (row) => row.step === step && row.group === number && row.sample === sample;
    const chosen = set.rows.find(named) ?? rows[0];
    fill(list, rowTable(rows, chosen, view.sort), nearestSaved(run, setName, view));
    fill(foot, pager(page, found, set));
    markStep(allRuns, chosen?.step);
    section.ariaBusy = "true";
    const block = chosen && (await loadBlock(chosen.saved));
    if (view !== latest) return;
    fill(group, chosen && groupView(block, chosen, view.shade));
    for (const prompt of group.querySelectorAll(".prompt")) prompt.scrollTop = prompt.scrollHeight;
    for (const [i, cell] of list.querySelectorAll(".ending").entries()) {
      fill(cell, ending(await loadBlock(rows[i].saved), rows[i]));
      if (view !== latest) return;
    }
    section.ariaBusy = "false";
  };
  return section;
}
