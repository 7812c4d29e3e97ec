"""The forward pass with Triton kernels. A step with no prefill replays a CUDA graph."""

import gc
from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from backends.engine.model.gpu.attention import PagedAttention
from backends.engine.model.gpu.batch import Batch, BatchLayout
from backends.engine.model.gpu.products import Norm, add_projection, project, project_gated
from backends.engine.model.transformer import Projection, Transformer, last_rows, take_layers
from backends.engine.scheduler import Chunk

# A step is padded to the next of these numbers of tokens.
_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 513, 32))
_MAX_GRAPH_LAYOUT = 1 << 20


class KernelTransformer(Transformer):
    def __init__(self, model: Any, block_tokens: int) -> None:
        super().__init__(model, block_tokens)
        self._layers = list(take_layers(model))
        self._norm = Norm(model.model.norm.weight.data, self._epsilon)
        self._head = Projection(model.lm_head.weight.data)
        self._attention = PagedAttention(
            model.config.num_attention_heads, self.cache, self._frequencies, self._rotary_scale
        )
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    @torch.inference_mode()
    def allocate(self, num_blocks: int, max_rows: int) -> None:
        """Also captures the graphs. They share one input, one output and one pool of memory."""
        super().allocate(num_blocks, max_rows)
        sizes = _GRAPH_SIZES[: bisect_left(_GRAPH_SIZES, max_rows) + 1]
        self._graph_layout = self.cache.new_zeros(_MAX_GRAPH_LAYOUT, dtype=torch.int32)
        self._graph_logits = self.cache.new_empty(sizes[-1], len(self.embedding))
        gc.collect()  # freeing an earlier model's graph during a capture would spoil it
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):  # so that the smaller ones reuse the largest one's memory
            layout = self._layout([])
            self._upload_for_graph(layout, size)
            batch = layout.unpack(self._graph_layout)
            self._forward(batch)  # compiles the kernels
            self._graphs[size] = graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graph_logits[:size] = self._forward(batch)

    def logits(self, chunks: list[Chunk], num_rows: list[int]) -> Tensor:
        layout, rows = self._layout(chunks), last_rows(chunks, num_rows)
        size = min((size for size in self._graphs if size >= layout.num_tokens), default=0)
        if size and not layout.has_prefill and self._upload_for_graph(layout, size):
            self._graphs[size].replay()
            logits: Tensor = self._graph_logits[: layout.num_tokens]
            return logits if len(rows) == len(logits) else logits[rows]
        device = self.cache.device
        batch = layout.unpack(layout.packed().to(device, non_blocking=True))
        return self._forward(batch, torch.tensor(rows, dtype=torch.int32, device=device))

    def _layout(self, chunks: list[Chunk]) -> BatchLayout:
        return BatchLayout(chunks, self.cache.shape[2], self._attention.tile_tokens)

    def _upload_for_graph(self, layout: BatchLayout, size: int) -> bool:
        """Copies the layout into the graphs' input, or returns False if it does not fit."""
        layout.pad(size)
        packed = layout.packed()
        if fits := len(packed) <= _MAX_GRAPH_LAYOUT:
            self._graph_layout[: len(packed)].copy_(packed, non_blocking=True)
        return fits

    def _forward(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """The logits that follow `rows`, or every token."""
        hidden, epsilon = self.embedding.index_select(0, batch.tokens), self._epsilon
        for layer, cache in zip(self._layers, self.cache, strict=True):
            heads = project(hidden, Norm(layer.attention_norm, epsilon), layer.query_key_value)
            self._attention.store(heads, cache, batch, layer.head_norms, epsilon)
            attended = self._attention.attend(heads, cache, batch)
            if rows is not None and layer is self._layers[-1]:  # the others have no further use
                if not len(rows):
                    return hidden.new_empty(0, len(self.embedding))
                hidden, attended = hidden.index_select(0, rows), attended.index_select(0, rows)
            add_projection(hidden, attended, layer.output)
            gated = project_gated(hidden, Norm(layer.mlp_norm, epsilon), layer.gate_and_up)
            add_projection(hidden, gated, layer.down)
        return project(hidden, self._norm, self._head)
