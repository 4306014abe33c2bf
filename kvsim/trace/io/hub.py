"""Traces on the Hugging Face Hub."""

import re
from pathlib import Path

from kvsim.util.errors import InputError

_URL = re.compile(
    r"hf://(?:datasets/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w.-]*))?(?:/(?P<file>.*))?",
    re.ASCII | re.IGNORECASE,
)
_DEFAULT_FILE = "traces.jsonl"


def download(url: str) -> Path:
    """The local copy of `hf://OWNER/DATASET[@REVISION][/FILE]`, which huggingface_hub fetches once and keeps."""
    parts = _URL.fullmatch(url)
    if not parts or ".." in re.split(r"[/\\]", parts["file"] or ""):
        raise InputError(
            f"{url}: expected hf://OWNER/DATASET[@REVISION][/FILE], "
            "as in hf://semianalysisai/cc-traces-weka-062126"
        )
    from huggingface_hub import errors, hf_hub_download

    file = parts["file"] or _DEFAULT_FILE
    try:
        return Path(
            hf_hub_download(parts["repository"], file, repo_type="dataset", revision=parts["revision"])
        )
    except errors.GatedRepoError:
        problem = "the data set is gated. Accept its terms on the Hub, and set HF_TOKEN."
    except errors.RepositoryNotFoundError:
        problem = "no such data set. Check the name, or set HF_TOKEN if it is private."
    except errors.RevisionNotFoundError:
        problem = "the data set has no such revision. Check it, or leave it out."
    except errors.LocalEntryNotFoundError:
        problem = (
            "the Hub cannot be reached, and no copy is cached. "
            "Download the file elsewhere and give its path, or use the stand-in, agentx."
        )
    except errors.EntryNotFoundError:
        problem = f"the data set has no file {file}. Name one, as in hf://{parts['repository']}/FILE."
    except Exception as error:  # the transport's errors share no class across huggingface_hub's versions
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        problem = f"the download failed ({reason}). Try again, or download the file and give its path."
    raise InputError(f"{url}: {problem}")
