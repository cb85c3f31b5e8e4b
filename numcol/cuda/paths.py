"""The GPU's fast paths, in order of preference. The simulator takes the same ones."""

from typing import Any

from numcol.core.tiles import first_suitable
from numcol.cuda.columns import col2im_boxes, col2im_gather, im2col_gather, im2col_tiles
from numcol.cuda.columns import paths as columns
from numcol.cuda.conv import direct
from numcol.cuda.conv import paths as conv
from numcol.cuda.conv.igemm import forward, weight_gradient

# A row raises `Unsuitable`, or makes a `Launch` of a plan for columns, or a `Schedule` of a convolution's.
PATHS: dict[str, list[Any]] = {
    "im2col": [columns.scattered_im2col, im2col_gather.launch, im2col_tiles.launch],
    "col2im": [columns.scattered_col2im, col2im_gather.launch, col2im_boxes.launch],
    "conv": [direct.conv, forward.conv],
    "conv_grad_weight": [direct.weight_gradient, weight_gradient.weight_gradient],
}
_GENERAL = {
    "im2col": columns.general_im2col,
    "col2im": columns.general_col2im,
    "conv": conv.general_conv,
    "conv_grad_weight": conv.general_weight_gradient,
}


def choose(name: str, *arguments: Any) -> Any:
    return first_suitable([*PATHS[name], _GENERAL[name]], *arguments)
