"""Run microbatches through this rank's part of the model: in a plain loop, or in a pipeline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minitrain import rng, torch_private
from minitrain.data.batch import Batch, count_labels, padded, to_device
from minitrain.models.decoder import Output, Stage
from minitrain.models.passing import pack
from minitrain.nn import Routing
from minitrain.nn.predictions import HeadRequest
from minitrain.parallel import ShardedModel
from minitrain.parallel.anchors import Anchors
from minitrain.parallel.pipeline import Pipeline
from minitrain.parallel.wrap import wrap_forward
from minitrain.runtime.watchdog import Watchdog
from minitrain.training.batch import Microbatch
from minitrain.training.reducer import Reducer

Forward = Callable[[Microbatch, Stage, Tensor | None], Tensor]
"""Runs a stage on the hidden states of the one before. The last stage gives the loss."""


class Passes:
    def __init__(self, sharded: ShardedModel, reducer: Reducer, watch: Watchdog) -> None:
        self.model, self.mesh, self.dtype = sharded.model, sharded.mesh, sharded.dtype
        self.reducer, self.watch, self.stages = reducer, watch, reducer.stages
        self.compiles = "model" in sharded.compiled
        self.anchors = Anchors(self.model, self.mesh, self.compiles)
        self.anchors.set_trained(n for n, p in sharded.info.parameters.items() if p.requires_grad)
        self._pipeline = Pipeline(self.stages, self.mesh, self.dtype)
        self._warm: set[tuple] = set()
        self.is_running = False
        if self.compiles:
            norm = self.model.config.num_hidden_layers, self.model.model.norm
            for depth, part in (*self.model.blocks(), norm):
                if part is not None:
                    wrap_forward(part, self._as_in_training, depth)

    def run(
        self,
        microbatches: list[Microbatch],
        forward: Forward,
        head: HeadRequest,
        annotate: Callable[[list[Microbatch]], list[Microbatch]] = list,
    ) -> None:
        """Each microbatch forward and, unless gradients are off, backward."""
        self.is_running = True
        try:
            if len(self.stages) > 1:
                return self._run_pipeline(annotate(microbatches), forward, head)
            for microbatch in microbatches:
                loss = forward(annotate([microbatch])[0], self.stages[0], None)
                if torch.is_grad_enabled():
                    self.reducer.before_backward(self.stages[0], microbatch is microbatches[-1])
                    with self.watch.phase("backward"):
                        loss.backward()  # FSDP2 sums the gradients over data-parallel ranks
        finally:
            self.is_running = False

    def call_model(
        self, microbatch: Microbatch, stage: Stage, hidden: Tensor | None, head: HeadRequest
    ) -> Output:
        # Counted on the host, which would otherwise wait for a GPU.
        labels = self.model.sequence_shard.by_cp(microbatch.padded["labels"])
        head = replace(head, most_labels=count_labels({"labels": labels}))
        with self.watch.phase("forward"):
            batch, passed = to_device(microbatch.padded, self.mesh.device), None
            if hidden is not None:
                hidden, passed = self.model.passing.unpack(hidden, *self._edge(microbatch, stage))
            output = self.model(batch, stage, hidden, head, passed=passed)
        if not stage.last:
            return output._replace(hidden=pack(output.hidden, output.passed))
        if microbatch.places is None or not output.predictions:
            return output
        labels = padded(microbatch.real, len(microbatch.places))["labels"]
        where = to_device(Batch(places=microbatch.places, has_label=labels >= 0), self.mesh.device)
        return output._replace(predictions=output.predictions.at(**where))

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """For shapes that are not worth compiling, and for hooks that compiled code would skip."""
        compiles, self.compiles = self.compiles, False
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.compiles = compiles

    def _run_pipeline(
        self, microbatches: Sequence[Microbatch], forward: Forward, head: HeadRequest
    ) -> None:
        first, passing = microbatches[0], self.model.passing
        shapes = [passing.message_shape(*self._edge(first, stage)) for stage in self.stages]
        kind = shapes[0], torch.is_grad_enabled(), self.model.training, *sorted(first.padded)
        if self.compiles and self.mesh.dims.pp > 1 and kind not in self._warm:
            self._warm.add(kind)
            self._compile_all_stages(first, shapes, head)
        with self.watch.phase("pipeline"):
            self._pipeline.run(
                lambda stage, number, hidden: forward(microbatches[number], stage, hidden),
                self.reducer.before_backward,
                len(microbatches),
                shapes,
            )

    def _edge(self, microbatch: Microbatch, stage: Stage) -> tuple[int, tuple[int, ...], int]:
        """The layer at which a stage starts, its hidden states' shape, and the TP degree."""
        config, shard = self.model.config, self.model.sequence_shard
        sequences, tokens = microbatch.padded["input_ids"].shape
        start = 0 if stage.first else min(stage.layers, default=config.num_hidden_layers)
        return start, (sequences, tokens // (shard.cp * shard.tp), config.hidden_size), shard.tp

    def _compile_all_stages(self, microbatch: Microbatch, shapes: list, head: HeadRequest) -> None:
        """At once, where the schedule would have each rank wait for the one before."""
        device, is_training = self.mesh.device, torch.is_grad_enabled()
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with rng.seeding_torch(device), torch_private.compiling_backward_too():
            own = list(zip(self.stages, shapes))[self.mesh.rank("pp") :: self.mesh.dims.pp]
            for stage, shape in own:
                hidden = torch.randn(shape, dtype=self.dtype, device=device)
                hidden.requires_grad_(is_training)
                with self.anchors.recording(stage, None if stage.first else hidden) as entering:
                    self.call_model(microbatch, stage, entering, head)
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)

    def _as_in_training(self, depth: int, forward: Callable, *args: Any) -> Any:
        """Without gradients the compiler fuses, and so rounds, in another way. Run the training
        program instead, so that a score from outside a step can be compared with one inside."""
        if torch.is_grad_enabled() or not (self.compiles and self.is_running):
            return forward(*args)
        trains = depth >= self.anchors.first_trained
        inputs = [x.detach().requires_grad_(trains) if isinstance(x, Tensor) else x for x in args]
        with torch.enable_grad():
            output = forward(*inputs)
        if isinstance(output, Tensor):
            return output.detach()
        x, routing, *passed = output
        routing = routing and Routing(*map(Tensor.detach, routing))
        return x.detach(), routing, *map(Tensor.detach, passed)
