"""Where a model's tokenizer and chat templates come from: its own files, or --tokenizer."""

from dataclasses import dataclass
from pathlib import Path

from kvrelay.config.engine import EngineOptions
from kvrelay.errors import StartError
from kvrelay.models.files import Revision, commit_of, fetch_tokenizer
from kvrelay.text.tokenizer_files import read_tokenizer

TOKENIZER_REVISION_OF_A_FOLDER = "--tokenizer-revision has no effect: the tokenizer is a folder."


@dataclass(frozen=True)
class TokenizerSource:
    name: str  # A hub name or a folder, as the user gave it.
    folder: Path

    @property
    def commit(self) -> str | None:
        return commit_of(self.name, self.folder)

    def read(self, *, trust_remote_code: bool) -> str:
        """Returns the text of a tokenizer.json."""
        return read_tokenizer(self.folder, self.name if trust_remote_code else None)

    def notes(self, options: EngineOptions) -> list[str]:
        has_idle_revision = options.tokenizer_revision and self.commit is None
        return [TOKENIZER_REVISION_OF_A_FOLDER] if has_idle_revision else []


def tokenizer_takes_revision(options: EngineOptions) -> bool:
    """Says whether --revision applies to --tokenizer too, as it does by default in vLLM."""
    if not options.tokenizer or options.tokenizer_revision:
        return False
    return not Path(options.tokenizer).expanduser().is_dir()


def find_tokenizer(model: str, model_folder: Path, options: EngineOptions) -> TokenizerSource:
    """Downloads the tokenizer's files, if they are on the hub and are not the model's."""
    name = options.tokenizer or model
    if name == model and not options.tokenizer_revision:
        return TokenizerSource(model, model_folder)
    if tokenizer_takes_revision(options):
        revision = Revision("--revision", options.revision)
    else:
        revision = Revision("--tokenizer-revision", options.tokenizer_revision)
    try:
        folder = fetch_tokenizer(name, options.download_dir, revision)
    except StartError as error:
        raise StartError(f"The tokenizer cannot be found. {error}") from None
    return TokenizerSource(name, folder)
