"""What a user would deploy instead: the plain network in the fastest runtime and precision."""

import copy
import logging
import sys
import warnings
from functools import partial
from importlib.util import find_spec

import torch
from torch._inductor import config as inductor_config

from benchmarks.timing import ON_GPU, graphed
from gcdm_fast.inference.runtimes.libraries.loading import load


class LastExit(torch.nn.Module):
    """Exported, this loses the earlier heads: the model as an ordinary classifier."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        features = (images,)
        for stage in self.model.stages:
            features, logits = stage(features)
        return logits


def onnx_program(model, example, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.onnx.export(model.eval(), (example,), dynamo=True, verbose=False, **options)


def compiled(model, example, dtype=torch.float32):
    """With its weights frozen, so that BatchNorm is folded; on a GPU, in a CUDA graph."""
    torch.compiler.reset()
    network = copy.deepcopy(model).to(dtype, memory_format=torch.channels_last)
    function = torch.compile(lambda images: network(images.to(dtype)), dynamic=False)
    # As an option of `compile`, it would come too late for the tracer.
    with inductor_config.patch(freezing=True):
        function(example)
    if not ON_GPU:
        return function
    static, logits = example.clone(), []
    replay = graphed(lambda: logits.append(function(static)))

    # The graph reads weights that `function` owns.
    def run(images, _=function):
        static.copy_(images)
        replay()
        return logits[-1]

    return run


class Deployed:
    """A network exported by torch, and quantised on `images` by each library's own tool.

    The files are made once, and stay in `folder`.
    """

    def __init__(self, network, images, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.plain, self.quantised = folder / "float32.onnx", folder / "int8.onnx"
        self.compressed = folder / "int8.xml"
        self.has_openvino = find_spec("openvino") is not None
        batches = [{"images": part.numpy()} for part in images.contiguous().split(1)]
        if not self.plain.exists():
            options = {"input_names": ["images"], "dynamic_shapes": ({0: "batch"},)}
            onnx_program(network, images[:2].contiguous(), **options).save(self.plain)
        if not self.quantised.exists():
            self._quantise(batches)
        if self.has_openvino and find_spec("nncf") and not self.compressed.exists():
            self._compress(
                batches, any(isinstance(m, torch.nn.LayerNorm) for m in network.modules())
            )

    def peers(self, batch, precisions, only=None):
        """By (precision, name). Each is compiled for this very batch size."""
        makers = {
            ("float32", "ONNX Runtime"): partial(self._onnx_runtime, self.plain),
            ("int8", "ONNX Runtime"): partial(self._onnx_runtime, self.quantised),
        }
        if self.has_openvino:
            narrow = self.compressed if self.compressed.exists() else self.quantised
            makers["float32", "OpenVINO"] = partial(self._openvino, self.plain, "f32")
            makers["int8", "OpenVINO"] = partial(self._openvino, narrow, "f32")
            if "BF16" in load("openvino").Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
                makers["bfloat16", "OpenVINO"] = partial(self._openvino, self.plain, "bf16")
        wanted = [key for key in makers if key[0] in precisions and key in (only or makers)]
        return {key: makers[key](batch) for key in wanted}

    def _quantise(self, batches):
        load("onnxruntime")
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            left = iter(batches)

            def get_next(self):
                return next(self.left, None)

        logging.disable(logging.WARNING)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            self.plain, self.quantised, Reader(), per_channel=True, activation_type=unsigned
        )
        logging.disable(logging.NOTSET)

    def _compress(self, batches, is_transformer):
        openvino = load("openvino")
        # It would report its use, through a package that the benchmarks do without.
        sys.modules["openvino_telemetry"] = None
        import nncf

        model = nncf.quantize(
            openvino.Core().read_model(self.plain),
            nncf.Dataset(batches),
            subset_size=len(batches),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        )
        openvino.save_model(model, self.compressed, compress_to_fp16=False)

    @staticmethod
    def _onnx_runtime(path, batch):
        onnxruntime = load("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_free_dimension_override_by_name("batch", batch)
        session = onnxruntime.InferenceSession(path, options)
        return lambda images: session.run(None, {"images": images.numpy()})[0]

    @staticmethod
    def _openvino(path, precision, batch):
        core = load("openvino").Core()
        model = core.read_model(path)
        model.reshape([batch, *(side.get_length() for side in model.input().partial_shape[1:])])
        settings = {
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": precision,
        }
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda images: request.infer(images.numpy(), share_inputs=True, share_outputs=True)[
            0
        ]
