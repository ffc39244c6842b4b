"""What can be checked of the CUDA back end with no GPU: that it compiles, and that its sizes add up."""

from dataclasses import replace
from importlib.util import find_spec
from itertools import product

import pytest

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.common.files import cache_folder
from ntbench.common.sizes import GIB, KIB, MIB
from ntbench.engine.backends.base import ExpertsConfig, IndexerConfig
from ntbench.engine.backends.cuda import expert_variants, variants
from ntbench.engine.backends.cuda.sizes import CONTEXT_BYTES, working_bytes
from ntbench.engine.backends.cuda.variants import DeviceProperties
from ntbench.engine.backends.pointwise import Activation, Pointwise
from ntbench.engine.backends.recurrent import ConvolutionConfig, DeltaRuleConfig
from ntbench.engine.gguf.formats import FORMATS
from tests import needs
from tests.engine.backends.rig import attention_config
from tests.engine.shapes import seventy_b

CARDS = [
    DeviceProperties("sm_75", 68, 64 * KIB, False),
    DeviceProperties("sm_86", 82, 99 * KIB, False),
    DeviceProperties("sm_89", 128, 99 * KIB, False),
    DeviceProperties("sm_90", 132, 227 * KIB, True),
    DeviceProperties("sm_120", 170, 99 * KIB, True),
]
each_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: card.target)


@pytest.fixture
def compiler():
    if not find_spec("cupy"):
        needs.missing("CuPy is not installed: add the extra cuda12 or cuda13")
    from ntbench.engine.backends.cuda import compiler

    return compiler


def rarer_builds(index):
    sparse = replace(attention_config(), gated=True, indexer=IndexerConfig(4, 32, 4, 8))
    windowed = replace(attention_config(), window=128, values_are_keys=True, normalizes_values=True)
    step = Pointwise(200, 2, 1e-5 if index % 2 else None, Activation(index))
    return {
        *variants.indexer_for(sparse),
        variants.attention_for((sparse, windowed)[index % 2], exact=index > 2),
        variants.pointwise_for(step)[0],
        variants.convolution_for(ConvolutionConfig(64, 4)),
        variants.delta_rule_for(DeltaRuleConfig(1, 2, 16), 1 + index % 2),
        expert_variants.activation_for(ExpertsConfig(2, 1, 32, 32, (), activation=Activation.CLAMPED_SILU)),
    }


@pytest.mark.slow
@each_card
def test_every_kernel_compiles(compiler, card):
    """Each card takes a fifth of the formats: only ptx.cuh depends on the architecture."""
    index = CARDS.index(card)
    config = attention_config((16, 64, 80, 128, 256)[index], heads=2 + 2 * index)
    config = replace(config, quantized=index % 2 == 0)
    builds = {
        *(variants.STRIDED_COPY, variants.MOVE_CACHE_ROWS, variants.READ_MEMORY),
        *(
            variants.PREPARE_F32,
            *variants.GEMM_OPERANDS.values(),
            variants.SHORTLIST,
            variants.rope_for(config),
        ),
        *(variants.attention_for(config, exact) for exact in (False, True)),
    }
    for block_format in list(FORMATS.values())[index :: len(CARDS)]:
        for tokens, exact in ((1, False), (1, True), (512 if block_format.name == "Q4_K" else 8, False)):
            builds.add(variants.tiling_for(card, block_format, 8192, tokens, exact).variant)
    builds.add(variants.tiling_for(card, FORMATS["Q6_K"], 8192, 128, False).variant)
    formats = tuple(
        FORMATS[name] for name in ("Q4_K", "Q4_K", ("Q6_K", "F16", "Q8_0", "Q4_K", "Q5_K")[index])
    )
    experts = ExpertsConfig(512, 10, 2048, 512, formats, normalize=index % 2 == 0)
    down = expert_variants.matmuls_for(card, experts, 1 + index % 2, False)[-1].tiling
    builds |= {expert_variants.route_for(experts), expert_variants.combine_for(experts), down.variant}
    builds |= {expert_variants.FETCH_EXPERTS, expert_variants.sort_for(experts)}
    builds |= rarer_builds(index)
    images = [compiler.image_of(build, card.target) for build in builds]
    assert all(image.startswith(b"\x7fELF") for image in images)
    unused = {path.stem for path in compiler.KERNELS.glob("*.cu")} - {build.kernel for build in builds}
    assert unused == (set() if card.target == "sm_90" else {"gemm_wgmma"})


def test_a_card_newer_than_nvrtc_gets_ptx(compiler):
    assert compiler.target_for(86) == "sm_86"
    assert b".entry strided_copy" in compiler.image_of(variants.STRIDED_COPY, compiler.target_for(990))


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = compiler.image_of(variants.STRIDED_COPY, "sm_86")
    (path,) = (cache_folder() / "kernels").iterdir()
    inode = path.stat().st_ino
    assert compiler.image_of(variants.STRIDED_COPY, "sm_86") == image
    assert path.stat().st_ino == inode
    path.write_bytes(path.read_bytes()[:-100])
    assert compiler.image_of(variants.STRIDED_COPY, "sm_86") == image


def test_kernels_compile_where_the_cache_cannot_be_written(compiler, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert compiler.image_of(variants.STRIDED_COPY, "sm_86").startswith(b"\x7fELF")


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("status", "kind", "advice"),
    [
        (2, NtbenchError, "--vram"),
        (35, UnavailableError, "cuda12"),
        (100, UnavailableError, "CUDA_VISIBLE_DEVICES"),
        (719, NtbenchError, "dmesg"),
    ],
)
def test_a_cuda_error_comes_with_a_next_step(monkeypatch, status, kind, advice):
    from ntbench.engine.backends.cuda import device

    def fail(*_):
        raise device.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(device, "CudaDevice", fail)
    with pytest.raises(kind, match=advice), device.open_device():
        pass


@each_card
def test_every_tiling_fits_the_cards_shared_memory(card):
    for block_format, columns, tokens in product(FORMATS.values(), (256, 28672, 53248), (1, 2, 33, 512)):
        assert (
            variants.tiling_for(card, block_format, columns, tokens, False).variant.shared_bytes
            <= card.shared_bytes
        )
    for head_size in range(16, 257, 8):
        assert variants.attention_for(attention_config(head_size), False).shared_bytes <= card.shared_bytes


@pytest.mark.parametrize("card", CARDS[1:], ids=lambda card: card.target)
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_a_70b_decodes_with_the_quantized_gemv_from_ampere_on(card, name):
    tiling = variants.tiling_for(card, FORMATS[name], seventy_b().config.feed_forward, 1, False)
    assert tiling.variant.kernel == "gemv_quantized"


def test_a_70b_leaves_88_percent_of_24_gib_to_its_weights():
    workload = seventy_b().workload(context=2048, batch=512)
    taken_bytes = (
        CONTEXT_BYTES + working_bytes(workload) + 80 * workload.attentions[0].cache_bytes(2048) + 256 * MIB
    )
    assert taken_bytes < 0.12 * 24 * GIB
