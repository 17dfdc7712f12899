import math
import statistics
from itertools import combinations

import pytest
from PIL import Image, ImageColor
from playwright.sync_api import expect
from report_support import MARKUP, make_grid, make_run, make_study, make_sweep
from support import wait_for, write

expect.set_options(timeout=30_000)


def chart(page, place="#curves"):
    area = page.locator(f"{place} .plot").first
    area.scroll_into_view_if_needed()
    expect(area.locator(".nsewdrag").first).to_be_attached()
    return area


def drawn(area, what):
    return area.evaluate(f"area => area.{what}")


def pixel(area, x, y, axis="yaxis"):
    box, axes = area.bounding_box(), "_fullLayout"
    across = drawn(area, f"{axes}.xaxis._offset + area.{axes}.xaxis.d2p({x})")
    down = drawn(area, f"{axes}.{axis}._offset + area.{axes}.{axis}.d2p({y})")
    return box["x"] + across, box["y"] + down


def hover(area, *point):
    area.page.mouse.move(*pixel(area, *point))
    return area.locator(".hovertext")


def column(page, number):
    return page.locator(f"#runs td:nth-child({number})")


@pytest.fixture
def pair():
    make_run("a", [{"loss": 100 / step} for step in range(1, 101)], {"lr": 0.1})
    make_run("b", [{"loss": 50.0 + 20 * (step % 2)} for step in range(1, 101)], {"lr": 0.2})
    return "a", "b"


def test_hover_names_the_value_and_the_run(show, pair):
    area = chart(show(*pair))
    expect(area.locator(".js-line")).to_have_count(2)
    expect(hover(area, 4, 25)).to_have_text("25 at step 4alr=0.1")


def test_a_zoom_outlasts_smoothing_and_a_double_click_ends_it(show, pair):
    page = show(*pair)
    area = chart(page)
    page.mouse.move(*pixel(area, 20, 80))
    page.mouse.down()
    page.mouse.move(*pixel(area, 60, 20), steps=4)
    page.mouse.up()
    expect(area.locator(".xtick").last).not_to_have_text("100")
    page.locator("#smoothing").fill("0.5")
    expect(area.locator(".js-line")).to_have_count(4)
    assert drawn(area, "layout.xaxis.range") == pytest.approx([20, 60], abs=1)
    assert drawn(area, "layout.yaxis.range") == pytest.approx([20, 80], abs=1)
    page.mouse.dblclick(*pixel(area, 40, 40), delay=20)
    expect(area.locator(".xtick").last).to_have_text("100")


def test_smoothing_averages_and_keeps_the_raw_line(show, pair):
    page = show("b")
    area = chart(page)
    page.locator("#smoothing").fill("0.9")
    expect(area.locator(".js-line")).to_have_count(2)
    raw, smoothed = drawn(area, "data.map(trace => trace.y)")
    assert raw[-2:] == [70, 50]
    assert smoothed[0] == 70
    assert smoothed[-20:] == pytest.approx([60] * 20, abs=0.6)


def test_log_scales_space_decades_evenly(show, pair):
    page = show("a")
    area = chart(page)
    page.get_by_label("Log scale").check()
    page.get_by_label("Log steps").check()
    first, middle, last = (pixel(area, step, 100 / step) for step in (1, 10, 100))
    assert middle == pytest.approx([(a + b) / 2 for a, b in zip(first, last, strict=True)], abs=1)
    assert last[1] - first[1] > 100


def test_sorting_is_numeric_with_blanks_last(show):
    for name, width, loss in [("a", 128, math.nan), ("b", 16, 0.5), ("c", 9, 1e-5)]:
        make_run(name, [{"loss": loss}], {"width": width, "seed": 0})
    page = show("a", "b", "c")
    expect(page.locator("#runs th button")).to_have_text(["run", "status", "step", "width", "loss"])
    for name, order in [("width", "cba"), ("width", "abc"), ("loss", "cba"), ("loss", "bca")]:
        page.get_by_role("button", name=name).click()
        expect(column(page, 2)).to_have_text(list(order))


def test_ticks_choose_runs_and_the_filter_metrics(show):
    for number in range(12):
        make_run(f"runs/{number}", [{"loss": number + s, "constructor": 1} for s in range(2)])
    make_run("runs/empty")
    page = show("runs")
    lines = chart(page).locator(".js-line")
    expect(lines).to_have_count(10)
    page.get_by_label("Show all runs").check()
    page.get_by_label("Show runs/3").uncheck()
    expect(lines).to_have_count(11)
    page.get_by_label("Filter metrics").fill("CONS")
    expect(page.locator("#curves h3:visible")).to_have_text(["constructor"])
    page.get_by_label("Filter metrics").fill("<none>")
    expect(page.locator("#curves > .note")).to_have_text("No metric matches “<none>”.")


def test_restarts_spikes_and_nans_show_in_a_long_curve(show):
    odd = {12_345: 9.0, 30_001: math.nan}
    attempts = [{"ended": {"how": "signal", "signal": 15}}, {"ended": None, "from_step": 20_000}]
    make_run("a", [{"loss": odd.get(step, 1.0)} for step in range(1, 50_001)], attempts=attempts)
    page = show("a")
    area = chart(page)
    expect(hover(area, 12_345, 8.95)).to_contain_text("9 at step 12,345")
    expect(hover(area, 30_001, 0.96, "yaxis2")).to_contain_text("NaN at step 30,001")
    expect(hover(area, 20_000, 0.99, "yaxis2")).to_contain_text("SIGTERMResumed from step 20,000")
    expect(area.locator(".annotation-text")).to_have_text("resumed from step 20,000")
    expect(column(page, 2)).to_have_text("aresumed from step 20,000")
    page.locator("#smoothing").fill("0.5")
    assert max(drawn(area, "data[1].y")) == pytest.approx(1 + 8 / 25 / 2)


def test_a_sweep_shows_its_result_against_each_parameter(show):
    for number, loss in enumerate([3.0, 2.0, math.nan]):
        make_run(f"s/{number}", [{"val/loss": loss, "val/accuracy": number / 4}])
    make_sweep("s", "lr", ["0.001", "0.01", "0.1"])
    page = show("s")
    area = chart(page, "#sweeps")
    expect(column(page, 2)).to_have_text(["s/1", "s/0", "s/2"])
    expect(page.locator("#sweeps")).to_contain_text("Best: s/1, with val/loss 2.")
    expect(hover(area, 0.01, 2)).to_have_text("s/1 (finished)val/loss: 2lr=0.01")
    assert drawn(area, "layout.xaxis.type") == "log"
    assert drawn(area, "data[1].x") == [0.1]
    page.get_by_label("Result").select_option("val/accuracy")
    assert drawn(area, "data[0].y") == [0, 0.25, 0.5]


def test_timing_samples_and_damage(show):
    span = {"count": 3, "p95": 0.01, "slowest_rank": 0, "slowest_mean": 0.01}
    timing = [span | {"name": name, "mean": 0.002} for name in ("data", "forward", "mine")]
    rows = [{"said": "first"}, {"said": "last", "seen": {"image": "media/dot.png"}}]
    make_run("runs/a", rows, timing=timing)
    write("runs/b/run.json", "{")
    page = show("runs")
    assert drawn(chart(page, "#timing"), "data.map(bar => bar.x[0])") == [2, 2, 0, 0]
    expect(page.locator("#timing td:nth-child(2)")).to_have_text(["data", "forward", "mine"])
    expect(page.locator("#failures pre")).to_contain_text("run.json cannot be read")
    expect(page.locator("#samples img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator("#samples pre")).to_have_text("last")
    page.locator("#samples input:visible").fill("0")
    expect(page.locator("#samples pre")).to_have_text("first")


def test_users_text_stays_text(show):
    label, value = "<b>&lt;%{x}", '<a href="x">y</a></script>'
    attempts = [{"ended": {"how": "error", "message": MARKUP}}]
    rows = [{MARKUP: 1.0, "val/loss": 1.0, "said": MARKUP}]
    make_run(f"{label}/0", rows, {"k": value}, attempts=attempts, status="failed")
    make_run(f"{label}/1", [{"val/loss": 2.0}], {"k": MARKUP})
    make_sweep(label, MARKUP.replace("=", ""), ["<i>a</i>", "b"])
    page = show(label)
    expect(page.locator("h1")).to_have_text(label)
    expect(column(page, 7)).to_have_text([MARKUP, value])
    for place in ("#failures pre", "#samples pre", "#curves h3"):
        expect(page.locator(place).last).to_have_text(MARKUP)
    expect(chart(page, "#sweeps").locator(".xtick")).to_have_text(["<i>a</i>", "b"])
    swept = "…" + f"{MARKUP.replace('=', '')}=<i>a</i>"[-59:]
    expect(hover(chart(page), 1, 1)).to_have_text(f"1 at step 1{label}/0{swept}k={value}")
    assert page.evaluate("window.ran") is None
    assert page.locator("script").count() == 3


def test_the_theme_follows_the_system_and_the_button(show, pair, browser):
    page = show(*pair)
    picture = chart(page).locator(".main-svg").first
    if browser.browser_type.name == "chromium":
        page.emulate_media(color_scheme="dark")
    else:  # Firefox's driver cannot change the system's theme
        page.get_by_role("button", name="Light / dark").click()
    expect(picture).to_have_css("background-color", "rgb(25, 29, 36)")
    page.get_by_role("button", name="Light / dark").click()
    expect(picture).to_have_css("background-color", "rgb(255, 255, 255)")


def ticked(page):
    return page.locator("#runs tbody tr:has(input:checked) td:nth-child(2)")


def overlapping(elements):
    boxes = elements.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
    assert len(boxes) > 1
    return [
        (a, b)
        for a, b in combinations(boxes, 2)
        if a["left"] < b["right"] and b["left"] < a["right"]
        if a["top"] < b["bottom"] and b["top"] < a["bottom"]
    ]


def test_a_run_that_went_nan_is_flagged_and_ticked_and_flattens_no_other(show):
    for number in range(11):
        make_run(f"s/{number}", [{"val/loss": number + 1 / step} for step in (1, 2, 3)])
    make_run("s/11", [{"val/loss": value} for value in (1.0, 1e30, math.nan, math.nan)])
    make_sweep("s", "lr", range(12))
    page = show("s")
    status = column(page, 3).last.locator("span")
    expect(status).to_have_text("finished, not finite at step 3")
    expect(status).to_have_css("color", "rgb(198, 47, 47)")
    expect(page.locator("#tally")).to_have_text("11 finished, 1 not finite")
    expect(page.locator("#failures summary")).to_contain_text("in the row of step 3.")
    expect(ticked(page).last).to_have_text("s/11")
    assert 9 < drawn(chart(page), "layout.yaxis.range")[1] < 12


def test_ticked_runs_have_colours_of_their_own_and_keep_them(show):
    for number in range(13):
        make_run(f"runs/{number}", [{"loss": number + step} for step in range(2)])
    page = show("runs")
    area = chart(page)
    colours = "data.map(trace => trace.line.color)"
    first = drawn(area, colours)
    page.get_by_label("Show runs/4").uncheck()
    page.get_by_label("Show runs/10").check()
    assert drawn(area, colours) == [*first[:4], *first[5:], first[4]]
    page.get_by_label("Show all runs").check()
    style = "all => all.map(each => getComputedStyle(each).%s)"
    lines = area.locator(".js-line").evaluate_all(style % "stroke")
    assert len(set(lines)) == 13
    assert page.locator("#runs .swatch").evaluate_all(style % "backgroundColor") == lines


def test_a_smoothed_tip_has_both_values_and_the_legend_has_keys(show, pair):
    page = show(*pair)
    area = chart(page)
    page.locator("#smoothing").fill("0.5")
    smoothed = (0.5 * 100 + 50) / 1.5
    expect(hover(area, 2, smoothed)).to_have_text("logged 50 at step 2smoothed 66.6667alr=0.1")
    expect(page.locator("#legend > span")).to_have_text(["a lr=0.1", "b lr=0.2"])


def test_the_name_and_the_result_fit_a_narrow_window_together(show):
    folder = "a-sweep-whose-name-goes-on-" * 4
    for number in range(2):
        config = {f"a_long_key_{key}": number for key in range(12)}
        make_run(f"{folder}/{number}", [{"val/loss": 0.5, "score": 0.123}], config)
    make_sweep(folder, "lr", [1, 2], metric="score")
    page = show(folder)
    page.set_viewport_size({"width": 1024, "height": 768})
    name = page.locator("#runs td").get_by_text(f"{folder}/0")
    expect(name).to_be_in_viewport(ratio=1)  # which a name that its cell cuts off is not
    expect(page.get_by_role("cell", name="0.123").first).to_be_in_viewport(ratio=0.99)
    page.locator("#runs .scrolls").evaluate("table => { table.scrollLeft = 9999; }")
    expect(name).to_be_in_viewport(ratio=1)


def test_sliders_and_panels_outlast_ticks_and_themes_and_empty_parts_say_why(show):
    span = {"name": "data", "count": 3, "mean": 1, "p95": 1, "slowest_rank": 0, "slowest_mean": 1}
    attempts = [{"ended": {"how": "error", "message": "once"}}]
    rows = [{"said": "first", "time/data": 0.25}, {"said": "last", "time/data": 0.5}]
    make_run("a", rows, timing=[span], attempts=attempts)
    make_run("b")
    page = show("a", "b")
    expect(page.locator("#curves h3")).to_have_text("time/data (seconds)")
    expect(hover(chart(page), 1, 0.25)).to_contain_text("0.25 s at step 1")
    page.locator("#samples input").fill("0")
    for place in ("#failures", "#timing"):
        page.locator(f"{place} summary").click()
    page.get_by_label("Show a", exact=True).uncheck()
    notes = page.locator("#curves > .note, #timing > .note, #samples > .note")
    expect(notes).to_contain_text(["No ticked run has"] * 3)
    page.get_by_label("Show b").uncheck()
    expect(notes).to_contain_text(["No run is ticked"] * 3)
    page.get_by_label("Show a", exact=True).check()
    page.get_by_role("button", name="Light / dark").click()
    expect(notes).to_have_text([""] * 3)
    expect(page.locator("#samples pre")).to_have_text("first")
    expect(page.locator("details[open]")).to_have_count(2)


def download(area):
    """Return the SVG that Plotly turns into the picture, laid out on the page."""
    area.page.evaluate("""() => {
        const create = URL.createObjectURL;
        URL.createObjectURL = (blob) => {
            if (blob.type.includes("svg")) window.svg = blob.text();
            return create(blob);
        };
    }""")
    area.hover()
    area.get_by_label("Download as PNG").click()
    area.page.wait_for_function("() => window.svg")
    area.page.evaluate("""async () => {
        const svg = new DOMParser().parseFromString(await window.svg, "image/svg+xml");
        document.body.append(svg.documentElement);
    }""")
    return area.page.locator("body > svg.main-svg")


def test_a_download_has_a_name_a_title_and_a_legend(show, downloads):
    for name, lr in [("a", 1), ("b", 2)]:
        make_run(name, [{"val/loss": lr / step} for step in range(1, 30)], {"lr": lr})
    page = show("a", "b")
    area = chart(page)
    texts = download(area).locator(".gtitle, .xtitle, .legendtext").all_text_contents()
    picture = downloads / "val-loss.png"

    def is_saved():  # Playwright hears of no download in Firefox
        page.wait_for_timeout(50)
        return picture.exists() and picture.read_bytes().endswith(b"IEND\xaeB`\x82")

    wait_for(is_saved, seconds=30)
    assert sorted(texts) == ["a  lr=1", "b  lr=2", "step", "val/loss"]
    colours = {colour for _, colour in Image.open(picture).convert("RGB").getcolors(2**20)}
    assert set(map(ImageColor.getrgb, drawn(area, "data.map(t => t.line.color)"))) <= colours


def test_the_best_of_each_sweep_is_ticked(show):
    for folder, mode in [("s", "min"), ("t", "max")]:
        for number in range(12):
            make_run(f"{folder}/{number}", [{"val/loss": abs(number - 10.25)}])
        make_sweep(folder, "lr", range(12), mode=mode)
    best = [f"s/{n}" for n in (10, 11, 9, 8, 7)] + [f"t/{n}" for n in range(5)]
    expect(ticked(show("s", "t"))).to_have_text(best)


def test_log_labels_and_equal_dots_stay_apart(show):
    for number in range(3):
        rows = [{"loss": 1e-4 * step} for step in range(1, 40)]
        make_run(f"s/{number}", [*rows, {"val/loss": 1.0 + (number == 2)}])
    make_sweep("s", "lr", [1, 1, 2])
    page = show("s")
    assert not overlapping(chart(page, "#sweeps").locator(".point"))
    dots = chart(page).locator(".point")
    assert dots.nth(0).bounding_box()["width"] > dots.nth(1).bounding_box()["width"] + 3
    page.get_by_label("Log scale").check()
    page.get_by_label("Log steps").check()
    labels = chart(page, "[data-metric=loss]").locator(".xtick text, .ytick text")
    assert not overlapping(labels)


def test_a_fork_names_its_parent_and_a_run_its_tested_step(show):
    parent = make_run("a", [{"loss": 1.0}] * 3, summary={"loss": 1.0, "tested_step": 2})
    attempts = [{"ended": None, "from_step": 2}]
    make_run(
        "b",
        [{"loss": 2.0}] * 3,
        parent={"run": str(parent.resolve()), "step": 2},
        attempts=attempts,
    )
    page = show("a", "b")
    names = ["aval and test results are of step 2", "bforked from a at step 2"]
    expect(column(page, 2)).to_have_text(names)
    expect(page.locator("#runs th button")).to_have_text(["run", "status", "step", "loss"])


def test_a_setting_is_a_mean_with_its_band(show):
    def point(lr, seed):
        losses = [lr * (3 + seed**2), math.nan if (lr, seed) == (1, 2) else lr * (1 + seed**2)]
        return {"rows": [{"val/loss": v} for v in losses], "config": {"lr": lr, "seed": seed}}

    make_grid("s", {"lr": [1, 2], "seed": [0, 1, 2]}, point)
    page = show("s")
    expect(page.locator("#verdicts")).to_contain_text("Best: lr=2, with val/loss 5.333 ± 4.163")
    expect(ticked(page)).to_have_text(["lr=2", "lr=11 not finite (s/2)"])
    results = page.locator("#runs td:nth-child(4):visible")
    expect(results).to_have_text(["5.3333 ± 4.16", "1.5 ± 0.707 (2 of 3)"])
    assert drawn(chart(page, "#sweeps"), "data[0].error_y.array") == pytest.approx(
        [0.707, 4.163], abs=1e-3
    )
    area = chart(page)
    means, std = [28 / 3, 16 / 3], statistics.stdev([2, 4, 10])
    outline = [means[0] + std, means[1] + std, means[1] - std, means[0] - std]
    assert drawn(area, "data[0].y")[:4] == pytest.approx(outline)
    expect(area.locator(".js-fill")).to_have_count(2)
    expect(hover(area, 2, 1.5)).to_have_text("1.5 ± 0.707 (2 of 3 runs) at step 2lr=1")
    page.get_by_role("button", name="3 runs").last.click()
    page.get_by_label("Show s/2").check()
    assert "s/2" in drawn(area, "data.map(trace => trace.name)")
    expect(column(show("s", mean_over=[]), 2).first).to_have_text("s/0")


@pytest.fixture
def family():
    """A resumed run, its fork with another `z`, and a run that went NaN and differs in more."""
    attempts = [{"ended": {"how": "signal", "signal": 15}}, {"ended": None, "from_step": 20}]
    config = dict.fromkeys("abcdz", 0)
    rows = [{"loss": 100.0 - step} for step in range(100)]
    parent = make_run("base", rows[:60], config, attempts=attempts)
    origin = {"run": str(parent.resolve()), "step": 60, "diff": ["z: 0 -> 1"]}
    make_run("fork", rows, config | {"z": 1}, parent=origin)
    make_run("nan", [{"loss": 99.0}] + [{"loss": math.nan}] * 99, config | dict.fromkeys("abcd", 1))
    return "base", "fork", "nan"


def test_restart_labels_are_clear_of_curves_and_crosses(show, family):
    page = show(*family)
    page.set_viewport_size({"width": 1024, "height": 768})
    area = chart(page)
    for picture in (area, download(area)):
        expect(picture.locator(".annotation-text")).to_have_count(2)
        texts = picture.locator(".annotation-text, .gtitle, .gtitle-subtitle")
        assert not overlapping(texts.or_(picture.locator(".xy .gridlayer")))


def test_a_fork_lies_under_its_parent_and_leads_with_what_it_changed(show, family):
    page = show(*family)
    names = drawn(chart(page), "data.map(trace => trace.name)")
    assert names.index("fork") < names.index("base")
    expect(page.locator("#runs th button").nth(3)).to_have_text("z")
    expect(page.locator("#legend")).to_contain_text("fork z=1 a=0")


def test_the_legend_has_each_line_or_counts_the_rest(show):
    for number in range(15):
        config = {f"optimizer.a_long_key_{key}": number for key in range(3)}
        make_run(f"runs/{number}", [{"loss": 1.0}], config)
    page = show("runs")
    expect(page.locator("#legend > span").nth(9)).to_be_in_viewport(ratio=0.99)
    page.get_by_label("Show all runs").check()
    expect(page.locator("#legend > span").last).to_have_text("and 3 more: see the table")


@pytest.fixture
def seeds():
    """A sweep whose deviation is larger than its mean at odd steps, and a run with other keys."""
    others = dict.fromkeys((f"data.train.a_long_key_{key}" for key in range(4)), 0)

    def point(lr, seed):
        rows = [{"val/loss": lr * (2 + 30 * (step % 2)) ** seed} for step in range(1, 22)]
        return {"rows": rows, "config": others | {"lr": lr, "seed": seed}}

    make_grid("s", {"lr": [1, 2], "seed": [0, 1]}, point)
    make_run("single", [{"val/loss": 1.0}], dict.fromkeys(others, 1) | {"lr": 1, "seed": 0})


def test_settings_beside_single_runs_have_names_that_differ(show, seeds):
    page = show("s", "single", mean_over=["seed"])
    expect(page.locator("#runs th button").nth(4)).to_have_text("lr")
    area = chart(page)
    expect(hover(area, 11, 33)).to_contain_text("at step 11lr=2")
    expect(download(area).locator(".legendtext")).to_have_text(
        [
            "lr=1 data.train.a_long_key_0=1  single",
            "lr=1 data.train.a_long_key_0=0  mean ± std of 2 runs",
            "lr=2  mean ± std of 2 runs",
        ]
    )


def test_a_wide_tip_leaves_its_point_visible(show, seeds):
    page = show("s")
    page.set_viewport_size({"width": 1024, "height": 1600})
    page.locator("#smoothing").fill("0.01")
    area = chart(page)
    for step in (10, 11):  # a low point and a high one
        value = drawn(area, f"data[3].y[{step - 1}]")
        expect(tip := hover(area, step, value)).to_contain_text(f"at step {step}")
        box, frame, (x, y) = tip.bounding_box(), area.bounding_box(), pixel(area, step, value)
        assert not (0 < x - box["x"] < box["width"] and 0 < y - box["y"] < box["height"])
        assert 0 <= box["y"] - frame["y"] <= frame["height"] - box["height"]


def test_a_band_on_a_log_scale_stays_above_zero(show, seeds):
    page = show("s")
    area = chart(page)
    page.get_by_label("Log scale").check()
    outline = drawn(area, "data[0].y")[:-1]
    assert min(outline) > 1
    assert outline[0] == pytest.approx(16.5 + statistics.stdev([1, 32]))
    expect(area.locator(".annotation-text")).to_contain_text("mirrored below")


def test_a_cell_of_a_study_leads_to_its_runs(show):
    points = [{"model": model, "seed": seed} for seed in (0, 1) for model in ("a", MARKUP, "c")]
    results = [0.1, 0.8, None, 0.2, 0.9, None]
    make_study("out", points, results, name=MARKUP, rows=["model"])
    page = show("out")
    table = page.locator("#tables")
    expect(table.locator("h2")).to_have_text(MARKUP)
    expect(table.locator("tbody th")).to_have_text(["a", MARKUP, "c"])
    cells = ["0.1500 ± 0.0707 (n=2)", "0.8500 ± 0.0707 (n=2)", "2 missing"]
    expect(table.locator("td")).to_have_text(cells)
    expect(table.locator("strong")).to_have_text("0.8500 ± 0.0707")
    expect(page.locator("#runs th button").nth(2)).to_have_text("test/accuracy")
    table.get_by_role("button").last.click()
    expect(ticked(page)).to_have_text(["out/all/1", "out/all/4"])
    expect(column(page, 2).nth(1)).to_have_text("out/all/4")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(table.get_by_role("button", pressed=True)).to_have_text(cells[:1])
    assert drawn(chart(page), "data.map(trace => trace.name)") == ["out/all/0", "out/all/3"]
    assert page.evaluate("window.ran") is None
    page = show("out", mean_over=["seed"])
    page.locator("#tables button").last.click()
    expect(ticked(page).filter(visible=True)).to_have_text(["out/all/1", "out/all/4"])
