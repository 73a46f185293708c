"""An ordinary program. It knows nothing of firstbad."""

import torch
from my_model import build

model, args = build()
print(torch.compile(model)(*args).shape)
