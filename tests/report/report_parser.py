"""Parse a report into its visible text, table rows and images."""

from base64 import b64decode
from html.parser import HTMLParser

from ticrl.report import write_report


class ParsedReport(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.rows, self.text, self.headline = [], [], "", ""
        self._current_tag = None
        self.feed((directory.local / "report.html").read_text(encoding="utf-8"))

    def decode_images(self, image_format):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        prefix = f"data:image/{image_format}"
        return [b64decode(uri.split(",")[1]) for uri in sources if uri.startswith(prefix)]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
        if tag != "meter":
            self._current_tag = tag

    def handle_endtag(self, tag):
        if tag != "meter":
            self._current_tag = None

    def handle_data(self, text):
        if self._current_tag != "style":
            self.text += text
        if self._current_tag in ("td", "th"):
            self.rows[-1][-1] += text
        if self._current_tag == "h1":
            self.headline += text


def render_report(directory, **options):
    """Write the report of `directory`, and return it parsed."""
    write_report(directory, **options)
    return ParsedReport(directory)
