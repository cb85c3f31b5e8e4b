"""A convolution, perhaps with bias and ReLU, in ONNX Runtime, as it runs inside a network.

ONNX Runtime keeps a network's images in blocks of channels, and converts only at its two ends. So the
conversions that it puts round a lone layer are cut off here, and run outside the clock. Where the job
is one on channels-first arrays, they stay.
"""

import tempfile
from typing import Any

import numba
import numpy as np

from benchmarks.conv.inputs import Inputs
from benchmarks.conv.sections import Job

_SPIN_MICROSECONDS = 5000  # outlasts the gap between two runs, and ends before a rival's turn
_ERRORS_ONLY = 3


def _session(model: Any, optimised_file: str | None = None) -> Any:
    """Without `optimised_file`, the model is one that has been through the optimiser."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = numba.get_num_threads(), _ERRORS_ONLY
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    if optimised_file:
        options.optimized_model_filepath = optimised_file
    else:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _model(nodes: list[Any], constants: list[Any], opsets: Any, shape: Any = None) -> Any:
    from onnx import TensorProto, helper

    source = helper.make_tensor_value_info(nodes[0].input[0], TensorProto.FLOAT, shape)
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "layer", [source], [result], constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def _optimised(job: Job, inputs: Inputs) -> Any:
    import onnx
    from onnx import helper, numpy_helper

    layer, relu = job.layer, job.section.operation == "relu"
    geometry = {"strides": [layer.stride] * layer.rank, "pads": [layer.padding] * 2 * layer.rank}
    names = ["weight", "bias"] if relu else ["weight"]
    nodes = [helper.make_node("Conv", ["image", *names], ["sums"], group=layer.groups, **geometry)]
    if relu:
        nodes.append(helper.make_node("Relu", ["sums"], ["result"]))
    constants = [numpy_helper.from_array(getattr(inputs, name).numpy(), name) for name in names]
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/optimised.onnx"
        _session(_model(nodes, constants, [helper.make_opsetid("", 17)], layer.image_shape), file)
        return onnx.load(file)


class Layer:
    """A call runs the layer, and leaves its result for `unblocked`."""

    def __init__(self, job: Job, inputs: Inputs) -> None:
        model = _optimised(job, inputs)
        self._opsets, nodes = model.opset_import, list(model.graph.node)
        first, self._last = (
            [node for node in nodes if node.op_type == kind and job.section.channels_last]
            for kind in ("ReorderInput", "ReorderOutput")
        )
        core = [node for node in nodes if node not in first + self._last]
        self._image = self._converted(first, inputs.image.numpy())
        self._session = _session(_model(core, model.graph.initializer, self._opsets, self._image.shape))
        self._binding = self._session.io_binding()
        self._binding.bind_cpu_input(core[0].input[0], self._image)
        self._binding.bind_output(core[-1].output[0])

    def _converted(self, nodes: list[Any], array: np.ndarray) -> np.ndarray:
        if not nodes:
            return array
        return _session(_model(nodes, [], self._opsets)).run(None, {nodes[0].input[0]: array})[0]

    def __call__(self) -> "Layer":
        self._session.run_with_iobinding(self._binding)
        return self

    def unblocked(self) -> np.ndarray:
        return self._converted(self._last, self._binding.copy_outputs_to_cpu()[0])
