import traceback

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import regional_inductor
from pt2_common.frames import Frame, parse_frames, user_frame, user_frames

MAIN = Frame("/elsewhere/main.py", 1)
WORDS = st.text("ab /._-é", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.builds(Frame, WORDS, st.integers(1, 10**6), WORDS, WORDS | st.just(""))))
def test_a_printed_stack_is_read_back(frames):
    assert parse_frames("".join(traceback.format_list(list(map(tuple, frames))))) == frames


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        (torch.nn.functional.__file__, False),
        (torch.serialization.__file__, False),
        (regional_inductor.__file__, False),
        ("/elsewhere/site-packages/torch/serialization.py", False),
        ("/elsewhere/pytorch/torch/_dynamo/utils.py", False),
        ("/elsewhere/envs/torch/lib/site-packages/torch/nn/functional.py", False),
        ("C:\\env\\Lib\\site-packages\\torch\\nn\\functional.py", False),
        ("/elsewhere/src/inductor_trace/_boot/sitecustomize.py", False),
        ("<eval_with_key>.3", False),
        ("/elsewhere/envs/torch/lib/site-packages/transformers/modeling.py", True),
        ("/elsewhere/torch/_env/site-packages/transformers/modeling.py", True),
        ("/elsewhere/site-packages/keras/backend/torch/nn.py", True),
        ("/elsewhere/torch/train.py", True),
        ("/elsewhere/inductor_trace/train.py", True),
        (f"/{'long' * 2000}/torch/train.py", True),
        ("<stdin>", True),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_whose_file_it_is(file, is_users):
    assert user_frame([MAIN, Frame(file, 2)]).line == 1 + is_users


@pytest.mark.parametrize("path", ["torch/nn/net.py", "torch/utils/a.py", "aot_utils/_net.py"])
def test_a_folder_on_this_machine_is_known_by_its_contents(path, tmp_path):
    (tmp_path / path).parent.mkdir(parents=True)
    frames = (MAIN, Frame(str(tmp_path / path), 2))
    assert user_frames(frames) == frames


def test_a_model_that_is_all_torch_keeps_its_layers():
    call, layer = (Frame(m.__file__, 1) for m in (torch.nn.modules.module, torch.nn.modules.linear))
    assert user_frames([call, layer]) == (layer,)
    assert user_frame([call]) is None
