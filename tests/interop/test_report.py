"""The report in a real browser. Screenshots are saved in the test's temporary directory."""

import datetime as dt
import json
import shutil

from playwright.sync_api import sync_playwright
from servers import Cupel

OFFLINE_ARGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PAYLOAD = "</pre><script>document.title = 'ran'</script><img src=x>" + "w" * 300


def test_report_runs_no_script_loads_nothing_and_fits_each_viewport(cupel: Cupel) -> None:
    options = ("--history", "50K", "--batch", 5000, "--batches", 21, "--files", 1, "--drift-rate", 0.01)
    cupel("generate", "demo", "--date", "2026-06-10", *options)
    for day in range(21):
        date = dt.date(2026, 6, 10) + dt.timedelta(day)
        invalid_count = {8: 70, 15: 330, 16: 120}.get(day, day * 7 % 13)
        (cupel.directory / f"demo/bronze/date={date}/more.jsonl").write_text(f"{PAYLOAD}\n" * invalid_count)
        cupel("run", "demo/pipeline.yaml", "--date", date, expected_exit_code=3 if day == 15 else 0)
    cupel("report", "demo/pipeline.yaml", "--out", "report.html")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_ARGS)
        backgrounds = set()
        requests: list[str] = []
        for scheme, width in (("light", 1200), ("dark", 1200), ("light", 360)):
            page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
            page.emulate_media(color_scheme="dark" if scheme == "dark" else "light")
            requests.clear()
            page.on("request", lambda request: requests.append(request.url))
            page.goto((cupel.directory / "report.html").as_uri())
            page.screenshot(path=cupel.directory / f"{scheme}-{width}.png", full_page=True)
            assert len(requests) == 1
            assert page.title().startswith("clickstream")
            assert page.locator("script, img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert [chart.locator("i").count() for chart in page.locator(".chart").all()] == [21, 21]
            assert page.locator(".chart i.critical").count() == 1
            assert "campaign" in page.inner_text("body")
            assert page.evaluate(f"document.body.textContent.includes({json.dumps(PAYLOAD)})")
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
