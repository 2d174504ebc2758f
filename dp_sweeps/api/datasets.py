"""`prepare`: from files of text to a dataset."""

from collections.abc import Callable, Sequence
from functools import partial

from dp_sweeps.api.boundary import Data, checked, entry_point, listed, path_of
from dp_sweeps.api.results import PrepareResult, TrainResult
from dp_sweeps.spec.numbers import Number
from dp_sweeps.store.files import StrPath, locate, refuse_job_tempdir
from dp_sweeps.store.state import in_a_job

_FOR_THE_OPERATOR = ("records", "sequences", "tokens", "loss_tokens", "fingerprint")
_WITHHELD = (
    "A job's log shows no count of sensitive text but N, and no warning about it. Prepare it elsewhere for "
    "those."
)


@entry_point
def prepare(
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    public: bool,
    name: str | None = None,
    text_column: str | None = None,
    user_column: str | None = None,
    one_record_each: bool = False,
    accept_doubts: bool = False,
    public_tokenizer: bool = False,
    messages_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    label_column: str | None = None,
    labels: StrPath | Sequence[str | int] | None = None,
    pack: bool = False,
    seq_len: Number = 512,
    tokenizer: Data | TrainResult | None = None,
    vocab_size: Number | None = None,
    max_tokens: Number | None = None,
    record: str = "line",
    format: str | None = None,
    progress: Callable[[int], None] = lambda tokens: None,
) -> PrepareResult:
    """Tokenise files, folders or globs of text, JSON Lines, CSV/TSV or Parquet into the folder `out`.

    An individual is a value of `user_column`, or else one record: a row or, of plain text, a "line",
    "paragraph" or "file". `tokenizer` is a Hugging Face name or folder, or a prepared dataset's folder.
    Without one, public text trains a WordPiece vocabulary of `vocab_size` (30,522). `max_tokens` stops
    reading public text at the record that reaches it. `progress` is called with the tokens written so far.

    A record is a text; or a list of messages in `messages_column`; or a prompt and its completion, as strings
    or lists of messages. Messages go through the tokenizer's chat template, and only replies bear loss. With
    `label_column`, each text has one of `labels`: a list, "A,B,…", or a file with one on each line. `pack`
    fills each sequence with several records of one individual.

    Sensitive text needs `user_column` or `one_record_each`. That, `accept_doubts` and `public_tokenizer` are
    declarations, which the privacy statement records.

    With `RAY_ADDRESS` set, that cluster tokenises a large corpus. The dataset is the same.

    `name`, by default the folder's, is what the ledger and a privacy statement call the dataset.

    The counts include the evaluation split. Those of sensitive text are for the operator alone: of the
    whole result, only `individuals` and the settings may be logged or published.
    """
    from dp_sweeps.cluster import encode_on_cluster, joins
    from dp_sweeps.data.cells import read_labels
    from dp_sweeps.data.dataset import Dataset
    from dp_sweeps.data.options import Options
    from dp_sweeps.data.sketch import sketch_of
    from dp_sweeps.ledger.pointer import remember
    from dp_sweeps.preparation.prepare import prepare_dataset
    from dp_sweeps.preparation.shards import encode_here

    path = refuse_job_tempdir(locate(out).resolve(), "The dataset")
    name = path.name if name is None else name
    tokenizer = None if tokenizer is None else str(path_of(tokenizer))
    labels = () if labels is None else read_labels(labels)
    options = checked(Options, "prepare", locals())
    on_cluster: list[str] = []
    mapper = partial(encode_on_cluster, warnings=on_cluster) if joins() else encode_here
    manifest, doubts, warnings = prepare_dataset(listed(inputs), path, options, mapper, progress)
    eval_sequences = manifest.eval.sequences if manifest.eval else 0
    result: PrepareResult = {
        "path": str(path),
        "name": manifest.name,
        "public": manifest.public,
        "records": manifest.records,
        "individuals": manifest.individuals,
        "unit": manifest.unit,
        "sequences": manifest.train.sequences + eval_sequences,
        "eval_sequences": eval_sequences,
        "tokens": sum(manifest.shards),
        "loss_tokens": manifest.loss_tokens or 0,
        "seq_len": manifest.seq_len,
        "tokenizer": manifest.tokenizer,
        "vocab_size": manifest.vocab_size,
        "fingerprint": manifest.fingerprint,
        "doubts": doubts,
        "warnings": doubts + warnings + on_cluster,
    }
    if manifest.public:
        result["unigram_loss"] = manifest.unigram_loss
        return result
    remember(manifest.name, sketch_of(Dataset(path, manifest)))
    if in_a_job():  # Others than the operator may read a job's log.
        result |= dict.fromkeys(_FOR_THE_OPERATOR) | {"doubts": [], "warnings": [_WITHHELD, *on_cluster]}  # type: ignore[typeddict-item]
    return result
