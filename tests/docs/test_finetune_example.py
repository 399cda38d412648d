import runpy

import pytest

from ..support.chats import chat
from ..support.data import shared, write
from ..support.processes import EXAMPLES


@pytest.mark.parametrize("options", [[], ["--chatglm"]])
def test_fine_tuning_learns_and_resumes(tmp_path, capsys, options):
    main = runpy.run_path(str(EXAMPLES / "finetune_chat.py"))["main"]
    messages = write(tmp_path / "messages.jsonl", [chat(f"What is {n} + 1?", f"It is {n + 1}.") for n in range(12)])
    data = [str(messages), str(shared("chatglm", "finetune_train_paragraph.json"))]

    def losses(name, steps):
        main([str(tmp_path / name), *data, f"--steps={steps}", *options])
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    whole = losses("whole", 6)
    assert len(whole) == 6 and whole[-1] < whole[0] - 0.2
    assert losses("parts", 3) + losses("parts", 6) == pytest.approx(whole, abs=2e-4)
