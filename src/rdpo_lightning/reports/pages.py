"""Self-contained HTML pages. Every value is escaped. A page fetches nothing, and runs only its own script."""

from base64 import b64encode
from hashlib import sha256
from io import BytesIO
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
lazy from matplotlib.figure import Figure


def render_png(figure: Figure, dpi: int = 110) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def render_page(template_name: str, script_name: str | None = None, **values: object) -> bytes:
    """Render a Jinja template of this package with `values`, as UTF-8.

    Args:
        script_name: A JavaScript file of this package to inline. The content security policy has its hash.
    """
    environment = Environment(
        loader=PackageLoader("rdpo_lightning.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["data_url"] = _encode_data_url
    script = Path(__file__).with_name(script_name).read_text("utf-8") if script_name else ""
    script_hash = b64encode(sha256(script.encode()).digest()).decode()
    html = environment.get_template(template_name).render(values, script=script, script_hash=script_hash)
    return html.encode(errors="backslashreplace")


def _encode_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"
