import math

import pytest
from playwright.sync_api import expect
from report_support import MARKUP, make_run, make_sweep
from support import write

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


def test_restarts_spikes_and_nans_show_in_a_long_curve(show):
    odd = {12_345: 9.0, 30_001: math.nan}
    attempts = [{"ended": {"how": "signal", "signal": 15}}, {"ended": None, "from_step": 20_000}]
    make_run("a", [{"loss": odd.get(step, 1.0)} for step in range(1, 50_001)], attempts=attempts)
    page = show("a")
    area = chart(page)
    expect(hover(area, 12_345, 8.95)).to_contain_text("9 at step 12,345")
    expect(hover(area, 30_001, 0.96, "yaxis2")).to_contain_text("NaN at step 30,001")
    expect(hover(area, 20_000, 0.99, "yaxis2")).to_contain_text("SIGTERMRestarted at step 20,000")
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
    expect(column(page, 5)).to_have_text([MARKUP, value])
    for place in ("#failures pre", "#samples pre", "#curves h3"):
        expect(page.locator(place).last).to_have_text(MARKUP)
    expect(chart(page, "#sweeps").locator(".xtick")).to_have_text(["<i>a</i>", "b"])
    expect(hover(chart(page), 1, 1)).to_have_text(f"1 at step 1{label}/0k={value}")
    assert page.evaluate("window.ran") is None
    assert page.locator("script").count() == 3


def test_the_theme_follows_the_system_and_the_button(show, pair):
    page = show(*pair)
    picture = chart(page).locator(".main-svg").first
    page.emulate_media(color_scheme="dark")
    expect(picture).to_have_css("background-color", "rgb(25, 29, 36)")
    page.get_by_role("button", name="Light / dark").click()
    expect(picture).to_have_css("background-color", "rgb(255, 255, 255)")
