"""What the operator vouches for, where dp-sweeps cannot check it. A privacy statement records each one."""

from dp_sweeps.spec.settings import Settings


class Declarations(Settings):
    """Each field has the name of the flag that makes the declaration."""

    one_record_each: bool = False
    accept_doubts: bool = False
    public_tokenizer: bool = False
    other_people: bool = False
    public_prompts: bool = False

    def __or__(self, other: "Declarations") -> "Declarations":
        return Declarations(**{name: made or getattr(other, name) for name, made in self})

    @property
    def sentences(self) -> list[str]:
        return [f"The operator declared that {_MEANINGS[name]}" for name, made in self if made]


_MEANINGS = {
    "one_record_each": "no person has more than one record. Someone with several has a weaker guarantee.",
    "accept_doubts": "the ids and rows are right, and overrode the checks on who wrote which text.",
    "public_tokenizer": "the tokenizer, which is no published model's, was learned from public text alone.",
    "other_people": "no one in this dataset is in another one, or in the text that the settings or the "
    "starting weights came from, unless this ledger counts it.",
    "public_prompts": "the prompts are public. The generated records repeat them, and nothing protects them.",
}
