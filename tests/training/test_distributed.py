from ..support.processes import run


def test_on_three_ranks(tmp_path):
    assert run("-m", "tests.training.on_three_ranks", tmp_path, ranks=3).stdout.count("passed") == 3 * 7
