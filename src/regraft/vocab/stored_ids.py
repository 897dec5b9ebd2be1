"""Where the base's stored token ids should point in the donor's vocabulary."""

from dataclasses import dataclass, replace

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.token_ids import StoredId, stored_ids, with_token_ids
from regraft.formats.jsonfiles import dump_json
from regraft.vocab.matching import Matching
from regraft.vocab.results import IdChange
from regraft.vocab.vocabulary import ROLES


@dataclass(frozen=True, eq=False)
class IdRule:
    matching: Matching
    base: Checkpoint
    donor: Checkpoint

    def translate(self, stored: StoredId) -> int | None:
        """An id that named the base's token for a role names the donor's. Any other follows its token."""
        role = stored.role.removeprefix("forced_")
        same, playing = self.matching.counterpart(stored.id), self.matching.donor.playing(role)
        if playing is not None and (same is None or self.matching.base.playing(role) == stored.id):
            return playing
        return same

    def intended(self, role: str) -> set[int]:
        """Every id that a tool could reasonably store for this role."""
        old = [stored for stored in stored_ids(self.base) if stored.role == role]
        found = [self.translate(stored) for stored in old] + [self.matching.counterpart(stored.id) for stored in old]
        found += [stored.id for stored in stored_ids(self.donor) if stored.role == role]
        found.append(self.matching.donor.playing(role.removeprefix("forced_")))
        return {index for index in found if index is not None}

    def changes(self) -> list[IdChange]:
        pairs = ((stored, self.translate(stored)) for stored in dict.fromkeys(stored_ids(self.base)))
        return [IdChange(file=old.file, field=old.field, old=old.id, new=new) for old, new in pairs if new != old.id]

    def lost(self) -> list[StoredId]:
        """The ids of tokens that the donor lacks."""
        found = (stored for stored in stored_ids(self.base) if stored.id < len(self.matching.base))
        return [stored for stored in dict.fromkeys(found) if self.matching.counterpart(stored.id) is None]

    def missed(self, *, needs_pad: bool) -> list[StoredId]:
        """The lost ids that the model needs to run, as it does an image's placeholder or a decoder's start."""

        def is_essential(stored: StoredId) -> bool:
            if stored.role.removeprefix("forced_") in ROLES:
                return needs_pad and stored.role == "pad"
            is_single = stored.field.endswith(("_id", "_index"))
            return is_single and (stored.file == sidefiles.CONFIG or stored.role == "decoder_start")

        return [stored for stored in self.lost() if self.translate(stored) is None and is_essential(stored)]

    def applied(self) -> Checkpoint:
        """The base with its ids translated.

        It also stops where it was trained to, if that token is still there, and where the donor's template ends a turn.
        """
        translated = with_token_ids(self.base, self.translate)
        stops = stop_ids(translated)
        more = [self.matching.counterpart(index) for index in stop_ids(self.base)]
        more += [index for index in stop_ids(self.donor) if index in self.matching.donor.special]
        wanted = list(dict.fromkeys(index for index in (*stops, *more) if index is not None))
        if not stops or len(wanted) == len(stops) or sidefiles.GENERATION_CONFIG not in translated.files:
            return translated
        settings = translated.json(sidefiles.GENERATION_CONFIG) | {"eos_token_id": wanted}
        settings.pop("_from_model_config", None)
        return replace(translated, files={**translated.files, sidefiles.GENERATION_CONFIG: dump_json(settings)})


def stop_ids(checkpoint: Checkpoint) -> list[int]:
    """Where `generate` stops. It goes by the config only if there is no generation config."""
    file = sidefiles.GENERATION_CONFIG if sidefiles.GENERATION_CONFIG in checkpoint.files else sidefiles.CONFIG
    found = (stored.id for stored in stored_ids(checkpoint) if stored.role == "eos" and stored.file == file)
    return list(dict.fromkeys(found))
