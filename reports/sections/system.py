"""The test system, and how to repeat the run."""

from collections.abc import Iterator

from ntbench.common.sizes import format_rate, format_size
from ntbench.reports.analysis.cells import decode, model_title
from ntbench.reports.analysis.labels import model_labels
from ntbench.reports.document import Code, Element, Folded, Heading, Item, Items, Paragraph, Table, joined
from ntbench.reports.result import CheckRecord, DriveRecord, ModelFacts, Result
from ntbench.reports.sections.subject import ReportData
from ntbench.reports.stats import MIN_SAMPLES, SMALLEST_DIFFERENCE, coverage
from ntbench.reports.wording import NOT_AVAILABLE, available, counted, duration, figure, listed, percent

_QUIET = ("pass", "unknown")


def hardware(result: Result) -> dict[str, str]:
    host, gpu = result.host, result.host.gpu
    cores = counted(host.cores, "core") if host.cores else ""
    vram = format_size(gpu.vram_bytes) if gpu and gpu.vram_bytes else ""
    return {
        "CPU": joined(host.cpu, cores, "virtual machine" if host.virtual else "") or NOT_AVAILABLE,
        "RAM": available(host.ram_bytes, format_size),
        "GPU": joined(gpu.name, vram, gpu.link) if gpu else "none",
        "Drives": "\n".join(map(_drive, host.drives)) or NOT_AVAILABLE,
    }


def ceilings(result: Result) -> dict[str, float | None]:
    measured = result.ceilings
    return {
        "Drive": measured.drive_bytes_per_s,
        "RAM": measured.ram_bytes_per_s,
        "PCIe": measured.link_bytes_per_s,
        "VRAM": measured.vram_bytes_per_s,
    }


def _drive(drive: DriveRecord) -> str:
    size = f"{figure(drive.size_bytes / 1e9)} GB" if drive.size_bytes else ""
    kind = drive.kind if drive.kind in ("virtual", "emulated") else ""
    return joined(drive.name, kind, size, drive.link, drive.file_system)


def _model(model: ModelFacts) -> str:
    layers = counted(model.layers, "layer") if model.layers else ""
    if model.layers and model.full_layers and model.layers != model.full_layers:
        layers = f"{model.layers} of {model.full_layers} layers"
    size = format_size(model.size_bytes) if model.size_bytes else ""
    fingerprint = f"fingerprint {model.fingerprint[:12]}" if model.fingerprint else ""
    return joined(
        model_title(model), model.architecture, layers, size, fingerprint, labels=model_labels(model)
    )


def system(subject: ReportData) -> Iterator[Element]:
    result, host = subject.result, subject.result.host
    driver = f"NVIDIA driver {host.gpu.driver}" if host.gpu and host.gpu.driver else ""
    versions = {"ntbench": result.ntbench_version} | host.software
    rates = {name: rate for name, rate in ceilings(result).items() if rate}
    facts = hardware(result) | {
        "Measured bandwidth": joined(*(f"{name} {format_rate(rate)}" for name, rate in rates.items())),
        "System": joined(host.os, host.kernel and f"kernel {host.kernel}", driver),
        "Software": joined(*(f"{name} {version}" for name, version in versions.items() if version)),
        "Models": "\n".join(dict.fromkeys(_model(cell.model) for cell in subject.cells)),
        "Other programs": "\n".join(
            joined(peer.name, peer.build, peer.instruction_set, peer.budgets, peer.command)
            for peer in result.peers
            if peer.status == "ok"
        ),
    }
    yield Items("facts", [Item(name, text) for name, text in facts.items() if text])
    yield from _doctor(result)


def _doctor(result: Result) -> Iterator[Element]:
    def table(checks: list[CheckRecord]) -> Table:
        rows = [[check.id, check.status, check.seen, (check.fix or "").replace("`", "")] for check in checks]
        return Table(["Check", "Status", "Seen", "Fix"], rows, numeric=False)

    if result.host.checks:
        yield Heading("What doctor found")
    if faults := [check for check in result.host.checks if check.status not in _QUIET]:
        yield table(faults)
    if others := [check for check in result.host.checks if check.status in _QUIET]:
        yield Folded(f"Passed or inconclusive: {counted(len(others), 'check')}", table(others))


def method(subject: ReportData) -> Iterator[Element]:
    result = subject.result
    if result.command:
        yield Paragraph("This command repeats the run:")
        yield Code(result.command)
    if result.profile.text:
        yield Folded(f"The profile, {result.profile.name}", Code(result.profile.text))
    if subject.cells:
        texts = {"Runs": _runs(subject), "Statistics": _statistics(subject), "Checks": _checks(result)}
        yield Items("facts", [Item(title, text) for title, text in texts.items()])


def _span(values: list[int | None]) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "an unrecorded number of"
    return f"{min(known):,}" if min(known) == max(known) else f"{min(known):,} to {max(known):,}"


def _runs(subject: ReportData) -> str:
    cells, elapsed_s = subject.cells, subject.result.elapsed_s
    repeats = _span([len(decode(cell).samples) for cell in cells])
    prompt = _span([cell.settings.prompt_tokens for cell in cells])
    decoded = _span([cell.settings.decode_tokens for cell in cells])
    backends = listed(cell.settings.backend.upper() for cell in cells)
    return (
        "Each cell ran in a process of its own, after a warm-up, and the repeats were interleaved so that "
        f"heat and drift affect all cells equally. Repeats: {repeats}. A repeat prefills {prompt} tokens, "
        f"then greedily decodes up to {decoded} tokens. Loading, prefill and decoding are timed separately. "
        f"Back end: {backends}." + (f" The run took {duration(elapsed_s)}." if elapsed_s else "")
    )


def _statistics(subject: ReportData) -> str:
    fewest = min(len(decode(cell).samples) for cell in subject.cells)
    enclosed = (
        f"An interval's ends are two of the samples. With {fewest} samples it contains the true median "
        f"{percent(coverage(fewest))} of the time. "
    )
    return (
        f"Figures are medians. {enclosed if fewest > 1 else ''}Two cells differ only if their medians are "
        f"{percent(SMALLEST_DIFFERENCE - 1)} apart, and their samples lie far apart or pass a t-test at 98% "
        "(on all of them, or without the slowest third). “No difference” means that this run could not tell "
        "them apart, not that they are equal. "
        f"With fewer than {MIN_SAMPLES} samples nothing is claimed."
    )


def _checks(result: Result) -> str:
    check = result.token_check
    if check.mismatches:
        tokens = " ".join(["Cells that must give the same tokens did not.", *check.mismatches])
    elif check.compared:
        tokens = f"The tokens of {counted(check.compared, 'cell')} were compared, and agree where they must."
    else:
        tokens = "No two cells had to give the same tokens."
    wanted = "what its caches missed" if any(cell.expert_caches for cell in result.cells) else "its plan"
    drive = f"The bytes that each cell read from the drive were counted and compared with {wanted}."
    return " ".join([tokens, *check.ties, drive])
