"""`open-rl report`, and its page in headless Chromium."""

import re
import shutil

import numpy as np
import pytest
import yaml
from playwright.sync_api import expect
from tokenizers import Tokenizer, decoders, models

import tiny
from open_rl.cli import main
from open_rl.report.html.page import write_report
from open_rl.report.html.token_text import TokenTexts
from open_rl.storage.run_dir import RunDir, exclusive
from open_rl.storage.saved_rollouts import save_gaps, save_groups, step_file
from open_rl.types import Group, Score, Task
from paths import SUPPORT

FORMAT1 = SUPPORT / "format1"
TOKENIZER = tiny.bytewise_tokenizer("<|end|>").backend_tokenizer
MARKUP = "</script><script>window.ran=1</script><!--<img src=x onerror=window.ran=1>"


def ids(text):
    return TOKENIZER.encode(text).ids


def episode(text, reward=1.0, *, prompt="ask", status="trained", **fields):
    fields = {"score": Score(reward), "status": status} | fields
    return tiny.episode(ids(prompt), ids(text), np.full(len(ids(text)), -0.5), **fields)


def group(*episodes, dataset="sums", origin="train.jsonl, row 1", **columns):
    return Group(Task(origin, "", columns, episodes[0].prompt_ids, dataset=dataset), list(episodes))


def new_run(folder, metrics=(), **settings):
    run = RunDir(shutil.copytree(FORMAT1, folder))
    run.config.write_text(yaml.safe_dump(yaml.safe_load(run.config.read_text()) | settings))
    run.description.mkdir()
    TOKENIZER.save(str(run.description / "tokenizer.json"))
    tiny.write_jsonl(run.metrics, metrics)
    return run


def report(*args):
    return main(["report", *map(str, args)])


@pytest.fixture
def run(tmp_path):
    """Steps 1 to 4 each have a trained group of `sums` and a dropped one of `org/code`."""
    metrics = [{"step": 0, "eval/test/reward": 0.5, "eval/test/dataset/sums/reward": 0.5}]
    for step in range(1, 6):
        metrics.append({"step": step, "reward/mean": step / 8, "dataset/org/code/reward": 0})
        metrics[-1] |= {"loss/novel": 1, "optim/grad_norm": None if step == 3 else 1}
    run = new_run(tmp_path / "run", metrics)
    for step in range(1, 5):
        low = episode("no", 0.0, advantage=-1.0, truncated=step == 2)
        high = episode("y" * step, step / 4, advantage=1.0, policy_versions=(step - 1, step))
        high.score.parts = {"style": 0.125}
        failed = episode("?", status="abstained", score=Score(error="judge is down"))
        code = group(episode("pass", 0.0, status="equal_rewards"), failed, dataset="org/code")
        save_groups(run.rollouts, step, {2 * step: group(low, high), 2 * step + 1: code})
        if step < 4:  # As in a live run.
            save_gaps(run.rollouts, step, np.r_[0, -0.25, [(step == 2) * 2.0] * step])
    save_groups(run.rollouts / "eval" / "test", 0, {0: group(episode("held out", status=None))})
    return run


def column(page, number):
    return page.locator(f".list td:nth-child({number})")


def chart(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True)).locator(".plot")


def spot(plot, share):
    """That share of the way along the steps."""
    return {"x": plot.bounding_box()["width"] * (44 + 246 * share) / 300, "y": 40}


@pytest.mark.slow
def test_curves_go_under_their_question_and_the_rest_under_everything_else(run, page, show):
    report(run.path)
    show(run)
    titles = ["Is it learning?", "Is it stable?", "Everything else", "Config"]
    expect(page.locator("summary")).to_have_text(titles)
    drawn = ["Training reward", "Held-out reward", "Reward by dataset", "Gradient norm"]
    expect(page.locator("figcaption")).to_have_text(drawn)
    page.get_by_text("Everything else").click()
    rest = ["eval/test/dataset/sums/reward", "loss/novel"]
    expect(page.locator("figcaption")).to_have_text(drawn + rest)
    for title, told in [("Training reward", "0.375"), ("Gradient norm", "not finite")]:
        chart(page, title).hover(position=spot(chart(page, title), 3 / 5) | {"y": 5})
        expect(page.locator("#tooltip")).to_contain_text(f"{told} at step 3")
    expect(page.locator(".broken")).to_have_count(1)


@pytest.mark.slow
def test_a_long_curve_is_thinned_and_smoothed_but_keeps_its_spike(tmp_path, page, show):
    metrics = [{"step": s, "loss/total": 100 if s == 4321 else s % 2} for s in range(1, 10_001)]
    report((run := new_run(tmp_path / "run", metrics)).path)

    def heights(selector):
        return [float(y) for y in re.findall(r" ([\d.]+)", page.get_attribute(selector, "d"))]

    show(run)
    assert len(heights(".raw")) < 600
    assert np.ptp(heights(".raw")) > 100 > 5 > np.ptp(heights(".line:not(.raw)"))
    (plot := chart(page, "Loss")).hover(position=spot(plot, 0.43) | {"y": 8})
    expect(page.locator("#tooltip")).to_contain_text("100 at step 4321")
    show(run, "smooth=0")
    assert heights(".line:not(.raw)") == heights(".raw")


@pytest.mark.slow
def test_filters_combine_and_live_in_the_url(run, page, show):
    report(run.path)
    show(run)
    count = page.locator("#count")
    expect(count).to_have_text("16 of 16 rollouts")
    page.get_by_text("Next").click()
    expect(column(page, 1)).to_have_text(list("22221111"))
    page.select_option("[name=dataset]", "sums")
    for name, value in {"from": "2", "to": "3", "min": "0.6"}.items():
        page.fill(f"[name={name}]", value)
        page.keyboard.press("Tab")
    expect(column(page, 9)).to_have_text(["yyy"])
    page.reload()
    expect(column(page, 9)).to_have_text(["yyy"])
    expect(page.locator("[name=min]")).to_have_value("0.6")
    page.get_by_text("Clear").click()
    expect(page.locator("[name=min]")).to_have_value("")
    # An abstention has no reward, so it is in no range.
    for view, found in {
        "max=0": 8,
        "truncated=1": 1,
        "status=abstained": 4,
        "failed=0": 12,
    }.items():
        page.evaluate("view => location.hash = view", view)
        expect(count).to_have_text(f"{found} of 16 rollouts")


@pytest.mark.slow
def test_sorting_finds_the_worst_gap_and_puts_missing_values_last(run, page, show):
    report(run.path)
    show(run)
    page.locator("th").get_by_text("Worst gap").click()
    expect(column(page, 7)).to_have_text(["2", "0.25", "0.25", "0.25", *"00\u2013\u2013"])
    expect(page.locator("article.chosen .text")).to_have_text("yy")
    page.locator("th").get_by_text("Worst gap").click()
    expect(column(page, 7).first).to_have_text("0")
    page.locator("th").get_by_text("Reward").click()
    expect(column(page, 4)).to_have_text(["1", "0.75", "0.5", "0.25", *"0000"])


@pytest.mark.slow
def test_a_group_is_side_by_side_and_shaded_by_gap(run, page, show):
    report(run.path)
    show(run, "open=2.4.0")
    low, high = page.locator("article").all()
    assert low.bounding_box()["y"] == high.bounding_box()["y"]
    for fact in ("reward 0.5", "advantage 1", "style 0.125", "policy 1\u20132", "worst gap 2"):
        expect(high).to_contain_text(fact)

    def colours():
        read = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
        return page.locator("article .own").evaluate_all(read)

    unshaded, lower, higher, same = colours()
    assert len({unshaded, lower, higher, "rgba(0, 0, 0, 0)"}) == 4
    assert higher == same
    low.locator(".own").last.hover()
    told = re.findall(r"≈ (-?[\d.]+)", page.inner_text("#tooltip"))
    assert list(map(float, told)) == pytest.approx([-0.5, -0.25], rel=0.06)
    show(run, "open=4.8.0")
    assert set(colours()) == {unshaded}
    show(run, "open=4.8.0&shade=logprob")
    assert unshaded not in colours()
    show(run, "open=2.5.1")
    assert unshaded not in colours()  # A dropped sample does not look trained.
    expect(page.locator("article.chosen .error")).to_have_text("judge is down")


@pytest.mark.slow
def test_a_click_on_a_curve_browses_that_step(run, page, show):
    report(run.path)
    show(run)
    for title, share, endings in [
        ("Training reward", 2 / 5, ["no", "yy", "pass", "?"]),
        ("Held-out reward", 0, ["held out"]),
        ("Reward by dataset", 3 / 5, ["pass", "?"]),
        ("Training reward", 1, []),
    ]:
        chart(page, title).click(position=spot(chart(page, title), share))
        expect(column(page, 9)).to_have_text(endings)
    page.get_by_text("Go to step 4").click()
    expect(column(page, 1)).to_have_text(["4"] * 4)


@pytest.mark.slow
def test_turns_forks_and_split_characters_read_as_they_were_written(tmp_path, page, show):
    forked = episode("é🎉<|end|>")
    later = episode("答", prompt="aské🎉<|end|>結果")
    forked.add_turn(later.prompt_ids, *later.turns)
    later = episode("z", prompt="ask again")
    forked.add_turn(later.prompt_ids, *later.turns)
    forked.text.messages = [
        {"role": "assistant", "content": "z"},
        {"role": "tool", "content": "bye"},
    ]
    long = episode("a" * 1000 + "b" + "c" * 1000, prompt="ask more")
    run = new_run(tmp_path / "run")
    save_groups(run.rollouts, 1, {0: group(forked, long)})
    gaps = np.zeros(forked.trained_tokens + long.trained_tokens)
    gaps[[4, 10, 11 + 1000]] = 1, -3, np.nan  # Inside the emoji, in the fork, and at b.
    save_gaps(run.rollouts, 1, gaps)
    report(run.path)
    show(run)
    first, second = page.locator("article").all()
    assert page.inner_text(".prompt") == "ask"
    assert first.locator(".own").all_inner_texts() == ["é", "🎉", "<|end|>", "答", "z"]
    assert first.locator(".own[style]").all_inner_texts() == ["🎉", "z"]
    assert first.locator(".context").all_inner_texts() == ["結果", " again", "bye"]
    assert second.locator(".context").all_inner_texts() == [" more"]
    assert second.locator(".own").count() < 1000
    second.get_by_text("worst gap Infinity").click()
    expect(second.locator(".worst")).to_have_text("b")
    assert second.locator(".own").count() == 2001


def test_sentencepiece_keeps_its_spaces_and_bad_bytes_spoil_no_neighbour(tmp_path):
    vocabulary = ["a", "▁b", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocabulary)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    token_texts = TokenTexts(tmp_path / "tokenizer.json")
    numbers = token_texts.number(np.array([1, 2, 3, 2, 1, 99, 2, 3]), borders=np.arange(8) == 7)
    shown = [" b", "é", "", "\ufffd", " b", "<id 99>", "\ufffd", "\ufffd"]
    assert [token_texts.texts[number] for number in numbers] == shown


@pytest.mark.slow
def test_all_text_stays_text(tmp_path, page, show):
    text, shown = f"{MARKUP}\u202e\ud800", f"{MARKUP}\\u202e\\ud800"
    metrics = [{"step": 1, f"dataset/{text}/reward": 1, text: 1, "__proto__": 1}]
    run = new_run(tmp_path / "<!--<script>\u202e", metrics, model=text)
    score = Score(1.0, {text: 1.0}, error=text, extra={"note": [text, np.nan]})
    reply = episode(text[:-1], prompt=text[:-1], score=score)
    reply.text.messages = [{"role": text, "content": text}]
    save_groups(run.rollouts, 1, {0: group(reply, dataset=text, origin=text, answer=text)})
    report(run.path, new_run(tmp_path / "other").path)
    show(run)
    page.get_by_text("Everything else").click()
    expect(page.locator("figcaption")).to_have_text(["Reward by dataset", shown, "__proto__"])
    page.select_option("[name=dataset]", index=1)
    page.reload()
    expect(page.locator("#count")).to_have_text("1 of 1 rollouts")
    for place in ("h1", "h3", ".error", ".parts", ".legend", ".config", ".list", ".divider"):
        expect(page.locator(place).first).to_contain_text(shown)
    for place in (".prompt", ".answer", "article .text"):
        expect(page.locator(place)).to_contain_text(f"{MARKUP}\\u202e")
    assert page.title().startswith("<!--<script>\\u202e")
    assert "\u202e" not in page.text_content("body")
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_the_policy_refuses_markup_and_any_other_script(run, page):
    report(run.path)
    file = run.path / "report.html"
    file.write_text(file.read_text() + "<script>window.ran=1</script>")
    page.goto(file.as_uri())
    page.wait_for_selector("article")
    assert page.evaluate("window.ran") is None
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    assert "default-src 'none'" in page.get_attribute("meta[http-equiv]", "content")


@pytest.mark.slow
def test_runs_of_one_name_are_compared(run, tmp_path, page, show):
    other = new_run(tmp_path / "b" / "run", [{"step": 1, "reward/mean": 0.9}], seed=7)
    save_groups(other.rollouts, 1, {0: group(episode("from b"))})
    report(run.path, other.path, run.path)
    show(run)
    names = [f"{tmp_path.name}/run", "b/run"]
    differences = page.locator("details", has_text="What differs?")
    expect(differences.locator("th, td")).to_have_text(["", *names, "seed", "0", "7"])
    (plot := chart(page, "Training reward")).hover(position=spot(plot, 1 / 5))
    values = [f"{names[0]}: reward/mean 0.125 at step 1", "b/run: reward/mean 0.9 at step 1"]
    expect(page.locator("#tooltip div")).to_have_text(values)
    page.select_option("[name=run]", label="b/run")
    expect(page.locator("article .text")).to_have_text(["from b"])


@pytest.mark.slow
def test_a_live_run_is_read_as_it_stands_and_left_unchanged(run, page, show, capsys):
    def contents():
        return {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}

    with run.metrics.open("a") as file:
        file.write('{"step": 6, "reward/me')
    with exclusive(run.path / ".lock", "in use"):
        before = contents()
        assert report(run.path) == report(run.path) == 0
        after = contents()
    del after[run.path / "report.html"]
    assert after == before
    assert "left out" not in capsys.readouterr().out
    show(run)
    expect(page.locator("h1")).to_contain_text("step 5 of")


@pytest.mark.slow
def test_damaged_and_missing_files_are_named_and_the_rest_is_shown(run, page, show, capsys):
    run.metrics.write_text("{oops\n" + run.metrics.read_text())
    step_file(run.rollouts, 1).write_text("{oops\n")
    save_gaps(run.rollouts, 2, np.zeros(99))
    (run.description / "tokenizer.json").unlink()
    assert report(run.path) == 0
    said = capsys.readouterr().out
    show(run, "open=2.4.1")
    for note in ("from line 1", "step_000001.jsonl, line 1", "1 more", "tokenizer.json is missing"):
        assert note in said
        expect(page.locator(".notes")).to_contain_text(note)
    expect(page.locator("#count")).to_have_text("12 of 12 rollouts")
    expect(page.locator(".chosen .own")).to_have_text([f"<id {ids('y')[0]}>"] * 2)


@pytest.mark.slow
def test_runs_without_rollouts_or_steps_have_a_page(tmp_path, page, show):
    report((old := RunDir(shutil.copytree(FORMAT1, tmp_path / "old"))).path)
    show(old)
    expect(page.locator("h1")).to_contain_text("no step yet")
    report((sft := new_run(tmp_path / "sft", [{"step": 1, "eval/test/loss": 2.5}])).path)
    show(sft)
    expect(page.locator("figcaption")).to_have_text(["Held-out loss"])
    chart(page, "Held-out loss").click()
    expect(page.locator("#rollouts")).to_have_count(0)


@pytest.mark.slow
def test_past_the_budget_whole_steps_are_kept_evenly_and_others_can_be_chosen(tmp_path, page, show):
    run, rng = new_run(tmp_path / "run"), np.random.default_rng(0)
    for step in range(1, 42):
        replies = (episode(rng.bytes(500).hex()) for _ in range(2))
        save_groups(run.rollouts, step, {step: group(*replies)})
    out = run.path / "report.html"
    (note,) = write_report([run], out, range(99), budget=8000)
    assert 5000 < sum(map(len, re.findall('class="block">([^<]*)', out.read_text()))) <= 8000
    show(run, "sort=step")
    kept = int(re.search(r"(\d+) evenly spaced steps out of 41", note)[1])
    steps = np.linspace(1, 41, kept).round().astype(int).repeat(2)
    expect(column(page, 1)).to_have_text(list(map(str, steps)))
    expect(page.locator(".notes")).to_have_text(note)
    report(run.path, "--steps", "7-8")
    show(run)
    expect(column(page, 1)).to_have_text(list("8877"))
    expect(page.locator(".notes")).to_contain_text("steps 7-8")


def test_refusals(run, tmp_path, capsys):
    assert report(run.path, tmp_path) == 1
    assert f"{tmp_path} is not a run folder" in capsys.readouterr().err
    (mine := run.path / "report.html").write_text("<!doctype html>mine")
    for out in ([], ["--out", run.config], ["--out", tmp_path]):
        assert report(run.path, *out) == 1
        assert "is not a report" in capsys.readouterr().err
    assert mine.read_text() == "<!doctype html>mine"
    for steps in ("9-3", "x"):
        with pytest.raises(SystemExit):
            report(run.path, "--steps", steps)
        assert "such as 40-60" in capsys.readouterr().err
