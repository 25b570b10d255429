"""Reading and writing text files."""

import codecs
from pathlib import Path

import pytest

from fastrnn_bench.text import read_text


@pytest.mark.parametrize(
    "text",
    ["", "€5", 'name="naïve"', "# ® ™", "# coding: latin-1\nGröße ×2 – “x”\r\n", "a,b\n" * 9000 + "café"],
    ids=len,
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_is_read_in_the_encoding_that_it_was_saved_in(text, encoding):
    Path("file").write_bytes(codecs.BOM_UTF16_BE * (encoding == "utf-16-be") + text.encode(encoding))
    assert read_text(Path("file"), limit_mb=1) == text


def test_an_accent_far_into_a_long_file_decides_its_encoding():
    text = "a,b\n" * 900_000 + "café,b\n"
    Path("file").write_bytes(text.encode("cp1252"))
    assert read_text(Path("file"), limit_mb=4)[-7:] == "café,b\n"


def test_a_comment_in_another_code_page_leaves_the_rest_readable():
    Path("file").write_bytes("# 日本語、です\nbatch = 4".encode("shift_jis"))
    assert read_text(Path("file"), limit_mb=1).endswith("\nbatch = 4")


def test_a_binary_file_is_refused():
    Path("file").write_bytes(b"PK\3\4\0\0\xff\x81")
    with pytest.raises(ValueError, match="not a text file"):
        read_text(Path("file"), limit_mb=1)
