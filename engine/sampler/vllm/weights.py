"""Putting transformers' weights into a running vLLM model, a bucket at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from engine.model.pretrained import Pretrained
from engine.sampler.interface import Bucket
from framework.models.buckets import bucketed, layer_of


class WeightLoader:
    """Passes weights to vLLM, which fuses and repacks them, and so rebuilds a layer once all its parts have arrived."""

    def __init__(self, llm: Any, pretrained: Pretrained, dtype: torch.dtype) -> None:
        stored = pretrained.stored
        self._llm, self._dtype, self._is_loading = llm, dtype, False
        self._model = pretrained.skeleton(dtype)
        self._model._weight_conversions = getattr(stored, "_weight_conversions", None)
        in_files = stored.state_dict()
        self._buffers = {name: buffer for name, buffer in self._model.named_buffers() if name in in_files}
        # On the CPU a tied head has a packed copy of its own, which stays as it was unless it is sent by name.
        firsts = {parameter: name for name, parameter in stored.named_parameters()}
        (has_head,) = llm.apply_model(lambda model: any(n.endswith("lm_head") for n, _ in model.named_modules()))
        names = stored.named_parameters(remove_duplicate=False) if has_head else ()
        self._tied = {name: firsts[parameter] for name, parameter in names if name != firsts[parameter]}

    def buckets_of(self, pretrained: Pretrained) -> Iterator[Bucket]:
        weights = dict(pretrained.stored.named_parameters())
        for names in bucketed({name: weight.nbytes for name, weight in weights.items()}):
            yield [(name, weights[name].detach()) for name in names]

    def load(self, bucket: Bucket) -> None:
        from vllm.model_executor.model_loader import reload

        weights = {name: weight.to(self._dtype) for name, weight in bucket}
        layers = set(map(layer_of, weights))
        weights |= {name: weights[first] for name, first in self._tied.items() if first in weights}
        weights |= {name: buffer for name, buffer in self._buffers.items() if layer_of(name) in layers}
        if not self._is_loading:
            self._apply(getattr(reload, "start_reload", reload.initialize_layerwise_reload))  # new in 0.34
            self._is_loading = True
        as_in_files = revert_weight_conversion(self._model, weights)
        self._apply(lambda model: model.load_weights(iter(as_in_files.items())))

    def finish(self) -> None:
        from vllm.model_executor.model_loader import reload

        config = self._llm.llm_engine.vllm_config
        if hasattr(reload, "finish_reload"):
            self._apply(lambda model: reload.finish_reload(model, config.model_config, config.device_config.device))
        else:
            self._apply(lambda model: reload.finalize_layerwise_reload(model, config.model_config))
        self._is_loading = False

    def _apply(self, function: Callable[[Any], object]) -> None:
        from vllm.config import set_current_vllm_config

        with torch.no_grad(), set_current_vllm_config(self._llm.llm_engine.vllm_config):
            self._llm.apply_model(function)
