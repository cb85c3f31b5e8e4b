"""Small groups go to the tensor cores in bundles: as one group, with zero weights between members."""

from numcol.cuda.conv.records import LINE, SIMT, Multiplying
from numcol.cuda.runtime.launch import CHUNK
from numcol.ops.conv.plan import ConvPlan, View

_MOST_FILTERS = 64  # in a bundle: up to here, loading the image takes longer than multiplying


def _continues(view: View) -> bool:
    """Whether each group's channels go on where the last one's end."""
    return view.shape[2] == 1 or view.strides[1] == view.shape[2] * view.strides[2]


def size(plan: ConvPlan, shape: Multiplying) -> int:
    """The groups in a bundle, which fill a line with their channels if they can."""
    groups, filters, channels = plan.weight.shape[:3]
    if (
        shape.tier == SIMT
        or shape.split
        or channels < 2
        or not all(map(_continues, (plan.image, plan.result, *plan.operands)))
    ):
        return 1
    most = min(LINE // (channels * shape.factors[0].itemsize), _MOST_FILTERS // filters)
    fitting = (count for count in range(most, 1, -1) if groups % count == 0)
    # Staging would pad the bundle's channels, and packing each member's.
    return next((count for count in fitting if count * channels * shape.factors[0].itemsize % CHUNK == 0), 1)


def bundled(view: View, bundle: int) -> View:
    """An image, a result or an operand."""
    if bundle == 1:
        return view
    (batch, groups, channels, *sizes), (step, group_step, channel_step, *steps) = view.shape, view.strides
    strides = (
        step,
        group_step * bundle * (groups > bundle),
        channel_step if channels > 1 else group_step,
        *steps,
    )
    return view._replace(shape=(batch, groups // bundle, channels * bundle, *sizes), strides=strides)
