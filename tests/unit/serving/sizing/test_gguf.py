import os
import random
from pathlib import Path
from typing import Any

import gguf
import pytest

from meshd.serving.sizing import sized, sized_if_here
from meshd_protocol.errors import MeshdError
from meshd_protocol.limits import MIB
from meshd_protocol.placement import ModelSpec
from tests.model_files import BLOCK_BYTES, BLOCKS, EMBEDDING_BYTES, NORM_BYTES, write_family, write_gguf


def size(path: Path, **fields: Any) -> ModelSpec:
    return sized(ModelSpec(engine="llama.cpp", path=str(path), **fields))


def figures(path: Path) -> dict[str, Any]:
    return size(path).model_dump(exclude={"path"})


@pytest.fixture(scope="module")
def plain(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_gguf(tmp_path_factory.mktemp("model") / "plain.gguf")


def test_the_figures_come_from_the_tensors_and_the_shapes(plain: Path) -> None:
    model = size(plain, context=2048)
    assert (model.layers, model.layer_bytes, model.block_bytes) == (BLOCKS, BLOCK_BYTES, None)
    assert (model.kv_bytes_per_layer, model.output_bytes) == (MIB, EMBEDDING_BYTES + NORM_BYTES)
    assert model.device_overhead == model.unified_overhead + 500 * MIB


def test_the_context_defaults_to_a_shorter_trained_one_and_is_cached_in_whole_steps(plain: Path) -> None:
    assert (size(plain).context, size(plain).kv_bytes_per_layer) == (4096, 2 * MIB)
    assert size(plain, context=2000).kv_bytes_per_layer == MIB


def test_stated_key_and_value_lengths_size_the_cache(tmp_path: Path) -> None:
    assert size(write_gguf(tmp_path / "m.gguf", head_length=64), context=2048).kv_bytes_per_layer == 2 * MIB


def test_a_file_that_states_those_lengths_need_not_state_its_width(tmp_path: Path) -> None:
    path = write_gguf(tmp_path / "m.gguf", head_length=64)
    path.write_bytes(path.read_bytes().replace(b"embedding_length", b"embedding_absent"))
    assert size(path, context=2048).kv_bytes_per_layer == 2 * MIB


def test_a_figure_that_the_job_gives_wins(plain: Path) -> None:
    model = size(plain, device_overhead=0, kv_bytes_per_layer=7)
    assert (model.device_overhead, model.kv_bytes_per_layer, model.layer_bytes) == (0, 7, BLOCK_BYTES)


def test_a_tied_output_is_as_large_as_the_embedding(tmp_path: Path) -> None:
    assert size(write_gguf(tmp_path / "m.gguf", tied=True)).output_bytes == EMBEDDING_BYTES + NORM_BYTES


def test_blocks_that_differ_are_listed(tmp_path: Path) -> None:
    model = size(write_gguf(tmp_path / "m.gguf", f32_blocks=[3], kv_heads=[4, 8, 4, 4]), context=2048)
    doubled_keys_and_values = 2 * 128 * 256 * 2
    assert model.block_bytes == [
        BLOCK_BYTES + MIB,
        BLOCK_BYTES + doubled_keys_and_values + 2 * MIB,
        BLOCK_BYTES + MIB,
        2 * BLOCK_BYTES - 2 * NORM_BYTES + MIB,
    ]


def test_long_arrays_are_stepped_over(plain: Path, tmp_path: Path) -> None:
    assert figures(write_gguf(tmp_path / "m.gguf", merges=5000)) == figures(plain)


def test_a_split_model_is_sized_whole_and_needs_every_part(plain: Path, tmp_path: Path) -> None:
    first = write_gguf(tmp_path / "m.gguf", tensors_a_file=15)
    second = tmp_path / "m-00002-of-00003.gguf"
    assert figures(first) == figures(plain)
    with pytest.raises(MeshdError, match=f"from its first file, {first.name}"):
        size(second)
    os.truncate(second, second.stat().st_size - 100)
    with pytest.raises(MeshdError, match=f"{second.name} is truncated"):
        size(first)
    second.unlink()
    with pytest.raises(MeshdError, match=f"{second.name} is missing"):
        size(first)
    with pytest.raises(MeshdError, match="one of 3 files"):
        size(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "not a GGUF file"),
        (lambda data: data[:6], "truncated"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: data[:-1000], "truncated"),
        (lambda data: data[:4] + b"\x63" + data[5:], "version 99"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "tensors"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "bytes in a string"),
        (lambda data: data.replace(b"blk.2.", b"blk.9."), "no weights for block 2"),
        (lambda data: data.replace(b"general.architecture", b"general.architectura"), "not a model"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(plain: Path, tmp_path: Path, damage, cause: str) -> None:
    (path := tmp_path / "bad.gguf").write_bytes(damage(plain.read_bytes()))
    with pytest.raises(MeshdError, match=f"bad.gguf: .*{cause}"):
        size(path)


@pytest.mark.filterwarnings("error")
def test_no_damage_to_the_header_escapes_as_another_error(plain: Path, tmp_path: Path) -> None:
    reader, data, refused = gguf.GGUFReader(plain), plain.read_bytes(), 0
    places = [*range(4, reader.fields["tokenizer.ggml.tokens"].offset + 60)]
    places += range(reader.tensors[0].field.offset, reader.tensors[4].field.offset)
    (path := tmp_path / "bad.gguf").write_bytes(data)
    chance = random.Random(0)
    with path.open("r+b", buffering=0) as file:
        for at in chance.sample(places, 60):
            os.pwrite(file.fileno(), chance.randbytes(1), at)
            try:
                size(path)
            except MeshdError:
                refused += 1
            os.pwrite(file.fileno(), data[at : at + 1], at)
    assert refused > 20


def test_what_is_not_a_file_is_refused_without_being_opened(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "not a regular file"), (".", "goes with vllm"), ("absent", "No such file")):
        with pytest.raises(MeshdError, match=cause):
            size(tmp_path / name)


def test_a_client_sizes_what_it_has_under_its_full_path_and_leaves_the_rest(plain: Path) -> None:
    here, _ = sized_if_here(ModelSpec(engine="llama.cpp", path=os.path.relpath(plain)))
    assert (here.path, here.layers) == (str(plain), BLOCKS)
    elsewhere = ModelSpec(engine="llama.cpp", path=f"{plain}.elsewhere")
    assert sized_if_here(elsewhere) == (elsewhere, None)


def test_a_type_of_tensor_that_is_not_known_is_sized_by_its_offsets(plain: Path, tmp_path: Path) -> None:
    data = bytearray(plain.read_bytes())
    for tensor in gguf.GGUFReader(plain).tensors:
        at = tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:4])
        data[at : at + 4] = (4242).to_bytes(4, "little")
    (path := tmp_path / "new.gguf").write_bytes(data)
    assert figures(path) == figures(plain)


# `make test-llama` compares each of these with what llama-server allocates.
@pytest.mark.parametrize(
    ("architecture", "mib"),
    [("gemma3", 5 * 1.25 + 8), ("deepseek2", 6 * 2.5), ("qwen3next", 2 * 8 + 4 * 0.1484375)],
)
def test_windows_latent_attention_and_hybrids_need_less_cache(tmp_path: Path, architecture, mib) -> None:
    model = size(write_family(tmp_path / "m.gguf", architecture), context=16384)
    assert model.layers * model.kv_bytes_per_layer / MIB == pytest.approx(mib, abs=0.001)
