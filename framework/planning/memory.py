"""The memory model: what one device holds at the peak of each phase. docs/memory.md has the method."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from framework.sampling import LOGIT_COPIES, PREFILL_TOKENS, Backend, CacheSize
from framework.settings.schema import Settings

GIB = 2**30
WORKER_BYTES = GIB // 2  # a worker's host memory for Python and its libraries
BLOCK_SCORES = 2**26  # the most scores that exist at a time, in attention that has no fused kernel
_VLLM_BLOCK_TOKENS = 128  # the largest of its devices' defaults
MOST_SEQUENCES = 1024  # the most that a sampler decodes at a time
# Besides a sequence's own blocks, there is one for the rows that pad a batch, and one from which it copies a prefix.
SPARE_BLOCKS = 2
_BYTES_PER_SCORE = 20  # in a decoding step, over all its copies
KINDS = ("weights", "gradients", "optimizer", "activations", "sampler", "kv_cache", "runtime")

Bytes = Counter[str]  # by kind


def driver_bytes(settings: Settings) -> int:
    """Return the host memory of the driver, Ray and the reward processes, as measured with small data."""
    with_ray = GIB * (settings.cluster.launcher == "ray")
    return with_ray + len(settings.reward.terms) * settings.algorithm.is_online * settings.reward.processes * GIB // 16


@dataclass(frozen=True)
class Footprint:
    """What a model's config tells of its memory, in one compute dtype. Sizes without a unit count parameters."""

    parameters: int
    trained: int  # all parameters or an adapter's, if the model is trained
    layers: int
    largest_layer: int
    outside_layers: int  # embeddings and the head
    width: int
    vocabulary: int  # 0 without a language-model head
    is_stored_in_bf16: bool
    saved_bytes_per_token: int  # the activations that all layers save for backward
    is_guess: bool  # whether that figure is a guess, because the model did not run without data
    cached_bytes_per_token: int  # keys and values
    heads: int
    cached_heads: int
    scores_per_pair: int  # scores per query-key pair, over all heads and layers that the plain path computes eagerly
    is_packed: bool
    has_chunked_head: bool
    plain_tokens: float  # the longest sequence that meets no window or soft cap
    only_exported: int = 0  # the towers of a multimodal model whose text model is loaded alone


@dataclass(frozen=True)
class Hardware:
    """A device of a pool."""

    memory_bytes: int
    host_bytes: int | None  # this worker's share of host memory, if it is known
    is_host: bool
    ranks: int
    shards: int
    itemsize: int  # of the compute dtype
    micro_batch_tokens: int
    head_chunk_logits: int
    copies_prompt_keys: bool = True  # whether training copies a prompt's keys for each response
    decodes_in_fp32: bool = False
    packs_weights: bool = False  # whether the sampler keeps a packed copy of the weights
    attention_padding: float = 0.0  # as a share of the tokens
    cache_block_tokens: int = 256  # the native sampler's block size

    @property
    def runtime_bytes(self) -> int:
        """Return the fixed overhead.

        On an accelerator, it is assumed for the driver's context and collectives' buffers.
        """
        return WORKER_BYTES if self.is_host else GIB


@dataclass(frozen=True)
class Work:
    """One rank's share of a pass over a batch, with every text at its length limit."""

    groups: float
    group_size: int
    prompt_tokens: int
    response_tokens: int
    whole_groups: bool = False
    times_per_step: int = 1

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens

    @property
    def sequences(self) -> int:
        return max(round(self.groups * self.group_size), 1)

    def tokens(self, is_packed: bool) -> int:
        prompts = -(-self.sequences // self.group_size) if is_packed else self.sequences
        return prompts * self.prompt_tokens + self.sequences * self.response_tokens

    @property
    def smallest_micro_batch(self) -> int:
        return self.sequence_tokens * (self.group_size if self.whole_groups else 1)


@dataclass(frozen=True)
class MicroBatchPlan:
    """How a role computes. It changes memory and speed, not the result."""

    budget_tokens: int
    checkpointing: bool = False


@dataclass(frozen=True)
class ModelMemory:
    """The memory of the actor, the critic, the reference or the reward model on one device."""

    model: Footprint
    hardware: Hardware
    work: Work
    trains: bool

    @property
    def trained(self) -> int:
        return self.model.trained if self.trains else 0

    @property
    def saved_bytes(self) -> int:
        return 12 * self.trained // self.hardware.shards

    @property
    def gradient_bytes(self) -> int:
        return 4 * self.trained // self.hardware.shards

    def idle(self) -> Bytes:
        model, shards = self.model, self.hardware.shards
        frozen = (model.parameters - self.trained) * (2 if model.is_stored_in_bf16 else self.hardware.itemsize)
        return Counter(weights=(4 * self.trained + frozen) // shards, optimizer=8 * self.trained // shards)

    def pass_tokens(self, choice: MicroBatchPlan) -> int:
        return min(max(choice.budget_tokens, self.work.smallest_micro_batch), self.work.tokens(self.model.is_packed))

    def busy(self, choice: MicroBatchPlan) -> Bytes:
        """Return the memory beyond `idle` during an update or, for a frozen model, during a forward pass."""
        model, itemsize, shards = self.model, self.hardware.itemsize, self.hardware.shards
        tokens = self.pass_tokens(choice)
        stays_whole = shards == 1 and self.trained == model.parameters
        gathered = itemsize * (model.parameters if stays_whole else model.outside_layers + 2 * model.largest_layer)
        saved, head = self._saved(tokens), self._head(tokens)
        layer, passing = saved // model.layers, max(head, self._attention_block(tokens))
        if not self.trains:
            return Counter(weights=gathered, activations=layer + passing)
        if choice.checkpointing:
            saved = tokens * model.layers * model.width * itemsize + layer
        gradients = self.gradient_bytes
        outside = model.outside_layers if self.trained == model.parameters else 0
        earlier = gradients if tokens < self.work.tokens(model.is_packed) else 0
        # Backward begins with the head's gradient. As it ends, that of the embeddings is reduced in fp32.
        begins = Counter(activations=saved + layer + passing, gradients=earlier + itemsize * outside * bool(head))
        ends = Counter(gradients=gradients + (4 + itemsize) * outside)
        return Counter(weights=gathered) + max(begins, ends, key=Counter.total)

    def _saved(self, tokens: int) -> int:
        model, work, hardware = self.model, self.work, self.hardware
        state = model.width * hardware.itemsize  # the hidden state that the head saves for each token
        if not model.is_packed:
            return tokens * (model.saved_bytes_per_token + state + 10 * model.scores_per_pair * work.sequence_tokens)
        copied = 0.0
        if (hardware.copies_prompt_keys or work.sequence_tokens > model.plain_tokens) and tokens > work.sequence_tokens:
            group_tokens = work.prompt_tokens + work.group_size * work.response_tokens
            copied = model.cached_bytes_per_token * work.group_size * work.sequence_tokens / group_tokens
        padding = hardware.attention_padding * (2 * model.layers * state + max(copied, model.cached_bytes_per_token))
        return int(tokens * (model.saved_bytes_per_token + state + copied + padding))

    def _attention_block(self, tokens: int) -> int:
        """Return the bytes of one block of queries' scores, which exist beyond a sliding window and with a soft cap."""
        length = self.work.sequence_tokens
        is_in_blocks = self.model.is_packed and length > self.model.plain_tokens
        return 16 * min(BLOCK_SCORES, self.model.heads * tokens * length) * is_in_blocks

    def _head(self, tokens: int) -> int:
        logits = tokens * self.model.vocabulary
        return 12 * min(logits, self.hardware.head_chunk_logits) if self.model.has_chunked_head else 24 * logits


@dataclass(frozen=True)
class SamplerMemory:
    """A sampler's memory on one device. Its sequences share one cache, and each takes what its length needs."""

    model: Footprint
    hardware: Hardware
    work: Work  # one replica's share
    backend: Backend

    @property
    def is_vllm(self) -> bool:
        return self.backend.name == "vllm"

    @property
    def has_blocks(self) -> bool:
        """Return whether the cache is in blocks.

        The plain path decodes a group at a time, with the model's own cache.
        """
        return self.is_vllm or self.model.is_packed

    @property
    def _block_tokens(self) -> int:
        return _VLLM_BLOCK_TOKENS if self.is_vllm else self.hardware.cache_block_tokens if self.has_blocks else 1

    @property
    def _logit_bytes(self) -> int:
        return LOGIT_COPIES * 4 * self.model.vocabulary

    @property
    def _token_bytes(self) -> int:
        """Return a token's cache bytes on one rank.

        Ranks divide the key heads, and replicate them if there are too few.
        """
        if self.hardware.decodes_in_fp32 and self.model.is_packed and not self.is_vllm:
            return 4 * self.model.cached_bytes_per_token // self.hardware.itemsize
        return self.model.cached_bytes_per_token // min(self.backend.tensor_parallel_size, self.model.cached_heads)

    @property
    def sequence_tokens(self) -> int:
        """Return a sequence's length limit, rounded up to whole blocks."""
        return self.work.sequence_tokens + -self.work.sequence_tokens % self._block_tokens

    @property
    def sequence_bytes(self) -> int:
        """Return the memory of a sequence at its length limit, if it shares no prefix."""
        return self.sequence_tokens * self._token_bytes + self._logit_bytes

    @property
    def weight_bytes(self) -> int:
        return self.model.parameters * self.hardware.itemsize // self.backend.tensor_parallel_size

    def most_sequences(self, cache_bytes: int) -> int:
        """Return how many sequences may run at a time.

        Most are shorter than their limit, so more may run than would fit at it. The logits of those further ones may
        take a quarter of the cache, and have to leave room for one sequence at its limit.
        """
        if not self.has_blocks:
            return self.work.group_size
        logit_bytes = min(cache_bytes // 4, cache_bytes - self.sequence_tokens * self._token_bytes)
        short = min(self.work.sequences, logit_bytes // self._logit_bytes)
        return min(max(short, cache_bytes // self.sequence_bytes, 1), MOST_SEQUENCES)

    def cache_tokens(self, cache_bytes: int) -> int:
        return max(cache_bytes - self.most_sequences(cache_bytes) * self._logit_bytes, 0) // max(self._token_bytes, 1)

    def cache_size(self, cache_bytes: int) -> CacheSize:
        return CacheSize(
            total_bytes=cache_bytes,
            kv_bytes=(self.cache_tokens(cache_bytes) + SPARE_BLOCKS * self._block_tokens) * self._token_bytes,
            sequences=self.most_sequences(cache_bytes),
            sequence_tokens=self.work.sequence_tokens,
        )

    def idle(self, cache_bytes: int) -> Bytes:
        """Return the sampler's memory while it rests. vLLM keeps its cache, unless it sleeps."""
        if self.backend.sleeps:
            return Counter()
        return Counter(sampler=self.weight_bytes, kv_cache=cache_bytes * self.is_vllm)

    def loading(self) -> Bytes:
        return Counter(sampler=self.weight_bytes * self.backend.sleeps)

    def busy(self, cache_bytes: int) -> Bytes:
        """Return the memory beyond `idle` during sampling."""
        model, work, sequences = self.model, self.work, self.most_sequences(cache_bytes)
        per_token = model.saved_bytes_per_token // model.layers
        if not self.has_blocks:
            prefill = work.prompt_tokens * (per_token + model.cached_bytes_per_token)
            return Counter(kv_cache=sequences * self.sequence_bytes, activations=prefill)
        prefill = min(-(-sequences // work.group_size) * work.prompt_tokens, PREFILL_TOKENS) * per_token
        if self.is_vllm:
            return self.loading() + Counter(kv_cache=cache_bytes * self.backend.sleeps, activations=prefill)
        scores = _BYTES_PER_SCORE * sequences * model.heads * self.sequence_tokens  # without flash attention
        packed = self.weight_bytes * self.hardware.packs_weights
        return Counter(sampler=packed, kv_cache=cache_bytes, activations=max(prefill, scores))


@dataclass(frozen=True)
class Phase:
    name: str
    held: Mapping[str, Bytes]  # by role

    @property
    def total(self) -> int:
        return sum(part.total() for part in self.held.values())
