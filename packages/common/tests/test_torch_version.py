import warnings

import pytest
import torch

from pt2_common.torch_version import check_torch


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(RuntimeError, match=r"demo needs torch 2\.11 or newer, not 2\.9"):
        check_torch("demo")


@pytest.mark.parametrize(("version", "count"), [("2.11.0", 0), ("2.16.3", 0), ("2.17.0a0+git1", 1)])
def test_only_an_untested_torch_gets_a_warning(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_torch("demo")
    assert len(caught) == count
