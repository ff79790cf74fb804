"""Run a file from `dpp export` with only onnxruntime, NumPy and Pillow: run_onnx.py MODEL.onnx IMAGE"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
spec = json.loads(session.get_modelmeta().custom_metadata_map["dpp"])
image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")

preprocessing = spec["preprocessing"]
scale = min(preprocessing["short_side"] / min(image.size), preprocessing["long_side"] / max(image.size))
size = [max(1, int(side * scale + 0.5)) for side in image.size]
if preprocessing["resize"] == "stretch":  # D-FINE and RT-DETR
    size = [preprocessing["long_side"], preprocessing["short_side"]]
resized = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=preprocessing["reducing_gap"])

# A budget of 0 lets the selector decide; 0.4 caps the head at 40% of its dense cost.
boxes, scores = session.run(
    ["boxes", "scores"], {"images": np.asarray(resized)[None], "budget": np.array(0.0)}
)

for proposal in np.argsort(-scores[0].max(1)):
    label = scores[0, proposal].argmax()
    if (score := float(scores[0, proposal, label])) >= spec.get("threshold", 0.5):
        box = boxes[0, proposal].clip(0, 1) * (image.size * 2)
        print(json.dumps({"name": spec["classes"][label]["name"], "score": score, "box": box.tolist()}))
