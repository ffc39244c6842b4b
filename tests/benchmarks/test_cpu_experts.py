"""A mixture of experts on the CPU, with a quarter of it in RAM and the rest on the drive."""

import statistics
import time

import pytest

from ntbench.engine.assembly import open_engine
from ntbench.engine.settings import Settings
from tests.benchmarks.memory import peak_rss_bytes

ROUNDS = 3
WARM_UP_TOKENS = 32
TIMED_TOKENS = 64
# Each digit is a token.
PROMPT_DIGITS = 4200


def quarter_bytes(model):
    return model.paths[0].stat().st_size // 4


def decode(model, source):
    """Tokens per second, and the bytes that the kernel read for a token. The tokens count up in any run."""
    settings = Settings(backend="cpu", ram_bytes=quarter_bytes(model), source=source)
    tokens = iter(range(1000, 2000))
    with open_engine(model, settings) as engine:

        def run(count):
            for _ in range(count):
                engine.sequence.extend([next(tokens)])

        engine.wait_until_filled()
        run(WARM_UP_TOKENS)
        began_s, began_bytes = time.perf_counter(), engine.counted_drive_bytes()
        run(TIMED_TOKENS)
        elapsed_s = time.perf_counter() - began_s
        return TIMED_TOKENS / elapsed_s, (engine.counted_drive_bytes() - began_bytes) / TIMED_TOKENS


def test_direct_beats_the_faster_mmap(benchmark, target, synthetic):
    model = synthetic("30b-a3b", "q4_k_m", layers=8)
    samples = {source: [] for source in ("direct", "mmap", "mmap-advised")}

    def in_turns():
        for source, taken in samples.items():
            taken.append(decode(model, source))

    benchmark.pedantic(in_turns, rounds=ROUNDS)
    rates = {}
    for source, taken in samples.items():
        rates[source], read_bytes = map(statistics.median, zip(*taken, strict=True))
        target(f"{source}, tokens/s", rates[source])
        target(f"{source}, MB read for a token", read_bytes / 1e6, at_least=1)
    target("direct over the faster mmap", rates.pop("direct") / max(rates.values()), at_least=1.0)


@pytest.mark.parametrize("digits", [8, PROMPT_DIGITS], ids=["short-prompt", "long-prompt"])
@pytest.mark.parametrize(("size", "layers"), [("30b-a3b", 8), ("235b-a22b", 2)])
def test_peak_rss(benchmark, target, synthetic, size, layers, digits):
    model = synthetic(size, "q4_k_m", layers=layers)
    prompt = ("0123456789" * digits)[:digits]
    options = ["--backend", "cpu", "--ram", str(quarter_bytes(model)), "-n", "32", "-p", prompt]
    peak_bytes = benchmark.pedantic(peak_rss_bytes, ["run", model.paths[0], *options])
    target(
        "peak RSS beyond --ram, MB",
        (peak_bytes - quarter_bytes(model)) / 1e6,
        at_most=450,
    )
