"""The page at /, in headless Chromium."""

import json
import os
import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import PATIENCE, Gateway

CHAT = "**/v1/chat/completions"
MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script><b>&amp;</b>'
NO_DATA = "\N{EN DASH}"


# Not for the session: until it ends, Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """It may not leave its origin, or log an error beyond `page.failed_loads`."""
    errors, origins = [], set()
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.failed_loads = ()
        page.on("console", lambda m: errors.append(m.text) if m.type == "error" else None)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: origins.add(urlsplit(request.url).netloc))
        yield page
        assert origins == {urlsplit(page.url).netloc}
    assert [e for e in errors if not any(cause in e for cause in page.failed_loads)] == []


def visit(page, gateway):
    page.goto(f"http://{gateway.address}/")


def send(page, text):
    """Types a message, and returns the body of the request that Enter makes."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def reply(page, part):
    """A part of the newest reply, once that has ended."""
    newest = page.locator(".reply").last
    expect(newest).to_have_attribute("aria-busy", "false")
    return newest.locator(part)


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_role("heading", name=title, exact=True))


def test_a_chat_gives_the_models_reply_with_its_figures_and_fills_the_charts(page, gateway):
    visit(page, gateway)
    expect(page.get_by_label("Model")).to_have_value(gateway.model)
    expect(page.locator("#status")).to_have_text("1 worker ready")
    page.get_by_label("System prompt").fill("Be thorough.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("12")
    send(page, "Describe Paris.")
    messages = [
        {"role": "system", "content": "Be thorough."},
        {"role": "user", "content": "Describe Paris."},
    ]
    body = {"messages": messages, "temperature": 0, "max_tokens": 12}
    truth = gateway.call("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]
    assert reply(page, ".content").text_content() == truth
    assert re.match(
        r"TTFT [\d.]+ m?s · [\d.K]+ tokens/s · 12 tokens · .*token limit reached$",
        reply(page, ".figures").text_content(),
    )
    assert send(page, "Go on.")["messages"] == [
        *messages,
        {"role": "assistant", "content": truth},
        {"role": "user", "content": "Go on."},
    ]
    expect(page.locator("dd", has_text=NO_DATA)).to_have_count(0)
    for title in ("Tokens a second", "Requests a second", "Prefix cache hits", "Workers"):
        expect(chart(page, title).locator("dd").first).to_have_text(re.compile("[1-9]"))
    expect(page.locator('.line[d^="M"]')).to_have_count(page.locator("dd").count())


def test_stop_ends_a_reply_and_clear_forgets_it(page, gateway):
    def endlessly(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route(CHAT, endlessly)
    visit(page, gateway)
    page.get_by_label("Max tokens").fill("")
    send(page, "Count.")
    expect(page.locator(".content")).not_to_be_empty()
    page.get_by_role("button", name="Stop").press("Enter")
    assert re.search(r"\d tokens? · .*stopped$", reply(page, ".figures").text_content())
    expect(page.get_by_label("Message")).to_be_focused()
    assert len(send(page, "Go on.")["messages"]) == 3
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("log")).to_be_empty()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    assert send(page, "Hello.")["messages"] == [{"role": "user", "content": "Hello."}]


def test_markup_stays_text_and_reasoning_is_apart(page, scripted):
    visit(page, scripted(f"<think>Hm{MARKUP}</think>{MARKUP}"))
    send(page, MARKUP)
    assert reply(page, ".content").inner_text() == MARKUP
    assert reply(page, ".reasoning").inner_text() == f"Hm{MARKUP}"
    assert page.locator(".question").inner_text() == MARKUP


def test_a_failure_in_mid_stream_is_shown_and_the_turn_can_be_tried_again(page, scripted):
    gateway = scripted("So far", fails=True)
    visit(page, gateway)
    failed = send(page, "Hello")
    error = gateway.call("/v1/chat/completions", {"messages": failed["messages"]})[1]["error"]
    assert reply(page, ".error").inner_text() == error["message"]
    assert reply(page, ".content").inner_text() == "So far"
    scripted("So good")
    page.keyboard.press("Enter")
    expect(page.locator(".content").last).to_have_text("So good")
    assert gateway.prompt().count("Hello") == 1


@pytest.mark.parametrize(
    ("status", "body", "shown"),
    [
        (200, 'data: {"choices": [{"delta": {"content": "So"}}]}\n\ndata: {"cho', "ended before"),
        (400, json.dumps({"error": {"message": MARKUP}}), MARKUP),
        (502, "<h1>Bad Gateway</h1>", "HTTP status 502"),
    ],
    ids=["cut", "refused", "proxy"],
)
def test_other_failures_are_shown(page, scripted, status, body, shown):
    page.failed_loads = [f"status of {status}"]
    page.route(CHAT, lambda route: route.fulfill(status=status, body=body))
    visit(page, scripted(""))
    send(page, "Hello")
    assert shown in reply(page, ".error").inner_text()


def test_it_asks_for_the_key_and_offers_every_name(page, scripted_pair, scripted):
    page.failed_loads = ["status of 401"]
    flags = "--api-key=secret", "--served-model-name", "plain", MARKUP
    with Gateway(scripted("Hi").model, "--worker", scripted_pair[1].address, *flags) as gateway:
        visit(page, gateway.ready())
        for notice, key in [("needs an API key", "wrong"), ("refused that API key", "secret")]:
            expect(page.locator("#notice")).to_contain_text(notice)
            page.keyboard.type(f"{key}\n")
        expect(page.get_by_role("option")).to_have_text(["plain", MARKUP])
        page.get_by_label("Model").select_option(index=1)
        assert send(page, "Hello")["model"] == MARKUP
        assert reply(page, ".content").inner_text() == "Hi"
        expect(page.locator("#status")).to_have_text("1 worker ready")
        page.close()


def test_it_works_behind_a_prefix_and_outlasts_loading_and_an_outage(page, scripted):
    page.failed_loads = ["status of 503", "ERR_CONNECTION_REFUSED"]
    root, state = f"http://{scripted('Hi').address}/", "loading"

    def proxy(route):
        path = route.request.url.removeprefix(f"{root}team/llm/")
        if state == "down" or path == route.request.url:
            route.abort("connectionrefused")
        elif state == "loading" and path == "v1/models":
            route.fulfill(status=503, json={"error": {"message": "No worker is ready."}})
        else:
            route.fulfill(response=route.fetch(url=root + path))

    page.route("**/*", proxy)
    page.goto(f"{root}team/llm/")
    expect(page.locator("#notice")).to_contain_text("No worker is ready.")
    state = "down"
    expect(page.locator("#status")).to_have_text("Gateway unreachable")
    expect(chart(page, "Workers").locator("dd")).to_have_text([NO_DATA] * 3)
    send(page, "Hello")
    assert "cannot be reached" in reply(page, ".error").inner_text()
    state = "up"
    expect(chart(page, "Workers").locator("dd")).to_have_text(["1", "0", "0"])
    expect(page.locator("#notice")).to_be_hidden()
    send(page, "Hello")
    assert reply(page, ".content").inner_text() == "Hi"
    page.unroute_all(behavior="ignoreErrors")


def test_it_does_not_poll_while_hidden(page, scripted):
    # A headless page is never hidden, so it is told so; and its clock is the test's to move.
    page.clock.install()
    page.add_init_script("""
        Object.defineProperty(document, "hidden", { value: true, writable: true });
        const [original, polls] = [fetch, (window.polls = [])];
        window.fetch = (url, options) => {
            if (url === "metrics") polls.push(url);
            return original(url, options);
        };
    """)
    visit(page, scripted(""))
    expect(page.locator("#status")).to_have_text("1 worker ready")
    page.clock.run_for(60_000)
    assert page.evaluate("polls.length") == 1
    page.evaluate("document.hidden = false; document.dispatchEvent(new Event('visibilitychange'))")
    assert page.evaluate("polls.length") > 1


def test_a_narrow_screen_does_not_scroll_sideways(page, scripted):
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, scripted("w" * 200))
    send(page, "Hello")
    assert reply(page, ".content").bounding_box()["width"] < 320
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_replys_figures_follow_their_definitions(page, scripted):
    visit(page, scripted(""))
    script = """async () => {
        const reply = new (await import("./web/reply.js")).Reply(10);
        const usage = (n) => ({ completion_tokens: n, prompt_tokens_details: {} });
        reply.add({ choices: [{ delta: { content: "a" } }], usage: usage(1) }, 10.25);
        reply.add({ choices: [{ delta: { content: "b" } }], usage: usage(41) }, 12.25);
        reply.add({ choices: [], usage: usage(41) }, 99);
        return reply.element.querySelector(".figures").textContent;
    }"""
    assert page.evaluate(script) == "TTFT 250 ms · 20 tokens/s · 41 tokens"


def test_rates_and_percentiles_are_of_recent_scrapes_and_survive_a_restart(page, scripted):
    def scrape(tokens, *workers):
        lines = [f'tokens_total{{model_name="a}} \\"b\\" 1"}} {tokens:e}']
        lines += [
            f'wait_bucket{{engine="{engine}",le="{bound}"}} {count}'
            for engine, counts in enumerate(workers)
            for bound, count in zip(["2.0", "10.0", "+Inf"], counts, strict=True)
        ]
        return "\n".join(lines)

    scrapes = {
        0: scrape(1000, (50, 50, 50)),
        2: scrape(1100, (51, 52, 52), (0, 1, 2)),  # a second worker joins
        11: scrape(1190, (51, 52, 52), (0, 1, 2)),  # the first scrape is too old
        12: scrape(5, (0, 0, 0)),
        13: scrape(25, (4, 4, 4)),
    }
    visit(page, scripted(""))
    script = """async (scrapes) => {
        const recent = new (await import("./web/metrics.js")).Recent(10);
        return scrapes.map(([time, text]) => {
            recent.add(text, time);
            const waits = [0.5, 0.99].map((fraction) => recent.quantile("wait", fraction));
            return [recent.rate("tokens_total"), ...waits].join(" ");
        });
    }"""
    assert page.evaluate(script, list(map(list, scrapes.items()))) == [
        "NaN NaN NaN",
        "50 6 10",
        "10 NaN NaN",
        "NaN NaN NaN",
        "20 1 1.98",
    ]
