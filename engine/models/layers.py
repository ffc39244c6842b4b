"""The sublayers that model families are built from."""

from typing import Any, NamedTuple, Protocol

from ntbench.engine.backends.base import AttentionConfig, ExpertsConfig, RopeStyle
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.ops import ExpertStacks, Fused, Ops, RmsNorm


class Take(Protocol):
    def __call__(self, name: str, rows: int, columns: int, experts: int = 0, /) -> Tensor:
        """The layer's tensor with this name, such as "attn_q.weight". A stack's experts each have `rows`."""


class Module(Protocol):
    """A sublayer's tensors and its arithmetic."""

    norm: RmsNorm
    cache_config: AttentionConfig | None  # of the KV cache that it needs
    matmuls: tuple[Fused, ...]  # in the order in which `forward` runs them, which is the order of streaming
    vectors: tuple[Fused, ...]  # beside the norm
    experts: ExpertStacks | None = None  # read only where the router asks, so they are not in `matmuls`

    def forward(self, ops: Ops, x: Any, cache: Any) -> None:
        """Add the sublayer's output to the residual stream `x`."""


class Attention(Module):
    """Grouped-query attention with RoPE."""

    def __init__(
        self,
        config: ModelConfig,
        take: Take,
        rope_style: RopeStyle,
        *,
        qkv_bias: bool = False,
        qk_norm: bool = False,
    ) -> None:
        self.cache_config = own = AttentionConfig(
            config.heads,
            config.kv_heads,
            config.head_size,
            rope_style,
            config.inv_freq,
            config.norm_epsilon,
            config.attention_scale,
        )
        widths = {"attn_q": own.query_width, "attn_k": own.kv_width, "attn_v": own.kv_width}
        biased = widths if qkv_bias or config.qkv_biases else {}
        self.norm = RmsNorm(take("attn_norm.weight", 1, config.hidden), config.stream_epsilon)
        self.qkv = tuple(take(f"{name}.weight", rows, config.hidden) for name, rows in widths.items())
        self.qkv_bias = tuple(take(f"{name}.bias", 1, width) for name, width in biased.items())
        self.qk_norms = tuple(take(f"attn_{x}_norm.weight", 1, config.head_size) for x in "qk" if qk_norm)
        self.output = take("attn_output.weight", config.hidden, own.query_width)
        self.output_bias = take("attn_output.bias", 1, config.hidden) if config.output_bias else None
        self.matmuls = (self.qkv, (self.output,))
        singles = ((tensor,) for tensor in (*self.qk_norms, self.output_bias) if tensor)
        self.vectors = tuple(filter(None, (self.qkv_bias, *singles)))

    def forward(self, ops: Ops, x: Any, cache: Any) -> None:
        qkv = ops.linear(ops.rms_norm(x, self.norm), *self.qkv)
        attended = ops.attention(qkv, cache, self.qkv_bias, self.qk_norms)
        ops.add_linear(x, attended, self.output, self.output_bias)


class FeedForward(Module):
    """A SwiGLU MLP."""

    def __init__(self, config: ModelConfig, take: Take) -> None:
        self.norm = RmsNorm(take("ffn_norm.weight", 1, config.hidden), config.stream_epsilon)
        self.gate = take("ffn_gate.weight", config.feed_forward, config.hidden)
        self.up = take("ffn_up.weight", config.feed_forward, config.hidden)
        self.down = take("ffn_down.weight", config.hidden, config.feed_forward)
        self.cache_config, self.vectors = None, ()
        self.matmuls = ((self.gate, self.up), (self.down,))

    def forward(self, ops: Ops, x: Any, cache: Any) -> None:
        gate_up = ops.linear(ops.rms_norm(x, self.norm), self.gate, self.up)
        ops.add_linear(x, ops.swiglu(gate_up), self.down)


class MixtureOfExperts(Module):
    """A router that sends each token through a few of many SwiGLU MLPs."""

    experts: ExpertStacks

    def __init__(self, config: ModelConfig, take: Take) -> None:
        count, hidden, width = config.experts, config.hidden, config.feed_forward
        self.norm = RmsNorm(take("ffn_norm.weight", 1, hidden), config.stream_epsilon)
        self.router = take("ffn_gate_inp.weight", count, hidden)
        stacks = (
            take("ffn_gate_exps.weight", width, hidden, count),
            take("ffn_up_exps.weight", width, hidden, count),
            take("ffn_down_exps.weight", hidden, width, count),
        )
        formats = tuple(stack.format for stack in stacks)
        own = ExpertsConfig(count, config.experts_used, hidden, width, formats, config.normalize_experts)
        self.experts = ExpertStacks(own, stacks)
        self.cache_config, self.vectors = None, ()
        self.matmuls = ((self.router,),)

    def forward(self, ops: Ops, x: Any, cache: Any) -> None:
        operand = ops.rms_norm(x, self.norm)
        ops.add_experts(x, operand, ops.linear(operand, self.router), self.experts)


class Layer(NamedTuple):
    attention: Module
    ffn: Module

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        """In the order that staged drives keep."""
        others = (tensor for module in self for parts in module.vectors for tensor in parts)
        return (*(module.norm.weight for module in self), *others)
