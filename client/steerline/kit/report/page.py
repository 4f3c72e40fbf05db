"""A report as one HTML file, which fetches nothing and has a light and a dark theme."""

import base64
import hashlib
import re
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from steerline.kit.files import write_atomically
from steerline.kit.report import Report, Widget
from steerline.kit.report.charts import svg


def write_page(report: Report, path: Path) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"svg": svg, "prose": _prose, "sha256": _sha256}
    blocks = (block for section in report.sections for block in section.blocks)
    scripts = [block.script for block in blocks if isinstance(block, Widget) and block.script]
    page = environment.get_template("page.html").render(report=report, scripts=scripts)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page.encode(errors="replace"))
    return path


def _prose(text: str) -> Markup:
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _sha256(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
