"""A network's body on OpenVINO, derived from the torch module: in float, or quantised to int8."""

import logging
import tempfile
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agem.concurrency import cpu_count
from agem.errors import UsageError
from agem.extraction.hardware import has_openvino
from agem.model.network import Body, Network

Graph = tuple[bytes, bytes]
"""A model in OpenVINO's format: its XML and its weights."""


class OpenVinoBody:
    """One stream to a core, fed by one thread each: no core ever waits for another."""

    def __init__(self, network: Network, dtype: torch.dtype, quantised: Graph | None, streams: int) -> None:
        openvino = _import()
        core = openvino.Core()
        model = core.read_model(*quantised) if quantised else _convert(network)
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": cpu_count(),
            "ENABLE_CPU_PINNING": False,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        self._compiled = core.compile_model(model, "CPU", settings)
        self._requests = threading.local()

    def __call__(self, stemmed: Tensor) -> tuple[Tensor, ...]:
        """The outputs are valid until this thread calls again."""
        if not hasattr(self._requests, "mine"):
            self._requests.mine = self._compiled.create_infer_request()
        outputs = self._requests.mine.infer([_laid_out(stemmed).numpy()], share_inputs=True, share_outputs=True)
        tensors = (torch.from_numpy(output) for output in outputs.to_tuple())
        return tuple(tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for tensor in tensors)


def quantise(network: Network, stemmed: Sequence[Tensor]) -> Graph:
    """Calibrate int8 on the body inputs of real photos."""
    openvino = _import()
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # NNCF imports it, and it warns
    import nncf
    import rich

    nncf.set_log_level(logging.ERROR)
    rich.reconfigure(quiet=True)  # NNCF draws its bars on the shared console, which is stdout
    samples = nncf.Dataset([_laid_out(tensor).numpy() for tensor in stemmed])
    kind = nncf.ModelType.TRANSFORMER if network.architecture.patch else None
    # Full 8-bit weights saturate on CPUs without VNNI, so a stored graph's descriptors would depend on the machine.
    portable = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    model = nncf.quantize(
        _convert(network), samples, subset_size=len(stemmed), model_type=kind, advanced_parameters=portable
    )
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder) / "body.xml"
        openvino.save_model(model, xml, compress_to_fp16=False)
        return xml.read_bytes(), xml.with_suffix(".bin").read_bytes()


class _ChannelsLast(Body):
    """Takes and gives images as torch lays them out in memory, which spares a copy each way."""

    def forward(self, stemmed: Tensor) -> tuple[Tensor, ...]:
        if stemmed.ndim != 4:
            return super().forward(stemmed)
        return tuple(output.permute(0, 2, 3, 1) for output in super().forward(stemmed.permute(0, 3, 1, 2)))


def _laid_out(stemmed: Tensor) -> Tensor:
    return (stemmed.permute(0, 2, 3, 1) if stemmed.ndim == 4 else stemmed).contiguous()


def _convert(network: Network) -> Any:
    side = 8 * (network.architecture.patch or 8)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        example = _laid_out(network.stem(torch.zeros(1, 3, side, side)))
        shape = [1, *[-1] * (example.ndim - 2), example.shape[-1]]
        return _import().convert_model(_ChannelsLast(network).eval(), example_input=example, input=[shape])


def _import() -> Any:
    if not has_openvino():
        raise UsageError("int8 needs OpenVINO: pip install openvino nncf")
    import openvino

    return openvino
