import gzip
import json

import pytest

from stillsane.core.errors import StillsaneError
from stillsane.logs import reader
from stillsane.logs.reader import Log

RECORDS = [{"prompt": f"Question {number} é\u2028😀" + "x" * number**3} for number in range(50)]
LINES = [json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in RECORDS]
JSON_LINES, BOM = b"".join(LINES), "\ufeff".encode()
WHOLE = {
    "lines": JSON_LINES,
    "array": json.dumps(RECORDS).encode(),
    "indented array": json.dumps(RECORDS, indent=2).encode(),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "gzip": gzip.compress(JSON_LINES),
    "joined gzip": b"".join(map(gzip.compress, LINES)),
    "gzip without its end": gzip.compress(JSON_LINES)[:-8],
    "BOM and CRLF": BOM + JSON_LINES.replace(b"\n", b"\r\n\r\n"),
    "joined with BOMs": b"".join(BOM + line for line in LINES),
    "no last newline": JSON_LINES.rstrip(),
}
TORN = {
    "in a string": b'{"prompt": "Half a que',
    "in a character": '{"prompt": "é'.encode()[:-1],
    "before a value": b'{"request": ',
    "at the start": b'stion"}]}, "latency_ms": 4}',
    "nested too deeply": b'{"a":' * 100_000,
    "an endless number": b'{"prompt": ' + b"9" * 10_000 + b"}",
}


def read(tmp_path, content):
    path = tmp_path / "log"
    path.write_bytes(content)
    log = Log(path)
    return [{"prompt": call.request.question} for call in log.iter_calls()], log.list_notes()


@pytest.mark.parametrize("form", WHOLE)
def test_log_in_any_file_format_gives_same_requests(tmp_path, form):
    assert read(tmp_path, WHOLE[form]) == (RECORDS, [])


@pytest.mark.parametrize("tear", TORN)
def test_truncated_line_is_counted_and_other_lines_are_read(tmp_path, tear):
    records, [note] = read(tmp_path, b"".join([*LINES[:2], TORN[tear], b"\n", *LINES[2:], TORN[tear]]))
    assert records == RECORDS
    assert note.endswith("skipped 2 lines truncated or not JSON (first at log:3).")


def test_truncated_array_retains_complete_records(tmp_path):
    records, [note] = read(tmp_path, WHOLE["array"][:-20])
    assert records == RECORDS[:-1]
    assert "1 line truncated" in note


def test_directory_is_read_in_order_without_hidden_or_foreign_files(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "a.JSONL.1").write_bytes(b"".join(LINES[:20]))
    (tmp_path / "b" / "c.json.gz").write_bytes(gzip.compress(b"".join(LINES[20:])))
    for other in ("._a.jsonl", "README.md"):
        (tmp_path / other).write_bytes(LINES[0])
    calls = list(Log(tmp_path).iter_calls())
    assert [{"prompt": call.request.question} for call in calls] == RECORDS
    assert calls[21].location == "b/c.json.gz:2"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "is empty"),
        (b"prompt,answer\nHi,Hello\n", "2 lines truncated or not JSON"),
        ('{"prompt": "Hi"}'.encode("utf-16"), "UTF-8"),
        (LINES[0] + '{"prompt": "café"}'.encode("cp1252"), "log:2: The file is not UTF-8"),
        (gzip.compress(JSON_LINES)[:-8] + b"\0" * 8, "corrupt gzip"),
        (b'{"question": "Hi"}', "needs `messages` or `prompt`"),
    ],
    ids=["empty", "csv", "utf-16", "cp1252", "bad checksum", "unknown fields"],
)
def test_non_log_file_is_rejected_with_cause(tmp_path, content, message):
    with pytest.raises(StillsaneError, match=message):
        read(tmp_path, content)


def test_record_over_size_limit_is_rejected(tmp_path):
    endless = gzip.compress(b'{"prompt": "' + b"x" * reader.MAX_RECORD_CHARS, compresslevel=1)
    with pytest.raises(StillsaneError, match=r"log:1: One record is longer than the limit of 32,000,000"):
        read(tmp_path, endless)
