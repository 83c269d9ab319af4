"""Keeps the results that release 0.2 precomputed, although keys and defaults have changed since."""

from collections.abc import Collection, Sequence
from itertools import chain, combinations
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..core.table import KEY, POSITION, RECORD, Table
from ..errors import RecipeError
from .fingerprints import Fingerprinter, settings_digest
from .names import frozen_stage
from .precomputed import PrecomputedFolder, about
from .settings import changed_defaults

# This default is a recipe's, so no stage records it. These are the settings that it gives today, and that it gave.
# Their order enters the digest.
_FASTVIDEO = "fastvideo_parquet", "text_padding_length"
_AUTO_PADDING = ["collate_as", {"mode": {"text_embedding": "pad"}, "pad_multiple": 512}]
_CUT_PADDING: Any = ["collate_as", {"pad_to": 512, "truncate": True, "mode": {"text_embedding": "pad"}}]


def keep_fingerprints(
    folder: PrecomputedFolder, table: Table, digest: Fingerprinter, versions: Sequence[pa.Array], fingerprints: Any
) -> pa.ChunkedArray:
    """Give a sample the fingerprint of its old key, if the folder has a result for that."""
    if KEY not in digest.columns or RECORD not in table.data.column_names:
        return fingerprints
    old = digest(table.without(RECORD), versions)
    return pc.if_else(pa.array(folder.results.find(old) >= 0), old, fingerprints)


def comparable_keys(samples: pa.Table, earlier: pa.Table) -> pa.ChunkedArray:
    """Return the keys of `samples` as the `earlier` list spells them. Release 0.2 listed records by position."""
    is_old = earlier is not samples and "rules" not in about(earlier)
    return samples[POSITION if is_old and POSITION in samples.column_names else KEY]


def check_defaults(folder: PrecomputedFolder, version: str, settings: Sequence[Any], stages: Sequence[Any]) -> None:
    """Raise if the folder's results are stale only because defaults have changed. Encoding again can take days."""
    old_defaults = {
        (frozen_stage(stage).name, name): value for stage in stages for name, value in changed_defaults(stage).items()
    }
    old_defaults |= {_FASTVIDEO: 512} if any(x == _AUTO_PADDING for listed, _ in settings for x, _ in listed) else {}
    if not old_defaults or folder.last_list is None:
        return
    stored = about(folder.last_list)
    if "rules" in stored or stored["version"] != version or stored["stages"] == settings_digest(settings):
        return
    # The folder has only a digest of its stages, and the user may have given some of today's defaults explicitly.
    for reset in chain.from_iterable(combinations(old_defaults, count + 1) for count in range(len(old_defaults))):
        old = [[[[_without(x, reset), noise] for x, noise in listed], collation] for listed, collation in settings]
        if settings_digest(old) == stored["stages"]:
            arguments = ", ".join(f"{stage}({name}={old_defaults[stage, name]!r})" for stage, name in reset)
            raise RecipeError(
                f"{folder} was written by release 0.2, and defaults have changed since, so every sample would be "
                f"encoded again. To keep its results, give {arguments}, or the same to the recipe. To encode with the "
                "new defaults, give a new `version`. CHANGELOG.md says what they correct."
            )


def _without(settings: Any, arguments: Collection[tuple[str, str]]) -> Any:
    if not isinstance(settings, list):  # a user's stage that is not a dataclass
        return settings
    stage, given = _CUT_PADDING if _FASTVIDEO in arguments and settings == _AUTO_PADDING else settings
    return [stage, {name: value for name, value in given.items() if (stage, name) not in arguments}]
