"""Files as people have them: each gives its values, or an error that names the cause."""

import contextlib
import io
import os
import shutil
import struct
import subprocess

import numpy as np
import pytest
import soundfile

import tickwise as tw
from tests.support.command import pipe_of, read
from tickwise.cli import inputs

TIME = np.arange(24001)[:, None] / 16000
SOUND = 0.4 * np.sin(2 * np.pi * TIME * [220, 330]) + 0.05 * np.sin(2 * np.pi * 900 * TIME**2)
SOUND *= np.sin(np.pi * TIME / TIME[-1])  # lossy encoders smear an abrupt end
VALUES = [[0.5, -1.25], [1234.5, 2], [-3e-7, 4.125]]


def audio(format="WAV", subtype="PCM_16", sound=SOUND):
    soundfile.write(file := io.BytesIO(), sound, 16000, subtype, format=format)
    return file.getvalue()


def array(x):
    np.save(file := io.BytesIO(), x)
    return file.getvalue()


def patched(data, position, new):
    return data[:position] + new + data[position + len(new) :]


def sized(data, riff, samples):
    return patched(patched(data, 4, struct.pack("<I", riff)), 40, struct.pack("<I", samples))


def with_chunks(data, before, after):
    body = data[8:36] + before + data[36:] + after
    return b"RIFF" + struct.pack("<I", len(body)) + body


@pytest.fixture(params=["file", "pipe"])
def given(request, tmp_path):
    def read_bytes(data, **options):
        data = data.encode() if isinstance(data, str) else data
        (path := tmp_path / "input").write_bytes(data)
        with pipe_of(data) if request.param == "pipe" else contextlib.nullcontext(path) as name:
            return read(name, **options)

    return read_bytes


@pytest.mark.parametrize(
    ("format", "subtype", "step"),
    [
        *[
            (format, subtype, step)
            for format in ("WAV", "WAVEX", "RF64")
            for subtype, step in {
                "PCM_U8": 2**-7,
                "PCM_16": 2**-15,
                "PCM_24": 2**-23,
                "PCM_32": 2**-24,
                "FLOAT": 2**-24,
                "DOUBLE": 0,
                "ULAW": 2**-6,
                "ALAW": 2**-6,
            }.items()
        ],
        ("FLAC", "PCM_S8", 2**-7),
        ("FLAC", "PCM_16", 2**-15),
        ("FLAC", "PCM_24", 2**-23),
        *[(format, "PCM_24", 2**-23) for format in ("AIFF", "CAF", "AU", "NIST")],
        *[(format, "PCM_16", 2**-15) for format in ("W64", "VOC", "IRCAM", "PAF", "PVF", "MAT5")],
        ("W64", "DOUBLE", 0),
        ("CAF", "ALAC_16", 2**-15),
        ("MP3", "MPEG_LAYER_III", 0.1),
        ("OGG", "VORBIS", 0.1),
        ("OGG", "OPUS", 0.1),
    ],
)
def test_each_audio_encoding_gives_the_sound(given, format, subtype, step):
    found, rate = given(data := audio(format, subtype))
    assert rate == 16000
    np.testing.assert_allclose(found, SOUND, rtol=0, atol=step)
    np.testing.assert_allclose(found, soundfile.read(io.BytesIO(data))[0], rtol=0, atol=1e-6)


WAV, FLAC, OGG = audio(), audio("FLAC"), audio("OGG", "VORBIS", np.tile(SOUND, (8, 1)))
MP3, W64 = audio("MP3", "MPEG_LAYER_III", np.tile(SOUND, (2, 1))), audio("W64", "DOUBLE")
ID3, ID3_V1 = b"ID3\3\0\0\0\0\1\2" + bytes(130), b"TAG" + b"x" * 125
APE = b"x" * 9000 + b"APETAGEX" + struct.pack("<4I8x", 2000, 9032, 1, 0)
MARKERS = b"levl" + W64[28:40] + struct.pack("<Q", 424) + b"x" * 400
SAME_SOUND = {
    "BW64": b"BW64" + audio("RF64")[4:],
    "WAV between tags": ID3 + WAV + ID3_V1,
    "FLAC before a tag": FLAC + ID3_V1,
    "FLAC among many tags": ID3 + ID3 + FLAC + APE + ID3_V1,
    "W64 before metadata": patched(W64, 16, struct.pack("<Q", len(W64) + 424)) + MARKERS,
    "extra chunks": with_chunks(WAV, b"bext\3\0\0\0abc\0", b"cue \4\0\0\0\0\0\0\0"),
    "a long chunk": with_chunks(WAV, b"JUNK\0\0\2\0" + bytes(1 << 17), b""),
    "a tag at the end": WAV + b"TAG" + b"x" * 125,
    "padded to a sector": WAV + bytes(-len(WAV) % 512),
    "length of all ones": sized(WAV, 0xFFFFFFFF, 0xFFFFFFFF),
    "length near 2 GB": sized(WAV, 0x7FFFF024, 0x7FFFF000),
    "length of 2 GB": sized(WAV, 0x80000024, 0x80000000),
    "length never filled in": sized(WAV, 36, 0),
    "RF64 of unknown length": patched(audio("RF64"), 20, bytes(24)),
    "FLAC of unknown length": patched(FLAC, 22, bytes(4)),
    "FLAC after a tag": b"ID3\3\0\0\0\0\1\2" + bytes(130) + FLAC,
}


@pytest.mark.parametrize("form", SAME_SOUND)
def test_other_forms_of_a_file_give_the_same_sound(given, form):
    np.testing.assert_allclose(given(SAME_SOUND[form])[0], SOUND, rtol=0, atol=2**-15)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24"])
def test_the_byte_that_evens_a_wav_of_unknown_length_is_no_sample(given, subtype):
    data = audio(subtype=subtype, sound=SOUND[:, 0])
    assert len(data) % 2 == 0
    found = given(sized(data, 0xFFFFFFFF, 0xFFFFFFFF))[0]
    np.testing.assert_allclose(found, SOUND[:, :1], rtol=0, atol=2**-7)


def test_an_empty_wav_is_not_read_on_into_its_metadata(given):
    data = with_chunks(audio(sound=SOUND[:0]), b"", b"LIST\4\0\0\0INFO")
    assert given(data)[0].shape == (0, 2)


@pytest.mark.parametrize("subtype", ["IMA_ADPCM", "MS_ADPCM"])
def test_a_compressed_wav_gives_what_ffmpeg_gives(given, tmp_path, subtype):
    expected = np.frombuffer(ffmpeg(data := audio(subtype=subtype), "-f f32le", tmp_path), "<f4")
    np.testing.assert_allclose(given(data)[0], expected.reshape(-1, 2), rtol=0, atol=0.01)


def test_32_bit_samples_keep_all_their_bits(given):
    levels = np.int32([[2**31 - 1], [-(2**31)], [2**30 + 1]])
    assert (given(audio(subtype="PCM_32", sound=levels))[0] * 2**31 == levels).all()


def ffmpeg(data, arguments, tmp_path, output="-"):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")
    (path := tmp_path / "source").write_bytes(data)
    command = ["ffmpeg", "-v", "error", "-i", path, *arguments.split(), output]
    return subprocess.run(command, capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ("pcm_s24le -f w64", None),
        ("pcm_mulaw -f w64", None),
        ("pcm_f32le -f wav", None),
        ("pcm_f32le -f wav -rf64 always", None),
        ("pcm_f32le -f caf", None),
        ("pcm_s16le -f aiff", None),
        ("pcm_f32be -f au", None),
        ("pcm_f32le -f ircam", None),
        ("libgsm_ms -ac 1 -ar 8000 -t 1 -f wav", None),  # an odd number of blocks
        ("libgsm_ms -ac 1 -ar 8000 -t 1 -f w64", None),
        ("pcm_f32le -f w64", "extensible W64"),
        ("pcm_alaw -ar 96000 -f w64", "extensible W64"),
        ("adpcm_ms -ar 96000 -f w64", "extensible W64"),
        ("pcm_s16le -f voc", "VOC in several blocks"),
        ("pcm_mulaw -f voc", "VOC in several blocks"),
        ("g726le -ac 1 -ar 8000 -f au", "G.721"),
        ("libmp3lame -f wav", "MP3 in another container"),
        ("alac -f caf", "rare kind"),
        ("flac -f ogg", "rare kind"),
    ],
)
def test_what_ffmpeg_writes_is_read_right_or_refused_with_a_way_out(tmp_path, arguments, refusal):
    ffmpeg(WAV, f"-c:a {arguments}", tmp_path, path := tmp_path / "input")
    expected = np.frombuffer(ffmpeg(data := path.read_bytes(), "-f f32le", tmp_path), "<f4")
    if refusal:
        with pytest.raises(tw.BadInput, match=f"{refusal}.*`ffmpeg -i FILE .* -`") as caught:
            read(path)
        advice = str(caught.value).split("FILE")[1].split("-`")[0]
        path.write_bytes(ffmpeg(data, advice, tmp_path))
    np.testing.assert_array_equal(read(path)[0].ravel(), expected)


@pytest.mark.parametrize("channels", range(3, 9))
@pytest.mark.parametrize("codec", ["libvorbis", "libopus", "libopus -mapping_family 255", "ALAC"])
def test_surround_channels_come_in_the_order_that_ffmpeg_gives(tmp_path, codec, channels):
    tones = 0.2 * np.sin(2 * np.pi * TIME[:8000] * (20 + 10 * np.arange(channels)))
    if codec == "ALAC":
        data = audio("CAF", "ALAC_16", tones)
    else:
        layout = ["3.0", "quad", "5.0", "5.1", "6.1", "7.1"][channels - 3]
        arguments = f"-af channelmap=channel_layout={layout} -c:a {codec} -f ogg"
        data = ffmpeg(audio(sound=tones), arguments, tmp_path)
    expected = np.frombuffer(ffmpeg(data, "-ar 16000 -f f32le", tmp_path), "<f4")
    (tmp_path / "input").write_bytes(data)
    found = read(tmp_path / "input")[0]
    np.testing.assert_allclose(found[99:7900], expected.reshape(-1, channels)[99:7900], atol=0.02)


@pytest.mark.parametrize("tags", [b"", APE + ID3_V1], ids=["bare", "tagged"])
def test_an_mp3_that_states_no_length_is_read_to_its_end(given, tmp_path, tags):
    """Its first frames are its largest, so a length judged by them is too short."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (8000, 2))
    data = ffmpeg(audio(sound=np.r_[noise, SOUND / 99]), "-q:a 4 -f mp3", tmp_path)
    expected = np.frombuffer(ffmpeg(data, "-f f32le", tmp_path), "<f4").reshape(-1, 2)
    np.testing.assert_allclose(given(data + tags)[0], expected, rtol=0, atol=1e-4)


def test_raw_samples_and_a_choice_of_channels(given):
    found, _ = given(b"\0\0\x80\0\0\x40\xff\xff\xff\0\0\0", raw="s24le", channels=2, columns="21")
    assert found.tolist() == [[0.5, -1], [0, -(2**-23)]]
    with pytest.raises(tw.BadInput, match="ends within a frame"):
        given(bytes(6), raw="s16le", channels=2)


DAMAGED = {
    "nothing": (b"", "empty"),
    "WAV cut in its header": (WAV[:30], "cut off"),
    "WAV cut at a frame": (WAV[:-400], "expected 24,001 frames, got 23,901"),
    "WAV of unknown length, cut": (sized(WAV, 0, 0)[:-1], "ends within a frame"),
    "WAV with a stale length": (sized(WAV, 4036, 4000), "goes on after"),
    "two WAVs": (WAV + WAV, "goes on after"),
    "WAV without channels": (patched(WAV, 22, b"\0"), "0 channels"),
    "ADPCM cut": (audio(subtype="IMA_ADPCM")[:-9], "cut off"),
    "WAV of an unknown codec": (patched(WAV, 20, b"\x61\1"), "ffmpeg"),
    "RF64 cut": (audio("RF64")[:-4], "cut off"),
    "FLAC cut": (FLAC[:-100], "cut off or damaged"),
    "FLAC with a hole": (patched(FLAC, len(FLAC) // 2, bytes(8)), "cut off or damaged"),
    "FLAC with a wrong length": (patched(FLAC, 24, b"\1"), "MD5"),
    "Ogg cut in a page": (OGG[:-100], "cut off"),
    "Ogg cut at a page": (OGG[: OGG.rindex(b"OggS")], "last Ogg page"),
    "Ogg with a hole": (patched(OGG, len(OGG) // 2, b"hole"), "damaged"),
    "Ogg with a damaged end": (patched(OGG, len(OGG) - 50, b"hole"), "damaged"),
    "two Oggs": (OGG + audio("OGG", "VORBIS"), "several Ogg streams"),
    **{
        f"{format} short of {count} bytes": (audio(format)[:-count], "cut off")
        for format in ("AIFF", "CAF", "W64", "AU")
        for count in (4, 4000)
    },
    "MP3 cut": (MP3[:-100], "cut off"),
    "two MP3s": (MP3 + MP3, "goes on after"),
    "two FLACs": (FLAC + FLAC, "damaged"),
    "MP4": (b"\0\0\0 ftypM4A \0\0\2\0", "ffmpeg"),
    "bare samples": (WAV[44:], "--raw"),
    "a workbook": (b"PK\3\4...", "zip archive"),
    ".npy cut": (array(SOUND)[:-8], "cut off"),
    ".npy cut in its header": (array(SOUND)[:40], "cut off"),
    "two arrays": (array(SOUND) * 2, "more than one array"),
    "objects": (array(np.array([{}])), "got object"),
    "complex numbers": (array(SOUND * 1j), "got complex128"),
}


@pytest.mark.parametrize("form", DAMAGED)
def test_a_damaged_or_foreign_file_is_refused(given, form):
    data, message = DAMAGED[form]
    with pytest.raises(tw.BadInput, match=message):
        given(data)


CLEAN = "x,y\n0.5,-1.25\n1234.5,2\n-3e-7,4.125\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
STAMPED = "time,x,y\n" + "".join(f"2024-01-01 10:0{i},{x},{y}\n" for i, (x, y) in enumerate(VALUES))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        (CLEAN[4:], {}),
        (EUROPEAN, {}),
        (EUROPEAN.replace(";", "\t"), {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "|"), {}),
        ("# " + CLEAN.replace(",", "   "), {"columns": "xy"}),
        (CLEAN.replace(",", " , "), {"columns": "XY"}),
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), {"columns": "xy"}),
        (CLEAN[4:].encode("utf-8-sig"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.encode("utf-16"), {}),
        (CLEAN.replace("x", "°C").encode("cp1252"), {"columns": ["°C", "y"]}),
        (CLEAN.encode("utf-32"), {}),
        (CLEAN.replace("x", "温度").encode("cp932"), {}),
        (CLEAN.replace("x", "FORMANT_1"), {}),
        (CLEAN.replace("x", "ID3"), {}),
        (CLEAN.replace("\n", "\n\n  \n# a note, 7\n"), {}),
        (CLEAN.replace("\n1", '\n# probe, "A\n1').replace("\n-", '\n# length 5"\n-'), {}),
        ('# sensors: left, "A" and "B"\n' + CLEAN + "# done!\n#why?\n#END\n", {}),
        ('"# a note, saved by a spreadsheet",\n' + CLEAN, {}),
        ("#" + CLEAN.upper(), {"columns": "xy"}),
        ("Run 5,\n,\n" + CLEAN, {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("-", "\u2212"), {}),
        ("sep=;\n" + EUROPEAN, {}),
        ("Run 5; bench, left\nRate,100\n\n" + CLEAN.replace("y\n", "y\ng,g\n"), {"columns": "xy"}),
        ("Sensor,7,rev,2\n" * 40 + CLEAN, {"skip_rows": 40}),
        (
            '"x\n(g)","y"\n"0,5","-1,25"\n"1.234,5","2"\n"-3e-7","4,125"\n',
            {"columns": ["x (g)", "y"]},
        ),
        (EUROPEAN.replace("1234", "1\u202f234"), {}),
        (STAMPED, {"columns": "xy"}),
        (STAMPED, {"columns": ["2-"]}),
        (STAMPED.replace("y\n", "y\ns,-,1/s\n"), {"columns": "xy"}),
        (CLEAN.replace("x", "Acc X"), {"columns": ["acc_x", "y"]}),
        ('y,note,x\n-1.25,,0.5\n2,"a,\nb",1234.5\n4.125,ok,-3e-7\n', {"columns": "xy"}),
        ("x,y,z\n0.5,-1.25,\n1234.5,2,1\n-3e-7,4.125,1\n", {"columns": "xy"}),
        ("0,1\n" + CLEAN[4:], {"skip_rows": 1}),
        (CLEAN.replace(",", "  ").replace("x", "Acc (g)"), {"columns": ["Acc (g)", "y"]}),
        (CLEAN.replace("y\n", "y\nmV,[rpm]\n"), {}),
        (CLEAN.replace("y\n", "y\nvolts,volts\n"), {"skip_rows": 2}),
        ("Rate,100\nGain,2\n" + CLEAN, {"skip_rows": 3, "columns": "xy"}),
        ("sex,x,y\n" + "".join(f"Total,{x},{y}\n" for x, y in VALUES), {"columns": "xy"}),
        (CLEAN.replace("y\n", "y\n-,-\n"), {"skip_rows": 2, "columns": "xy"}),
    ],
)
def test_each_way_to_save_a_table_gives_its_values(given, capsys, text, options):
    assert given(text, size=2, **options)[0].tolist() == VALUES
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1,5\n2,25\n", {"decimal": ","}, [[1.5], [2.25]]),
        ("1,5\n2,25\n", {"decimal": "."}, [[1, 5], [2, 25]]),
        ("a,b\n1,5\n2,25\n", {}, [[1, 5], [2, 25]]),
        ("1,234;5\n", {"decimal": ","}, [[1.234, 5]]),
        ("1,234;5\n", {"decimal": "."}, [[1234, 5]]),
        ("1,234;5\n0,5;6\n", {}, [[1.234, 5], [0.5, 6]]),
        ("1.234\n5.678\n", {}, [[1.234], [5.678]]),
        ("0,1\n0.5,2\n", {"skip_rows": 0}, [[0, 1], [0.5, 2]]),
        ("0,1,2\n3,4,5\n", {}, [[0, 1, 2], [3, 4, 5]]),
        ("nan,-inf\n0.5,2\n", {}, [[np.nan, -np.inf], [0.5, 2]]),
    ],
)
def test_other_cells_or_an_option_settle_a_doubt(given, text, options, expected):
    np.testing.assert_array_equal(given(text, **options)[0], expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1,5\n2,25\n", {}, "line 1: '1,5' is ambiguous.*--decimal"),
        ("Level, dB\n1,5\n2,25\n", {}, "ambiguous.*--decimal"),
        ("a,b\n1,05\n2,25\n", {}, "ambiguous.*--decimal"),
        ("level\n1,5\n2\n2,25\n3,5\n", {}, "ambiguous.*--decimal"),
        ("a;b\n1,234;5\n", {}, r"line 2, column 1 \(a\): '1,234' is ambiguous.*1234.*1\.234"),
        ("1.234;5\n", {}, "ambiguous"),
        ("0,5;1\n1.234;5\n", {}, "line 2.*ambiguous"),
        ("0,5;1\n0.5;5\n", {}, "line 2.*does not fit this file's decimal comma"),
        ("0,1\n" + CLEAN[4:], {}, "line 1.*may number the columns"),
        ("0,1,2\n500,512,498\n501,512,498\n", {}, "line 1.*may number the columns"),
        ("1,2,3\n500,512,498\n501,512,498\n", {"columns": "2"}, "line 1.*may number"),
        ("Run 5\n0;1\n7;8\n", {}, "line 2.*may number the columns"),
        *[
            (text.replace("?", gap), {}, f"line {line}, column 1.*missing value")
            for gap in ("#NV", "#N/D", "#WERT!", "#¡VALOR!", "#\u041d/\u0414")
            for text, line in (("x\n?\n0.5\n", 2), ("0.5,1\n?,?\n0.5,1\n", 2), ("0.5\n?", 2))
        ],
        (CLEAN.replace("0.5", ""), {}, r"line 2, column 1 \(x\): '' is a missing value"),
        (
            CLEAN.replace("0.5,-1.25", "0.5 g,1 g"),
            {},
            "line 2.*'0.5 g' is no number.*--skip-rows 2",
        ),
        (CLEAN.replace("2\n", "2\0\n"), {}, "zero byte in line 3"),
        (CLEAN.replace("0.5,-1.25", "N/A,N/A"), {}, "line 2"),
        (CLEAN.replace("0.5,", ""), {}, "line 2"),
        (CLEAN.replace(",2", ","), {}, r"line 3, column 2 \(y\): '' is a missing value"),
        (CLEAN.replace(",2", ",1_0"), {}, "line 3.*no number"),
        (CLEAN.replace(",2", ",1e999"), {}, "line 3.*too large"),
        (CLEAN.replace(",2", ",2,5"), {}, "line 3.*expected 2 cells, got 3"),
        ("0.5,,1\n" * 300 + "0.5,1\n", {}, "line 301 is cut off"),
        (CLEAN + "0.2", {}, "line 5 is cut off"),
        (CLEAN + CLEAN, {}, "line 5.*'x' is no number"),
        (CLEAN + '1,"2\n3,4\n', {}, "unclosed quote"),
        (CLEAN.encode("utf-16")[:-1], {}, "cut off"),
        (STAMPED, {}, "column 1 holds '2024-01-01 10:0.'.*--columns 2,3"),
        (STAMPED + "Total,1235,4.875\n", {"columns": "xy"}, "line 5 starts with 'Total'"),
        ("month,x\nJan,1\nFeb,3\nTotal,4\n", {"columns": "x"}, "line 4 is labelled 'Total'"),
        ("y,m,x\n" + "1,Jan,1\n" * 300 + "1,SUM:,4\n", {"columns": "x"}, "line 302 is labelled"),
        *[
            (f"Sample rate,100\nGain,2\n{header}" + row * count, {"columns": "2"}, message)
            for count in (1, 2, 50)
            for header, row, message in (
                ("", "0.1,2.5\n", "line 1 starts with 'Sample rate'.*--skip-rows 2$"),
                ("time,y\n", "10:00,2.5\n", "line 1 starts with 'Sample rate'.*--skip-rows 3$"),
                ("month,y\n", "Jan,2.5\n", "line 3.*'y' is no number.*--skip-rows 3$"),
            )
        ],
        ("Gain,2\nmonth,y\nJan,2.5\n", {"columns": "y"}, "named 'y'.*--skip-rows"),
        ("Time (s) X\n0.5 1\n", {"columns": "X"}, "one name for each column. Give the column's"),
        ("t,x\nNaT,0.5\n1,0.5\n2,0.5\n3,0.5\n", {"columns": "x"}, "line 2 starts with 'NaT'"),
        ("Mar 31,N/A\n" + "Apr 1,0.5\n" * 9, {"columns": "2"}, "line 1.*missing value"),
        ("IMU,0.5\n" + "IMU,0.5,1\n" * 9, {"columns": "23"}, "line 1 is cut off"),
        (STAMPED, {"columns": "xz"}, "no column is named 'z'; its header has time, x, y"),
        (STAMPED, {"columns": ["2-4"]}, "from 1 to 3"),
        (CLEAN.replace("y", "x"), {"columns": "x"}, "names columns 1 and 2"),
        ("x,y\n", {}, "no rows of numbers"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_place(given, text, options, message):
    with pytest.raises(tw.BadInput, match=message):
        given(text, **options)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (CLEAN.replace("0.5", "NaN"), "1 of its values"),
        (CLEAN[:-2], "line 4 has no line end"),
        (CLEAN.replace("x", "Time (s)"), "--columns 2-"),
        (CLEAN.replace("x", ""), "--columns 2-"),
    ],
)
def test_a_likely_slip_draws_a_warning(given, capsys, text, warning):
    assert given(text)[0].shape == (3, 2) and warning in capsys.readouterr().err


@pytest.mark.parametrize("at", range(4))
@pytest.mark.parametrize(
    ("row", "gap"),
    [
        ("0.5,1", ","),
        ("0.5,1", '"",""'),
        ("0.5\t1", "\t"),
        ("0.5,1", "#YOK,#YOK"),
        ("0.5,1", "#a7,0.5"),
        ("0.5", '""'),
        ("0.5", "#####"),
    ],
)
def test_a_row_without_values_is_never_left_out_in_silence(given, capsys, row, gap, at):
    lines = [row] * 3
    lines.insert(at, gap)
    assert len(given("\n".join(lines) + "\n")[0]) == 3
    assert f"line {at + 1} ({gap.strip()!r}) and any like it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "options", "expected", "warning"),
    [
        ("x\n1\n\n2\n", {}, [1, 2], "line 3 ('') and any like it are left out"),
        ("x\n1\n2\n\n\n", {}, [1, 2], ""),
        ("x\n\n1\n", {}, [1], "line 2 ('') and any like it are left out"),
        ("x\nabout 7\n1\n", {}, [1], "line 2 ('about 7') is taken for a header"),
        ("x\n" + "OVERLOAD\n" * 3 + "1\n", {}, [1], "a header, as is all down to line 4"),
        ("x\nOL\n1\n", {}, [1], "line 2 ('OL') is taken for a header"),
        ("x\nOL\n1\n", {"skip_rows": 1}, [1], "line 2 ('OL') is taken for a header"),
        ("x,y\nV,V\nERR,ERR\n0.5,1\n", {}, [0.5], "line 3 ('ERR,ERR') is taken for a header"),
        ("x,y\nno signal\n0.5,1\n", {}, [0.5], "line 2 ('no signal') is taken for a header"),
        ("m,x\nJan,1\nFeb,3\nMean,2\n", {"columns": "x"}, [1, 3, 2], "line 4 ('Mean') is read as"),
        ("$0.55\n1\n", {}, [1], "line 1 ('$0.55') is taken for a header"),
        ("firm,x\nAcme,1\nBolt,3\n3M,2\n", {"columns": "x"}, [1, 3, 2], ""),
        ("Channel 1\n1\n", {}, [1], ""),
        ("x\n\uff0d\uff17\uff0e\uff15\n1\n", {}, [-7.5, 1], ""),
        ("920\t4\n2.762\t5\n", {}, [920, 2.762], "'2.762' is read with a decimal point"),
        ("0\n0.5\n", {}, [0, 0.5], "line 1 (0) may number the columns"),
        ('x,n\n1,a\n2,"b\n3,c\n4,5"\n6,d\n', {"columns": "x"}, [1, 2, 6], "lines 3 to 5"),
        ('"x" "y"\n"1" 0.5 7\n"4" 1.5 8\n', {"columns": "x"}, [0.5, 1.5], "taken for column 2"),
        ("x,y\nAnn,0.5,7\nBo,1.5,8\n", {"columns": "y"}, [7, 8], "taken for column 3"),
        ("x,y\n0.5,7,1\n1.5,8,1\n", {"columns": "x"}, [0.5, 1.5], "taken for column 1"),
    ],
)
def test_a_guess_about_rows_or_columns_is_told(given, capsys, text, options, expected, warning):
    assert given(text, **options)[0][:, 0].tolist() == expected
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_letters_long_after_the_first_lines_do_no_harm(given, encoding):
    text = "x,note\n" + "0.5,fine\n" * 9000 + "1.5,20 °C\n"
    assert given(text.encode(encoding), columns="x")[0][:, 0].tolist() == [0.5] * 9000 + [1.5]


def test_wav_on_a_live_pipe_is_not_held_back():
    reader, writer = os.pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        os.write(writer, sized(WAV, 0, 0)[:44] + b"\0\x40\0\xc0\0")
        blocks = inputs.open_input(f"/dev/fd/{reader}", inputs.Reading(), stack).content.blocks(99)
        assert next(blocks).tolist() == [[0.5, -0.5]]


def test_rows_on_a_live_pipe_are_not_held_back():
    reader, writer = os.pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        os.write(writer, b"0.5,1\n" * 32)
        blocks = inputs.open_input(f"/dev/fd/{reader}", inputs.Reading(), stack).content.blocks(99)
        assert len(next(blocks)) == 32
        os.write(writer, b"2,3\n4,")
        assert next(blocks).tolist() == [[2, 3]]
