"""The subprocess that `dpp.inference.onnx_cache` starts: python -m dpp.onnx_export MODEL OUTPUT"""

import sys
from pathlib import Path

from dpp.errors import DppError
from dpp.inference.onnx_cache import BAD_MODEL_STATUS, ConversionError
from dpp.onnx_export.converter import convert_model, save_graph
from dpp.registry import UnknownPluginError

try:
    save_graph(convert_model(Path(sys.argv[1])), Path(sys.argv[2]))
except (DppError, OSError) as error:
    print(error)
    # The parent may have registered the plug-in in its own process, and can then run it in PyTorch.
    sys.exit(1 if isinstance(error, ConversionError | UnknownPluginError | OSError) else BAD_MODEL_STATUS)
