import re

import pytest

from lampjax.examples import text

LINE = "the naïve 🦊 jumps.\n"


def test_learns_a_repeated_line(tmp_path, capsys):
    path = tmp_path / "lines.txt"
    path.write_text(LINE * 10, encoding="utf-8-sig", newline="\r\n")
    text.main([str(path), "--steps", "200", "--width", "32", "--layers", "1", "--length", "100"])
    report, written = capsys.readouterr().out.split("\n\n", 1)
    assert f"190 characters of {len(set(LINE))} kinds" in report
    assert float(re.search(r"held-out loss (\S+)", report)[1]) < 0.3
    assert written.count(LINE) >= 3


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "Cannot read .*book.txt: No such file"),
        (b"", "is empty"),
        (b"too little", "10 characters.*at least 100"),
        ("café ".encode("latin-1") * 50, r"not UTF-8 text \(at byte 3\)"),
        ("plain ".encode("utf-16-le") * 50, "not UTF-8"),
    ],
    ids=["missing", "empty", "tiny", "latin-1", "utf-16"],
)
def test_bad_files(content, message, tmp_path):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        text.main([str(tmp_path / "book.txt")])
