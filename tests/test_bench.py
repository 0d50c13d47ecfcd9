import json
from dataclasses import replace

import pytest

from quillax.cli import main
from quillax.model.kernels.hardware import Device
from tests.helpers import toy_flags


def test_mfu_follows_its_definition(capsys, monkeypatch):
    known = replace(Device.current(), peak_flops=1e12)
    monkeypatch.setattr(Device, "current", lambda: known)
    flags = *toy_flags("", mesh={"data": 2})[2:], "--seconds=0", "--sequences=1", "--json"
    assert main(["bench", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    in_products = 2 * (4 * 32 * 32 + 3 * 32 * 64) + 259 * 32
    flops = 6 * in_products + 6 * 2 * 32 * 32
    assert found["mfu"] == pytest.approx(found["tokens_per_second"] * flops / 2e12)
    assert list(found["decode_tokens_per_second"]) == ["1"]
