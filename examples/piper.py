"""A piper voice starts to speak before its decoder has been through the whole sentence.

pip install ".[onnx]" onnxruntime huggingface_hub
python examples/piper.py [OUTPUT.wav]
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
from huggingface_hub import hf_hub_download

import tickwise as tw

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LATENTS, CHUNK = "/Mul_7_output_0", 8  # the cut that tickwise suggests for the whole file
# "The night train left the station, and the rain followed it all the way to the coast."
PHONEMES = "ðə nˈaɪt tɹˈeɪn lˈɛft ðə stˈeɪʃən, ænd ðə ɹˈeɪn fˈɑːloʊd ɪt ˈɔːl ðə wˈeɪ tə ðə kˈoʊst."  # noqa: RUF001

path = hf_hub_download("rhasspy/piper-voices", VOICE)
config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")).read_bytes())
parts = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(onnx.load(path)))


def offline(inputs: list[str], outputs: list[str]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = parts.extract_model(inputs, outputs).SerializeToString()
    return onnxruntime.InferenceSession(model, options)


# The first half of the voice needs the whole sentence, so it stays offline.
ids = [config["phoneme_id_map"][symbol][0] for symbol in f"^_{'_'.join(PHONEMES)}_$"]
scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
text = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32(scales)}
(latents,) = offline(list(text), [LATENTS]).run(None, text)

stream = tw.compile(path, latents, inputs=[LATENTS], chunk=CHUNK).stream()
start, blocks, ready = time.perf_counter(), [], []
for at in range(0, latents.shape[-1], CHUNK):
    blocks.append(stream.push(latents[..., at : at + CHUNK]))
    if blocks[-1].size:
        ready.append(time.perf_counter() - start)
audio = np.concatenate([*blocks, stream.flush()], -1)

decoder = offline([LATENTS], ["output"])
start = time.perf_counter()
(expected,) = decoder.run(None, {LATENTS: latents})
whole = time.perf_counter() - start

rate, error = config["audio"]["sample_rate"], np.abs(audio - expected).max() / abs(expected).max()
soundfile.write(sys.argv[1] if sys.argv[1:] else "piper.wav", audio.ravel(), rate)
print(f"{audio.size / rate:.1f} s of speech, {error:.0e} from ONNX Runtime's offline run")
print(f"the decoder's first audio: {1e3 * ready[0]:.0f} ms streamed, {1e3 * whole:.0f} ms offline")
assert error < 1e-4
