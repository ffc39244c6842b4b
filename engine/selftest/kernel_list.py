"""The kernel checks for the CPU and for a given GPU. It needs no CuPy.

To check a new kernel, write a case in cases.py, and yield it from a function in `_ON_GPU` or `_ON_CPU`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from ntbench.common.sizes import MIB
from ntbench.engine.backends.base import AttentionConfig, ExpertsConfig, IndexerConfig, RopeStyle
from ntbench.engine.backends.cuda import expert_variants, variants
from ntbench.engine.backends.cuda.variants import DeviceProperties, Variant
from ntbench.engine.backends.pointwise import Activation, Pointwise
from ntbench.engine.backends.recurrent import ConvolutionConfig, DeltaRuleConfig
from ntbench.engine.gguf.formats import FORMATS, BlockFormat
from ntbench.engine.selftest import cases, row_cases
from ntbench.engine.selftest.cases import Case, MatmulShape
from ntbench.engine.selftest.rig import EPSILON

# The largest relative errors that pass.
F32_TOLERANCE = 1e-4
F16_TOLERANCE = 2e-3
INT8_TOLERANCE = 2e-2
QUANTIZED_KV_TOLERANCE = 1e-2  # a near tie may round to the other byte than the reference's

_TOKEN_COUNTS = (141, 61, 29, 13, 7)  # one for each size of tile, which none of them fills
_GEMV_STEP, _WIDEST_ROW = 2048, 65536
_GEMV_WEIGHTS = 16 * MIB
# Heads, KV heads, head size and RoPE style: attention is compiled for each model's own.
_HEADS: tuple[tuple[int, int, int, RopeStyle], ...] = (
    (9, 3, 64, "interleaved"),
    (32, 8, 128, "interleaved"),
    (28, 4, 128, "halves"),
    (4, 2, 256, "halves"),
)
# So is routing: the experts in a layer, those that a token uses, and whether their weights are normalised.
_ROUTERS = ((8, 2, True), (40, 8, False), (128, 8, True), (512, 10, True))
# An expert's hidden size and width, and token counts. They reach each fold of the GEMV and tile of the GEMM.
_EXPERT_SHAPES = (((2048, 768), (1,)), ((512, 256), (1,)), ((768, 256), (3, 61)))
_F32_EXPERTS = ExpertsConfig(40, 4, 128, 32, (FORMATS["F32"],) * 3)
_RARER_EXPERTS = (
    replace(_F32_EXPERTS, activation=Activation.CLAMPED_SILU),
    replace(_F32_EXPERTS, activation=Activation.GELU, logit_scale=0.5),
    replace(_F32_EXPERTS, sigmoid=True, weight_scale=2.5),
    replace(_F32_EXPERTS, sigmoid=True, normalize=False),
)
_POINTWISE = (
    Pointwise(1100, activation=Activation.GELU),
    Pointwise(5376, epsilon=EPSILON, add=True),
    Pointwise(128, 5, EPSILON, Activation.SILU, shares_weight=True),
    Pointwise(700, 4, activation=Activation.SIGMOID, gate_scale=0.25, scale=2, add=True),
    Pointwise(700, 4, activation=Activation.SIGMOID, scale=0.25, sums_groups=True),
    Pointwise(700, 4, activation=Activation.SIGMOID_OF_ROOT_SUM, gate_scale=0.02),
)
_CONVOLUTIONS = (ConvolutionConfig(1000, 4), ConvolutionConfig(300, 4, dilation=3))
_DELTA_RULES = (DeltaRuleConfig(2, 4, 128, grouped=True), DeltaRuleConfig(2, 6, 48))


class KernelCheck(NamedTuple):
    name: str
    case: Case
    tolerance: float
    variants: tuple[Variant, ...] = ()  # the CUDA kernels that it is there to check


Attentions = Sequence[AttentionConfig]


def kernel_checks(card: DeviceProperties | None, attentions: Attentions = ()) -> list[KernelCheck]:
    """With no card, the CPU's. `attentions` are checked beside the common ones."""
    in_f16 = (*(_attention_config(*heads) for heads in _HEADS), *_rarer_attentions(), *attentions)
    configs = list(dict.fromkeys((*in_f16, *(replace(config, quantized=True) for config in in_f16))))
    groups = [make(card, configs) for make in _ON_GPU] if card else [make(configs) for make in _ON_CPU]
    return list({check.name: check for group in groups for check in group}.values())


def _attention_config(heads: int, kv_heads: int, head_size: int, style: RopeStyle) -> AttentionConfig:
    inv_freq = tuple(1e4 ** (-index / head_size) for index in range(0, head_size, 2))
    return AttentionConfig(heads, kv_heads, head_size, style, inv_freq, EPSILON)


def _rarer_attentions() -> Iterator[AttentionConfig]:
    """As in gpt-oss, Gemma 4, Mistral 3 and the newest Qwen."""
    yield replace(_attention_config(4, 2, 64, "halves"), window=100, rope_gain=1.3)
    yield replace(
        _attention_config(8, 2, 512, "halves"), values_are_keys=True, normalizes_values=True, scale=1.0
    )
    yield replace(
        _attention_config(4, 1, 32, "interleaved"), window=3, temperature=0.2, temperature_length=99
    )
    qwen = _attention_config(6, 2, 256, "halves")
    yield replace(qwen, inv_freq=qwen.inv_freq[::4], gated=True, indexer=IndexerConfig(4, 128, 4, 20))


def _describe(config: AttentionConfig) -> str:
    notes = {
        f"window of {config.window}": config.window,
        "gated": config.gated,
        "sparse": config.indexer,
        "8-bit cache": config.quantized,
    }
    heads = f"{config.heads}/{config.kv_heads} heads of {config.head_size}, {config.rope_style} RoPE"
    return ", ".join((heads, *(note for note, holds in notes.items() if holds)))


def _attention_tolerance(config: AttentionConfig) -> float:
    return QUANTIZED_KV_TOLERANCE if config.quantized else F16_TOLERANCE


def _describe_router(config: ExpertsConfig) -> str:
    kind = "sigmoid" if config.sigmoid else "softmax"
    note = "" if config.normalize else ", not normalised"
    return f"{config.used} of {config.count} experts, {kind}, {config.activation.name}{note}"


def _row_ops(*_: object) -> Iterator[KernelCheck]:
    """The same for the CPU and a GPU."""
    for step in _POINTWISE:
        name = (
            f"pointwise: {step.groups} x {step.size}, {step.activation.name}{', summed' * step.sums_groups}"
        )
        yield KernelCheck(
            name, partial(row_cases.pointwise, step), F32_TOLERANCE, variants.pointwise_for(step)[:1]
        )
    for one in _CONVOLUTIONS:
        name = f"convolve: {one.taps} taps, {one.dilation} apart"
        yield KernelCheck(
            name, partial(row_cases.convolution, one), F32_TOLERANCE, (variants.convolution_for(one),)
        )
    for rule in _DELTA_RULES:
        name = f"delta_rule: {rule.value_heads}/{rule.key_heads} heads of {rule.size}"
        builds = tuple(variants.delta_rule_for(rule, tokens) for tokens in (1, 2))
        yield KernelCheck(name, partial(row_cases.delta_rule, rule), F32_TOLERANCE, builds)


def _gpu_basics(card: DeviceProperties, attentions: Attentions) -> Iterator[KernelCheck]:
    yield KernelCheck("strided_copy", cases.copies, F32_TOLERANCE, (variants.STRIDED_COPY,))
    yield KernelCheck("prepare_operand", cases.norm_and_swiglu, F32_TOLERANCE, (variants.PREPARE_F32,))
    yield KernelCheck("shortlist", cases.shortlists, F32_TOLERANCE, (variants.SHORTLIST,))


def _gpu_matmuls(card: DeviceProperties, attentions: Attentions) -> Iterator[KernelCheck]:
    for block_format in FORMATS.values():
        shapes_of: dict[Variant, list[MatmulShape]] = {}
        for variant, shape in _matmul_variants(card, block_format):
            # The size of shared memory is no part of a build.
            shapes_of.setdefault(Variant(variant.kernel, variant.threads, variant.macros), []).append(shape)
        for variant, shapes in shapes_of.items():
            sizes = (f"{name.lower()}={value}" for name, value in variant.macros if name != "FORMAT")
            extremes = tuple(dict.fromkeys((shapes[0], shapes[-1])))
            prepare = variants.GEMM_OPERANDS.get(variant.kernel)
            yield KernelCheck(
                " ".join((variant.kernel, block_format.name, *sizes)),
                partial(cases.matmuls, block_format, extremes),
                F32_TOLERANCE if variant.kernel == "matmul_f32" else F16_TOLERANCE,
                (variant, prepare) if prepare else (variant,),
            )


def _matmul_variants(
    card: DeviceProperties, block_format: BlockFormat
) -> Iterator[tuple[Variant, MatmulShape]]:
    """Shapes that between them make the launcher choose every variant."""
    block = max(variants.UNIT, block_format.block_weights)
    widths = (2048 + block, 101) if block_format.block_weights == 1 else (2048 + block,)
    shapes = [MatmulShape(203, columns, tokens, exact=True) for columns, tokens in product(widths, (1, 13))]
    for columns in range(_GEMV_STEP - block, _WIDEST_ROW, _GEMV_STEP):
        shapes.append(MatmulShape(_GEMV_WEIGHTS // columns | 1, columns, 1))
    # A GEMM gets its large tile only if it has the rows to fill the GPU.
    shapes += (MatmulShape(128 * card.multiprocessors + 259, 1024, tokens) for tokens in _TOKEN_COUNTS)
    for shape in shapes:
        variant = variants.tiling_for(card, block_format, shape.columns, shape.tokens, shape.exact).variant
        if block_format.name == "F32" and shape.tokens == 1:  # a router's matmul, which takes in its norm
            yield variants.f32_tiling(block_format, shape.columns, 1, FUSED_NORM=1).variant, shape
        else:
            yield variant, shape
        if shape.tokens == 1:
            yield variant, shape._replace(swiglu=True)
    for tokens in _TOKEN_COUNTS if block_format.name != "F32" else ():
        yield variants.smaller_gemm_tiling(card, block_format, tokens).variant, MatmulShape(61, 512, tokens)


def _gpu_attentions(card: DeviceProperties, attentions: Attentions) -> Iterator[KernelCheck]:
    for config, exact in product(attentions, (True, False)):
        variant = variants.attention_for(config, exact)
        yield KernelCheck(
            f"rope, {variant.kernel}, move_cache_rows: {_describe(config)}",
            partial(cases.attention, config, exact),
            _attention_tolerance(config),
            (
                variants.rope_for(config),
                variant,
                *(variants.indexer_for(config) if config.indexer else (variants.MOVE_CACHE_ROWS,)),
            ),
        )


def _gpu_routing(card: DeviceProperties, attentions: Attentions) -> Iterator[KernelCheck]:
    plain = (replace(_F32_EXPERTS, count=count, used=used, normalize=own) for count, used, own in _ROUTERS)
    for config in (*plain, *_RARER_EXPERTS):
        makers = [expert_variants.route_for, expert_variants.sort_for, expert_variants.combine_for]
        makers += [expert_variants.activation_for] if config in _RARER_EXPERTS else []
        yield KernelCheck(
            f"route, sort_choices, combine_experts: {_describe_router(config)}",
            partial(cases.experts, config, (1, 29), True),
            F32_TOLERANCE,
            (*(make(config) for make in makers), *_expert_matmuls(card, config, (1, 29))),
        )


def _gpu_experts(card: DeviceProperties, attentions: Attentions) -> Iterator[KernelCheck]:
    for block_format in FORMATS.values():
        for (hidden, width), token_counts in _EXPERT_SHAPES:
            config = ExpertsConfig(4, 2, hidden, width, (block_format,) * 3)
            used = _expert_matmuls(card, config, token_counts)
            kernel = used[0].kernel
            yield KernelCheck(
                f"{kernel} {block_format.name} for experts of {hidden} x {width}",
                partial(cases.experts, config, token_counts, False),
                F32_TOLERANCE if kernel == "matmul_f32" else 3 * F16_TOLERANCE,
                used,
            )


def _expert_matmuls(
    card: DeviceProperties, config: ExpertsConfig, token_counts: Sequence[int]
) -> tuple[Variant, ...]:
    launches = (expert_variants.matmuls_for(card, config, tokens, False) for tokens in token_counts)
    return tuple(matmul.tiling.variant for matmuls in launches for matmul in matmuls)


def _gpu_graph(card: DeviceProperties, attentions: Attentions) -> Iterator[KernelCheck]:
    name = "CUDA graph with PDL" if card.supports_pdl else "CUDA graph"
    yield KernelCheck(name, cases.replayed_feed_forward, 2 * F16_TOLERANCE)


def _cpu_basics(attentions: Attentions) -> Iterator[KernelCheck]:
    yield KernelCheck("add_bias", cases.copies, F32_TOLERANCE)
    yield KernelCheck("rms_norm, swiglu", cases.norm_and_swiglu, F32_TOLERANCE)


def _cpu_matmuls(attentions: Attentions) -> Iterator[KernelCheck]:
    for block_format, exact in product(FORMATS.values(), (True, False)):
        if exact or block_format.block_weights > 1:
            columns = 2048 + max(8, block_format.block_weights)
            shapes = [MatmulShape(203, columns, tokens, exact) for tokens in (1, 2, *_TOKEN_COUNTS)]
            yield KernelCheck(
                f"matmul {block_format.name} {'float' if exact else 'int8'}",
                partial(cases.matmuls, block_format, shapes),
                F32_TOLERANCE if exact else INT8_TOLERANCE,
            )


def _cpu_attentions(attentions: Attentions) -> Iterator[KernelCheck]:
    for config in attentions:
        yield KernelCheck(
            f"attention: {_describe(config)}",
            partial(cases.attention, config, False),
            _attention_tolerance(config),
        )


def _cpu_experts(attentions: Attentions) -> Iterator[KernelCheck]:
    for name, exact in (("Q4_K", True), ("Q4_K", False), ("Q8_0", False)):
        config = ExpertsConfig(count=8, used=3, hidden=512, width=256, formats=(FORMATS[name],) * 3)
        yield KernelCheck(
            f"experts {name} {'float' if exact else 'int8'}",
            partial(cases.experts, config, (1, 29), exact),
            F32_TOLERANCE if exact else 3 * INT8_TOLERANCE,
        )
    for config in _RARER_EXPERTS:
        yield KernelCheck(
            _describe_router(config), partial(cases.experts, config, (1, 29), True), F32_TOLERANCE
        )


def _cpu_replay(attentions: Attentions) -> Iterator[KernelCheck]:
    yield KernelCheck("recorded pass", cases.replayed_feed_forward, 2 * INT8_TOLERANCE)


# A check comes after those of the kernels that it relies on, so the first failure names the culprit.
_ON_GPU: tuple[Callable[[DeviceProperties, Attentions], Iterator[KernelCheck]], ...] = (
    _gpu_basics, _row_ops, _gpu_matmuls, _gpu_attentions, _gpu_routing, _gpu_experts, _gpu_graph,
)  # fmt: skip
_ON_CPU: tuple[Callable[[Attentions], Iterator[KernelCheck]], ...] = (
    _cpu_basics, _row_ops, _cpu_matmuls, _cpu_attentions, _cpu_experts, _cpu_replay,
)  # fmt: skip
