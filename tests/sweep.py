"""Check an adapter on every causal model type that Transformers registers, and print the table for the docs.

python -m tests.sweep [--readout head] [--results FILE] [TYPE ...]
"""

import argparse
import json
import sys
import traceback
import warnings
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from relit_hf.backbone.batching import probe_cache_limit, probe_layer_skipping, probe_mask_limit
from relit_hf.backbone.layers import UnsupportedBackboneError
from tests.decoders import ADAPTER_SETTINGS, check_decoder, create_tiny_decoder


def check_model_type(model_type, readout):
    """The label of its row in the table, and any traceback."""
    try:
        decoder = create_tiny_decoder(model_type)
    except Exception:
        return "Not checked: the tiny model does not build or generate on its own", traceback.format_exc()
    try:
        backbone = check_decoder(decoder, readout).model.backbone
    except UnsupportedBackboneError as error:
        return f"Refused: {str(error).split(': ', 1)[1].rstrip('.')}", ""
    except Exception:
        return "FAILS", traceback.format_exc()
    fallbacks = {
        "no key-value cache": not probe_cache_limit(backbone),
        "no tree mask": not probe_mask_limit(backbone),
        "no feature cache": backbone.intervention_layers and not probe_layer_skipping(backbone),
        "no low-rank update": backbone.intervention_layers and not backbone.dimensions.linear_shapes,
    }
    return ", ".join(["Passes", *(name for name, applies in fallbacks.items() if applies)]), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {"relit"}))
    parser.add_argument("--readout", choices=ADAPTER_SETTINGS, default="injection")
    parser.add_argument("--results", type=Path, help="a JSON file to resume from; types that failed run again")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    for model_type in arguments.model_types:
        if results.get(model_type, "FAILS") != "FAILS":
            continue
        with redirect_stdout(sys.stderr):  # some models print
            results[model_type], details = check_model_type(model_type, arguments.readout)
        print(f"{model_type}: {results[model_type]} {details}", file=sys.stderr, flush=True)
        if arguments.results:
            arguments.results.write_text(json.dumps(results, indent=0))
    table = defaultdict(list)
    for model_type, label in sorted(results.items()):
        table[label].append(model_type)
    print("| Result | Types | Names |\n|---|---|---|")
    for label, names in sorted(table.items(), key=lambda row: (not row[0].startswith("Passes"), row[0])):
        print(f"| {label} | {len(names)} | {', '.join(names)} |")
    return "FAILS" in table


if __name__ == "__main__":
    sys.exit(main())
