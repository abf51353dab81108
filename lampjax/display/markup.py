"""What all notebook displays share: escaping, number formats, tables and one style sheet.

Text takes the page's own colour and backgrounds are translucent, so one display suits light and
dark themes. Nothing needs JavaScript.
"""

import html
import itertools
from collections.abc import Iterable, Sequence

BLUE, AMBER, ALARM = "#3b8bf0", "#e8890c", "#e8388f"
RULE = "#8885"
_ALARM = '<span class="lj-bad">'

_STYLE = (
    "<style>"
    "div.lj{font:13px/1.5 system-ui,sans-serif;margin:4px 0}"
    "div.lj .lj-note{opacity:.7}"
    f"div.lj .lj-bad{{color:{ALARM};font-weight:600}}"
    "div.lj .lj-box{max-height:36em;width:fit-content;max-width:100%;overflow:auto;margin-top:4px}"
    "div.lj .lj-box table{border-collapse:collapse;table-layout:auto;margin:0;color:inherit;"
    "font:12px/1.5 ui-monospace,Menlo,Consolas,monospace}"
    "div.lj .lj-box table tbody tr{background:none}"
    "div.lj .lj-box table :is(td,th){padding:1px 8px;text-align:left;white-space:pre;border:0}"
    "div.lj .lj-box table th{font:600 12px/1.8 system-ui,sans-serif;"
    f"border-bottom:1px solid {RULE}}}"
    "div.lj .lj-box .lj-rows tbody tr:nth-child(even){background:#8881}"
    "div.lj .lj-box .lj-grid td{text-align:right}"
    f"div.lj .lj-box td svg{{width:80px;height:16px;fill:{BLUE};vertical-align:middle;margin:0}}"
    f"div.lj td i{{display:inline-block;height:8px;border-radius:2px;background:{AMBER}}}"
    f"div.lj details>div{{margin-left:4px;padding-left:16px;border-left:1px solid {RULE}}}"
    "div.lj summary{cursor:pointer;display:list-item}"
    "div.lj .lj-tree{font:12px/1.7 ui-monospace,Menlo,Consolas,monospace;white-space:nowrap}"
    f"div.lj .lj-tree b{{color:{BLUE}}}"
    "</style>"
)


def shorten(value: object, limit: int) -> str:
    """`value` as printable text of at most `limit` characters, cut in the middle."""
    whole = str(value)
    if len(whole) > limit:
        whole = f"{whole[: limit // 2]}…{whole[-((limit - 1) // 2) :]}"
    return whole if whole.isprintable() else repr(whole)[1:-1]


def text(value: object, limit: int = 120) -> str:
    """`value` as text that is safe in an element or in a quoted attribute."""
    return html.escape(shorten(value, limit))


def note(markup: str) -> str:
    return f'<span class="lj-note">{markup}</span>'


def alarm(markup: str) -> str:
    """Highlights a problem, such as a count of NaNs."""
    return f"{_ALARM}{markup}</span>"


def frame(title: str, facts: Iterable[str], body: str = "") -> str:
    """One display: a heading and a body that scrolls. `facts` and `body` are markup."""
    heading = f"<b>{text(title)}</b>&ensp;" + note(" · ").join(fact for fact in facts if fact)
    box = f'<div class="lj-box">{body}</div>' if body else ""
    return f'<div class="lj">{_STYLE}<div>{heading}</div>{box}</div>'


def row(cells: Iterable[str]) -> str:
    # Omit the end tags, which are optional in HTML and would be a third of a long table's bytes.
    return "<tr>" + "".join(f"<td>{cell}" for cell in cells)


def table(header: Sequence[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{name}</th>" for name in header)
    body = "".join(rows)
    return f'<table class="lj-rows"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def within_size(rows: Sequence[str], most_bytes: int) -> list[str]:
    """Drops table rows until the rest fit in `most_bytes`, and notes where rows were dropped.

    Rows that have an `alarm` are kept first, and then the rows nearest to either end.
    """
    order = sorted(range(len(rows)), key=lambda i: (_ALARM not in rows[i], min(i, len(rows) - i)))
    sizes = itertools.accumulate(len(rows[i].encode()) + 100 * (_ALARM in rows[i]) for i in order)
    kept = {i for i, size in zip(order, sizes, strict=True) if size <= most_bytes}
    shown: list[str] = []
    for is_kept, run in itertools.groupby(range(len(rows)), kept.__contains__):
        segment = [rows[i] for i in run]
        shown += segment if is_kept else [row([note(f"… {len(segment):,} more")])]
    return shown


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], limit: int = 40) -> str:
    """Aligned plain text. Past `limit` rows, the middle is left out."""
    shown = [header, *rows]
    if len(rows) > limit:
        shown = [header, *rows[: limit // 2], *rows[-limit // 2 :]]
    shown = [[shorten(cell, 80) for cell in cells] for cells in shown]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in shown]
    if len(rows) > limit:
        lines.insert(1 + limit // 2, f"... {len(rows) - limit:,} more")
    return "\n".join(lines)


def number(x: float) -> str:
    """Integers in full, floats to four digits."""
    return str(x) if isinstance(x, int) else f"{x:.4g}"


def numbers(values: Sequence[complex], most: int, least: int = 4) -> list[str]:
    """Formats values with the fewest digits, from `least` to `most`, that keep them distinct."""
    distinct = len(set(map(repr, values)))
    for digits in range(least, most + 1):
        texts = [str(x) if isinstance(x, int) else f"{x:.{digits}g}" for x in values]
        if len(set(texts)) == distinct:
            break
    return texts


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def size_in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
