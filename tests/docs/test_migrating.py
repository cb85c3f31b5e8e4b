"""The table in docs/migrating.rst: each line's two sides give the same result."""

import doctest
import functools
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

from numcol.compat import ck, clblast

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.rst").read_text()


def read_table():
    """Each line's library, its call, and numcol's calls."""
    (table,) = re.findall(r"^\.\. list-table::\n((?:(?: .*)?\n)+)", PAGE, re.MULTILINE)
    for line in table.split("   * - ")[2:]:
        library, theirs, ours = (" ".join(cell.split()) for cell in line.split("\n     - "))
        yield library, theirs.strip("`"), re.findall("``(.+?)``", ours)


LINES = list(read_table())


def page_names():
    names = {}
    for example in doctest.DocTestParser().get_examples(PAGE):
        exec(example.source, names)
    return names


def arrays_in(names):
    return {name: value for name, value in names.items() if isinstance(value, np.ndarray)}


def pytorch_names(names):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.from_numpy(value) for name, value in arrays_in(names).items()}
    nt = importlib.import_module("numcol.compat.torch")
    return tensors | {"torch": torch, "F": torch.nn.functional, "nt": nt}


def monai_names(names):
    inferers, utils = (pytest.importorskip(f"monai.{name}") for name in ("inferers", "data.utils"))
    functions = inferers.sliding_window_inference, utils.compute_importance_map
    return pytorch_names(names) | {function.__name__: function for function in (*functions, names["model"])}


def onnx_names(names):
    helper, reference = pytest.importorskip("onnx.helper"), pytest.importorskip("onnx.reference")

    def run(operator, *inputs, **attributes):
        feeds = {f"input{index}": np.asarray(value) for index, value in enumerate(inputs)}
        node = helper.make_node(operator, list(feeds), ["output"], **attributes)
        return reference.ReferenceEvaluator(node).run(None, feeds)[0]

    return {operator: functools.partial(run, operator) for operator in ("Col2Im", "Conv", "ConvTranspose")}


def jax_names(names):
    jax = pytest.importorskip("jax")
    cpu = jax.devices("cpu")[0]  # a GPU would multiply in TF32
    return {name: jax.device_put(value, cpu) for name, value in arrays_in(names).items()} | {"lax": jax.lax}


# For each library that runs here, what its lines need beside the page's own names.
PEERS = {
    "PyTorch": pytorch_names,
    "MONAI": monai_names,
    "ONNX": onnx_names,
    "JAX": jax_names,
    "SciPy": lambda names: {name: pytest.importorskip(f"scipy.{name}") for name in ("ndimage", "signal")},
    "OpenCV": lambda names: {"cv2": pytest.importorskip("cv2"), "np": np},
    "scikit-learn": lambda names: vars(pytest.importorskip("sklearn.feature_extraction.image")),
    "scikit-image": lambda names: (
        vars(pytest.importorskip("skimage.util")) | {"filters": pytest.importorskip("skimage.filters")}
    ),
}


def taps(windows, stride, before):
    """Each 3x3 window's place, each of its taps that falls inside the 6x8 image, and the pixel there."""
    for i, j, p, q in np.ndindex(*windows, 3, 3):
        row, column = i * stride + p - before, j * stride + q - before
        if 0 <= row < 6 and 0 <= column < 8:
            yield i, j, p, q, row, column


def padded_by_one():
    return taps((6, 8), 1, 1)


def same_at_stride_two():
    """Each axis needs one unit of padding, which TensorFlow puts after."""
    return taps((3, 4), 2, 0)


def clblast_im2col(x, cols, **_):
    first = np.zeros((3, 3, 3, 6, 8))
    for i, j, p, q, row, column in padded_by_one():
        first[:, p, q, i, j] = x[0, :, row, column]
    return np.stack([first.reshape(27, 48), cols[1]])


def clblast_col2im(x, cols, **_):
    for i, j, p, q, row, column in padded_by_one():
        x[0, :, row, column] += cols[0].reshape(3, 3, 3, 6, 8)[:, p, q, i, j]
    return x


def clblast_convgemm(x, w, **_):
    result = np.zeros((2, 4, 6, 8))
    for i, j, p, q, row, column in padded_by_one():
        result[:, :, i, j] += x[:, :, row, column] @ w[:, :, 2 - p, 2 - q].T
    return result


def patches_of(image, windows, walk):
    result = np.zeros((2, *windows, 3, 3, 3))
    for i, j, p, q, row, column in walk:
        result[:, i, j, p, q] = image[:, row, column]
    return result.reshape(2, *windows, 27)


def ck_image_to_column(gnhwc, **_):
    return patches_of(gnhwc[0], (6, 8), padded_by_one()).reshape(1, 96, 27)


def ck_column_to_image(gnhwc, rows, **_):
    for i, j, p, q, row, column in padded_by_one():
        gnhwc[0, :, row, column] += rows.reshape(2, 6, 8, 3, 3, 3)[:, i, j, p, q]
    return gnhwc


def ck_conv(gnhwc, gkyxc, **_):
    return (ck_image_to_column(gnhwc) @ gkyxc.reshape(4, 27).T).reshape(1, 2, 6, 8, 4)


def ck_host_col2im(in_eb, **_):
    result = np.zeros((2, 3, 6, 8))
    for i, j, p, q, row, column in padded_by_one():
        result[:, :, row, column] += in_eb.reshape(3, 3, 3, 2, 6, 8)[:, p, q, :, i, j].T
    return result


def tf_extract_patches(nhwc, **_):
    return patches_of(nhwc, (3, 4), same_at_stride_two())


def tf_conv2d(nhwc, hwio, **_):
    return tf_extract_patches(nhwc) @ hwio.reshape(27, 4)


def tf_conv2d_transpose(small, hwio, **_):
    result = np.zeros((2, 6, 8, 3))
    for i, j, p, q, row, column in same_at_stride_two():
        result[:, row, column] += small[:, i, j] @ hwio[p, q].T
    return result


def matlab_columns(matrix, tops, lefts):
    blocks = [matrix[top : top + 2, left : left + 3] for left in lefts for top in tops]
    return np.column_stack([block.ravel(order="F") for block in blocks])


def matlab_sliding(A, **_):
    return matlab_columns(A, range(5), range(6))


def matlab_distinct(A, **_):
    return matlab_columns(np.pad(A, [(0, 0), (0, 1)]), range(0, 6, 2), range(0, 9, 3))


def matlab_col2im(B, **_):
    return np.block([[B[:, i + 2 * j].reshape(3, 2, order="F") for j in range(4)] for i in range(2)])


def matlab_conv2(A, K, **_):
    result = np.zeros((8, 10))
    for i, j, p, q in np.ndindex(*A.shape, *K.shape):
        result[i + p, j + q] += A[i, j] * K[p, q]
    return result


def patchify(A, **_):
    return np.array([[A[top : top + 2, left : left + 3] for left in (0, 2, 4)] for top in (0, 2, 4)])


def unpatchify(tiles, **_):
    return np.block([list(row) for row in tiles])


# For the other libraries, each call as the table spells it, and what it is defined to give.
GEOMETRY = "3, 6, 8, 3, 3, 1, 1, 1, 1, 1, 1"
DEFINITIONS = {
    f"Im2col<float>(kCrossCorrelation, {GEOMETRY}, x, 0, cols, 0, &queue)": clblast_im2col,
    f"Col2im<float>(kCrossCorrelation, {GEOMETRY}, cols, 0, x, 0, &queue)": clblast_col2im,
    f"Convgemm<float>(kConvolution, {GEOMETRY}, 4, 2, x, 0, w, 0, y, 0, &queue)": clblast_convgemm,
    "DeviceImageToColumnImpl": ck_image_to_column,
    "DeviceColumnToImageImpl": ck_column_to_image,
    "DeviceGroupedConvFwdMultipleABD": ck_conv,
    "host_col2im": ck_host_col2im,
    'tf.image.extract_patches(nhwc, [1, 3, 3, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME")': tf_extract_patches,
    'tf.nn.conv2d(nhwc, hwio, 2, "SAME")': tf_conv2d,
    'tf.nn.conv2d_transpose(small, hwio, [2, 6, 8, 3], 2, "SAME")': tf_conv2d_transpose,
    "im2col(A, [2 3], 'sliding')": matlab_sliding,
    "im2col(A, [2 3], 'distinct')": matlab_distinct,
    "col2im(B, [3 2], [6 8], 'distinct')": matlab_col2im,
    "conv2(A, K)": matlab_conv2,
    "patchify(A, (2, 3), step=2)": patchify,
    "unpatchify(tiles, (6, 8))": unpatchify,
}


def their_result(library, call):
    names = page_names()
    if library in PEERS:
        return eval(call, arrays_in(names) | PEERS[library](names))
    return DEFINITIONS[call](**arrays_in(names))


def our_result(library, call):
    """What the call returns, or else the one array that it changes."""
    names = page_names() | {"ck": ck, "clblast": clblast}
    result = eval(call, names | PEERS[library](names) if library in ("PyTorch", "MONAI") else names)
    if result is None:
        (result,) = [
            names[name] for name, old in arrays_in(page_names()).items() if (names[name] != old).any()
        ]
    return result


@pytest.mark.parametrize(
    ("library", "theirs", "ours"), LINES, ids=[re.split("[(<]", f"{line[0]} {line[1]}")[0] for line in LINES]
)
def test_both_sides_of_a_line_agree(library, theirs, ours):
    expected = np.asarray(their_result(library, theirs))
    expected = expected if expected.dtype == np.uint8 else expected.astype(np.float32)
    assert ours
    for call in ours:
        np.testing.assert_allclose(np.asarray(our_result(library, call)), expected, 1e-5, 1e-6, strict=True)


def test_every_peer_and_every_definition_has_its_line():
    assert {library for library, _, _ in LINES} >= set(PEERS)
    assert {theirs for library, theirs, _ in LINES if library not in PEERS} == set(DEFINITIONS)
