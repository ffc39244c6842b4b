from ntbench.profiles.loader import BUILTIN_NAMES, load_profile
from tests.profiles.test_loader import meaning


def test_the_command_lists_profiles_and_prints_one_to_edit(ntbench, tmp_path):
    listing = ntbench("profiles").stdout
    assert [line.split()[0] for line in listing.splitlines()] == list(BUILTIN_NAMES)
    (tmp_path / "mine.yaml").write_text(ntbench("profiles", "Review").stdout)
    assert meaning(load_profile(str(tmp_path / "mine.yaml"))) == meaning(load_profile("review"))
