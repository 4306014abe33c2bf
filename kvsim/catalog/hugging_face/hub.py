"""A model's config from the Hugging Face Hub. huggingface_hub keeps it, and serves that copy when offline."""

import re
from functools import cache, partial
from pathlib import Path

from kvsim.util.errors import InputError

REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w.-]*))?", re.ASCII)
QUANTISATION_FILE = "hf_quant_config.json"


def _is_offline(repository: str) -> bool:
    """Asks once, where a download would retry for half a minute."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, "config.json"))
    except Exception as error:
        return not isinstance(error, errors.HfHubHTTPError | errors.HFValidationError)
    return False


@cache
def fetch_config(repository: str, revision: str | None) -> Path:
    """The cached config.json, with the quantiser's file beside it if the repository has one."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    download = partial(hf_hub_download, repository, local_files_only=_is_offline(repository))
    try:
        config = Path(download("config.json", revision=revision))
        commit = config.parent.name
        if try_to_load_from_cache(repository, QUANTISATION_FILE, revision=commit) is None:
            try:
                download(QUANTISATION_FILE, revision=commit)
            except errors.LocalEntryNotFoundError:
                # Offline, a cache that another program filled does not say whether there is such a file.
                if (
                    re.search(r"fp[48]", repository.lower())
                    and b"quantization_config" not in config.read_bytes()
                ):
                    raise
            except errors.EntryNotFoundError:
                pass
        return config
    except errors.GatedRepoError:
        problem = "it is gated on the Hub. Accept its terms there, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "the Hub has no such model. Check the name, or set HF_TOKEN if it is private"
    except errors.RevisionNotFoundError:
        problem = f"the Hub has no revision {revision} of it. Check that, or leave it out"
    except errors.LocalEntryNotFoundError:
        problem = "the Hub cannot be reached, and its config is not cached. Give the path of its config.json"
    except errors.EntryNotFoundError:
        problem = "its repository on the Hub has no config.json. Name the model that it was made from"
    except Exception as error:  # the transport's errors share no class across huggingface_hub's versions
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        problem = f"the download failed ({reason}). Try again, or give the path of its config.json"
    raise InputError(problem)
