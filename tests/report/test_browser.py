import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.report.sample_run import MARKUP

WIDTHS = (360, 1280)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
# An iframe can be narrower than Chromium's minimum window width, and its parent can measure it.
MEASUREMENT_SCRIPT = """<script>
onload = () => {
  const layouts = [...document.querySelectorAll("iframe")].map(({contentWindow: frame}) => {
    const page = frame.document;
    page.querySelectorAll("details").forEach(details => details.open = true);
    return {
      width: page.documentElement.scrollWidth,
      imagesLoaded: [...page.images].map(image => image.naturalWidth > 0),
      requests: frame.performance.getEntriesByType("resource").length,
      scripts: page.scripts.length,
      classes: [...page.querySelectorAll("h3")].map(title => title.textContent),
      summaryBottom: page.querySelector("dl").getBoundingClientRect().bottom,
    };
  });
  document.body.textContent = JSON.stringify(layouts);
};
</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_report_renders_offline_at_phone_and_laptop_widths(complete_run, tmp_path):
    report = html.escape((complete_run.local / "report.html").read_text(encoding="utf-8"))
    frames = "".join(f'<iframe width="{width}" srcdoc="{report}"></iframe>' for width in WIDTHS)
    page = tmp_path / "frames.html"
    page.write_text(f'<meta charset="utf-8">{MEASUREMENT_SCRIPT}{frames}', encoding="utf-8")
    command = ["chromium", *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    process = subprocess.run(
        [*command, page.as_uri()], capture_output=True, encoding="utf-8", timeout=60, check=True
    )
    layouts = json.loads(html.unescape(re.search("<body>(.*)</body>", process.stdout)[1]))
    for width, layout in zip(WIDTHS, layouts, strict=True):
        assert layout["width"] <= width
        # 10 charts, 4 label issues, 4 unused pages, and 6 pages of each class.
        assert layout["imagesLoaded"] == [True] * 42
        assert (layout["requests"], layout["scripts"]) == (0, 0)
        assert MARKUP in layout["classes"]
        assert layout["summaryBottom"] < 600
