"""Multi-scale descriptors for a stream of pictures."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from agem.concurrency import cpu_count
from agem.extraction import batches, hardware
from agem.extraction.openvino_body import Graph, OpenVinoBody, quantise
from agem.images.shapes import Preprocessing
from agem.model.network import Body, Network

Key = TypeVar("Key")


@dataclass(frozen=True)
class Runtime:
    device: str = "auto"
    precision: str = "auto"
    batch_size: int = 32
    compile: bool = False
    bulk: bool = False
    """Favour throughput over start-up time and latency."""


class Extractor:
    def __init__(self, network: Network, fit: Preprocessing, runtime: Runtime, quantised: Graph | None = None) -> None:
        """Takes the network over, and rewrites it for inference."""
        self.network, self.fit = network, fit
        self.device = torch.device("cpu") if quantised else hardware.choose_device(runtime.device)
        self.dtype = hardware.choose_dtype(runtime.precision, self.device)
        self._body: Callable[[Tensor], Sequence[Tensor]]
        on_cpu = self.device.type == "cpu"
        converts = on_cpu and runtime.bulk and not runtime.compile and self.dtype != torch.float16
        self._streams = cpu_count() if on_cpu and runtime.bulk else 1
        self.batch_size = 1 if on_cpu else runtime.batch_size
        if quantised or (converts and hardware.has_openvino()):
            network.freeze(torch.float32)
            self._body = OpenVinoBody(network, self.dtype, quantised, self._streams)
            self.description = f"cpu, OpenVINO, {'int8' if quantised else _name(self.dtype)}"
        else:
            network.freeze(self.dtype)
            body = Body(network.to(self.device))
            run = torch.compile(body, dynamic=True) if runtime.compile else body
            self._body = lambda stemmed: run(stemmed.to(self.dtype))
            self._streams = 1 if runtime.compile else self._streams
            self.description = (
                f"{'cpu' if on_cpu else torch.cuda.get_device_name(self.device)}, torch, {_name(self.dtype)}"
            )
            if not on_cpu and self.dtype == torch.float32:
                torch.backends.cudnn.allow_tf32 = False  # fp32 was asked for, and TF32 has 10 bits

    def embed(self, pictures: Iterable[tuple[Key, Image.Image]]) -> Iterator[tuple[Key, np.ndarray]]:
        """The unit descriptor of each loaded picture, with its key, in no fixed order."""
        arrays = ((key, np.asarray(picture)) for key, picture in pictures)
        grouped = batches.by_shape(arrays, self.batch_size)
        finished: Iterator[tuple[list[Key], Tensor]]
        if self.device.type == "cuda":
            finished = self._one_batch_ahead(grouped)
        elif self._streams > 1:
            finished = hardware.one_core_each(self._start, grouped, self._streams)
        else:
            finished = map(self._start, grouped)
        for keys, descriptors in finished:
            yield from zip(keys, descriptors.numpy().copy(), strict=True)

    def embed_all(self, pictures: Iterable[Image.Image]) -> np.ndarray:
        found = dict(self.embed(enumerate(pictures)))
        return np.stack([found[position] for position in range(len(found))])

    def _one_batch_ahead(self, grouped: Iterable[list[tuple[Key, np.ndarray]]]) -> Iterator[tuple[list[Key], Tensor]]:
        """A GPU works through one batch while the next is stacked and queued behind it."""
        running: deque[tuple[list[Key], Tensor, torch.cuda.Event]] = deque()

        def finish() -> tuple[list[Key], Tensor]:
            keys, descriptors, copied = running.popleft()
            copied.synchronize()
            return keys, descriptors

        for keys, descriptors in map(self._start, grouped):
            # A blocking copy later on would wait for the next batch as well.
            on_host = descriptors.to("cpu", non_blocking=True)
            running.append((keys, on_host, torch.cuda.current_stream(self.device).record_event()))
            if len(running) > 1:
                yield finish()
        while running:
            yield finish()

    def _start(self, batch: list[tuple[Key, np.ndarray]]) -> tuple[list[Key], Tensor]:
        arrays, parts = [pixels for _, pixels in batch], list[Tensor]()
        while arrays:
            size = min(self.batch_size, len(arrays))
            try:
                parts.append(self._describe(arrays[:size]))
                arrays = arrays[size:]
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.batch_size = size // 2
        return [key for key, _ in batch], torch.cat(parts)

    @torch.inference_mode()
    def _describe(self, arrays: list[np.ndarray]) -> Tensor:
        staged = torch.empty((len(arrays), *arrays[0].shape), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.stack(arrays, out=staged.numpy())
        pixels = staged.to(self.device, non_blocking=True).permute(0, 3, 1, 2).float()
        network = self.network
        return network.combine([network.pool(*self._body(network.stem(view))) for view in at_scales(pixels, self.fit)])


def at_scales(pixels: Tensor, fit: Preprocessing) -> Iterator[Tensor]:
    loaded = (pixels.shape[-1], pixels.shape[-2])
    for scale in fit.scales:
        width, height = fit.scaled(loaded, scale)
        if (width, height) == loaded:
            yield pixels
        elif fit.patch or min(loaded) * scale < 1:
            yield interpolate(pixels, (height, width), mode="bilinear", antialias=True)
        else:  # by factor, as the reference does: by size, the sampling grid would differ
            yield interpolate(pixels, scale_factor=scale, mode="bilinear")


def to_pixels(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture))[None].permute(0, 3, 1, 2).float()


@torch.no_grad()
def calibrate(network: Network, fit: Preprocessing, pictures: Iterable[Image.Image]) -> Graph:
    """An int8 body for this network, calibrated on each picture at one of the scales in turn."""
    frozen = copy.deepcopy(network)
    frozen.freeze(torch.float32)
    views = (list(at_scales(to_pixels(picture), fit))[at % len(fit.scales)] for at, picture in enumerate(pictures))
    return quantise(frozen, [frozen.stem(view) for view in views])


def _name(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
