"""Other ways to run a model. Each uses float32, and as many threads as torch does."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def compiled(model: nn.Module, device: str, inductor: bool) -> dict[str, Any]:
    torch.compiler.reset()
    found = {"eager": model, "npugraph": torch.compile(model, backend="npugraph")}
    if device == "cuda":
        found["cudagraphs"] = torch.compile(model, backend="cudagraphs")
    if inductor:
        found["Inductor"] = torch.compile(model)
    if inductor and device == "cuda":
        found["reduce-overhead"] = torch.compile(model, mode="reduce-overhead")
    return found


def scripted(model: nn.Module, example: Tensor) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frozen = torch.jit.freeze(torch.jit.trace(model, example, check_trace=False))
    if not example.is_cpu:
        return {"jit.freeze": frozen}
    static = torch._C._jit_to_static_module(frozen._c)  # type: ignore[attr-defined]
    return {"jit.freeze": frozen, "Static Runtime": static}


def frozen_aot_inductor(model: nn.Module, example: Tensor) -> Callable[[], Any]:
    """Called through its C++ runner, which saves the flattening of arguments."""
    from torch._inductor import aoti_compile_and_package, aoti_load_package, config

    with tempfile.TemporaryDirectory() as folder, config.patch(freezing=True):
        program = torch.export.export(model, (example,))
        loaded = aoti_load_package(
            aoti_compile_and_package(program, package_path=f"{folder}/m.pt2")
        )
    return lambda: loaded.loader.boxed_run([example])[0]


def to_onnx(model: nn.Module, *args: Tensor, **settings: Any) -> bytes:
    program: Any = torch.onnx.export(model, args, verbose=False, **settings)
    return bytes(program.model_proto.SerializeToString())


def onnx_session(onnx: bytes) -> Any:
    """With all graph optimizations."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads = torch.get_num_threads(), 1
    return onnxruntime.InferenceSession(onnx, settings)


def runtimes(model: nn.Module, example: Tensor) -> dict[str, Callable[[], Any]]:
    """From NumPy to NumPy."""
    os.environ["CI"] = "true"  # Turns off OpenVINO's telemetry.
    import openvino

    onnx, inputs = to_onnx(model, example, input_names=["x"]), {"x": example.numpy()}
    session, core = onnx_session(onnx), openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(onnx), "CPU", settings).create_infer_request()
    given = openvino.Tensor(inputs["x"], shared_memory=True)

    def infer() -> Any:
        request.set_input_tensor(given)
        request.infer()
        return request.get_output_tensor().data

    return {"ONNX Runtime": lambda: session.run(None, inputs)[0], "OpenVINO": infer}
