"""The page at /, in Chromium."""

import re
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from support.faults import signalled
from support.tools import tool

MARKUP = '<img src=x onerror="document.title=1"><b>é🙂</b>\n\n<script>document.title=2</script>'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = tool("chromium-headless-shell", "chromium", "google-chrome")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[only_loopback])


@pytest.fixture
def page(browser, keyed):
    """The page, with its key entered. It must ask no other host, and keep to its own policy."""
    with browser.new_context() as context:
        page = context.new_page()
        urls = []
        errors = []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.goto(keyed.url)
        for key, problem in (("wrong-é", "needs its API key"), ("sesame", "That key is wrong")):
            expect(page.get_by_role("alert")).to_contain_text(problem)
            expect(page.locator(".worker")).to_have_count(0)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_be_hidden()
        yield page
    assert not errors and all(url.startswith(f"{keyed.url}/") for url in urls)


def ask(page, question, **fields):
    """Adds `fields` to the page's own request. Returns that, and the reply's element."""

    def amend(route):
        route.continue_(post_data=route.request.post_data_json | fields)

    page.route("**/v1/chat/completions", amend, times=1)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_label("Message").fill(question)
        page.keyboard.press("Enter")
    return sent.value.post_data_json, page.locator(".reply").last


def test_markup_from_the_model_is_text_and_the_reply_has_its_timeline(page, keyed):
    question = "<i>Say something dangerous, please.</i>"
    _, reply = ask(page, question, structured_outputs={"choice": [MARKUP]})
    stages = [re.compile(rf"{name} [\d.]+ m?s") for name in "queue prefill transfer decode".split()]
    expect(reply.locator(".legend > *")).to_have_text(stages)
    assert reply.locator(".text").text_content() == MARKUP
    expect(page.locator("#model")).to_have_text("<b>tiny</b>")
    assert page.locator("img, b, i").count() == 0 and page.title() == "kvrelay"
    widths = [part.bounding_box()["width"] for part in reply.locator(".bar > *").all()]
    assert sum(widths) == pytest.approx(reply.locator(".bar").bounding_box()["width"], abs=1)

    keyed.settle()
    # The pools have changed since the page was opened.
    for worker in keyed.workers():
        assert worker["blocks"]["cached"] > 0
        expect(reply).to_contain_text(worker["id"])
        states = ("used", "cached", "quarantined", "free")
        legend = page.locator(".worker", has_text=worker["id"]).locator(".legend > *")
        expect(legend).to_have_text([f"{state} {worker['blocks'][state]}" for state in states])

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    sent, _ = ask(page, "Again", max_tokens=2)
    assert [message["content"] for message in sent["messages"]] == [question, MARKUP, "Again"]


def test_a_refusal_a_stop_and_a_lost_gateway_are_shown(page, keyed):
    _, reply = ask(page, "long " * 300)
    expect(reply.locator(".error")).to_contain_text("1024")
    with signalled(keyed.worker("decode"), signal.SIGSTOP):
        sent, reply = ask(page, "Wait")
        # The message that was refused is not sent again.
        assert len(sent["messages"]) == 1
        page.get_by_role("button", name="Stop").click()
        expect(reply).to_have_text("Stopped.")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_have_text("The gateway does not answer.")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_tiers_and_a_mismatch_are_shown_as_text(page, keyed):
    expect(page.locator("#audits")).to_contain_text("Audits of 0.1% of replies")
    expect(page.locator("#mismatches")).to_be_hidden()
    cluster = keyed.cluster()
    disk = {"bytes": 2_500_000, "capacity_bytes": 10**9, "hits": 1234, "failures": 2}
    cluster["workers"][0]["tiers"]["disk"] = disk | {"bytes_read": 7000, "bytes_written": 90}
    mismatch = {"time": "now", "request_id": MARKUP, "difference": "<i>token 3</i>"}
    mismatch |= {"served_by": ["a"], "replayed_by": "b", "wrong_side": "served", "dropped": ["a"]}
    cluster["audits"] |= {"mismatched": 1, "recent_mismatches": [mismatch]}
    page.route("**/cluster", lambda route: route.fulfill(json=cluster))

    banner = page.locator("#mismatches")
    expect(banner).to_be_visible()
    assert MARKUP in banner.text_content() and page.locator("img, b, i").count() == 0
    expect(banner).to_contain_text("The served reply was wrong. Caches dropped: a.")
    cells = ["disk", "2.5 MB of 1.0 GB", "1,234", "7.0 kB", "90 B", "disk: 2 failed or late"]
    expect(page.locator(".tier", has_text="disk").locator("> *")).to_have_text(cells)
