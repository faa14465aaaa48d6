"""`report.html`, in Chromium."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support.audits import make_audit
from support.rows import make_rows, write_rows

from rdpo_lightning.audit import review_page
from rdpo_lightning.cli import main

CHROMIUM_ARGUMENTS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
ROW_COUNT = 45


def make_vote_rows():
    """Return rows with an id that JavaScript cannot represent, and two raters. Row 7 is reviewed."""
    return [
        row | {"id": 2**60 + index, "rater": ("ann", "<i>bo</i>")[index % 2], "reviewed": index == 7}
        for index, row in enumerate(make_rows(ROW_COUNT))
    ]


def write_report(audit, directory="out"):
    audit.write(directory)
    return Path(directory, "report.html").resolve().as_uri()


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable_path:
        pytest.skip("chromium is not on PATH; .ci/run installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_ARGUMENTS)


@pytest.fixture(scope="module")
def votes_path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("votes") / "ann's $votes.jsonl", make_vote_rows())


@pytest.fixture(scope="module")
def report_url(policy, votes_path, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return write_report(make_audit(policy, votes_path), tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def shared_page(browser):
    """Each new tab starts a renderer process, which takes longer than most of these tests."""
    return browser.new_context().new_page()


@pytest.fixture
def page(shared_page):
    """A tab with empty storage. An uncaught error or a violation of the security policy fails the test."""
    shared_page.set_viewport_size({"width": 1280, "height": 720})
    yield shared_page
    errors = shared_page.page_errors()
    errors += [message.text for message in shared_page.console_messages() if message.type == "error"]
    shared_page.clear_page_errors()
    shared_page.clear_console_messages()
    shared_page.evaluate("localStorage.clear()")
    assert errors == []


def list_rows(page, selector="article"):
    return page.eval_on_selector_all(selector, "cards => cards.map(card => Number(card.dataset.row))")


def get_current_row(page):
    (row,) = list_rows(page, "article[aria-current=true]")
    return row


def start_review(page, url):
    page.goto(url)
    page.evaluate("document.querySelector('article[aria-current=true]').scrollIntoView()")


def download_decisions(page):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(download.value.suggested_filename)
    return [json.loads(line) for line in Path("decisions.jsonl").read_text().splitlines()]


def download_decisions_by_row(page):
    return {line["row"]: line["decision"] for line in download_decisions(page)}


def test_tables_orders_filters_and_pages(page, report_url):
    page.goto(report_url)
    assert page.locator("#styles tr").all_inner_texts()[1:] == [
        "length (twice the characters)\t+0.85\t+0.60 to +1.10\t70%\t1,200",
        "<b>bold</b> (present)\t+0.00\t-0.90 to +0.90\t50%\t14",
    ]
    assert "No pair's completions differ in these features: emoji." in page.inner_text("#styles")
    assert page.locator("#raters tr").all_inner_texts()[1] == "<i>bo</i>\t31%\t20% to 45%\t22"
    assert page.locator("#omitted").count() == 0
    assert list_rows(page) == list(range(44, 24, -1))
    assert page.locator(".summary").first.inner_text() == "Row 44 · 98% likely wrong"
    page.click("#next-page")
    page.click("#next-page")
    assert list_rows(page) == [4, 3, 2, 1, 0]
    for order, first_row in [("review_value", 22), ("uncertainty", 11), ("row", 0)]:
        page.select_option("#order", order)
        assert list_rows(page)[0] == first_row
    page.fill("#minimum", "80")
    assert list_rows(page) == list(range(36, 45))
    page.select_option("#rater", "ann")
    assert list_rows(page) == [36, 38, 40, 42, 44]
    page.fill("#search", str(2**60 + 38))
    assert list_rows(page) == [38]
    page.fill("#search", make_vote_rows()[40]["prompt"].upper())
    assert list_rows(page) == [40]
    page.select_option("#decision", "drop")
    assert list_rows(page) == []


def test_keys_and_buttons_produce_decisions_that_shown_command_applies(page, report_url):
    start_review(page, report_url)
    page.keyboard.type("kfnddu")
    assert get_current_row(page) == 40
    page.keyboard.press("ArrowLeft")
    assert get_current_row(page) == 41
    page.click("article[data-row='30'] button[value=flip]")
    page.dblclick("article[data-row='25'] button[value=drop]")  # The second click clears the decision.
    page.keyboard.type("nk")  # Row 24 is on the next page.
    page.select_option("#decision", "flip")
    assert list_rows(page) == [43, 30]

    decisions = download_decisions(page)
    expected_decisions = {24: "keep", 30: "flip", 41: "drop", 43: "flip", 44: "keep"}
    pairs_path = Path.from_uri(report_url).with_name("pairs.jsonl")
    pairs = {pair["row"]: pair for pair in map(json.loads, pairs_path.read_text().splitlines())}
    assert decisions == [
        {
            "row": row,
            "responses": [0, 1],
            "id": 2**60 + row,
            "pair_hash": pairs[row]["pair_hash"],
            "decision": decision,
        }
        for row, decision in expected_decisions.items()
    ]

    program, *args = shlex.split(page.inner_text(".command"))
    assert program == "rdpo"
    main(args)
    cleaned_rows = [json.loads(line) for line in Path(args[-1]).read_text().splitlines()]
    assert [row["chosen"] for row in cleaned_rows] == [
        row["rejected" if index in (30, 43) else "chosen"]
        for index, row in enumerate(make_vote_rows())
        if index != 41
    ]


def test_only_deliberate_key_presses_decide(page, report_url):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(report_url)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.keyboard.press("d")  # The first pair is outside the viewport.
    expect(page.locator("article").first).to_be_in_viewport()
    page.keyboard.press("Control+k")
    page.locator("#search").press_sequentially("dog")
    assert page.input_value("#search") == "dog"
    assert page.is_disabled("#download")
    page.keyboard.press("Enter")
    first_row = get_current_row(page)
    for _ in range(3):
        page.keyboard.down("f")  # The second and third events are repeats.
    page.keyboard.up("f")
    assert download_decisions_by_row(page) == {first_row: "flip"}


def test_undo_shows_pair_that_filter_hides(page, report_url):
    start_review(page, report_url)
    page.keyboard.type("kpf")
    page.select_option("#decision", "reviewed")
    assert list_rows(page) == [7]
    page.click("#undo")
    assert get_current_row(page) == 44
    assert download_decisions_by_row(page) == {44: "keep"}


def test_decisions_survive_reload_and_rerun_and_stay_with_their_data(
    page, policy, votes_path, report_url, monkeypatch
):
    start_review(page, report_url)
    page.keyboard.type("fd")
    page.reload()
    assert get_current_row(page) == 42
    assert list_rows(page, "article:has([aria-pressed=true])") == [44, 43]

    # Rows 43 and 44 have the same text in this data set.
    other_path = write_rows(Path("other.jsonl"), make_rows(ROW_COUNT + 1))
    page.goto(write_report(make_audit(policy, other_path), "other"))
    assert page.is_disabled("#download")

    monkeypatch.setattr(review_page, "MAX_PAGE_PAIRS", 3)
    page.goto(write_report(make_audit(policy, votes_path), "rerun"))
    assert list_rows(page) == [44, 22, 11]
    assert re.search("3 of the 45 pairs.* others is 96%.* other 42,", page.inner_text("#omitted"))
    assert list_rows(page, "article[data-decision=flip]") == [44]
    assert download_decisions_by_row(page) == {43: "drop", 44: "flip"}
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#discard")
    assert download_decisions_by_row(page) == {44: "flip"}


def test_two_tabs_share_decisions(page, report_url):
    start_review(page, report_url)
    with page.context.new_page() as other_page:
        start_review(other_page, report_url)
        other_page.keyboard.type("nd")
        page.keyboard.type("k")
        expect(page.locator("#progress")).to_have_text("2 decisions: 1 keep, 0 flip, 1 drop")


@pytest.mark.parametrize(
    "script",
    [
        "Object.defineProperty(window, 'localStorage', {get() { throw new DOMException('denied') }})",
        "Storage.prototype.setItem = () => { throw new DOMException('full') }",
    ],
    ids=["denied", "full"],
)
def test_review_warns_and_works_without_storage(page, report_url, script):
    with page.add_init_script(script):
        start_review(page, report_url)
    assert page.is_visible("#storage-warning")
    page.keyboard.type("f")
    assert download_decisions_by_row(page) == {44: "flip"}
    page.reload()
    assert page.is_hidden("#storage-warning")


def test_user_text_stays_text(page, policy):
    row = {
        "prompt": "</script><!--<script>document.title = 1</script>{{ 1 + 1 }} &amp;:",
        "chosen": ' <img src=x onerror="document.title = 2">\r\n\u2028\0' + " cat" * 3000,
        "rejected": " שלום \u202e 🙂",
        "id": '</bdi>\ud800"}',
        "rater": "</option><b>",
    }
    page.goto(write_report(make_audit(policy, write_rows(Path("<b>.jsonl"), [row]))))
    assert page.title() == "Label audit of <b>.jsonl"
    assert page.locator(".text").all_text_contents() == [row["prompt"], row["chosen"], row["rejected"]]
    assert page.locator(".text *, bdi *, h1 *").count() == 0
    assert page.locator("#rater option").all_text_contents() == ["Any", row["rater"]]
    assert page.locator(".rejected").evaluate("element => getComputedStyle(element).direction") == "rtl"
    page.click("button[value=keep]")
    page.reload()
    assert download_decisions(page)[0]["id"] == row["id"]


def test_security_policy_blocks_any_other_script(page, report_url):
    page.goto(report_url)
    with page.expect_console_message(lambda message: "Content Security Policy" in message.text):
        page.evaluate("""() => {
            const textContent = "document.title = 'changed'";
            document.body.append(Object.assign(document.createElement("script"), { textContent }));
        }""")
    assert page.title().startswith("Label audit")
    page.clear_console_messages()


def test_uninformative_page_has_no_probability_and_limits_its_text(page, policy, votes_path, monkeypatch):
    monkeypatch.setattr(review_page, "MAX_PAGE_CHARACTERS", 200)
    page.goto(write_report(make_audit(policy, votes_path, informative=False)))
    assert list_rows(page)[0] == 11
    assert 1 < len(list_rows(page)) < 6
    assert "those with the highest uncertainty" in page.inner_text("#omitted")
    assert not re.search(r"(?i)%|probab|likely|\bnan\b", page.inner_text("body").replace("95% interval", ""))
    assert page.locator("img[alt*=probability]").count() == 0
