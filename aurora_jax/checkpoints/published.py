"""Files on Hugging Face, and which of them make up each published model."""

import dataclasses
from pathlib import Path

from aurora_jax.errors import UserError

REPOSITORY = "microsoft/aurora"

_VERSION_1 = "0be7e57c685dac86b78c4a19a3ab149d13c6a3dd"
_VERSION_1_5 = "a96afd7ee6d65e3bd2d476f3be798a25a56f2296"


class NotPublishedError(UserError):
    """The repository answers, and has no such file."""


@dataclasses.dataclass(frozen=True)
class PublishedFile:
    name: str
    revision: str
    repository: str = REPOSITORY

    def download(self) -> Path:
        """The file in Hugging Face's own cache, which upstream shares. Once there, it needs no network."""
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, self.name, revision=self.revision))
        except Exception as error:  # The hub passes on the errors of whichever HTTP library it uses.
            reason = " ".join(str(error.__cause__ or error).split())[:200]
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            absent = isinstance(error, errors.EntryNotFoundError) and not unreachable
            raise (NotPublishedError if absent else UserError)(
                f"Could not download {self.name} from {self.repository} on Hugging Face ({reason}). Check "
                "the connection and retry, or fetch the file elsewhere and pass it to aurora-jax convert."
            ) from error


@dataclasses.dataclass(frozen=True)
class Published:
    weights: PublishedFile
    static_fields: PublishedFile


_STATIC = PublishedFile("aurora-0.25-static.pickle", _VERSION_1_5)
_STATIC_1_5 = PublishedFile("aurora-0.25-v1.5-static.pickle", _VERSION_1_5)

# The weights' revisions are those that microsoft-aurora 2.0.1 pins.
PUBLISHED = {
    "v1.5": Published(PublishedFile("aurora-0.25-v1.5.ckpt", _VERSION_1_5), _STATIC_1_5),
    "v1.5-ens": Published(PublishedFile("aurora-0.25-v1.5-ensemble.ckpt", _VERSION_1_5), _STATIC_1_5),
    "pretrained": Published(PublishedFile("aurora-0.25-pretrained.ckpt", _VERSION_1), _STATIC),
    "small": Published(PublishedFile("aurora-0.25-small-pretrained.ckpt", _VERSION_1), _STATIC),
    "finetuned": Published(PublishedFile("aurora-0.25-finetuned.ckpt", _VERSION_1), _STATIC),
    "12h": Published(
        PublishedFile("aurora-0.25-12h-pretrained.ckpt", "15e76e47b65bf4b28fd2246b7b5b951d6e2443b9"), _STATIC
    ),
    "highres": Published(
        PublishedFile("aurora-0.1-finetuned.ckpt", _VERSION_1),
        PublishedFile("aurora-0.1-static.pickle", _VERSION_1_5),
    ),
    "air-pollution": Published(
        PublishedFile("aurora-0.4-air-pollution.ckpt", "1764d5630a53d3d7a7d169ca335236fc343e4bfc"),
        PublishedFile("aurora-0.4-air-pollution-static.pickle", _VERSION_1_5),
    ),
    "wave": Published(
        PublishedFile("aurora-0.25-wave.ckpt", "74598e8c65d53a96077c08bb91acdfa5525340c9"),
        PublishedFile("aurora-0.25-wave-static.pickle", _VERSION_1_5),
    ),
}

SWIFT_REPOSITORY = "stockeh/swift-era5-1.4"
SWIFT_CHECKPOINTS = {
    "swift": "weights/swift/020000/checkpoints/checkpoint-020000.pt",
    "swift-b": "weights/swift/015000/checkpoints/checkpoint-015000.pt",
}
"""Their authors pin no revision, so these are the newest at first use, and the folder records which."""


def published_names() -> list[str]:
    return [*PUBLISHED, *SWIFT_CHECKPOINTS]
