import random
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

import latentpipes as lp
from latentpipes.order.packing import pack
from tests.helpers import assert_same, ids

pytestmark = pytest.mark.filterwarnings("ignore::latentpipes.PipeWarning")

SHAPES = [(3, 2, 4, 6), (3, 4, 2), (1, 3, 4, 2, 2), (3, 1, 8, 8)]
FIELDS = {"z": (1, 2, 2), "text": None}


@pytest.fixture
def stored(tmp_path):
    generator, samples = torch.Generator().manual_seed(0), []
    for number in range(16):
        z, text = (torch.randn(shape, generator=generator) for shape in (SHAPES[number % 4], (number % 5, 7)))
        samples.append({"z": z, "text": text, "id": torch.tensor(number), "pooled": torch.full([2], float(number))})
        save_file(samples[-1], tmp_path / f"{number:02}.safetensors")
    return samples


@pytest.fixture
def pipe(stored, tmp_path):
    return lp.list_files(tmp_path).probe("path", "z").load_safetensors("path").shuffle()


def patches(z, patch=(1, 2, 2)):
    """As a patch embedding sees them: a convolution whose output channels each pick one value."""
    width = 3 * patch[0] * patch[1] * patch[2]
    clip = z.reshape(1, 3, -1, *z.shape[-2:])
    picked = torch.nn.functional.conv3d(clip, torch.eye(width).view(width, 3, *patch), stride=patch)[0]
    return picked.flatten(1).T, list(picked.shape[1:])


@pytest.mark.parametrize(("workers", "dtype"), [(0, torch.float32), (1, torch.bfloat16)])
def test_a_pack_holds_its_samples_tokens_end_to_end(pipe, stored, workers, dtype):
    packed = pipe.pack(32, "shape", fields=FIELDS, pad_to=8).to_device("cpu", dtype)
    batches = list(lp.Loader(packed, num_workers=workers))
    assert sorted(ids(batches)) == list(range(16)) and max(len(x["id"]) for x in batches) > 2
    for batch in batches:
        own = [stored[number] for number in ids([batch])]
        tokens, grids = zip(*(patches(sample["z"]) for sample in own), strict=True)
        assert batch["z_grid"].tolist() == list(grids) and len(batch["z"]) <= 32
        assert batch["pooled"].shape == (len(own), 2) and "text_grid" not in batch
        for name, parts in {"z": tokens, "text": [sample["text"] for sample in own]}.items():
            edges = torch.tensor([0, *map(len, parts)]).cumsum(0).int()
            assert_same(batch[f"{name}_cu_seqlens"], edges)
            assert batch[f"{name}_max_seqlen"] == max(map(len, parts))
            assert_same(
                batch[name], torch.nn.functional.pad(torch.cat(parts), (0, 0, 0, -int(edges[-1]) % 8)).to(dtype)
            )


def test_patches_over_frames_and_an_image_that_cannot_have_them(pipe, stored):
    clips = pipe.filter({"__key__": [f"{number:02}.safetensors" for number in range(0, 16, 2)]}).pack(
        16, "shape", fields={"z": (2, 2, 2)}
    )
    for batch in lp.Loader(clips.drop("text")):
        assert_same(batch["z"], torch.cat([patches(stored[n]["z"], (2, 2, 2))[0] for n in ids([batch])]))
    with pytest.raises(lp.RecipeError, match=r"safetensors of .*into patches of"):
        lp.Loader(pipe.pack(99, "shape", fields={"z": (2, 2, 2)}))


def test_without_fields_every_tensor_is_tokens_already(pipe, stored):
    texts = pipe.probe("path", "text", to=["tokens", "width"]).filter({"tokens": {"gt": 0}})
    batch = lp.Loader(texts.select("text", "id").pack(9)).peek()
    assert_same(batch["text"], torch.cat([stored[number]["text"] for number in ids([batch])]))
    with pytest.raises(lp.SampleError, match="give pack this field's patch size"):
        list(lp.Loader(texts.pack(9)))


def test_packs_and_noise_differ_by_epoch_and_not_by_cluster(pipe):
    packed = pipe.map(lambda z, rng: z + rng.uniform(), "z").pack(32, "shape", fields=FIELDS)
    loader = lp.Loader(packed)
    first, second = list(loader), list(loader)
    assert {frozenset(ids([x])) for x in first} != {frozenset(ids([x])) for x in second}
    starts = [x["z"][x["z_cu_seqlens"][:-1], 0].tolist() for x in first + second]
    assert len({value for own in starts for value in own}) == 32
    assert_same(list(lp.Loader(packed, rank=1, world_size=2))[: len(first) // 2], first[1::2])
    loader.seek(len(loader) + 2)
    assert_same(list(loader), second[2:])
    assert loader.batch_size is None


def test_what_cannot_work_is_refused(pipe):
    with pytest.raises(lp.RecipeError, match=r"03.safetensors .* makes 16 tokens, more than max_tokens=15"):
        lp.Loader(pipe.pack(15, "shape", fields=FIELDS))
    with pytest.raises(lp.RecipeError, match="Leave the batch size out"):
        pipe.batch(2).pack(32)
    with pytest.raises(lp.RecipeError, match="multiple of pad_to"):
        pipe.pack(30, pad_to=8)
    with pytest.raises(lp.SampleError, match=r"safetensors: z is .* allows it 2"):
        list(lp.Loader(pipe.derive("tokens", fn=lambda row: 2).pack(32, fields=FIELDS)))
    with pytest.raises(lp.StateError, match="packed"):
        wider = lp.Loader(pipe.pack(40, "shape", fields=FIELDS))
        wider.load_state_dict(lp.Loader(pipe.pack(32, "shape", fields=FIELDS)).state_dict())


def test_a_bad_sample_is_replaced_by_one_of_its_length(pipe, tmp_path):
    loader = lp.Loader(pipe.pack(32, "shape", fields=FIELDS), on_error="replace")
    planned = [[int(key.key[:2]) for key in loader.keys_at(0, step)] for step in range(len(loader))]
    (tmp_path / "05.safetensors").write_bytes(b"")
    for numbers, batch in zip(planned, loader, strict=True):
        assert all(a == b != 5 or (a == 5 and b in (1, 9, 13)) for a, b in zip(numbers, ids([batch]), strict=True))


def test_a_recipe_is_packed_across_its_buckets_but_not_across_by(pipe):
    def recipe():
        return pipe.derive("half", fn=lambda row: row["__key__"] < "08").batch(by="shape")

    stage = {"pack": {"max_tokens": 99, "length": "shape", "fields": FIELDS, "by": "half"}}
    batches = lp.load_recipe(recipe, extra_stages=[stage])
    assert sorted(sorted(ids([batch])) for batch in batches) == [list(range(8)), list(range(8, 16))]


def fill(lengths, totals, budget):
    kinds, held = pack(lengths, totals, budget, [range(len(lengths))]), Counter()
    for packs, contents in kinds:
        assert packs > 0 and sum(lengths[bucket] * count for bucket, count in contents.items()) <= budget
        held.update({bucket: packs * count for bucket, count in contents.items()})
    assert [held[bucket] for bucket in range(len(totals))] == totals
    return sum(a * b for a, b in zip(lengths, totals, strict=True)) / budget / sum(kind.packs for kind in kinds)


@pytest.mark.parametrize("images", [0, 300, 1500])
def test_packs_of_images_and_clips_are_97_percent_full(images):
    pick = random.Random(0)
    clips = [frames * area for frames in (5, 9, 13, 17, 21) for area in (1560, 1024, 880, 390)]
    totals = [pick.randint(1, 1000) for _ in clips] + [images] * 5
    assert fill([*clips, 256, 988, 1024, 3952, 4096], totals, 32768) >= 0.97


def test_any_histogram_is_packed_exactly():
    for pick in map(random.Random, range(200)):
        lengths = [pick.randint(1, 200) for _ in range(pick.choice([1, 5, 120]))]
        fill(lengths, [pick.choice([1, 2, 50]), *(pick.choice([0, 1, 3, 900]) for _ in lengths[1:])], 200)


def test_a_check_lets_only_the_packed_fields_vary(pipe):
    assert not lp.check(pipe.pack(32, "shape", fields=FIELDS), num_workers=0).problems
    assert lp.check(pipe.pack(32, "shape", fields={"z": (1, 2, 2)}), num_workers=0).problems


def test_without_fields_the_length_column_must_describe_some_tensor_or_bound_them_all():
    def first_pack(**lengths):
        table = lp.from_table({"tokens": [4] * 6})
        pipe = table.map(lambda _: {name: torch.ones(length, 2) for name, length in lengths.items()})
        return lp.Loader(pipe.pack(12)).peek()

    assert len(first_pack(text=7, z=4)["z"]) == 12
    assert len(first_pack(text=2, z=3)["z"]) == 9
    with pytest.raises(lp.SampleError, match=r"z is \[10, 2\].*allows it 4.*fields"):
        first_pack(text=2, z=10)
