"""What a GPU would launch for a function of windows."""

import numpy as np
import pytest

from numcol.cuda import simulator


def launches_of(function, shape, dtype, /, *arguments, gpu="9.0", **options):
    """Of `function(image, *arguments, **options)`. Nothing runs, so the arrays' pages are never touched."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMCOL_SIMULATE", gpu)
        patch.setattr(simulator.SimulatedGpu, "execute", lambda self, launch, at: found.append(launch))
        function(np.empty(shape, dtype), *arguments, backend="simulator", **options)
    return found
