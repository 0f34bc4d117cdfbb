"""The HTML pages in a real browser, with its network off."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support import made_up_traces as made_up
from tests.support.explained import explain, upgrade_run
from tests.support.helpers import ledgerprobe, report, select
from tests.support.made_up_engines import write_engine
from tests.support.plain_model import LAYERS, Decoder, record
from tests.support.public_models import LLAMA_70B_FP8, written

pytestmark = pytest.mark.slow
HOSTILE = "</title></script><img src=x onerror='document.title=1'>\"&amp;{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("no Chromium is on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a command's page. It must ask for nothing but itself, and raise no error."""
    faults, contexts = [], []

    def page_of(*command, status=0, **options):
        path = tmp_path / "page.html"
        path.write_text(ledgerprobe(*command, "--format", "html", status=status).stdout, encoding="ascii")
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.goto(path.as_uri())
        return page

    yield page_of
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("run"), [30], decode_batches=[2, 2, 2], name=HOSTILE)


def column(page, number):
    return page.locator(f".view.shown .kernels tbody tr:visible td:nth-child({number})")


def test_the_report_draws_the_ledger(show, run):
    view = show("report", run).locator(".view:visible")
    rows = report(run, "--by", "term", "--phase", "decode")["rows"]
    assert view.locator(".bars th").all_inner_texts() == ["+".join(row["terms"]) for row in rows]
    widths = {
        kind: view.locator(f".bars tr:has(th :text-is('{kind}')) .weights").bounding_box()["width"]
        for kind in ("attn_proj", "mlp_proj")
    }
    weights = {row["terms"][0]: row["weight_bytes"] for row in rows}
    assert widths["attn_proj"] / widths["mlp_proj"] == pytest.approx(
        weights["attn_proj"] / weights["mlp_proj"], rel=0.02
    )
    assert view.locator(".map:visible td[title^='mlp_proj, layer']").count() == LAYERS
    assert view.locator(".roofline circle").count() == sum(bool(row["flops"]) for row in rows)
    assert "unfused" in view.locator(".verdicts tr:has-text('RMSNorm')").inner_text()
    assert view.locator(".findings li b").all_inner_texts() == [f["title"] for f in report(run)["findings"]]


def test_phases_and_measures_can_be_switched(show, run):
    page = show("report", run)
    assert "decode: 3 steps" in page.locator(".view:visible").inner_text()
    page.get_by_role("button", name="prefill").click()
    assert "prefill: 1 step" in page.locator(".view:visible").inner_text()
    page.locator(".view:visible .heat").get_by_role("button", name="launches").click()
    assert page.locator(".map:visible td[title='norm, layer 1: 12']").count() == 1


def test_kernels_sort_by_value_and_can_be_filtered(show, run):
    page = show("report", run)
    table = page.locator(".view:visible .kernels")
    for descending in (True, False):
        table.get_by_role("button", name="activations").click()
        sizes = column(page, 5).evaluate_all("cells => cells.map(cell => Number(cell.dataset.order))")
        assert sizes == sorted(sizes, reverse=descending) != sizes[::-1]
    table.get_by_role("button", name="launch", exact=True).click()
    assert (names := column(page, 1).all_inner_texts()) == sorted(names)
    table.get_by_role("searchbox").fill("SILU")
    assert column(page, 1).all_inner_texts() == ["aten::silu"]


def lightness(page, style):
    colour = page.evaluate(f"getComputedStyle(document.body).{style}")
    return sum(map(int, colour[4:-1].split(","))) / 3 / 255


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_systems_scheme_and_its_own_switch(show, run, scheme):
    page = show("report", run, color_scheme=scheme)
    for is_light in (scheme == "light", scheme != "light"):
        contrast = lightness(page, "backgroundColor") - lightness(page, "color")
        assert (contrast if is_light else -contrast) > 0.7
        page.get_by_role("button", name="light / dark").click()


def test_without_scripts_or_width_it_still_reads(show, run):
    assert show("report", run, java_script_enabled=False).locator(".view:visible").count() == 2
    narrow = show("report", run, viewport={"width": 420, "height": 800})
    assert narrow.evaluate("document.documentElement.scrollWidth") <= 420


def test_names_stay_text(show, run, tmp_path):
    assert show("report", run).locator("h1").inner_text().startswith(HOSTILE)
    name = f"rms_norm {HOSTILE}"
    trace = made_up.Trace().decode(2).eager([(name, None, None), *made_up.forward(2)]).write(tmp_path / "<b>.json")
    for command in (("report", trace), ("diff", run, trace)):
        page = show(*command)
        assert page.locator("img").count() == 0
        assert name in column(page, 1).evaluate_all("cells => cells.map(cell => cell.title)")
        assert name in column(page, 1).all_text_contents()


def test_a_diff_shows_where_b_grew(show, run, tmp_path):
    wider = record(tmp_path / "wider", [30], Decoder(intermediate=160), decode_batches=[2, 2, 2])
    view = show("diff", run, wider, "--fail-on", "bytes=1", status=1).locator(".view:visible")
    assert "The gate failed" in view.inner_text()
    grown = view.locator(".map:visible td[class^=more]").evaluate_all("cells => cells.map(cell => cell.title)")
    assert {title.split(",")[0] for title in grown} == {"mlp_proj", "activation"}
    assert view.locator(".roofline .sideA").count() == view.locator(".roofline .sideB").count() > 0
    assert view.locator(".verdicts tr:has-text('SwiGLU') .unfused").count() == 2


def test_the_timeline_follows_the_batch_and_lists_the_slowest_steps(show, tmp_path):
    run = record(tmp_path / "run", [], decode_batches=[2] * 40 + [8] * 40)
    timeline = show("report", run).locator(".timeline")
    assert timeline.locator(".lane .plot").count() == 3
    heights = timeline.locator(".plot .batch").evaluate_all("bars => bars.map(bar => bar.offsetHeight)")
    assert heights[-1] == pytest.approx(4 * heights[0], abs=3) and heights[0] > 10
    timeline.locator("summary").click()
    assert timeline.locator("tbody tr:visible").count() == 10


def test_time_by_term_is_drawn_only_where_launches_were_timed(show, run, tmp_path):
    assert show("report", run).locator(".times").count() == 0
    trace = made_up.eager_trace().write(tmp_path / "trace.json")
    shares = show("report", trace).locator(".view:visible .times td.quiet").all_text_contents()
    assert sum(float(share.rstrip("%")) for share in shares) == pytest.approx(100, abs=1)


def test_a_diff_by_term_where_one_side_reports_a_single_phase(show, run, tmp_path):
    page = show("diff", run, write_engine(tmp_path / "engine"))
    assert page.locator(".view .terms").count() == 2
    terms = page.locator(".view:visible .terms")
    assert "mlp_proj" in terms.locator("tbody th").all_text_contents()
    assert "Not portable" in terms.inner_text()


def test_measured_points_and_missing_figures(show, tmp_path):
    shaped = made_up.eager_trace().write(tmp_path / "shaped.json")
    page = show("report", shaped)
    assert page.locator(".roofline circle:not(.hollow)").count() == 3  # the products
    bare = made_up.Trace().decode(2).replay(made_up.forward(2)).write(tmp_path / "bare.json")
    page = show("report", bare)
    assert "No bytes are known" in page.locator(".bytes").inner_text()
    assert page.locator(".heat button").all_inner_texts() == ["launches", "time"]
    write_engine(tmp_path / "engine")
    page = show("report", tmp_path / "engine")
    assert "launches predicted" in page.locator(".verdicts h2").inner_text()
    assert page.locator(".heat button").all_inner_texts() == ["bytes", "launches"]


def test_several_ranks_show_their_skew(show, run, tmp_path):
    for rank, batch in enumerate((2, 6)):
        record(tmp_path / "ranks", [], decode_batches=[batch], rank=rank, world_size=2)
    (skew,) = select(report(tmp_path / "ranks")["skew"], figure="flops")
    cells = show("report", tmp_path / "ranks").locator(".skew tr", has_text="FLOPs").locator("td").all_inner_texts()
    assert (cells[-4], cells[-2], cells[-1]) == ("0", "1", f"{skew['percent']:.1f}%")
    assert show("report", run).locator(".skew").count() == 0


def test_size_plots_each_layout_of_its_table_within_the_target(show, tmp_path):
    question = ("--prompt", 4000, "--answer", 500, "--requests-per-second", 20, "--tpot-ms", 30, "--top", 3)
    gpu = ("--gpu", HOSTILE, "--bandwidth", 3000, "--memory", 100, "--teraflops", 900)
    page = show("size", written(tmp_path, LLAMA_70B_FP8), *question, *gpu)
    rows, chosen = page.locator(".layouts tbody tr:not(.continued)"), page.locator(".chosen circle").all()
    assert rows.count() == page.locator(".curve").count() == len(chosen) == 3
    assert HOSTILE in rows.first.inner_text()
    target = page.locator(".missed").bounding_box()["x"]
    assert all(box["x"] + box["width"] / 2 <= target + 1 for box in (mark.bounding_box() for mark in chosen))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return upgrade_run(tmp_path_factory.mktemp("upgrade"), "0.36")


def listed(page):
    return page.locator("dialog .listed tbody tr:visible button")


def words_in(text):
    return text.replace("─", "").split()


def test_a_cell_opens_its_launches_and_a_launch_what_explain_shows(show, experts):
    page = show("report", experts)
    page.locator(".map:visible td[title^='routing, layer 17:']").click()
    launches = explain(experts, "--layer", 17, "--term", "routing")["launches"]
    assert listed(page).evaluate_all("own => own.map(each => each.title)") == [own["name"] for own in launches]
    listed(page).first.click()
    shown = " ".join(words_in(page.locator("dialog .launch").inner_text()))
    printed = " ".join(words_in(ledgerprobe("explain", experts, "--layer", 17, "--term", "routing").stdout))
    assert "model.layers.17.mlp.gate" in shown and shown.removeprefix(listed(page).first.inner_text()) in printed


def test_every_term_and_kernel_opens_some_launch(show, experts):
    page = show("report", experts)
    opened = page.evaluate(
        """() => [...document.querySelectorAll("tr.opens")].map((row) => {
            row.click();
            const dialog = document.querySelector("dialog"), isOpen = dialog.open;
            dialog.close();
            return isOpen;
        })"""
    )
    assert len(opened) > 100 and all(opened)


def test_a_slow_step_opens_its_own_launches_even_when_the_steps_are_sorted(show, experts):
    page = show("report", experts)
    slowest = page.locator(".view:visible [data-slowest]")
    slowest.locator("summary").click()
    slowest.get_by_role("button", name="requests").click()
    at, phase, _, tokens, requests, *_ = slowest.locator("tbody tr").first.locator("th, td").all_inner_texts()
    slowest.locator("tbody button").first.click()
    assert f"the {phase} step at {at}: {requests} requests, {tokens} tokens" in page.locator("dialog h2").inner_text()
    page.locator("dialog").get_by_role("button", name="bytes", exact=True).click()
    assert listed(page).first.inner_text() == "fused_moe_kernel"  # Its gigabyte outranks any number of megabytes.
    page.get_by_role("searchbox", name="Filter launches").fill("gumbel.py")
    assert sorted(listed(page).all_inner_texts()) == ["_gumbel_combine_kernel", "_gumbel_sample_kernel"]


def test_the_keyboard_alone_reaches_a_launch_and_comes_back(show, run):
    page = show("report", run)
    page.locator(".view:visible .heat button").last.focus()
    for key in ("Tab", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    assert page.locator(":focus").get_attribute("title").startswith("norm, layer ")
    cell = page.locator(":focus").get_attribute("title")
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.locator("dialog .launch h3").inner_text() == listed(page).nth(1).inner_text()
    assert "plain_model.py:" in page.locator("dialog .launch").inner_text()
    page.keyboard.press("Escape")
    assert page.locator("dialog").is_hidden() and page.locator(":focus").get_attribute("title") == cell


def test_names_stay_text_among_the_launches_and_each_layer_has_its_own_time(show, tmp_path):
    name = f"rms_norm {HOSTILE}<!--"
    trace = made_up.Trace().decode(2).eager([(name, None, None), *made_up.forward(2)])
    [event for event in trace.events if "act_and_mul" in event["name"]][2]["dur"] = 2.5
    page = show("report", trace.write(tmp_path / "trace.json"))
    page.locator(".kernels tbody button", has_text="onerror").click()
    assert name in page.locator("dialog .launch").inner_text() and page.locator("img").count() == 0
    for layer, time in ((1, "2 µs"), (2, "2.5 µs")):
        page.keyboard.press("Escape")
        page.locator(f".map:visible td[title^='activation, layer {layer}:']").click()
        assert page.locator("dialog .listed tbody td").last.inner_text() == time
