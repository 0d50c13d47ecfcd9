"""The server's page and the attention page, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from quillax.cli import main
from quillax.inspection.attention import attention_maps
from tests.helpers import chat
from tests.serve.test_server import serving

MARKUP = "<b id=x>é</b>"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    # Only loopback resolves, so the browser can reach nothing else.
    flags = [*OFFLINE, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, chromium_sandbox=os.geteuid() != 0
        )
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def test_the_page_chats_and_continues_and_shows_text_as_text(random_model, page):
    def reply_to(text):
        page.fill("#prompt", text)
        page.click("#send")
        expect(page.locator("#status")).to_contain_text("Finished")
        return page.locator(".reply").last.text_content()

    options = {"temperature": 0, "max_tokens": 8}
    with serving(random_model, api_key="secret", name=MARKUP) as url:
        page.goto(url)
        expect(page.locator("#status")).to_contain_text("API key")
        page.fill("#key", "secret"), page.fill("#temperature", "0"), page.fill("#tokens", "8")
        expect(page.locator("#name")).to_have_text(MARKUP)
        assert reply_to(MARKUP) == random_model.chat(chat(MARKUP), **options)[0].text
        page.select_option("#mode", "text")
        assert reply_to(MARKUP) == random_model.generate(MARKUP, **options)[0].text
        assert page.locator(".given").all_text_contents() == [MARKUP] * 2
        assert page.locator("#x").count() == 0


def test_another_sites_page_starts_no_work(random_model, page, monkeypatch):
    with serving(random_model) as url, serving(random_model) as other:
        seen = []
        monkeypatch.setattr(
            random_model, "prompt_ids", lambda *given, **_: seen.append(given) or [1]
        )
        post = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "a"}'})
            .then(() => 1)"""
        for site, started in (other, 0), (url, 1):
            page.goto(f"{site}/health")
            page.evaluate(post, f"{url}/v1/completions")
            assert len(seen) == started


def test_hovering_shows_what_a_word_attends_to(random_model, page, tmp_path):
    text, out = "春风</script><b id=x>", tmp_path / "attention.html"
    flags = f"--text={text}", f"--out={out}", "--precision=float32"
    assert main(["inspect", "attention", str(random_model.folder), *flags]) == 0
    page.goto(out.as_uri())
    assert page.locator("#queries .word").all_text_contents() == list(text)
    assert page.locator("#x").count() == 0
    page.select_option("#layer", "1"), page.select_option("#head", "2")
    page.locator("#queries .word").nth(3).hover()
    shown = page.locator("#keys .word").evaluate_all("all => all.map(each => +each.dataset.share)")
    weights = attention_maps(random_model, text)[0].weights[1, 2, 7]
    assert shown == pytest.approx([sum(weights[:3]), sum(weights[3:6]), *weights[6:]], abs=0.006)
