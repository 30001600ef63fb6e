"""Each way of storing a matrix decodes to what an independent library says, or is refused by name."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal

from leyden.checkpoint.blocks import BLOCKS
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.checkpoint.formats import Weight
from leyden.checkpoint.weights import Weights
from leyden.errors import CheckpointError

ROWS, COLUMNS = 6, 32


def bits(values):
    return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)


@pytest.mark.parametrize("form", [*BLOCKS, "F16"])
@np.errstate(all="ignore")
def test_gguf_types_decode_bit_for_bit_as_the_gguf_package_does(form):
    kind, rng = gguf.GGMLQuantizationType[form.removeprefix("GGUF_")], np.random.default_rng(0)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    samples = [rng.integers(0, 256, (200, 512 // values * size), np.uint8)]
    if not form.endswith(("_K", "NVFP4")) and not form.startswith("IQ"):  # which the package cannot write
        samples.append(gguf.quantize(rng.standard_normal((200, 512), np.float32), kind).view(np.uint8))
    for data in samples:
        expected, rows = gguf.dequantize(data, kind), np.array([7, 0, 7])
        assert_array_equal(bits(Weight(form, data).decode()), bits(expected))
        assert_array_equal(bits(Weight(form, data, scale=0.3).decode(rows)), bits(expected[rows] * np.float32(0.3)))
        assert Weight(form, data).rows(rows[:0]).decode().shape == (0, 512)


@pytest.fixture
def stored(tmp_path):
    def store(tensors):
        safetensors.torch.save_file({f"m.{name}": t for name, t in tensors.items()}, tmp_path / "model.safetensors")
        return Weights(tmp_path)

    torch.manual_seed(0)
    return store


def fp8(*shape):
    return (torch.rand(shape) * 8 + 0.1).to(torch.float8_e4m3fn)


def packed(dtype=torch.uint8):
    return torch.randint(256, (ROWS, COLUMNS // 2)).to(dtype)


@pytest.mark.parametrize(
    ("codes", "second", "multiplier"),
    [("weight", "weight_scale_2", 5.0), ("weight_packed", "weight_global_scale", 0.2)],
)
def test_modelopt_multiplies_nvfp4_where_compressed_tensors_divides(stored, codes, second, multiplier):
    data, scales, unused = packed(), fp8(ROWS, 2), {"input_scale": torch.rand(1), "input_global_scale": torch.rand(1)}
    weights = stored({codes: data, "weight_scale": scales, second: torch.tensor([5.0])} | unused)
    values = np.stack([data & 15, data >> 4], 2).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    expected = values.reshape(ROWS, 2, 16) * scales.float().numpy()[..., None] * multiplier
    assert "m.weight" in weights
    assert_allclose(weights.matrix("m", ROWS, COLUMNS).decode(), expected.reshape(ROWS, COLUMNS), rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (1,), (ROWS, 1), (ROWS,)])
def test_fp8_has_one_scale_or_one_for_each_row(stored, shape):
    data, scales = fp8(ROWS, COLUMNS), torch.rand(shape).bfloat16()
    weight = stored({"weight": data, "weight_scale": scales, "input_scale": torch.rand(1)}).matrix("m", ROWS, COLUMNS)
    expected = data.float() * scales.float().reshape(-1, 1)
    assert_array_equal(weight.rows(slice(1, None)).decode(np.array([4, 0])), expected[[5, 1]])


@pytest.mark.parametrize(
    ("name", "shape"), [("weight_scale_inv", (2, 3)), ("weight_scale", (2, 3)), ("weight_scale", (2, 1, 3, 1))]
)
def test_fp8_in_blocks_that_may_be_cut_short(stored, name, shape):
    data, scales = fp8(130, 260), torch.rand(shape).bfloat16()
    weight = stored({"weight": data, name: scales}).matrix("m", 130, 260)
    expected = data.float() * torch.kron(scales.float().reshape(2, 3), torch.ones(128, 128))[:130, :260]
    assert_array_equal(weight.decode(), expected)
    assert_array_equal(weight.rows(slice(1, None)).decode(np.array([128, 126])), expected[[129, 127]])


def test_float16(stored):
    weights = stored({"weight": (data := torch.randn(ROWS, COLUMNS).half())})
    assert_array_equal(weights.matrix("m", ROWS, COLUMNS).decode(), data.float())
    assert_array_equal(weights.floats("m.weight", ROWS, COLUMNS), data.float())


def test_experts_in_stacks_as_transformers_holds_them(stored):
    gate_up, down = torch.randn(3, 2 * ROWS, COLUMNS), torch.randn(3, COLUMNS, ROWS)
    weights = stored({"experts.gate_up_proj": gate_up, "experts.down_proj": down})
    for kind, expected in zip(("gate", "up", "down"), (*gate_up[2].chunk(2), down[2]), strict=True):
        assert_array_equal(weights.matrix(f"m.experts.2.{kind}_proj", *expected.shape).decode(), expected)
    assert [f"m.experts.{n}.up_proj.weight" in weights for n in (2, 3)] == [True, False]


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"weight": fp8(ROWS, COLUMNS), "weight_scale_inv": torch.ones(2, 2)}, "other than 128 by 128"),
        ({"weight": fp8(ROWS, COLUMNS), "weight_scale": torch.ones(ROWS, 2)}, "other than 128 by 128"),
        ({"weight": fp8(ROWS, COLUMNS), "weight_scale": torch.ones(ROWS, 1) / 0}, "not finite"),
        ({"qweight": packed(torch.int32)}, "GPTQ or AWQ"),
        ({"weight_packed": packed(torch.int32), "weight_scale": torch.ones(ROWS, 1)}, "pack-quantized"),
        ({"weight_packed": packed(), "weight_scale": torch.ones(ROWS, 1, dtype=torch.uint8)}, "MXFP4"),
        ({"weight_packed": packed(), "weight_scale": fp8(ROWS, 2), "weight_global_scale": torch.zeros(1)}, "is 0"),
        ({"weight": packed(), "weight.absmax": torch.ones(3)}, "bitsandbytes"),
        ({"weight": torch.ones(ROWS, COLUMNS, dtype=torch.int8), "weight_scale": torch.ones(ROWS, 1)}, "is I8"),
    ],
)
def test_other_quantisations_are_refused_by_name(stored, tensors, words):
    with pytest.raises(CheckpointError, match=words):
        stored(tensors).matrix("m", ROWS, COLUMNS)


def test_stop_ids_come_from_the_text_config_too(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 3, "text_config": {"eos_token_id": [4, 5]}}')
    assert GenerationDefaults.read(tmp_path).stop_ids == {3, 4, 5}
