"""numcol inside PyTorch: operators, their derivatives and their batching. It imports PyTorch."""

import torch

from numcol.core import floors

floors.require(torch.__name__)
