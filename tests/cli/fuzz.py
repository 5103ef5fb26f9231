"""Generates audio, arrays and tables, damages them, and checks what the readers give."""

import contextlib
import csv
import io

import numpy as np
import pytest
import soundfile

import tickwise as tw
from tests.support.command import read

SUBTYPES = ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
WORDS = ["oops", "N/A", "", "1.2.3", "--", "0x10", "5 V", "1e", "#DIV/0!", "#NV", "\u0663", "1_0"]


def attempt(path, data, choices, **options):
    """The values, or None if they were refused, and whether there was a warning."""
    path.write_bytes(data)
    with contextlib.redirect_stderr(io.StringIO()) as warnings:
        try:
            found = read(
                path, choices.choice([1, 7, 1000]) if len(data) < 4000 else 1000, **options
            )
        except tw.BadInput as refusal:
            assert 0 < len(str(refusal)) < 500 and "\n" not in str(refusal)
            return None, False
    return found[0], bool(warnings.getvalue())


def scrambled(data, choices):
    data = bytearray(data)
    for _ in range(choices.choice([1, 1, 2, 8])):
        start = choices.randrange(min(len(data), choices.choice([48, 128, len(data)])) or 1)
        new = choices.choice(
            [choices.randbytes(1), choices.randbytes(4), b"\0" * 4, b"\xff" * 4, b"", b"9" * 12]
            + [bytes([choices.choice(b'",;\t\n\r#.-e (')])] * 3
        )
        data[start : start + choices.choice([len(new), len(new), 0, 1, 9])] = new
    return bytes(data)


def check_audio(path, choices):
    format = choices.choice(["WAV", "WAV", "WAVEX", "RF64", "FLAC", "OGG", "AIFF", "CAF", "W64"])
    subtypes = {"FLAC": ["PCM_16", "PCM_24"], "OGG": ["VORBIS", "OPUS"]}.get(format, SUBTYPES)
    subtypes = [subtype for subtype in subtypes if soundfile.check_format(format, subtype)]
    shape = choices.choice([1, 2, 33, 500, 9000]), choices.choice([1, 2, 3])
    sound = np.random.default_rng(choices.getrandbits(32)).uniform(-0.9, 0.9, shape)
    soundfile.write(file := io.BytesIO(), sound, 16000, choices.choice(subtypes), format=format)
    data = file.getvalue()
    expected = soundfile.read(io.BytesIO(data), always_2d=True)[0]
    if format == "OGG" and shape[1] == 3:  # it has the centre between left and right
        expected = expected[:, [0, 2, 1]]
    np.testing.assert_allclose(attempt(path, data, choices)[0], expected, rtol=0, atol=1e-6)
    cut = attempt(path, data[: choices.randrange(len(data))], choices)[0]
    assert cut is None or cut.shape == expected.shape  # it lost only a byte of padding
    found = attempt(path, scrambled(data, choices), choices)[0]
    if found is not None and len(found) and format in ("FLAC", "OGG"):  # they have checksums
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def check_array(path, choices):
    shape = [choices.randint(1, 9) for _ in range(choices.randint(1, 4))]
    x = np.random.default_rng(choices.getrandbits(32)).uniform(0, 99, shape)
    x = x.astype(choices.choice(["<f4", ">f8", "<f2", "<i8", "u1", "?"]), choices.choice("CF"))
    np.lib.format.write_array(file := io.BytesIO(), x, choices.choice([(1, 0), (2, 0), (3, 0)]))
    data = file.getvalue()
    np.testing.assert_array_equal(attempt(path, data, choices)[0], x.reshape(-1, shape[-1]).T)
    assert attempt(path, data[: choices.randrange(len(data))], choices)[0] is None
    data = scrambled(data, choices)
    if (found := attempt(path, data, choices)[0]) is not None:
        x = np.lib.format.read_array(io.BytesIO(data))
        np.testing.assert_array_equal(found, x.reshape(-1, x.shape[-1]).T)


def check_table(path, choices):
    frames, channels = choices.choice([1, 2, 3, 10, 50, 300]), choices.randint(1, 4)
    styles = [choices.choice(["%.0f", "%.3f", "%.1f", "%g", "%.2e"]) for _ in range(channels)]
    scale = choices.choice([1, 100, 1e4])
    cells = [
        [style % choices.uniform(-scale / 9, scale) for style in styles] for _ in range(frames)
    ]
    expected = np.array(cells, float)
    delimiter, mark = choices.choice(",,;\t"), choices.choice(".,")
    stamp = choices.choice([None, None, "{}", "2024-05-06 07:08:{:02}", "07:08:{:02}" + mark + "5"])
    header = ["when"] * bool(stamp) + [
        choices.choice(["a{}", "°C #{}", "v{} [m, s]"]).format(i) for i in range(channels)
    ]
    title = choices.choice([[], [], [["Run 7"]], [["Logger; left, top"], [], ["Made", "today"]]])
    above = title + [header] * choices.choice([0, 1, 1])
    ending = [""] * choices.choice([0, 0, 0, channels > 1])
    style = {
        "delimiter": delimiter,
        "lineterminator": choices.choice(["\n", "\r\n", "\r", "\n\n"]),
        "quoting": choices.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
    encoding = choices.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
    options = {"columns": [f"2-{channels + 1}"]} if stamp else {}

    def saved(cells):
        rows = [
            [stamp.format(i) for _ in range(bool(stamp))]
            + [c.replace(".", mark) for c in row]
            + ending
            for i, row in enumerate(cells)
        ]
        csv.writer(text := io.StringIO(), **style).writerows(above + rows)
        return text.getvalue().encode(encoding, "replace")

    data = saved(cells)
    found = attempt(path, data, choices, **options)[0]
    if found is None:  # then it is in doubt, and the options that the messages name settle it
        with pytest.raises(tw.BadInput, match=r"ambiguous|may number"):
            read(path, **options)
        mark = mark if any("." in cell for row in cells for cell in row) else "."
        lines = len(above) * (2 if style["lineterminator"] == "\n\n" else 1)
        options |= {"decimal": mark, "skip_rows": lines}
        found = attempt(path, data, choices, **options)[0]
    np.testing.assert_array_equal(found, expected, strict=True)

    if frames > 3:
        end = choices.randrange(len(data) * 3 // 4, len(data))
        found, warned = attempt(path, data[:end], choices, **options)
        if found is not None:  # a cut between rows leaves a shorter table, which nothing can tell
            sure = len(found) - warned
            np.testing.assert_array_equal(found[:sure], expected[:sure])
        row, word = choices.choice([0, 1, frames // 2, frames - 1]), choices.choice(WORDS)
        cells[row][choices.randrange(channels)] = word
        is_title_or_blank = channels == 1 and not stamp and (row == 0 or not word)
        assert is_title_or_blank or attempt(path, saved(cells), choices, **options)[0] is None
    attempt(path, scrambled(data, choices), choices, **options)


CHECKS = (check_audio, check_array, check_table)
