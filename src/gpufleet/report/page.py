"""Renders one self-contained HTML page.

Templates extend "page.html", and all that they show is escaped.
"""

import jinja2


def render(package: str, template: str, **values: object) -> bytes:
    """Renders a page from `template`, which lies in `package`, beside its code."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name, "") for name in (package, __package__)]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values).encode(errors="backslashreplace")
