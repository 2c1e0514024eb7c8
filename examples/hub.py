"""Gets a pipeline through torch.hub. The package need not be installed: the first call then builds it."""

from pathlib import Path

import torch

checkout = str(Path(__file__).resolve().parent.parent)
process_on = "cuda" if torch.cuda.is_available() else "cpu"
for batch in torch.hub.load(checkout, "poc_pipeline", source="local", process_on=process_on):
    print(batch.tolist())
