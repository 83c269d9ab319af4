"""Drafts stages for data with many samples in a file."""

import re

from ...config import yaml_file
from ...storage import paths
from .contents import Content
from .draft import SIDES, Draft, DraftStage, field_names, folder_of, one_or_all, shown
from .from_files import sidecar_pairs, strays_of
from .kinds import FileKind

CHANNELS = {1, 3, 4, 8, 12, 16, 32, 48, 64, 128}  # usual sizes of a latent's first dimension
_GUESS = "takes the first dimension for the samples"
_SHARD = re.compile(r"(?i)(shard|chunk|part|batch|rank|-of-)[^/]*$")


def rows_in(kind: FileKind) -> int:
    """Return the first file's number of rows, or 0 unless the first dimension seems to count samples."""
    counts = [_first_size(content) for content in kind.contents]
    if kind.form != "tensors" or not all(counts) or max(counts) < 2:
        return 0
    shapes = [item.shape for item in kind.contents[0].items.values() if item.shape]
    ranks, is_one = sorted(map(len, shapes)), len(kind.files) == 1
    has_labels = any(_first_size(x.contents[0]) == counts[0] and _rank(x) == 1 for x in _beside(kind))
    is_all = len(kind.survey.listing.files) == 1 and not re.search(r"\d", kind.files[0])
    is_dataset = is_one and (has_labels or (ranks[-1] > 1 and (is_all or counts[0] not in CHANNELS)))
    if is_dataset or _SHARD.search(kind.files[0]):
        return counts[0]
    is_stack = ranks[0] == 1 or ranks[-1] >= 5 or max(counts) > 128 or has_labels
    return counts[0] if ranks[-1] >= 4 and is_stack else 0


def _first_size(content: Content) -> int:
    sizes = {item.shape[0] for item in content.items.values() if item.shape}
    return sizes.pop() if len(sizes) == 1 else 0


def _rank(kind: FileKind) -> int:
    return max(len(item.shape or ()) for item in kind.contents[0].items.values())


def _beside(kind: FileKind) -> list[FileKind]:
    """Return the other arrays that could hold more columns of the same rows."""
    if len(kind.files) > 1:
        others = [
            pair.second for pair in sidecar_pairs(kind) if pair.count == len(kind.files) == len(pair.second.files)
        ]
    else:
        others = [x for x in kind.survey.kinds if x is not kind and len(x.files) == 1 and x.folder == kind.folder]
    return [other for other in others if _is_array(other) and other.is_flat]


def _is_array(kind: FileKind) -> bool:
    return kind.form == "tensors" and kind.contents[0].format == "numpy" and not kind.keys


def from_tensor_rows(kind: FileKind) -> Draft:
    if _is_array(kind):
        return _from_arrays([kind, *(x for x in _beside(kind) if _first_size(x.contents[0]) == rows_in(kind))])
    draft, items = Draft(kinds=[kind]), kind.contents[0].items
    draft.fields = keys = [key for key in kind.keys if key in items and items[key].shape] or field_names([kind])
    to = "shard" if kind.keys else keys[0]
    draft.add("file_rows", _GUESS, **_files(kind), to=None if kind.keys else to, keys=keys if kind.keys else None)
    draft.loads.append(DraftStage("load_file", {"fields": to, "keys": keys}))
    draft.probes = {key: {"field": to, "key": key} for key in keys}
    return draft


def _from_arrays(kinds: list[FileKind]) -> Draft:
    lead, draft = kinds[0], Draft(kinds=kinds, fields=field_names(kinds))
    if len(lead.files) == 1 or len(kinds) == 1:
        source, names = _files(lead), [paths.basename(kind.files[0]) for kind in kinds]
    else:
        namings = [kind.namings[-1] for kind in kinds]
        names = [f"{x.folder}{x.start}*{x.suffixes[0]}" for x in namings]
        source = {"root": folder_of(lead, ""), "pattern": names[0]}
    beside = dict(zip(draft.fields[1:], names[1:], strict=True))
    draft.add("numpy_rows", _GUESS, **source, to=draft.fields[0], beside=beside or None)
    draft.loads += [DraftStage("load_numpy", name) for name, x in zip(draft.fields, kinds, strict=True) if _rank(x) > 1]
    draft.probes = {draft.fields[0]: {"field": draft.fields[0]}}
    return draft


def from_columns(kind: FileKind) -> Draft:
    content, draft, storage = kind.contents[0], Draft(kinds=[kind]), kind.survey.storage
    source, root = f"{content.format}_rows", kind.survey.listing.path(kind.folder)
    if len(kind.survey.listing.files) == 1:
        draft.add(source, root=shown(kind.survey.listing.path(kind.files[0])))
    elif storage.is_file(f"{root}/dataset_dict.json"):
        splits = sorted(storage.list_folder(root)[1], key=lambda name: (name != "train", name))
        draft.add(source, f"of the splits {yaml_file.dump(splits)}", root=shown(f"{root}/{splits[0]}"))
    elif content.format == "arrow" and storage.is_file(f"{root}/state.json"):
        draft.add(source, root=shown(root))
    else:
        draft.add(source, root=shown(root), pattern=one_or_all(_patterns(kind)))
    if content.large:
        draft.loads.append(DraftStage("load_columns", {"columns": content.large}, _bytes_hint(content)))
        _resize_images(draft, content)
    about = {f"{name}_{suffix}" for name in content.large for suffix in ("shape", "dtype")}
    draft.fields += [key for key in content.keys if key not in about]
    draft.probes = {x: {"field": "shard", "key": x} for x in content.large if f"{x}_shape" in content.keys}
    return draft


def _bytes_hint(content: Content) -> str:
    return "view and shape make tensors of bytes" * any(item.dtype == "bytes" for item in content.items.values())


def _resize_images(draft: Draft, content: Content) -> None:
    if images := [key for key in content.keys if content.items[key].dtype == "pixels"]:
        side = min(SIDES["image"], *(size for key in images for size in content.items[key].shape or ()))
        draft.loads.append(DraftStage("resize", {"fields": images, "size": side, "mode": "cover"}, "choose the size"))


def _patterns(kind: FileKind) -> list[str]:
    return [f"./{x}" if kind.avoids_folders else x for x in kind.patterns]


def _files(kind: FileKind) -> dict[str, object]:
    if len(kind.files) == 1 or strays_of(kind):
        return {"root": folder_of(kind), "files": [name.removeprefix(kind.folder) for name in kind.files]}
    return {"root": folder_of(kind), "pattern": one_or_all(_patterns(kind))}


def from_tars(kind: FileKind) -> Draft:
    content, draft = kind.contents[0], Draft(kinds=[kind])
    source = _files(kind) if len(kind.files) > 1 else {"root": shown(kind.survey.listing.path(kind.files[0]))}
    draft.add("tar_rows", **source, members=content.keys)
    plain = []
    for member in content.keys:
        item = content.items.get(member)
        if item and item.dtype == "pixels" and item.shape:
            draft.load_pixels(member, list(SIDES)[len(item.shape) - 2], [item.shape])
        elif item and item.dtype == "sound":
            draft.load_sound(member)
        else:
            plain.append(member)
    if plain:
        raw = [member for member in plain if member in content.items and content.items[member].dtype == "bytes"]
        options = ({"raw": raw} if raw else {}) | kind.survey.pickle_options | kind.survey.text_options
        draft.loads.append(DraftStage("load_file", {"fields": plain, **options}))
    draft.fields += plain
    return draft


def from_mds(kind: FileKind) -> Draft:
    survey, content, draft = kind.survey, kind.contents[0], Draft(kinds=[kind])
    folders = sorted({paths.parent(survey.listing.path(name)) for name in kind.files})
    if survey.storage.is_file(f"{survey.listing.path(kind.folder)}/index.json"):
        draft.add("mds_rows", root=folder_of(kind))
    else:
        draft.add("mix", sources=[{"stages": [{"mds_rows": shown(folder)}]} for folder in folders])
    draft.loads.append(DraftStage("load_mds", {"columns": content.keys, **survey.pickle_options}, _bytes_hint(content)))
    _resize_images(draft, content)
    draft.fields += content.keys
    return draft
