"""Where the base's stored token ids should point in the donor's vocabulary, and where generation should stop."""

from dataclasses import dataclass, replace

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_field
from regraft.checkpoint.token_ids import StoredId, stored_ids, with_token_ids
from regraft.formats.jsonfiles import dump_json
from regraft.models.vocabulary import ROLES
from regraft.vocab.matching import Matching
from regraft.vocab.results import IdChange

# `generate` takes these from the config only while there is no generation config, so a new one must repeat them.
_GENERATION_FIELDS = (
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "num_beams", "early_stopping"),
    *("length_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)


@dataclass(frozen=True, eq=False)
class IdRule:
    matching: Matching
    base: Checkpoint
    donor: Checkpoint

    def translate(self, stored: StoredId) -> int | None:
        """An id that named the base's token for a role names the donor's. Any other follows its token."""
        role = stored.role.removeprefix("forced_")
        same, with_role = self.matching.counterpart(stored.id), self.matching.donor.id_for(role)
        if with_role is not None and (same is None or self.matching.base.id_for(role) == stored.id):
            return with_role
        return same

    def intended(self, role: str) -> set[int]:
        """Every id that a tool could reasonably store for this role."""
        old = [stored for stored in stored_ids(self.base) if stored.role == role]
        ids = [self.translate(stored) for stored in old] + [self.matching.counterpart(stored.id) for stored in old]
        ids += [stored.id for stored in stored_ids(self.donor) if stored.role == role]
        ids.append(self.matching.donor.id_for(role.removeprefix("forced_")))
        return {index for index in ids if index is not None}

    def changes(self) -> list[IdChange]:
        pairs = ((stored, self.translate(stored)) for stored in dict.fromkeys(stored_ids(self.base)))
        return [IdChange(file=old.file, field=old.field, old=old.id, new=new) for old, new in pairs if new != old.id]

    def lost(self) -> list[StoredId]:
        """The ids of tokens that the donor lacks."""
        of_tokens = (stored for stored in stored_ids(self.base) if stored.id < self.matching.base.size)
        return [stored for stored in dict.fromkeys(of_tokens) if self.matching.counterpart(stored.id) is None]

    def missed(self, *, needs_pad: bool) -> list[StoredId]:
        """The lost ids that the model needs to run, as it does an image's placeholder or a decoder's start."""

        def is_essential(stored: StoredId) -> bool:
            if stored.role.removeprefix("forced_") in ROLES:
                return needs_pad and stored.role == "pad"
            is_single = stored.field.endswith(("_id", "_index"))
            return is_single and (stored.file == sidefiles.CONFIG or stored.role == "decoder_start")

        return [stored for stored in self.lost() if self.translate(stored) is None and is_essential(stored)]

    def base_stops(self) -> list[int]:
        """The tokens at which the base was trained to stop, as far as the donor has them."""
        return [index for old in stop_ids(self.base) if (index := self.matching.counterpart(old)) is not None]

    def donor_stops(self) -> list[int]:
        """The tokens at which the donor stops, such as the one with which its template ends a turn.

        Ids that name only ordinary tokens are a class's default, left in a config that was not written for them.
        """
        donor = self.matching.donor
        stops = [index for index in stop_ids(self.donor) if index < donor.size and donor.tokens[index] is not None]
        return stops if (donor.added | donor.special).intersection(stops) else []

    def applied(self, *, generates: bool) -> Checkpoint:
        """The base with its ids translated. It also stops wherever the base or the donor did."""
        translated = with_token_ids(self.base, self.translate)
        stops = stop_ids(translated)
        wanted = list(dict.fromkeys([*stops, *self.base_stops(), *self.donor_stops()]))
        if wanted == stops:
            return translated
        if sidefiles.GENERATION_CONFIG in translated.files:
            settings = translated.json(sidefiles.GENERATION_CONFIG)
        elif generates:
            stated = {field: text_field(translated.config, field) for field in _GENERATION_FIELDS}
            settings = {field: value for field, value in stated.items() if value is not None}
        else:
            return translated
        settings = settings | {"eos_token_id": wanted}
        settings.pop("_from_model_config", None)
        return replace(translated, files={**translated.files, sidefiles.GENERATION_CONFIG: dump_json(settings)})


def stop_ids(checkpoint: Checkpoint) -> list[int]:
    """Where `generate` stops. It goes by the config only if there is no generation config."""
    file = sidefiles.GENERATION_CONFIG if sidefiles.GENERATION_CONFIG in checkpoint.files else sidefiles.CONFIG
    ids = (stored.id for stored in stored_ids(checkpoint) if stored.role == "eos" and stored.file == file)
    return list(dict.fromkeys(ids))
