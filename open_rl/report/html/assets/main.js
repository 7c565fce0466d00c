// This file lays out the page, and redraws it when the view in the URL's hash changes.

function configSection(runs, title, keys, open) {
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const head = runs.length > 1 && line("th", ["", ...runs.map((run) => [swatch(run.number), run.name])]);
  const lines = keys.map((key) => line("td", [key, ...runs.map((run) => run.config[key] ?? "–")]));
  const table = element("div.config", {}, element("table", {}, head, lines));
  return keys.length > 0 && element("details", { open }, element("summary", {}, title), table);
}

function heading(runs, notes) {
  const names = runs.map((run) => {
    const progress = run.lastStep ? `step ${run.lastStep} of ${run.config.steps}` : "no step yet";
    const about = element("small", {}, `${run.config.model} · ${progress}`);
    return element("h1", {}, runs.length > 1 && swatch(run.number), run.name, " ", about);
  });
  const onchange = (event) => changeView({ smooth: event.target.value });
  const slider = element("input", { type: "range", name: "smooth", max: 24, onchange });
  const remarks = element("ul.notes", {}, notes.map((note) => element("li", {}, note)));
  return element("header", { id: "top" }, names, element("label", {}, "Smoothing", slider), remarks);
}

async function main() {
  const { runs, sections, notes } = parseJson(await inflate(document.querySelector("#index")));
  let blocks = 0;
  for (const [number, run] of runs.entries()) {
    for (const saved of run.steps) Object.assign(saved, { run, block: blocks++ });
    run.number = number;
    run.steps = run.steps.filter((saved) => saved.columns.group);
    run.sets = new Map(run.steps.map((saved) => [saved.set, null]));
    run.lastStep = Math.max(0, ...Object.values(run.curves).map(([steps]) => steps.at(-1)));
  }
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
  const differing = keys.filter((key) => runs.some((run) => run.config[key] !== runs[0].config[key]));
  const questions = sections.map((section) => curveSection(runs, section));
  const curves = element(
    "section",
    { id: "curves" },
    configSection(runs, "What differs?", differing, true),
    questions.length ? questions : element("p", {}, "No metrics have been logged yet."),
    configSection(runs, "Config", keys, false),
  );
  const browser = runs.some((run) => run.steps.length) && rolloutBrowser(runs);
  document.title = plain(`${runs.map((run) => run.name).join(", ")} · open-rl report`);
  document.body.prepend(heading(runs, notes), element("main", {}, curves, browser), tooltip);
  function draw() {
    document.querySelector("[name=smooth]").value = smoothing();
    for (const section of questions) section.draw();
    if (browser) browser.draw();
  }
  addEventListener("hashchange", draw);
  draw();
}

main();
