"""Times `open-rl report` on 100,000 rollouts, and the page in headless Chromium.

python -m benchmarks.report_page [MEAN_REPLY_TOKENS ...]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer, decoders, models

from open_rl.report.questions import QUESTIONS
from open_rl.storage.run_dir import FORMAT_VERSION, RunDir
from open_rl.storage.saved_rollouts import save_gaps, save_groups
from open_rl.types import Episode, Group, Score, Task

STEPS, GROUPS, SAMPLES, PROMPT_TOKENS, VOCABULARY = 500, 25, 8, 100, 150_000
CURVE_STEPS, OTHER_METRICS = 10_000, 25
VIEWS = {
    "filter": "dataset=set1&min=1&from=100&to=400",
    "sort_all_by_gap": "sort=-gap",
    "next_page": "sort=-gap&page=2",
    "smooth": "sort=-gap&page=2&smooth=12",
}
# Until the frame after the page has drawn all of the view.
_SHOW = """async (hash) => {
  const frame = () => new Promise(requestAnimationFrame);
  if (hash) await new Promise((done) => ((onhashchange = done), (location.hash = hash)));
  while (document.querySelector("#rollouts")?.ariaBusy !== "false") await frame();
  await frame();
  await frame();
}"""


def random_group(rng: np.random.Generator, mean_reply: int) -> Group:
    """Words are as skewed as in text but never form phrases, so they compress less well."""

    def words(count: int) -> np.ndarray:
        return rng.zipf(1.2, count) % VOCABULARY

    task = Task("train.jsonl, row 1", "", {}, words(PROMPT_TOKENS), dataset=f"set{rng.integers(4)}")
    episodes = [
        Episode(task.prompt_ids, words(n), -rng.gamma(0.3, 2, n))
        for n in rng.gamma(3, mean_reply / 3, SAMPLES).astype(int) + 1
    ]
    for episode in episodes:
        episode.score = Score(reward := float(rng.integers(2)), {"math": reward})
        episode.status = "trained"
        episode.text.completion, episode.advantage = "word" * episode.length, rng.normal()
    return Group(task, episodes)


def write_run(run: RunDir, mean_reply: int) -> None:
    rng = np.random.default_rng(0)
    run.description.mkdir()
    run.format.write_text(json.dumps({"version": FORMAT_VERSION}))
    run.config.write_text(f"model: none\nsteps: {CURVE_STEPS}\n")
    words = {"a": 0} | {f"Ġword{i}": i for i in range(1, VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, "a"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(run.description / "tokenizer.json"))
    charts = (chart for charts in QUESTIONS.values() for chart in charts.values())
    names = [name.replace("*", "a") for chart in charts for name in chart]
    names += [f"logged/{i}" for i in range(OTHER_METRICS)]
    with run.metrics.open("w") as file:
        for step in range(1, CURVE_STEPS + 1):
            values = dict(zip(names, rng.normal(step / 2000, size=len(names)), strict=True))
            print(json.dumps({"step": step} | values), file=file)
    for step in range(1, STEPS + 1):
        groups = {step * GROUPS + i: random_group(rng, mean_reply) for i in range(GROUPS)}
        save_groups(run.rollouts, step, groups)
        tokens = sum(episode.length for group in groups.values() for episode in group.episodes)
        save_gaps(run.rollouts, step, rng.laplace(0, 0.02, tokens))


def time_page(file: Path) -> dict[str, float]:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(file.as_uri(), wait_until="commit")
        page.wait_for_selector("#count")
        result = {"curves_seconds": time.perf_counter() - start}
        page.evaluate(_SHOW)
        result["open_seconds"] = time.perf_counter() - start
        result["rollouts_kept"] = int(page.inner_text("#count").split()[0].replace(",", ""))
        for name, view in VIEWS.items():
            start = time.perf_counter()
            page.evaluate(_SHOW, view)
            result[f"{name}_seconds"] = time.perf_counter() - start
    return result


def measure(mean_reply: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_run(run := RunDir(folder), mean_reply)
        saved = sum(file.stat().st_size for file in run.rollouts.iterdir())
        start, before = time.perf_counter(), os.times().children_user
        command = [sys.executable, "-m", "open_rl", "report", folder]
        subprocess.run(command, stdout=sys.stderr, check=True)
        result = {"write_seconds": time.perf_counter() - start, "saved_mb": saved / 1e6}
        result["write_cpu_seconds"] = os.times().children_user - before
        page = run.path / "report.html"
        return result | {"page_mb": page.stat().st_size / 1e6} | time_page(page)


if __name__ == "__main__":
    for mean_reply in map(int, sys.argv[1:] or (200, 1000)):
        result = {name: round(value, 2) for name, value in measure(mean_reply).items()}
        print(json.dumps({"mean_reply": mean_reply} | result))
